"""Every recipe and command off the CPU, on the pretend device."""

import math
import shutil

import numpy as np
import pytest
import torch
from pretend_device import DeviceFault, pretend_device
from safetensors.torch import load_file

import fewbox
from fewbox.loading.reader import ImageReader
from fewbox.recipes.table import METHODS
from fewbox.runs.signals import StopRequest

RCNN = {"detector": "faster-rcnn", "faster_rcnn": {"hidden": 32, "proposals": 32, "regions": 16}}
VIT = {"backbone": "test_vit", "network": {"weights": "random", "width": 16, "frozen_stride": 32}}
RECIPES = {
    "auto": {"steps": 6, "tagged": True, "fcos": {"regions": 8}, "pseudo": {"mask": 0.3, "mixup": 0.5}},
    "auto on cached features": VIT | {"steps": 4, "precision": "bf16", "augment": {"cached_poses": 2}},
    "supervised": {"detector": "yolov2", "tagged": True, "tree": True, "yolov2": {"norm": "batch"}},
    "unbiased-teacher-v2": {"precision": "fp16"},
    "unbiased-teacher-v2 on regions": RCNN | {"optimizer": {"name": "sgd"}},
    "strong-weak": RCNN | {"tagged": True},
    "unbiased-teacher": {"backbone": "test_resnet", "parts": 2},
    "stac": {},
    "csd": {"tree": True},
    "soft-teacher": RCNN,
}


class ForgetfulBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, tensor: tensor.clone())
    backward = staticmethod(lambda _, gradient: gradient * torch.ones(2))


@pytest.fixture
def device(monkeypatch, slim):
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)
    monkeypatch.setattr("fewbox.models.fcos_head.CLASS_PRIOR", 0.4)  # so a new teacher gives pseudo-labels
    with pretend_device() as name:
        yield name


@pytest.fixture(scope="module")
def extras(shapes, tmp_path_factory):
    """The files that a recipe's `"tagged": True` and `"tree": True` stand for."""
    folder = tmp_path_factory.mktemp("extras")
    for number in range(30, 40):
        (home := folder / "tagged" / ("nut", "bolt")[number % 2]).mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes / f"00{number}.jpg", home)
    fewbox.tree(["bolt", "nut", "washer"], out=folder / "parts.tree")
    return {"tagged": folder / "tagged", "tree": folder / "parts.tree"}


@pytest.mark.parametrize(
    "fault",
    [
        lambda there: there + torch.ones(2),
        lambda there: torch.stack([there.sum(), torch.tensor(1.0)]),
        lambda there: torch.zeros(()).add_(there.sum()),
        lambda there: torch.ones(2)[there.long()],
        lambda there: torch.nn.Linear(2, 2)(there),
        lambda there: torch.nn.Linear(2, 2).to(there.device)(there.cpu()),
        lambda there: there[:1].numpy(),
        lambda there: np.sum(np.asarray(there)),
        lambda there: there.double(),
        lambda there: torch.from_numpy(np.ones(2)).to(there.device),
        lambda there: torch.rand(2, device=there.device, generator=torch.Generator()),
        lambda there: torch.nn.BatchNorm2d(2).to(there.device)(
            there.repeat(1, 3, 3, 1).permute(0, 3, 1, 2).requires_grad_()
        ),
        lambda there: ForgetfulBackward.apply(there.requires_grad_()).sum().backward(),
    ],
)
def test_the_pretend_device_refuses_what_a_real_one_does(fault):
    with pytest.raises(DeviceFault), pretend_device() as device:
        fault(torch.ones(2, device=device))
    fault(torch.ones(2))


def test_a_fault_planted_in_a_run_is_caught(device, shapes, tiny, tmp_path, monkeypatch):
    to_floats = ImageReader.to_floats
    monkeypatch.setattr(
        ImageReader, "to_floats", lambda own, images: to_floats(own, images.to(torch.device("cpu")))
    )
    with pytest.raises(DeviceFault, match="mixes"):
        fewbox.train(labeled=shapes, out=tmp_path, steps=1, **tiny | {"device": device})


def test_no_method_is_left_out():
    assert {name.split()[0] for name in RECIPES} | {"pretrain"} == METHODS.keys()


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_trains_and_its_model_finds_what_it_does_on_the_cpu(
    name, device, shapes, extras, tiny, tmp_path
):
    own = RECIPES[name] | {key: path for key, path in extras.items() if key in RECIPES[name]}
    settings = tiny | {"method": name.split()[0], "steps": 3, "device": device} | own
    metrics = fewbox.train(labeled=shapes, out=tmp_path, **settings).metrics
    assert metrics["stopped"] is None and math.isfinite(metrics["history"][-1]["values"]["loss"])

    here, there = (
        fewbox.load(tmp_path, device=each, precision="fp32").predict(
            shapes / "0000.jpg", threshold=0, descend="tree" in own
        )
        for each in ("cpu", device)
    )
    assert len(here)
    np.testing.assert_allclose(there.scores, here.scores, atol=1e-4)


def test_pretraining(device, extras, tmp_path):
    (tmp_path / "random.yaml").write_text("network: {weights: random}")
    own = {"backbone": "test_resnet", "image_size": 32, "batch": 2, "config": tmp_path / "random.yaml"}
    run = fewbox.pretrain(extras["tagged"], out=tmp_path / "run", steps=3, device=device, **own)
    assert run.metrics["steps"] == 3


def test_a_stopped_run_resumes_and_its_model_serves_every_command(
    device, shapes, tiny, tmp_path, monkeypatch
):
    settings = tiny | {"method": "unbiased-teacher-v2", "steps": 3, "device": device}
    run, answers = tmp_path / "run", iter([False, True])
    with monkeypatch.context() as patch:
        patch.setattr(StopRequest, "agreed", lambda _: next(answers, False))
        with pytest.raises(KeyboardInterrupt):
            fewbox.train(labeled=shapes, out=run, **settings)
    assert fewbox.train(resume=run).metrics["steps"] == 3
    assert all(each.isfinite().all() for each in load_file(run / "model.safetensors").values())

    image, own = shapes / "0000.jpg", {"device": device}
    written = fewbox.predict(run, image, out=tmp_path / "found.json", threshold=0, tile_size=64, **own)
    assert len(written.dataset.samples[0].boxes)
    assert len(fewbox.suggest(run, shapes, count=2, out=tmp_path / "next.json", **own).dataset.samples) == 2
    assert 0 <= fewbox.evaluate(shapes, model=run, **own).AP <= 1
    model = fewbox.load(run, **own)
    assert len(fewbox.Ensemble([fewbox.TTA(model), model]).predict(image, threshold=0))

    def trace(module, example, **_):
        """Devices matter only while the module runs. The rest takes long, and has its own tests."""
        raise EOFError(f"{len(module(*example))} outputs")

    monkeypatch.setattr(torch.onnx, "export", trace)
    with pytest.raises(EOFError, match="3 outputs"):
        fewbox.export(run, out=tmp_path / "model.onnx")
