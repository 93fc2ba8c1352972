"""From COCO files to scores, against pycocotools on the same files."""

import json

import numpy as np
import pytest
from evaluation.scenes import NINE, run_pycocotools

from fewbox.datasets.detections import read_detections
from fewbox.datasets.read import read_dataset
from fewbox.evaluation.scores import score


def our_figures(folder, content, results):
    (folder / "truth.json").write_text(json.dumps(content))
    (folder / "found.json").write_text(json.dumps(results))
    truth = read_dataset(folder / "truth.json", need_images=False)
    scores = score(truth, read_detections(folder / "found.json", truth))
    return [getattr(scores, name) for name in NINE]


@pytest.fixture
def files(real_data):
    names = "ground_truth.json", "detections.json"
    return [json.loads((real_data / "coco-eval" / name).read_text()) for name in names]


@pytest.mark.parametrize("decimals", [9, 1])
def test_real_detections_also_with_tied_scores(files, tmp_path, decimals):
    content, results = files
    results = [row | {"score": round(row["score"], decimals)} for row in results]
    ours = our_figures(tmp_path, content, results)
    assert ours == pytest.approx(run_pycocotools(content, results).stats[:9], abs=1e-6)


def test_real_crowds(real_data, tmp_path):
    content = json.loads((real_data / "coco-eval" / "with_crowds.json").read_text())
    rng, results = np.random.default_rng(0), []
    for true in 3 * content["annotations"]:
        box = np.array(true["bbox"], float)
        box += rng.uniform(-0.15, 0.15, 4) * np.tile(box[2:], 2)
        box[2:] *= 0.3 if true["iscrowd"] else 1
        found = {"bbox": box.round(1).tolist(), "score": round(rng.random(), 2)}
        results.append(found | {key: true[key] for key in ("image_id", "category_id")})
    ours = our_figures(tmp_path, content, results)
    assert ours == pytest.approx(run_pycocotools(content, results).stats[:9], abs=1e-6)


def test_annotation_id_zero_scores_as_the_clean_file(files, tmp_path):
    content, results = files
    from_zero = [row | {"id": number % 5} for number, row in enumerate(content["annotations"])]
    ours = our_figures(tmp_path, content | {"annotations": from_zero}, results)
    assert ours == pytest.approx(run_pycocotools(content, results).stats[:9], abs=1e-6)


def test_an_empty_results_list_scores_zero(files, tmp_path):
    assert our_figures(tmp_path, files[0], []) == [0] * 9
