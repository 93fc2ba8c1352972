"""A run replaces nothing but an earlier run, and that only once it has something to put in its place."""

import errno
import gc
import os
import shutil
import signal
import weakref

import pytest
from safetensors.torch import load_file
from training.test_faults import Crash, at_call, crash
from training.test_runs import same_weights

import fewbox
from fewbox.core.errors import Interrupted
from fewbox.datasets.synthetic import write_scenes
from fewbox.runs.run import Run
from fewbox.training.trainer import Trainer


@pytest.fixture
def quick(shapes, tiny):
    return tiny | {"labeled": shapes, "method": "supervised", "steps": 3}


def test_overwrite_removes_only_what_fewbox_wrote_and_only_once_it_can_train(shapes, tiny, tmp_path):
    fewbox.train(labeled=shapes, out=tmp_path, steps=3, **tiny)
    (tmp_path / "notes.txt").write_text("mine")
    before = {file.name: file.read_bytes() for file in tmp_path.glob("[!.]*")}
    for extra, message in [({}, "already exists"), ({"overwrite": True, "backbone": "nonet"}, "no backbone")]:
        with pytest.raises(fewbox.InputError, match=message):
            fewbox.train(labeled=shapes, out=tmp_path, steps=4, **tiny | extra)
        assert {file.name: file.read_bytes() for file in tmp_path.glob("[!.]*")} == before
    assert fewbox.train(labeled=shapes, out=tmp_path, steps=4, overwrite=True, **tiny).metrics["steps"] == 4
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["config.yaml", "images.json", "metrics.json", "report.html", "model.safetensors"]
)
def test_a_persons_file_with_the_name_of_an_output_is_kept(shapes, quick, tmp_path, name):
    shutil.copy(shapes / "labels.json", tmp_path / name)
    with pytest.raises(fewbox.InputError, match=f"{name} is not part of a run"):
        fewbox.train(out=tmp_path, overwrite=True, **quick)
    assert (tmp_path / name).read_bytes() == (shapes / "labels.json").read_bytes()


def test_a_run_never_replaces_its_own_inputs(quick, tmp_path):
    fewbox.train(out=tmp_path, **quick)
    for own in ({"init": tmp_path}, {"config": tmp_path / "config.yaml"}):
        with pytest.raises(fewbox.InputError, match="is an input of this run"):
            fewbox.train(out=tmp_path, overwrite=True, **quick | own)


@pytest.mark.parametrize("writes", range(7))
def test_a_disk_that_fills_up_leaves_the_old_model_or_the_new(quick, tmp_path, monkeypatch, writes):
    fewbox.train(out=tmp_path, **quick)
    left = iter(range(writes))

    def fsync(_):
        if next(left, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(fewbox.InputError, match="No space left"):
        fewbox.train(out=tmp_path, overwrite=True, **quick | {"seed": 1})
    assert fewbox.load(tmp_path).classes == ("bolt", "nut", "washer")


@pytest.mark.parametrize(("owner", "name"), [(Run, "create"), (Trainer, "step")])
def test_resume_goes_on_with_the_new_run_however_early_it_was_killed(
    quick, tmp_path, monkeypatch, owner, name
):
    fewbox.train(out=tmp_path, **quick)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        at_call(patch, owner, name, 1, crash)
        fewbox.train(out=tmp_path, overwrite=True, **quick | {"steps": 5})
    assert fewbox.train(resume=tmp_path).metrics["steps"] == 5


def test_a_project_that_was_moved_as_a_whole_resumes(shapes, quick, tmp_path, monkeypatch):
    old = tmp_path / "old"
    fewbox.split(shutil.copytree(shapes, old / "data"), fraction=0.7, out=old / "split")
    quick |= {"labeled": old / "split" / "labeled.json", "unlabeled": old / "split" / "unlabeled.txt"}
    quick |= {"method": "auto", "steps": 4}
    fewbox.train(out=tmp_path / "whole", **quick)
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_call(patch, Trainer, "step", 2, lambda: signal.raise_signal(signal.SIGINT))
        fewbox.train(out=old / "runs" / "first", control=True, **quick)
    run = old.rename(tmp_path / "new") / "runs" / "first"
    assert "control" in fewbox.train(resume=run).metrics
    assert same_weights(tmp_path / "whole", run)


@pytest.mark.latin_1
def test_names_in_latin_1_train_and_resume(shapes, quick, tmp_path):
    data = shutil.copytree(shapes, tmp_path / os.fsdecode(b"caf\xe9"))
    (data / "0039.jpg").rename(data / os.fsdecode(b"\xe9t\xe9.jpg"))
    fewbox.train(out=tmp_path / "run", **quick | {"labeled": data, "method": "auto"})
    assert fewbox.train(resume=tmp_path / "run").metrics["images"]["unlabeled"] == 20


def test_a_run_of_its_own_in_a_folder_named_control_is_kept(quick, tmp_path):
    for out in (tmp_path, tmp_path / "control", tmp_path):
        fewbox.train(out=out, overwrite=True, **quick)
    assert fewbox.load(tmp_path / "control").classes == ("bolt", "nut", "washer")


def test_a_run_from_init_that_is_killed_in_its_trial_keeps_that_models_network(
    shapes, quick, tmp_path, monkeypatch
):
    fewbox.train(out=tmp_path / "first", **quick)
    again = {"labeled": shapes, "val": tmp_path / "val", "init": tmp_path / "first"}
    again["second_backbone"] = "test_vit"
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    write_scenes(again["val"], count=3, labeled=3, size=96, seed=9)
    with monkeypatch.context() as patch, pytest.raises(Crash):
        at_call(patch, Trainer, "step", 1, crash)
        fewbox.train(out=tmp_path / "next", steps=4, batch=2, **again)
    metrics = fewbox.train(resume=tmp_path / "next").metrics
    assert (metrics["backbone"], metrics["stages"][0]["name"]) == ("test_resnet", "trial of test_resnet")


def test_a_runs_caches_go_when_it_ends(quick, tmp_path, monkeypatch):
    readers, reader_for = [], Run.reader_for

    def watched(*given):
        readers.append(weakref.ref(reader := reader_for(*given)))
        return reader

    del quick["parts"]
    monkeypatch.setattr(Run, "reader_for", watched)
    gc.disable()
    try:
        fewbox.train(out=tmp_path, **quick | {"method": "auto"})
        assert [each() for each in readers] == [None]
    finally:
        gc.enable()


def test_a_frozen_backbone_is_stored_once(quick, tmp_path):
    fewbox.train(out=tmp_path, **quick | {"backbone": "test_vit", "method": "auto"})
    holders = [
        file.name
        for file in tmp_path.rglob("*.safetensors")
        if any(".vit." in key for key in load_file(file))
    ]
    assert holders == ["model.safetensors"]
