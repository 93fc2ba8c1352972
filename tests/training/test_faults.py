"""No run is lost: stops, kills, full disks, bad numbers and bad input."""

import errno
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from training.test_runs import TWO_STAGE, same_weights

import fewbox
from fewbox.cli import main
from fewbox.core import system_memory
from fewbox.core.errors import Interrupted
from fewbox.core.hardware import Hardware
from fewbox.datasets.training_data import TrainingData
from fewbox.models.fcos import Fcos
from fewbox.recipes import trial
from fewbox.recipes.table import METHODS
from fewbox.runs.folder import RunFolder
from fewbox.runs.run import Run
from fewbox.training import memory
from fewbox.training.trainer import Trainer


class Crash(BaseException):
    """Stands for SIGKILL: nothing gets to save."""


def at_call(monkeypatch, owner, name, number, action):
    """Do something just before a function's call of that number, from 1."""
    original, calls = getattr(owner, name), iter(range(1, 10**9))

    def wrapped(*arguments, **keywords):
        if next(calls) == number:
            action()
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, wrapped)


def crash():
    raise Crash


def recipe(tiny, method):
    """Thresholds so low that even this teacher gives pseudo-labels."""
    own = TWO_STAGE | {"pseudo": {"threshold": 0.06}} if method in ("strong-weak", "soft-teacher") else {}
    return tiny | own | {"method": method, "steps": 9, "checkpoint_every": 2}


@pytest.fixture
def eager_teacher(monkeypatch):
    monkeypatch.setattr("fewbox.models.fcos_head.CLASS_PRIOR", 0.4)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "pretrain"])
def test_resume_is_exact_for_every_method(shapes, tiny, tmp_path, monkeypatch, eager_teacher, method):
    fewbox.train(labeled=shapes, out=tmp_path / "whole", **recipe(tiny, method))
    for number in (2, 8):  # the first crash is before any step was saved; the second is in a later stage
        with monkeypatch.context() as patch, pytest.raises(Crash):
            at_call(patch, Trainer, "step", number, crash)
            fewbox.train(
                **{"resume": tmp_path / "cut"}
                if number > 2
                else {"labeled": shapes, "out": tmp_path / "cut"} | recipe(tiny, method)
            )
    assert fewbox.train(resume=tmp_path / "cut").metrics["steps"] == 9
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


@pytest.mark.parametrize("backbone", ["test_convnext", "test_vit"])
def test_resume_is_exact_from_a_labelling_pass_or_a_write(
    shapes, tiny, tmp_path, monkeypatch, eager_teacher, backbone
):
    settings = recipe(tiny, "auto") | {"backbone": backbone, "labeled": shapes}
    monkeypatch.setattr(TrainingData, "has_unboxed_classes", lambda _: True)  # so both rounds run
    assert fewbox.train(out=tmp_path / "whole", **settings).metrics["pseudo_boxes_per_image"] > 0
    # Each count is from the start of that attempt, so the run dies in five places on its way.
    places = [
        (Path, "replace", 2),
        (Path, "replace", 4),
        (Run, "label", 1),
        (Path, "replace", 4),
        (Run, "fit", 3),
    ]
    for attempt, place in enumerate(places):
        with monkeypatch.context() as patch, pytest.raises(Crash):
            at_call(patch, *place, crash)
            fewbox.train(**{"resume": tmp_path / "cut"} if attempt else {"out": tmp_path / "cut"} | settings)
    fewbox.train(resume=tmp_path / "cut")
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_signal_leaves_a_model_a_report_and_the_way_on(shapes, tiny, tmp_path, monkeypatch):
    settings, run = tiny | {"labeled": shapes, "steps": 8}, tmp_path / "my run"
    fewbox.train(out=tmp_path / "whole", **settings)
    for number, steps, given in (
        (signal.SIGINT, 2, {"out": run} | settings),
        (signal.SIGTERM, 4, {"resume": run}),
    ):
        with (
            monkeypatch.context() as patch,
            pytest.raises(Interrupted, match=r"fewbox train --resume ['\"].*my run['\"]"),
        ):
            at_call(patch, Trainer, "step", 2, partial(signal.raise_signal, number))
            fewbox.train(**given)
        assert json.loads((run / "metrics.json").read_text())["steps"] == steps
        assert fewbox.load(run).classes == ("bolt", "nut", "washer")
        assert "interrupted" in (run / "report.html").read_text("utf-8")
    fewbox.train(resume=run)
    assert same_weights(tmp_path / "whole", run)


def test_sigkill_leaves_no_process_and_no_lock(shapes, tiny, tmp_path):
    tiny["fcos"] = {"regions": 0}  # the other process would give the RoI head its full width
    (tmp_path / "tiny.yaml").write_text(
        yaml.safe_dump(tiny | {"labeled": str(shapes), "steps": 20, "checkpoint_every": 1})
    )
    command = [
        sys.executable,
        "-m",
        "fewbox",
        "train",
        "--config",
        tmp_path / "tiny.yaml",
        "--out",
        tmp_path / "cut",
    ]
    with subprocess.Popen(command) as process:
        while not (tmp_path / "cut" / "model.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        launchers = sys.platform == "win32"  # there a virtual environment's python starts the real one
        assert len(psutil.Process(process.pid).children(recursive=True)) <= launchers
        with pytest.raises(fewbox.InputError, match="Another run is writing"):
            fewbox.train(resume=tmp_path / "cut")
        process.kill()
    assert process.returncode == (1 if sys.platform == "win32" else -signal.SIGKILL)
    fewbox.train(resume=tmp_path / "cut")
    fewbox.train(config=tmp_path / "tiny.yaml", out=tmp_path / "whole")
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_timed_run_resumes_with_the_time_that_it_had_left(shapes, tiny, tmp_path, monkeypatch):
    clock, step = [0.0], Trainer.step
    monkeypatch.setattr(
        time, "monotonic", lambda: clock[0]
    )  # each step takes ten seconds, and nothing else any

    def slow_step(*arguments):
        clock[0] += 10
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", slow_step)
    monkeypatch.setattr("fewbox.recipes.speed.seconds_per_step", lambda *_: 10)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        at_call(patch, Trainer, "step", 7, crash)
        fewbox.train(
            labeled=shapes, out=tmp_path, method="supervised", time="104s", checkpoint_every=1, **tiny
        )
    clock[0] += 1e6
    metrics = fewbox.train(resume=tmp_path).metrics
    assert (metrics["steps"], metrics["seconds"]) == (10, 100)


def test_resume_says_what_changed(shapes, tiny, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    fewbox.train(labeled=data, out=tmp_path / "run", steps=3, **tiny)
    coco = json.loads((data / "labels.json").read_text())
    coco["annotations"][0]["bbox"][2] += 1
    (data / "labels.json").write_text(json.dumps(coco))
    (data / "0039.jpg").unlink()
    with pytest.raises(
        fewbox.InputError, match=r"(?s)labeled images: 1 changed.*0000.jpg.*1 removed.*0039.jpg"
    ):
        fewbox.train(resume=tmp_path / "run")


def test_a_full_disk_leaves_the_last_checkpoint_good(shapes, tiny, tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    settings = recipe(tiny, "supervised")
    with (
        monkeypatch.context() as patch,
        pytest.raises(fewbox.InputError, match=r"safetensors: No space left"),
    ):
        at_call(patch, os, "fsync", 8, full)
        fewbox.train(labeled=shapes, out=tmp_path / "cut", **settings)
    assert not list((tmp_path / "cut").glob("*.partial"))
    fewbox.train(resume=tmp_path / "cut")
    fewbox.train(labeled=shapes, out=tmp_path / "whole", **settings)
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


def poison(monkeypatch, steps):
    """Make the box loss NaN at some steps, counted from 0."""
    original, calls = Fcos.box_losses, iter(range(10**9))

    def losses(self, matches):
        found = original(self, matches)
        return (
            found | {"box": replace(found["box"], total=found["box"].total * torch.nan)}
            if next(calls) in steps
            else found
        )

    monkeypatch.setattr(Fcos, "box_losses", losses)


def test_a_non_finite_step_changes_nothing_and_many_stop_the_run(shapes, tiny, tmp_path, monkeypatch):
    settings = tiny | {"labeled": shapes, "method": "supervised", "steps": 100}
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_call(patch, Trainer, "step", 3, lambda: signal.raise_signal(signal.SIGINT))
        fewbox.train(out=tmp_path / "good", **settings)
    poison(monkeypatch, range(3, 100))
    with pytest.raises(fewbox.InputError, match=r"step 28.*non-finite.*last good model"):
        fewbox.train(out=tmp_path / "bad", **settings)
    good, bad = (load_file(RunFolder(tmp_path / name).checkpoint) for name in ("good", "bad"))
    assert any(name.startswith("optimizer/") for name in good)
    assert all(torch.equal(good[name], bad[name]) for name in good)
    assert same_weights(tmp_path / "good", tmp_path / "bad")


def test_a_batch_that_does_not_fit_is_accumulated_in_parts(shapes, tiny, tmp_path, monkeypatch):
    del tiny["parts"]
    monkeypatch.setattr(memory, "allowed_bytes", lambda: float("inf"))
    monkeypatch.setattr(memory, "heaviest_image_bytes", lambda *_: 3 * 2**30)
    monkeypatch.setattr(memory, "free_memory", lambda _: 8 * 2**30)
    run = fewbox.train(
        labeled=shapes, out=tmp_path / "run", method="supervised", steps=2, **tiny | {"batch": 8}
    )
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["parts"] == 4
    assert run.metrics["student_images_per_step"] == 8
    monkeypatch.setattr(memory, "free_memory", lambda _: 2 * 2**30)
    with pytest.raises(fewbox.InputError, match="Lower --image-size"):
        fewbox.train(labeled=shapes, out=tmp_path / "other", steps=3, **tiny)


def test_corrupt_and_vanished_images_are_named_and_skipped(shapes, tiny, tmp_path, monkeypatch):
    data = shutil.copytree(shapes, tmp_path / "data")
    for name in ("0001.jpg", "0030.jpg"):
        (data / name).write_bytes((data / name).read_bytes()[:700])
    at_call(monkeypatch, Trainer, "step", 1, (data / "0031.jpg").unlink)
    run = fewbox.train(labeled=data, out=tmp_path / "run", method="unbiased-teacher-v2", steps=30, **tiny)
    assert {Path(path).name for path in run.metrics["unreadable"]} >= {"0030.jpg", "0031.jpg"}


def test_weights_that_cannot_be_had_stop_the_run(shapes, tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise ConnectionError("no route to the hub")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", unreachable)
    with pytest.raises(fewbox.InputError, match=r"(?s)no route.*--network\.weights FILE"):
        fewbox.train(labeled=shapes, out=tmp_path / "run", steps=3)
    assert not (tmp_path / "run").exists()


def test_backbone_weights_come_from_a_local_file(shapes, tiny, tmp_path):
    import timm

    source = timm.create_model("test_convnext").state_dict()
    save_file(source, tmp_path / "local.safetensors")
    own = {"backbone": "test_convnext", "network": {"weights": str(tmp_path / "local.safetensors")}}
    fewbox.train(labeled=shapes, out=tmp_path / "run", steps=3, **tiny | own)
    assert torch.equal(
        load_file(tmp_path / "run" / "model.safetensors")["backbone.body.stem_0.weight"],
        source["stem.0.weight"],
    )


BAD_CONFIGS = {
    "bach: 4": "no setting bach. Did you mean batch?",
    "optimizer: {lr: -1}": "optimizer.lr",
    "optimizer: {lr: .nan}": "optimizer.lr",
    "time: soon": "90s, 15m",
    "time: 1m\nsteps: 5": "one budget",
    "method: magic": "Choose from: auto",
    "detector: yolov2\nmethod: unbiased-teacher-v2": "It works with: fcos, faster-rcnn",
    "unlabeled: nowhere": "nowhere",
    "unlabeled: none\nmethod: stac": "needs unlabeled images",
    "init: labels.json": "labels.json",
    "pseudo: {burn_in: 0.2}": "--method auto does not read --pseudo.burn-in",
    "yolov2: {stride: 8}": "--detector fcos does not read --yolov2.stride",
    "device: abacus": "abacus",
    "fcos: {strides: [8, 24]}": "strides",
    "format: 99": "config format 99",
    "": "holds no settings",
    "batch: [": "cannot be read as YAML",
    "a: " + "[" * 100_000: "levels deep",
    "a: &a [1]\nb: [*a, *a]": "must be written out",
}


@pytest.mark.parametrize(("text", "message"), BAD_CONFIGS.items(), ids=range(len(BAD_CONFIGS)))
def test_a_mistake_gets_status_2_and_leaves_nothing(shapes, tmp_path, capsys, monkeypatch, text, message):
    monkeypatch.setattr("timm.create_model", lambda *_, **__: pytest.fail("weights were loaded"))
    (tmp_path / "bad.yaml").write_text(text)
    flags = ["--labeled", shapes, "--config", tmp_path / "bad.yaml", "--out", tmp_path / "run"]
    assert main(["train", *map(str, flags)]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_folder_that_cannot_be_made_is_named(shapes, tiny, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fewbox.InputError, match=r"Cannot write to .*run"):
        fewbox.train(labeled=shapes, out=tmp_path / "file" / "run", steps=3, **tiny)


def test_gradients_of_repeated_indices_do_not_depend_on_threads():
    values, index, upstream = (
        torch.zeros(4, 64, requires_grad=True),
        torch.arange(20_000) % 4,
        torch.randn(20_000, 64),
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    with Hardware.choose("cpu").repeatable():
        first, *others = (torch.autograd.grad(values[index], values, upstream)[0] for _ in range(5))
    torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)
    assert torch.get_deterministic_debug_mode() == 0


def test_a_run_that_is_killed_in_its_trial_or_after_it_repeats_no_step(
    shapes, two_backbones, tmp_path, monkeypatch
):
    monkeypatch.setattr(trial, "SHARE", 0.22)
    monkeypatch.setattr(
        "fewbox.runs.run.Run.score", lambda _, name, __: {"AP": 0.4 if "vit" in name else 0.3}
    )
    settings = two_backbones | {"labeled": shapes, "steps": 12, "checkpoint_every": 1}
    assert fewbox.train(out=tmp_path / "whole", **settings).metrics["steps"] == 12
    # It dies in steps 2 and 5, which are the candidates', and in 7, when config.yaml names the winner.
    again = {"resume": tmp_path / "cut"}
    for call, given in (2, {"out": tmp_path / "cut"} | settings), (4, again), (3, again):
        with monkeypatch.context() as patch, pytest.raises(Crash):
            at_call(patch, Trainer, "step", call, crash)
            fewbox.train(**given)
    assert yaml.safe_load((tmp_path / "cut" / "config.yaml").read_text())["backbone"] == "test_vit"
    at_call(monkeypatch, Trainer, "step", 12 - 6 + 1, crash)
    assert "second round" in [each["name"] for each in fewbox.train(**again).metrics["stages"]]
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


def test_a_stopped_run_in_fp16_resumes_exactly(shapes, tiny, tmp_path, monkeypatch):
    settings = tiny | {"labeled": shapes, "steps": 6, "precision": "fp16", "method": "supervised"}
    fewbox.train(out=tmp_path / "whole", **settings)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_call(patch, Trainer, "step", 3, lambda: signal.raise_signal(signal.SIGINT))
        fewbox.train(out=tmp_path / "cut", **settings)
    fewbox.train(resume=tmp_path / "cut")
    assert same_weights(tmp_path / "whole", tmp_path / "cut")


def test_the_api_leaves_the_callers_process_as_it_was(shapes, tiny, tmp_path, monkeypatch):
    def state():
        generators = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()
        return generators, dict(os.environ), (torch.full((2**17,), 1e-39) * 2).min().item()

    del tiny["parts"]
    monkeypatch.setattr(system_memory, "GLIBC", libc := Mock())
    fewbox.train(labeled=shapes, out=tmp_path / "warm", steps=1, **tiny)  # torch sets variables as it imports
    torch.manual_seed(5)
    before = state()
    fewbox.train(labeled=shapes, out=tmp_path / "run", steps=3, augment={"scale": (0.5, 1)}, **tiny)
    fewbox.load(tmp_path / "run").predict(shapes / "0000.jpg")
    assert state() == before and before[2] > 0 and not libc.mallopt.called
