"""What the papers' methods are with a preset, and without one."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fewbox
from fewbox.config.layers import Request, flattened, merge
from fewbox.config.parsing import to_settings
from fewbox.core.batches import BoxBatch, Images, Targets
from fewbox.core.hardware import Hardware
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.training_data import Origin, TrainingData
from fewbox.methods.supervised import with_tags
from fewbox.models import create_detector
from fewbox.models.base import Loss
from fewbox.recipes.papers import SHORT_RUNS, settings_for
from fewbox.recipes.presets import PRESETS
from fewbox.recipes.table import METHODS, unread
from fewbox.runs.run import Run

IMAGE = Images(torch.rand(1, 3, 64, 64), torch.tensor([[64.0, 64]]))


def chosen(**given):
    unmarked = np.zeros(1, bool)
    sample = Sample(
        "", Kind.BOXED, 64, 64, np.array([[8.0, 8, 40, 40]]), np.zeros(1, int), unmarked, unmarked
    )
    data = TrainingData(("a",), [sample], [], False, [], [], None, None, Origin())
    request, hardware = Request({"steps": 10} | given), Hardware.choose("cpu")
    run = SimpleNamespace(request=request, data=data, hardware=hardware, step=lambda _, compute: compute())
    return settings_for(run, METHODS[request.settings.method][1])


def one_box(*corners):
    return Targets(
        BoxBatch.of(torch.tensor([[corners]]).float(), torch.tensor([[0]])), torch.tensor([[True]])
    )


@pytest.mark.parametrize("name", PRESETS)
def test_no_choice_for_short_runs_reaches_a_preset(name):
    preset = PRESETS[name]()
    method = METHODS[preset["method"]][1]
    short = merge(method.defaults, SHORT_RUNS, method.by_detector.get(preset["detector"], {}))
    left_open = dict(flattened(short)).keys() - dict(flattened(preset)).keys()
    assert left_open <= {*unread(short, to_settings(preset, name)), "augment.cached_poses"}


def test_without_a_preset_a_method_has_what_its_detector_needs():
    fcos, rcnn = (chosen(method="unbiased-teacher-v2", detector=name) for name in ("fcos", "faster-rcnn"))
    assert (fcos.pseudo.total, fcos.fcos.assignment) == ("average", "quality")
    assert (rcnn.pseudo.total, rcnn.pseudo.box_weight, rcnn.faster_rcnn.focal_gamma) == ("sum", 1, 1.5)
    assert chosen(method="stac", pseudo={"select_by": "box-score"}).fcos.assignment == "standard"


@pytest.mark.parametrize("method", ["unbiased-teacher-v2", "strong-weak"])
def test_the_labeled_images_are_augmented_as_in_the_supervised_run(method):
    assert chosen(method=method).augment == chosen(method="supervised").augment


def test_the_fcos_baselines_lack_the_second_versions_changes():
    first, second = (to_settings(PRESETS[f"unbiased-teacher{v}-fcos"](), "test") for v in ("", "-v2"))
    assert (first.pseudo.select_by, first.fcos.assignment) == ("box-score", "center")
    assert (second.pseudo.select_by, second.fcos.assignment) == ("class-score", "standard")


def test_a_box_between_two_rows_of_locations_is_learnt(tiny):
    def positives(**own):
        detector = create_detector(chosen(method="supervised", **tiny, **own), ["a"], None)
        return detector.match(detector(IMAGE), one_box(2, 21, 62, 23)).boxes.present.sum()

    assert positives(fcos={"assignment": "standard"}) == 0 < positives()


@pytest.mark.parametrize(("unit", "best"), [(0.1, 1), (0.4, 0.5)])
def test_an_edge_that_is_a_fifth_off_saturates_only_the_published_uncertainty(tiny, unit, best):
    own = {"detector": "faster-rcnn", "faster_rcnn": {"uncertainty_unit": unit, "hidden": 8}}
    detector = create_detector(to_settings(tiny | own, "test"), ["a"], None)
    matches = detector.match(detector(IMAGE), one_box(8, 8, 50, 50))
    (head,), target = matches.heads, detector.edges(matches).target

    def loss(uncertainty):
        outputs = replace(head.outputs, deltas=target + 2, uncertainty=torch.full_like(target, uncertainty))
        return detector.losses(replace(matches, heads=[replace(head, outputs=outputs)]))["box/npll"].total

    assert min((0.25, 0.4, 0.5, 0.6, 1), key=loss) == best


def test_yolo9000_counts_each_of_its_64_images_alike(monkeypatch):
    def one_for_each_of(count):
        return Loss(torch.tensor(float(count)), torch.tensor(count))

    monkeypatch.setattr("fewbox.methods.supervised.tag_losses", lambda _: {"class/tag": one_for_each_of(51)})
    step = SimpleNamespace(settings=to_settings(PRESETS["yolo9000"](), "test"), views={"tagged": None})
    losses = with_tags(step, {"box": one_for_each_of(13)})
    assert [64 * loss.total / loss.count for loss in losses.values()] == pytest.approx([13, 51])
    assert step.settings.tag_weight == step.settings.yolov2.class_scale


@pytest.fixture
def without_report(monkeypatch):
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)


@pytest.mark.usefixtures("without_report")
def test_stac_labels_by_the_score_that_is_asked_for(shapes, tiny, tmp_path, monkeypatch):
    best, label = [], Run.label

    def watched(run, name, teacher, samples, *rest):
        best.append(teacher.predict(samples[0].path, 0).scores.max())
        return label(run, name, teacher, samples, *rest)

    monkeypatch.setattr(Run, "label", watched)
    for name in ("class-score", "box-score"):
        fewbox.train(
            labeled=shapes, out=tmp_path / name, method="stac", steps=2, pseudo={"select_by": name}, **tiny
        )
    assert best[1] == pytest.approx((best[0] * 0.5) ** 0.5, rel=0.25)  # centerness starts near a half


@pytest.mark.usefixtures("without_report")
def test_a_classifier_can_be_trained_at_one_size(shapes, tmp_path):
    for number in range(6):
        (folder := tmp_path / "classes" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / f"000{number}.jpg", folder)
    (config := tmp_path / "config.yaml").write_text("network: {weights: random}")
    own = {"backbone": "test_resnet", "image_size": 32, "steps": 2, "batch": 2, "config": config}
    run = fewbox.pretrain(tmp_path / "classes", out=tmp_path / "run", high_resolution=0, **own)
    assert [(stage["name"], stage["steps"]) for stage in run.metrics["stages"]] == [("low resolution", 2)]
    assert fewbox.load(run).settings.image_size == 32
