import json
import math
import shutil

import pytest

import fewbox

EITHER = ("supervised", "unbiased-teacher-v2", "unbiased-teacher", "stac", "csd")
PAIRINGS = [(method, detector) for method in EITHER for detector in ("fcos", "faster-rcnn")]
PAIRINGS += [("soft-teacher", "faster-rcnn"), ("strong-weak", "faster-rcnn")]
STAGES = {"supervised": ["supervised"], "stac": ["teacher", "labelling", "student"], "csd": ["consistency"]}
SMALL = {"faster_rcnn": {"hidden": 32, "proposals": 32, "regions": 16}, "backbone": "test_resnet"}


@pytest.fixture(autouse=True)
def without_report(monkeypatch):
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)


@pytest.mark.parametrize(("method", "detector"), PAIRINGS)
def test_a_short_run_has_every_phase_and_predicts(method, detector, shapes, tiny, tmp_path):
    small = SMALL if detector == "faster-rcnn" else {"backbone": "test_resnet"}
    run = fewbox.train(
        labeled=shapes, out=tmp_path, method=method, detector=detector, steps=6, **tiny | small
    )
    assert [stage["name"] for stage in run.metrics["stages"]] == STAGES.get(
        method, ["burn-in", "mutual learning"]
    )
    assert all(point["values"]["loss"] > 0 for point in run.metrics["history"])
    assert run.metrics["history"][-1]["step"] == 6
    assert run.metrics["student_images_per_step"] == {"supervised": 2, "csd": 8}.get(method, 4)
    assert run.metrics["teacher_images_per_step"] == (0 if method in STAGES else 2)

    path = json.loads((shapes / "labels.json").read_text())["images"][0]["file_name"]
    found = fewbox.load(tmp_path).predict(shapes / path, threshold=0)
    assert len(found) and all(map(math.isfinite, found.boxes.flat))


@pytest.mark.parametrize("method", ["csd", "strong-weak"])
def test_methods_with_their_own_labeled_losses_learn_from_tags_too(method, shapes, tiny, tmp_path):
    (tmp_path / "tagged" / "nut").mkdir(parents=True)
    shutil.copy(shapes / "0039.jpg", tmp_path / "tagged" / "nut")
    own = {"method": method, "detector": "faster-rcnn", "tagged": tmp_path / "tagged", "steps": 2}
    run = fewbox.train(labeled=shapes, out=tmp_path / "run", **tiny | SMALL | own)
    assert run.metrics["history"][-1]["values"]["loss/class/tag"] > 0


@pytest.mark.parametrize(
    ("method", "detector", "able"),
    [
        ("strong-weak", "fcos", "faster-rcnn"),
        ("soft-teacher", "fcos", "faster-rcnn"),
        ("unbiased-teacher-v2", "yolov2", "fcos, faster-rcnn"),
    ],
)
def test_a_pairing_that_cannot_work_is_refused_with_those_that_can(method, detector, able, shapes, tmp_path):
    with pytest.raises(
        fewbox.InputError, match=f"{method} cannot train {detector}. It works with: {able}\\.$"
    ):
        fewbox.train(labeled=shapes, out=tmp_path / "run", method=method, detector=detector, steps=6)
