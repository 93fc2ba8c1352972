"""Store what this version writes as tests/stored/format-N.tar.xz. Run it once, when a format is raised.

The archive has a run that was stopped halfway, a model of each kind, a tree, and what each model finds.
Backbone weights repeat with a short period, so that they compress to almost nothing.
"""

import json
import signal
import sys
import tarfile
import tempfile
from contextlib import suppress
from itertools import count
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

import fewbox
from fewbox.datasets.synthetic import write_scenes
from fewbox.training.trainer import Trainer


def settings(folder, backbone="test_convnext"):
    weights = timm.create_model(backbone).state_dict()
    for tensor in weights.values():
        if tensor.ndim > 1:
            tensor.copy_((torch.arange(tensor.numel()) % 61).square().sin().view(tensor.shape) / 10)
    save_file(weights, folder / "backbone.safetensors")
    network = {
        "weights": str(folder / "backbone.safetensors"),
        "frozen_stride": 32,
        "width": 8,
        "score_floor": 0,
    }
    small = {"image_size": 64, "batch": 2, "device": "cpu", "precision": "fp32"}
    return small | {"labeled": folder / "data", "backbone": backbone, "network": network}


def main(folder):
    write_scenes(folder / "data", count=10, labeled=8, size=64, seed=0)
    fewbox.tree(["bolt", "nut", "washer"], out=folder / "parts.tree")
    models = {
        "fcos-vit": {"backbone": "test_vit"},
        "faster-rcnn": {"detector": "faster-rcnn", "faster_rcnn": {"hidden": 8}},
        "yolov2-tree": {"detector": "yolov2", "tree": folder / "parts.tree"},
    }
    expected = {}
    for name, own in models.items():
        with tempfile.TemporaryDirectory() as run:
            fewbox.train(out=run, steps=3, **settings(folder, own.get("backbone", "test_convnext")) | own)
            (folder / f"{name}.safetensors").write_bytes(Path(run, "model.safetensors").read_bytes())

    step, calls = Trainer.step, count()

    def stopping_step(self, *arguments):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return step(self, *arguments)

    Trainer.step = stopping_step
    with suppress(KeyboardInterrupt):
        fewbox.train(out=folder / "run", steps=8, fcos={"regions": 0}, **settings(folder))
    for name in [*(f"{name}.safetensors" for name in models), "run"]:
        found = fewbox.load(folder / name, precision="fp32").predict(folder / "data" / "0000.jpg", 0)[:3]
        expected[name] = {
            "boxes": found.boxes.tolist(),
            "scores": found.scores.tolist(),
            "names": found.names,
        }
    (folder / "expected.json").write_text(json.dumps(expected))

    for name in ("backbone.safetensors", "run/report.html", ".parts.tree.fewbox"):
        (folder / name).unlink()
    for file in (folder / "run" / "config.yaml", folder / "run" / "images.json"):
        file.write_text(file.read_text().replace(str(folder), "/STORED"))
    with tarfile.open(Path(__file__).with_name(f"format-{sys.argv[1]}.tar.xz"), "x:xz") as archive:
        archive.add(folder, ".")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
