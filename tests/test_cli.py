"""The commands as a user types them."""

import errno
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import fewbox
from fewbox.cli import COMMANDS, main
from fewbox.cli.flags import join_repeats
from fewbox.core.errors import InputError
from fewbox.datasets.images import list_images


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line):
        assert main(line.split()) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as exit:
        main([name, "--help"])
    assert exit.value.code == 0
    assert f"usage: fewbox {name}" in capsys.readouterr().out


def test_the_help_of_train_leaves_the_rare_flags_to_help_all(capsys):
    for flag, has_groups in (("--help", False), ("--help-all", True)):
        with pytest.raises(SystemExit):
            main(["train", flag])
        shown = capsys.readouterr().out
        assert shown.index("--out PATH") < shown.index("--time STR") < shown.index("--seed INT")
        assert ("--optimizer.lr" in shown) == has_groups


def test_a_terminal_without_the_letters_gets_escapes(monkeypatch, tmp_path):
    (tmp_path / "γ").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "γ" / "a.jpg")
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert main(["check", str(tmp_path)]) == 0
    assert rb"\u03b3" in terminal.buffer.getvalue()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_gives_one_line(shapes):
    with open("/dev/full", "w") as full:
        line = [sys.executable, "-m", "fewbox", "check", shapes, "--json"]
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "standard output: No space left" in done.stderr


def test_too_few_file_handles_give_a_message(monkeypatch, capsys):
    def check():
        raise OSError(errno.EMFILE, "Too many open files")

    monkeypatch.setattr(fewbox, "check", check)
    assert main(["check"]) == 2
    assert capsys.readouterr().err == "fewbox: Too many open files. Raise `ulimit -n`.\n"


def test_the_demo_runs_again_until_its_data_is_changed(command, monkeypatch, tiny):
    monkeypatch.setattr("fewbox.api.demo.UNLABELED", 4)
    monkeypatch.setattr("fewbox.api.demo.TEST", 2)
    monkeypatch.setattr(
        "fewbox.api.demo.train",
        lambda time, **given: fewbox.train(**given, **tiny, steps=1, method="supervised"),
    )
    for _ in range(2):
        assert "Drawn boxes" in command("demo --overwrite")
    assert fewbox.check("runs/demo/data/bench").unlabeled == 4
    Path("runs/demo/data/new/labels.json").write_text("mine")
    assert main(["demo", "--overwrite"]) == 2


def test_a_missing_extra_is_answered_with_its_packages(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "clip.mp4").write_bytes(b"\0")
    with pytest.raises(InputError, match=r'extra `video`. Run: pip install "av>=[\d.]+"$'):
        list_images([tmp_path / "clip.mp4"])


def test_from_a_folder_to_a_scored_model(command, shapes, tmp_path):
    (tmp_path / "data").symlink_to(shapes)
    checked = command("check data")
    assert checked.split()[:7] == ["40", "images,", "read", "as", "coco", "boxed", "20"]
    assert checked.endswith("Problems: none\n")
    assert command("split data --fraction 0.5 --out split").startswith("10 images keep their boxes")
    tiny = (
        "--backbone test_convnext --network.weights random --network.score-floor 0 --image-size 64 --batch 2"
    )
    trained = command(
        f"train --labeled split/labeled.json --unlabeled split/unlabeled.txt --steps 4 {tiny} --out run"
    )
    assert "Trained for 4 steps" in trained
    assert "On 2 held-out images" in trained
    assert "--control" in trained
    assert "on 40 images" in command("predict run data --out found.json --threshold 0 --draw drawn")
    assert len(list((tmp_path / "drawn").glob("*.jpg"))) == 40
    direct = json.loads(command("eval split/hidden.json --model run --json"))
    from_file = json.loads(command("eval split/hidden.json --detections found.json --json"))
    assert from_file["AR100"] == pytest.approx(direct["AR100"], abs=0.01)
    assert "washer" in command("eval split/hidden.json --model run")


def test_a_repeated_flag_adds_to_the_first():
    flags = "--labeled a --out run --labeled=b --unlabeled c d".split()
    assert (
        join_repeats(flags, ("--labeled", "--unlabeled")) == "--out run --labeled a b --unlabeled c d".split()
    )
