"""What a released version stored opens in every later one. Never remake an archive: add one."""

import json
import socket
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import fewbox


@pytest.fixture(params=sorted(file.name for file in Path(__file__).parent.glob("format-*.tar.xz")))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it used the network"))
    with tarfile.open(Path(__file__).with_name(request.param)) as archive:
        archive.extractall(tmp_path, filter="data")
    for file in (tmp_path / "run" / "config.yaml", tmp_path / "run" / "images.json"):
        file.write_text(file.read_text().replace("/STORED", tmp_path.as_posix()))
    return tmp_path


def test_models_find_what_they_found_without_their_training_data(stored):
    image = (stored / "data").rename(stored / "moved") / "0000.jpg"
    for name, expected in json.loads((stored / "expected.json").read_text()).items():
        found = fewbox.load(stored / name, precision="fp32").predict(image, 0)[:3]
        assert found.names == expected["names"] != []
        np.testing.assert_allclose(found.boxes, expected["boxes"], atol=0.05)
        np.testing.assert_allclose(found.scores, expected["scores"], atol=1e-4)


def test_the_run_resumes_and_its_config_and_tree_train(stored):
    assert fewbox.train(resume=stored / "run").metrics["steps"] == 8
    again = {
        "config": stored / "run" / "config.yaml",
        "tree": stored / "parts.tree",
        "network": {"weights": "random"},
    }
    assert fewbox.train(out=stored / "again", steps=3, **again).metrics["steps"] == 3
    assert fewbox.load(stored / "again").detector.classes.size > 3


def test_a_run_whose_labels_changed_is_refused_and_left_as_it_was(stored):
    labels, checkpoint = stored / "data" / "labels.json", stored / "run" / "checkpoint.safetensors"
    coco, before = json.loads(labels.read_text()), checkpoint.read_bytes()
    coco["annotations"][0]["bbox"][2] += 1
    labels.write_text(json.dumps(coco))
    with pytest.raises(fewbox.InputError, match="labeled images: 1 changed"):
        fewbox.train(resume=stored / "run")
    assert checkpoint.read_bytes() == before


@pytest.mark.parametrize("stored", ["format-1-release-0.1.0.tar.xz"], indirect=True)
@pytest.mark.parametrize(("stage", "is_scored"), [("first round", True), ("second round", False)])
def test_an_upgraded_run_is_not_scored_on_images_that_it_trained_on(stored, stage, is_scored):
    path = stored / "run" / "checkpoint.safetensors"
    with safe_open(path, "pt") as file:
        header = {"fewbox.checkpoint": file.metadata()["fewbox.checkpoint"].replace("first round", stage)}
    save_file({name: each.clone() for name, each in load_file(path).items()}, path, header)
    assert bool(fewbox.train(resume=stored / "run").metrics["val"]) == is_scored


@pytest.mark.parametrize("kind", ["model", "checkpoint"])
def test_a_newer_format_is_refused_by_name(stored, kind):
    path = stored / "run" / f"{kind}.safetensors"
    with safe_open(path, "pt") as file:
        facts = json.loads(file.metadata()[f"fewbox.{kind}"]) | {"format": 99}
    save_file(
        {name: each.clone() for name, each in load_file(path).items()},
        path,
        {f"fewbox.{kind}": json.dumps(facts)},
    )
    with pytest.raises(fewbox.InputError, match=rf"{kind}\.safetensors has the {kind} format 99"):
        fewbox.load(path) if kind == "model" else fewbox.train(resume=stored / "run")


@pytest.mark.parametrize("content", [b"", b"\x80\x04cos\nsystem\n.", b"\xff" * 64, None])
def test_a_file_that_is_no_model_is_named(stored, content):
    path = stored / "faster-rcnn.safetensors"
    path.write_bytes(path.read_bytes()[:-100] if content is None else content)
    with pytest.raises(fewbox.InputError, match=r"faster-rcnn\.safetensors is not a fewbox model"):
        fewbox.load(path)
