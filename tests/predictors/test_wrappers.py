"""TTA, ensembles and files of detections, with a detector whose right answers are known."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from predictors.colours import CLASSES, assert_boxes, scene
from torchvision.ops import batched_nms

import fewbox
from fewbox.cli import main
from fewbox.core.boxes import Detections, Transform
from fewbox.datasets.read import read_dataset
from fewbox.predictors.detections_file import DetectionsFile
from fewbox.predictors.ensemble import fuse

RED, GREEN = (16, 8, 64, 40), (300, 100, 340, 150)


def found(*rows):
    table = np.array(rows, float).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int), CLASSES)


def test_boxes_from_every_transform_come_back_to_one_place(colours):
    transforms = (
        Transform(1, 1, True, True),
        Transform(),
        Transform(0.8, 1, True),
        Transform(1.2, 1.1, False, True),
    )
    fused = fewbox.TTA(fewbox.load(colours), transforms).predict(scene((192, 128), red=RED))
    assert_boxes(fused, pixels=2, red=RED)
    assert (fused.scores, fused.size) == (pytest.approx([0.9]), (192, 128))


def test_fusion_averages_scores_over_the_members_and_boxes_by_their_scores_squared():
    first = found((0, 0, 10, 10, 0.8, 0), (50, 50, 60, 60, 0.6, 0))
    fused = fuse([first, found((0, 0, 10, 15, 0.4, 0), (0, 0, 10, 10, 0.2, 1)), found()])
    assert fused.scores == pytest.approx([0.4, 0.2, 0.2 / 3])
    assert fused.labels.tolist() == [0, 0, 1]
    np.testing.assert_allclose(fused.boxes, [(0, 0, 10, 11), (50, 50, 60, 60), (0, 0, 10, 10)])
    assert len(fuse([found(), found()])) == 0


@given(st.integers(0, 1000))
def test_nms_keeps_what_torchvisions_does(seed):
    random = np.random.default_rng(seed)
    corners, scores = random.random((40, 2)) * 20, np.sort(random.random(40))[::-1].copy()
    every = Detections(
        np.c_[corners, corners + 10 + 9 * random.random((40, 2))],
        scores,
        random.integers(3, size=40),
        CLASSES,
    )
    kept = batched_nms(*map(torch.from_numpy, (every.boxes, every.scores, every.labels)), 0.4)
    assert every.suppressed(0.4).scores.tolist() == scores[kept].tolist()


def test_wrappers_nest_and_every_command_takes_them(colours):
    scene((400, 200), red=RED, green=GREEN).save("a.png")
    scene((400, 200), green=RED).save("b.png")
    model = fewbox.load(colours)
    nested = fewbox.Tiles(fewbox.Ensemble([fewbox.TTA(model), model]))
    assert_boxes(nested.predict("a.png"), 2, red=RED, green=GREEN)
    assert len(fewbox.predict(nested, ["a.png", "b.png"], out="found.json").dataset.samples) == 2
    assert pytest.approx(1) == fewbox.evaluate("found.json", model=nested, model_boxes="labels").AP

    from_file = DetectionsFile("found.json", read_dataset("found.json"))
    assert (
        pytest.approx(1)
        == fewbox.evaluate(
            "found.json", model=fewbox.Ensemble([from_file, nested]), model_boxes="labels"
        ).AP75
    )
    (picked,) = fewbox.suggest(from_file, ["a.png", "b.png"], count=1, out="next.json").dataset.samples
    assert picked.path.endswith("a.png")  # which has one more box in doubt
    assert_boxes(fewbox.Tiles(from_file, 192).predict(picked.path), 2, red=RED, green=GREEN)


def test_members_of_an_ensemble_must_have_the_same_classes(colours, untrained):
    other = fewbox.load(colours)
    other.classes = ("cat",)
    with pytest.raises(fewbox.InputError, match="same list of classes"):
        fewbox.Ensemble([fewbox.load(colours), other])


def test_a_stream_of_one_path_is_not_one_of_its_letters(colours, tmp_path):
    (tmp_path / "many").mkdir()
    for name in "ab":
        scene((96, 96), red=RED).save(f"many/{name}.png")
    assert [len(each) for each in fewbox.load(colours).stream("many")] == [1, 1]


def test_eval_against_another_model_gives_the_paired_difference(colours, capsys):
    scene((96, 96), red=RED, green=(10, 50, 60, 90)).save("a.png")
    fewbox.predict(colours, ["a.png"], out="truth.json")
    fewbox.predict(colours, ["a.png"], threshold=0.7, out="red-only.json")
    command = "eval truth.json --model-boxes labels --detections red-only.json --against colours".split()
    assert main([*command, "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert [scores["AP"], scores["against"]["AP"], scores["gain"]["AP"]] == pytest.approx([0.5, 1, -0.5])
    assert main(command) == 0
    assert "Against it: -50.0 mAP, on too few images" in capsys.readouterr().out
