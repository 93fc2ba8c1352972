import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from predictors.colours import scene

import fewbox
from fewbox.core.batches import Images
from fewbox.core.boxes import Detections
from fewbox.datasets.read import read_dataset
from fewbox.predictors.model import mean_features
from fewbox.predictors.suggestion import doubt, pick

UNRELATED = np.eye(8)


def found(score, label=0):
    return Detections(np.zeros((1, 4)), np.array([score]), np.array([label]), ("common", "rare"))


def test_doubt_peaks_at_the_threshold():
    assert doubt(np.array([0.1, 0.3, 0.4, 0.7, 1]), 0.4) == pytest.approx([0, 0.5, 1, 0.5, 0])


def test_pooling_leaves_out_the_padding():
    batch = Images(torch.zeros(1, 3, 32, 32), torch.tensor([[32.0, 10]]))
    assert mean_features(torch.tensor([[[[1.0, 3], [50, 50]]]]), batch).item() == 2


def test_the_most_doubtful_images_come_first():
    assert pick([found(0.99), found(0.5), found(0.7)], UNRELATED[:3], 0.5, np.zeros(2), 3) == [1, 2, 0]


def test_rare_classes_come_first():
    assert pick([found(0.5, 0), found(0.6, 1)], UNRELATED[:2], 0.5, np.array([100, 3]), 1) == [1]


def test_picks_are_unlike_each_other_and_the_labeled_images():
    images = [found(0.5), found(0.55), found(0.8), found(0.9)]
    features = UNRELATED[[0, 0, 1, 2]] + 0.1 * UNRELATED[[3, 3, 3, 3]] * [[0], [1], [1], [0]]
    assert pick(images, features, 0.5, np.zeros(2), 2) == [0, 2]
    assert pick(images, np.r_[features, UNRELATED[:2]], 0.5, np.zeros(2), 1) == [3]


def test_images_with_no_boxes_are_still_picked():
    assert sorted(pick([found(0.5)[:0]] * 3, UNRELATED[:3], 0.5, np.zeros(2), 5)) == [0, 1, 2]


def test_suggestions_are_marked_as_a_models_and_hold_no_copies(colours):
    Path("pool").mkdir()
    scene((96, 64), red=(0, 0, 50, 50)).save("pool/sure.png")
    scene((96, 64), green=(0, 0, 50, 50)).save("pool/unsure.png")
    scene((96, 64)).save("pool/void.png")
    shutil.copy("pool/unsure.png", "pool/unsure2.png")
    Path("pool/broken.png").write_text("no image")
    assert fewbox.suggest(colours, "pool", count=9, out="next.xml", format="cvat").failed
    samples = read_dataset("next.xml").of_kind("boxed", "empty")
    assert [Path(each.path).stem for each in samples] == ["unsure", "sure", "void"]
    assert [each.scores.round(2).tolist() for each in samples] == [[0.6], [0.9], []]

    fewbox.suggest(colours, "pool", count=1, out="next.json", format="label-studio")
    (task,) = json.loads(Path("next.json").read_text())
    assert task["data"]["image"].endswith("unsure.png") and "annotations" not in task
    assert task["predictions"][0]["result"][0]["value"]["rectanglelabels"] == ["green"]


def test_labeled_images_are_never_suggested(untrained, shapes, tmp_path):
    shutil.copy(shapes / "0003.jpg", tmp_path / "renamed.jpg")
    pool = [shapes, tmp_path / "renamed.jpg"]
    picks = fewbox.suggest(untrained(), pool, count=30, out=tmp_path / "next.json", labeled=shapes)
    assert sorted(Path(each.path).stem for each in picks.dataset.samples) == [
        f"{n:04}" for n in range(20, 40)
    ]
