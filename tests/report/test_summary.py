from pathlib import Path

import pytest

from fewbox.evaluation.intervals import Gain
from fewbox.report.summary import gain_text, run_summary

SCORES = {"AP": 0.3, "AP50": 0.5, "AP75": -1}
METRICS = {
    "method": "auto",
    "images": {"labeled": 90, "held_out": 60, "unlabeled": 1000, "tagged": 0},
    "val": SCORES,
    "refit": False,
    "steps": 40,
    "seconds": 75.2,
    "pseudo_boxes_per_image": 1.5,
    "first_stage": SCORES | {"AP": 0.143},
    "gain": {"AP": 0.157, "low": 0.1, "high": 0.2},
    "kept": "all images",
}


def summary(**changes):
    return run_summary(METRICS | changes, Path("run"))


def test_without_a_control_no_gain_is_claimed():
    assert summary().splitlines()[:4] == [
        "Trained for 40 steps in 75 s.",
        "On 60 held-out images: mAP 30.0  mAP50 50.0  mAP75 -",
        "What the unlabeled images added was not measured. Train with --control to measure it.",
        "Pseudo-labels per image at the end: 1.50",
    ]
    assert "15.7" not in summary()


def test_the_gain_is_that_over_the_control():
    text = summary(control={"val": SCORES | {"AP": 0.28}, "gain": {"AP": 0.02, "low": 0.012, "high": 0.028}})
    assert "labels alone: mAP 28.0" in text
    assert "Against the control: +2.0 mAP (95% interval +1.2 to +2.8): better." in text
    assert "not measured" not in text


def test_scores_of_an_earlier_model_are_named_as_such():
    assert "before the last stage" in summary(refit=True)
    assert "before the last stage" not in summary()


def test_a_supervised_run_learns_from_tags_but_not_from_unlabeled_images():
    assert "--control" not in summary(method="supervised")
    assert "What the tagged images" in summary(method="supervised", images=METRICS["images"] | {"tagged": 5})


@pytest.mark.parametrize(
    ("gain", "expected"),
    [
        (Gain(-0.03, -0.05, -0.01), "-3.0 mAP (95% interval -5.0 to -1.0): worse."),
        (Gain(0.03, -0.01, 0.05), "+3.0 mAP (95% interval -1.0 to +5.0): no clear difference."),
        (Gain(0.02, None, None), "+2.0 mAP, on too few images to tell it from chance."),
    ],
)
def test_a_gain_in_words(gain, expected):
    assert gain_text(gain) == expected
