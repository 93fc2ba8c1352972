"""Teachers really teach. The images are red and green squares on noise, which are learnt in seconds."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import fewbox
from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.read import read_dataset
from fewbox.methods.self_training import SELF_TRAINING
from fewbox.methods.supervised import supervised_losses
from fewbox.models import DETECTORS
from fewbox.predictors.detections_file import DetectionsFile
from fewbox.pseudo_labels.filtering import filter_pseudo_labels
from fewbox.recipes.choices import choose
from fewbox.recipes.papers import top_k_accuracy
from fewbox.recipes.table import METHODS
from fewbox.training.trainer import Phase

TINY = {"backbone": "test_convnext", "image_size": 64, "batch": 4, "device": "cpu", "precision": "fp32"}
TINY |= {
    "network": {"weights": "random", "width": 32, "frozen_stride": 0},
    "optimizer": {"backbone_lr_factor": 1},
}
PLAIN = {"augment": {"color": 0, "erase": 0}}


def write_squares(folder, count, seed):
    random, images, boxes = np.random.default_rng(seed), [], []
    folder.mkdir()
    for number in range(count):
        pixels, side = random.integers(90, size=(64, 64, 3), dtype=np.uint8), int(random.integers(18, 32))
        left, top = random.integers(64 - side, size=2).tolist()
        pixels[top : top + side, left : left + side, number % 2] += 160
        Image.fromarray(pixels).save(folder / f"{number}.png")
        images.append({"id": number, "file_name": f"{number}.png", "width": 64, "height": 64})
        boxes.append(
            {"id": number, "image_id": number, "category_id": number % 2, "bbox": [left, top, side, side]}
        )
    categories = [{"id": 0, "name": "red"}, {"id": 1, "name": "green"}]
    (folder / "labels.json").write_text(
        json.dumps({"images": images, "annotations": boxes, "categories": categories})
    )
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, counts = tmp_path_factory.mktemp("squares"), {"labeled": 16, "unlabeled": 40, "val": 12}
    return {name: write_squares(folder / name, count, count) for name, count in counts.items()}


@pytest.fixture(scope="module")
def teachers(data, tmp_path_factory):
    small = {
        "fcos": {},
        "faster-rcnn": {"faster_rcnn": {"hidden": 64, "proposals": 32, "regions": 32, "heads": 2}},
    }
    small["fcos"] = {"fcos": {"assignment": "quality"}}
    return {
        name: fewbox.train(
            out=tmp_path_factory.mktemp(name),
            method="supervised",
            detector=name,
            steps=120,
            **data | TINY | PLAIN | own,
        )
        for name, own in small.items()
    }


@pytest.mark.parametrize(
    ("method", "detector"),
    [
        (method, detector)
        for method in ("auto", "unbiased-teacher-v2", "unbiased-teacher", "stac")
        for detector in ("fcos", "faster-rcnn")
    ]
    + [("soft-teacher", "faster-rcnn"), ("strong-weak", "faster-rcnn")],
)
def test_pseudo_labels_lie_on_their_objects_in_what_the_student_sees(
    data, teachers, tmp_path, monkeypatch, method, detector
):
    kind, shown, right, trust = DETECTORS[detector], [], [], []
    forward, name = kind.forward, "match_heads" if method == "strong-weak" else "match"
    match = getattr(kind, name)

    def watched_forward(self, images):
        shown[:] = [images.pixels] if self.training else shown
        return forward(self, images)

    def watched_match(self, outputs, targets, *rest):
        if len(targets.negatives) == 6:  # the unlabeled batch, which comes last in a joined pass
            for pixels, found in zip(shown[0][-6:], targets.boxes, strict=False):
                trust.extend(found.scores[found.is_target].tolist())
                for box, label in zip(
                    found.boxes[found.is_target].round().int(), found.labels[found.is_target], strict=True
                ):
                    left, top, right_, bottom = box.clamp(min=0)
                    colour = pixels[:, top:bottom, left:right_].mean((1, 2))
                    right.append(bool(colour[label] - colour[2] > 0.15))
        return match(self, outputs, targets, *rest)

    monkeypatch.setattr(kind, "forward", watched_forward)
    monkeypatch.setattr(kind, name, watched_match)
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)
    own = {"init": teachers[detector].folder, "batch": 2, "unlabeled_batch": 6, "optimizer": {"lr": 1e-6}}
    own |= {"pseudo": {"mask": 0, "mixup": 0}} if method == "auto" else {}
    run = fewbox.train(
        out=tmp_path,
        method=method,
        steps=7 if method == "stac" else 5,
        precision="fp32",
        **data | PLAIN | own,
    )
    assert len(right) >= 6 and np.average(right, weights=trust) > 0.7
    values = [point["values"] for point in run.metrics["history"]]
    assert any(each.get("loss/pseudo/class", each.get("loss/unlabeled/class", 0)) > 0 for each in values)


def test_an_ensemble_of_two_backbones_teaches_a_third_model(data, slim, tmp_path, monkeypatch):
    def distil(run, method):
        labeled = Phase("labels", supervised_losses, {"labeled": run.data.labeled})
        student = run.start(settings := choose(run, method), labeled)
        members = [
            run.fit(
                run.create(f"new {name}", replace(settings, backbone=name), labeled),
                replace(labeled, name=name, until=until),
            )
            for name, until in (("test_convnext2", 0.3), ("test_convnext3", 0.6))
        ]
        found = run.label(
            "labelling", fewbox.Ensemble(members), run.pool("unlabeled", student), 0.05, until=0.6
        )
        pseudo = filter_pseudo_labels(found, run.data.boxes_per_image())
        return run.fit(
            student, Phase("student", supervised_losses, {"labeled": pseudo})
        )  # it sees no true box

    monkeypatch.setitem(METHODS, "distil", (distil, SELF_TRAINING))
    assert (
        fewbox.train(out=tmp_path, method="distil", steps=240, **data | TINY | PLAIN).metrics["val"]["AP50"]
        > 0.8
    )


def test_autos_unlabeled_images_teach_it_what_its_labels_cannot(data, slim, tmp_path, monkeypatch):
    """Four labeled images show few places and sizes. The teacher is always right, so that the gap is wide."""
    oracle = DetectionsFile(data["unlabeled"] / "labels.json", read_dataset(data["unlabeled"]))
    monkeypatch.setattr("fewbox.recipes.auto.with_tta", lambda _: oracle)
    few = data | TINY | {"labeled": write_squares(tmp_path / "few", 4, 0), "steps": 70, "batch": 2}
    few |= {
        "augment": {"zoom": (1, 1), "stretch": 0, "flip": 0, "mosaic": 0, "color": 0},
        "unlabeled_batch": 6,
    }
    metrics = fewbox.train(out=tmp_path / "run", control=True, pseudo={"mask": 0, "mixup": 0}, **few).metrics
    assert metrics["control"]["gain"]["AP"] > 0.15


def test_top_k_accuracy_counts_the_images_whose_class_is_among_the_k_best():
    truth = [Sample("", Kind.BOXED, labels=np.array([label])) for label in (7, 3, 2, 0)]
    found = [Detections(np.zeros((8, 4)), np.linspace(1, 0, 8), np.arange(8)[::-1], ())] * 4
    assert [top_k_accuracy(truth, found, k) for k in (1, 5)] == [0.25, 0.5]
