"""Whole runs, at a tiny size."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import fewbox
from fewbox.cli import main
from fewbox.config.layers import Request
from fewbox.config.parsing import to_settings
from fewbox.core.boxes import Transform
from fewbox.core.hardware import Hardware
from fewbox.core.stored import read_facts
from fewbox.datasets.dataset import Kind, Sample
from fewbox.datasets.read import read_dataset
from fewbox.datasets.training_data import Origin, TrainingData
from fewbox.loading.feature_cache import FeatureCache
from fewbox.loading.reader import ImageReader
from fewbox.methods.teacher import most_boxes
from fewbox.models import create_detector
from fewbox.predictors.model import Model
from fewbox.recipes.choices import choose_image_size
from fewbox.recipes.table import METHODS
from fewbox.recipes.trial import settings_with
from fewbox.runs.config_file import read_config

TWO_STAGE = {"detector": "faster-rcnn", "faster_rcnn": {"hidden": 32, "proposals": 32, "regions": 16}}


def auto_settings(samples, backbone, **given):
    """What `auto` chooses for those labeled images."""
    data = TrainingData(("a",), samples, [], False, [], [], None, None, Origin())
    request, hardware = Request({"steps": 3000} | given), Hardware.choose("cpu")
    run = SimpleNamespace(data=data, request=request, hardware=hardware, step=lambda _, compute: compute())
    return settings_with(run, request, METHODS["auto"][1], backbone, {})


def weights(run):
    return load_file(run / "model.safetensors")


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture
def class_folders(shapes, tmp_path):
    """The labeled images again, each in the folder of its first box's class."""
    dataset = read_dataset(shapes)
    for sample in dataset.samples:
        if len(sample.labels):
            folder = tmp_path / "folders" / dataset.classes[sample.labels[0]]
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(sample.path, folder)
    return tmp_path / "folders"


def test_the_default_run_learns_from_one_half_labelled_folder(shapes, tiny, tmp_path):
    settings = tiny | {
        "image_size": 96,
        "batch": 4,
        "unlabeled_batch": 2,
        "backbone": "convnext_atto.d2_in1k",
    }
    run = fewbox.train(labeled=shapes, out=tmp_path, steps=90, **settings | {"network": {"width": 32}})
    assert run.metrics["images"] == {"labeled": 17, "held_out": 3, "unlabeled": 20, "tagged": 0}
    assert [stage["name"] for stage in run.metrics["stages"] if stage["steps"]][:2] == [
        "labels alone",
        "first round",
    ]
    assert run.metrics["kept"] == "all images" or run.metrics["gain"]["AP"] < 0
    assert max(point["values"].get("pseudo_boxes", 0) for point in run.metrics["history"]) > 0
    assert fewbox.evaluate(shapes, model=tmp_path).AP50 > 0.4
    assert fewbox.load(tmp_path).threshold == run.metrics["threshold"]
    assert json.loads((tmp_path / "metrics.json").read_text())["steps"] == 90


def test_a_step_of_the_preset_has_three_student_images_for_each_teacher_image(shapes, tiny, tmp_path):
    run = fewbox.train(labeled=shapes, out=tmp_path, preset="unbiased-teacher-v2-fcos", steps=4, **tiny)
    assert (run.metrics["student_images_per_step"], run.metrics["teacher_images_per_step"]) == (6, 2)
    assert [stage["steps"] for stage in run.metrics["stages"]] == [1, 3]
    assert run.metrics["pseudo_boxes_per_image"] == 0  # a teacher of one step finds nothing over 0.5
    assert all(point["values"].get("loss/pseudo/class", 0) == 0 for point in run.metrics["history"])


def test_the_config_replays_the_run(shapes, tiny, tmp_path):
    fewbox.train(labeled=shapes, out=tmp_path / "first", steps=6, **tiny)
    fewbox.train(config=tmp_path / "first" / "config.yaml", out=tmp_path / "again")
    fewbox.train(config=tmp_path / "first" / "config.yaml", out=tmp_path / "other", seed=1)
    assert same_weights(tmp_path / "first", tmp_path / "again")
    assert not same_weights(tmp_path / "first", tmp_path / "other")


def test_a_flag_beats_a_config_which_beats_a_preset(shapes, tiny, tmp_path):
    config = tmp_path / "mine.yaml"
    config.write_text(yaml.safe_dump(tiny | {"seed": 5, "optimizer": {"lr": 0.002, "clip": 3}}))
    flags = (
        "--preset unbiased-teacher-v2-fcos --steps 2 --seed 0 --optimizer.clip 1 --pseudo.no-edge-set".split()
    )
    assert (
        main(
            [
                "train",
                "--labeled",
                str(shapes),
                "--config",
                str(config),
                "--out",
                str(tmp_path / "run"),
                *flags,
            ]
        )
        == 0
    )
    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert (stored["seed"], stored["unlabeled_batch"], stored["pseudo"]["edge_set"]) == (0, 2, False)
    assert [stored["optimizer"][name] for name in ("name", "lr", "clip")] == ["sgd", 0.002, 1]


def test_the_control_run_uses_no_unlabeled_image(shapes, tiny, tmp_path):
    run = fewbox.train(labeled=shapes, unlabeled="none", out=tmp_path, steps=4, **tiny)
    assert run.metrics["images"]["unlabeled"] == 0
    assert [stage["name"] for stage in run.metrics["stages"]] == ["labels alone", "more labels", "all labels"]
    (tmp_path / "plain.txt").touch()
    assert len({file.stat().st_mode for file in tmp_path.glob("[!.]*")}) == 1  # as readable as any other file


def test_a_frozen_vit_trains_on_the_features_that_it_later_predicts_from(shapes, tiny, tmp_path):
    network = {"weights": "random", "score_floor": 0}
    fewbox.train(labeled=shapes, out=tmp_path, steps=6, **tiny | {"backbone": "test_vit", "network": network})
    settings = to_settings(read_config(tmp_path / "config.yaml")[0], "test")
    assert settings.augment.cached_poses > 0
    model, path = fewbox.load(tmp_path, precision="fp32"), str(shapes / "0000.jpg")
    cache = FeatureCache(ImageReader(model.hardware, None), model.detector.backbone, settings)
    cached, direct = replace(model, reader=cache).predict(path, 0), model.predict(path, 0)
    assert list(cache.cache) == [(path, None, 64, Transform())]
    assert cached.scores[:5] == pytest.approx(direct.scores[:5], rel=0.01)


@pytest.mark.parametrize("detector", ["fcos", "faster-rcnn", "yolov2"])
def test_tags_and_unlabeled_images_join_one_run(shapes, tiny, tmp_path, detector):
    tags = tmp_path / "tags.csv"
    tags.write_text("image,tag\n" + "".join(f"{shapes}/00{number}.jpg,screw\n" for number in range(20, 30)))
    tiny |= TWO_STAGE if detector == "faster-rcnn" else {"detector": detector}
    run = fewbox.train(labeled=shapes, tagged=tags, out=tmp_path / "run", steps=6, **tiny)
    assert run.metrics["images"] == {"labeled": 17, "held_out": 3, "unlabeled": 10, "tagged": 10}
    assert any(point["values"].get("loss/class/tag", 0) > 0 for point in run.metrics["history"])
    assert run.metrics["kept"] == "all images"  # the first model knows no screw, whatever it scores
    assert "screw" in fewbox.load(tmp_path / "run").classes


def test_a_tag_that_the_tree_lacks_is_named_with_its_line(shapes, tiny, tmp_path):
    (tmp_path / "tags.csv").write_text(f"image,tag\n{shapes}/0020.jpg,nut\n{shapes}/0021.jpg,rivet\n")
    fewbox.tree(["bolt", "nut", "washer"], out=tmp_path / "parts.tree.yaml")
    with pytest.raises(fewbox.InputError, match=r"tags\.csv, line 3.*rivet"):
        fewbox.train(
            labeled=shapes,
            tagged=tmp_path / "tags.csv",
            tree=tmp_path / "parts.tree.yaml",
            out=tmp_path / "run",
            **tiny,
        )


def test_a_detector_starts_from_a_pretrained_classifier(shapes, class_folders, tmp_path):
    run = fewbox.pretrain(
        class_folders, out=tmp_path / "first", backbone="darknet19", image_size=32, steps=3, batch=2
    )
    assert [stage["name"] for stage in run.metrics["stages"]] == ["low resolution", "high resolution"]
    settings = {"detector": "yolov2", "method": "supervised", "image_size": 64, "batch": 2, "steps": 1}
    fewbox.train(
        labeled=shapes,
        init=tmp_path / "first",
        out=tmp_path / "second",
        optimizer={"backbone_lr_factor": 0},
        **settings,
    )
    first, second = weights(tmp_path / "first"), weights(tmp_path / "second")
    kernels = [name for name in first if name.startswith("backbone.") and first[name].ndim == 4]
    assert len(kernels) == 18
    assert all(torch.equal(first[name], second[name]) for name in kernels)


def test_init_keeps_known_classes_by_name_and_holds_out_only_new_images(shapes, tiny, tmp_path):
    coco = json.loads((shapes / "labels.json").read_text())
    early = coco | {"images": coco["images"][:12], "categories": coco["categories"][1:]}
    early["annotations"] = [
        each for each in coco["annotations"] if each["image_id"] < 12 and each["category_id"]
    ]
    (tmp_path / "early.json").write_text(json.dumps(early))
    settings = {"method": "supervised", "images": shapes, "no_boxes": "empty"}
    fewbox.train(labeled=tmp_path / "early.json", out=tmp_path / "first", steps=3, **settings, **tiny)
    fewbox.train(
        labeled=shapes,
        init=tmp_path / "first",
        out=tmp_path / "second",
        steps=1,
        batch=2,
        optimizer={"lr": 1e-12},
        **settings,
    )

    first, second = (weights(tmp_path / name)["head.class_output.weight"] for name in ("first", "second"))
    torch.testing.assert_close(second[1:], first)
    before, after = (
        read_facts(tmp_path / name / "model.safetensors", "model")["trained_on"]
        for name in ("first", "second")
    )
    assert (len(before), len(after)) == (10, 17)  # a held-out image that it had seen would make that 18


def test_a_method_gets_the_detector_that_it_needs_also_after_init(shapes, tiny, tmp_path):
    fewbox.train(labeled=shapes, method="soft-teacher", out=tmp_path / "first", steps=2, **tiny)
    fewbox.train(
        labeled=shapes, method="strong-weak", init=tmp_path / "first", out=tmp_path / "next", steps=2, batch=2
    )
    assert [len(fewbox.load(tmp_path / name).detector.heads) for name in ("first", "next")] == [1, 2]


def test_held_out_images_are_asked_only_about_the_classes_that_their_labellers_looked_for(shapes, tiny):
    settings = to_settings(tiny | {"network": {"weights": "random", "score_floor": 0}}, "test")
    model = Model(create_detector(settings, ["dog", "terrier"], None), settings, Hardware.choose("cpu"))
    declared = (None, frozenset({0}), frozenset({1}))
    samples = [Sample(f"{shapes}/000{at}.jpg", Kind.EMPTY, declared=own) for at, own in enumerate(declared)]
    assert [set(found.labels) for found in model.detect(samples)] == [{0, 1}, {0}, {1}]


@pytest.mark.parametrize(("detector", "looks"), [("fcos", "regions"), ("faster-rcnn", "proposals")])
def test_a_model_for_crowds_looks_at_more_boxes_than_they_hold(detector, looks):
    boxes, flags = np.array([[0, 0, 20, 20]] * 350), np.zeros(350, bool)
    sample = Sample("a.jpg", Kind.BOXED, 640, 480, boxes, np.zeros(350, int), flags, flags)
    settings = auto_settings([sample], "test_convnext", detector=detector)
    assert getattr(getattr(settings, detector.replace("-", "_")), looks) == 1750
    assert (settings.network.max_detections, most_boxes(settings)) == (1050, 350)


def test_a_rare_class_of_small_boxes_decides_the_image_size():
    boxes, labels = np.array([[0, 0, 200, 200]] * 60 + [[0, 0, 40, 40]] * 5), np.array([0] * 60 + [1] * 5)
    sample = Sample("a.jpg", Kind.BOXED, 640, 480, boxes, labels, np.zeros(65, bool), np.zeros(65, bool))
    inputs = TrainingData(("cell", "platelet"), [sample], [], False, [], [], None, None, Origin())
    assert [choose_image_size(inputs, work, frozen=False) for work in (1, 32, 1000)] == [320, 640, 640]


def test_a_run_trains_where_the_caller_has_turned_gradients_off(shapes, tiny, tmp_path):
    fewbox.train(labeled=shapes, out=tmp_path / "on", steps=4, **tiny)
    with torch.no_grad():
        fewbox.train(labeled=shapes, out=tmp_path / "off", steps=4, **tiny)
    assert same_weights(tmp_path / "on", tmp_path / "off")


@pytest.mark.parametrize(
    ("images", "height", "channels", "expected"),
    [(200, 640, 1536, 8), (600, 640, 1536, 4), (600, 360, 1536, 8), (600, 640, 3072, 2)],
)
def test_the_poses_fit_in_the_cache_however_large_the_budget(images, height, channels, expected, monkeypatch):
    monkeypatch.setattr("fewbox.loading.feature_cache.FEATURE_CACHE_BYTES", 3000 * 2**20)
    monkeypatch.setattr("fewbox.recipes.trial.plain_channels", lambda _: channels)
    flags = np.zeros(1, bool)
    labeled = [
        Sample("a.jpg", Kind.BOXED, 640, height, np.array([[0, 0, 9, 9]]), flags + 0, flags, flags)
    ] * images
    settings = auto_settings(labeled, "test_vit", steps=27_000, image_size=384)
    assert (
        settings.augment.cached_poses == expected
    )  # 3,000 MiB hold 2,842 views of 1.25 × 24 × 24 × 1,537 bytes


@pytest.mark.parametrize(
    ("sides", "given", "expected"),
    [
        ([20], {}, (896, 128)),  # 20 px of 640 come to 28
        ([5], {}, (960, 128)),  # no more than half as large again
        ([20, 200], {}, (832, 256)),  # the largest class must fit a crop
        ([20, 400], {}, (512, 0)),
        ([20], {"image_size": 320}, (320, 128)),
        ([20], {"image_size": 288}, (288, 96)),
        ([20], {"augment": {"crop": 0}}, (512, 0)),
    ],
)
def test_small_objects_are_learnt_from_crops_at_the_scale_that_they_need(sides, given, expected):
    boxes, flags = np.array([[0, 0, side, side] for side in sides] * 5), np.zeros(5 * len(sides), bool)
    sample = Sample("a.jpg", Kind.BOXED, 640, 480, boxes, np.arange(len(boxes)) % len(sides), flags, flags)
    settings = auto_settings([sample], "test_convnext", **given)
    assert (settings.image_size, settings.augment.crop) == expected
