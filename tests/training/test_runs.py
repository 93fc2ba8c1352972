"""Whole runs, at a tiny size."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

import fewbox
from fewbox.cli import main
from fewbox.data.dataset import Kind, Sample
from fewbox.data.read import read_dataset
from fewbox.data.stores import Encoder, FeatureStore
from fewbox.hardware import Hardware
from fewbox.inference.model import Model, build_detector
from fewbox.methods.base import Labelling
from fewbox.methods.pseudo_boxes import most_boxes
from fewbox.stored import read_facts, to_settings
from fewbox.training.assembly import encoder_of
from fewbox.training.choices import cached_poses, choose, choose_image_size
from fewbox.training.config import read_config
from fewbox.training.contest import predict_on
from fewbox.training.inputs import Inputs, Origin
from fewbox.training.labelling import label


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
    settings = tiny | {"image_size": 96, "batch": 4, "unlabeled_batch": 2, "backbone": "resnet18.a1_in1k"}
    run = fewbox.train(labeled=shapes, out=tmp_path, steps=150, **settings | {"network": {"width": 32}})
    assert run.metrics["images"] == {"labeled": 17, "held_out": 3, "unlabeled": 20, "tagged": 0}
    assert [stage["name"] for stage in run.metrics["stages"]][:2] == ["labels alone", "first round"]
    assert run.metrics["kept"] == ("all images" if run.metrics["gain"]["AP"] >= 0 else "labels alone")
    assert max(point["values"].get("pseudo_boxes", 0) for point in run.metrics["history"]) > 0
    assert fewbox.evaluate(shapes, model=tmp_path).AP50 > 0.4
    assert fewbox.load(tmp_path).threshold == run.metrics["threshold"]
    assert json.loads((tmp_path / "metrics.json").read_text())["steps"] == 150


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
    assert [stage["name"] for stage in run.metrics["stages"]] == ["labels alone", "all labels"]
    (tmp_path / "plain.txt").touch()
    assert len({file.stat().st_mode for file in tmp_path.glob("[!.]*")}) == 1  # as readable as any other file


def test_a_frozen_vit_trains_on_the_features_that_it_later_predicts_from(shapes, tiny, tmp_path):
    network = {"weights": "random", "score_floor": 0}
    fewbox.train(labeled=shapes, out=tmp_path, steps=6, **tiny | {"backbone": "test_vit", "network": network})
    settings = to_settings(read_config(tmp_path / "config.yaml"), "test")
    assert settings.augment.cached_poses > 0
    model, path = fewbox.load(tmp_path, precision="fp32"), str(shapes / "0000.jpg")
    store = FeatureStore(settings, None, encoder_of(model.detector, model.hardware))
    (cached,), direct = (
        label(model, store, [Sample(path, Kind.UNLABELED)], Labelling(0)),
        model.predict(path, 0),
    )
    assert cached.scores[:5] == pytest.approx(direct.scores[:5], rel=0.01)


@pytest.mark.parametrize("detector", ["fcos", "faster-rcnn", "yolov2"])
def test_tags_and_unlabeled_images_join_one_run(shapes, tiny, tmp_path, detector):
    tags = tmp_path / "tags.csv"
    tags.write_text("image,tag\n" + "".join(f"{shapes}/00{number}.jpg,screw\n" for number in range(20, 30)))
    run = fewbox.train(labeled=shapes, tagged=tags, detector=detector, out=tmp_path / "run", steps=6, **tiny)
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
    assert run.metrics["top1"] <= run.metrics["top5"] == 1  # there are only three classes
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
    model = Model(build_detector(settings, ["dog", "terrier"], None), settings, Hardware.choose("cpu"))
    declared = (None, frozenset({0}), frozenset({1}))
    samples = [Sample(f"{shapes}/000{at}.jpg", Kind.EMPTY, declared=own) for at, own in enumerate(declared)]
    assert [set(found.labels) for found in predict_on(model, samples)[1]] == [{0, 1}, {0}, {1}]


@pytest.mark.parametrize(("detector", "looks"), [("fcos", "regions"), ("faster-rcnn", "proposals")])
def test_a_model_for_crowds_looks_at_more_boxes_than_they_hold(detector, looks):
    boxes, flags = np.array([[0, 0, 20, 20]] * 350), np.zeros(350, bool)
    sample = Sample("a.jpg", Kind.BOXED, 640, 480, boxes, np.zeros(350, int), flags, flags)
    inputs = Inputs(("cell",), [sample], [], False, [], [], None, None, Origin())
    settings = choose({"detector": detector}, "test_convnext", inputs, Hardware.choose("cpu"))
    assert getattr(getattr(settings, detector.replace("-", "_")), looks) == 1750
    assert (settings.network.max_detections, most_boxes(settings)) == (1050, 350)


def test_a_rare_class_of_small_boxes_decides_the_image_size():
    boxes, labels = np.array([[0, 0, 200, 200]] * 60 + [[0, 0, 40, 40]] * 5), np.array([0] * 60 + [1] * 5)
    sample = Sample("a.jpg", Kind.BOXED, 640, 480, boxes, labels, np.zeros(65, bool), np.zeros(65, bool))
    inputs = Inputs(("cell", "platelet"), [sample], [], False, [], [], None, None, Origin())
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
    for module in ("training.choices", "data.stores"):
        monkeypatch.setattr(f"fewbox.{module}.FEATURE_CACHE_BYTES", 3000 * 2**20)
    labeled = [Sample("a.jpg", Kind.BOXED, 640, height)] * images
    poses = cached_poses(Inputs(("a",), labeled, [], False, [], [], None, None, Origin()), 9, 384, channels)
    assert poses == expected  # 3,000 MiB hold 2,844 poses of 1.25 × 24 × 24 cells of 1,536 bytes
    settings = to_settings({"augment": {"cached_poses": poses}}, "test")
    assert FeatureStore(settings, None, Encoder(None, 16, channels)).capacity(labeled) > 1
