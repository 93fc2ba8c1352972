"""Windows' rules for paths and open files, on any system."""

import errno
import json
import ntpath
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from datasets.builders import picture
from training.test_faults import at_call

import fewbox
from fewbox.core import paths
from fewbox.core.errors import Interrupted
from fewbox.core.outputs import write_text
from fewbox.datasets import conventions, files, write
from fewbox.datasets.dataset import Dataset, Kind, Sample
from fewbox.datasets.duplicates import find_copies
from fewbox.datasets.formats import label_studio, labelme
from fewbox.training.trainer import Trainer

TWO_DRIVES = [r"C:\data\a.jpg", r"D:\masks\a.jpg"]


@pytest.fixture
def drives(monkeypatch):
    for module in (paths, conventions, files, write, label_studio, labelme):
        monkeypatch.setattr(module, "os", SimpleNamespace(path=ntpath, sep="\\", name="nt"))


def in_use():
    error = PermissionError(errno.EACCES, "The file is being used by another process")
    error.winerror = 32
    return error


@pytest.mark.parametrize(
    ("images", "names"),
    [
        (TWO_DRIVES, ["C:/data/a.jpg", "D:/masks/a.jpg"]),
        ([r"E:\a.jpg", r"E:\day\a.jpg"], ["a.jpg", "day/a.jpg"]),
        ([r"\\nas\set\day 1\a.jpg", r"\\nas\set\day 10\a.jpg"], ["day 1/a.jpg", "day 10/a.jpg"]),
    ],
)
def test_images_are_named_from_the_folder_that_they_share(drives, images, names):
    assert write.short_names(images) == names


def test_images_on_two_drives_are_read_and_written(drives):
    assert conventions.masks_among(TWO_DRIVES) == {TWO_DRIVES[1]}
    assert write.output_stems(TWO_DRIVES) == ["C_/data/a", "D_/masks/a"]
    dataset = Dataset((), [Sample(path, Kind.EMPTY, 9, 9) for path in TWO_DRIVES])
    written = labelme.write(dataset, ["a", "b"], Path("C:/labels"))
    assert [json.loads(content)["imagePath"] for _, content in written] == [r"..\data\a.jpg", TWO_DRIVES[1]]
    tasks = json.loads(label_studio.write(dataset, ["a", "b"]))
    assert label_studio._image_name(tasks[1]["data"]["image"]) == "D:/masks/a.jpg"


def test_the_way_on_is_quoted_for_cmd(drives):
    assert [paths.quoted(Path(each)) for each in (r"runs\a", "my run")] == [r"runs\a", '"my run"']


def test_files_on_a_drive_that_does_not_number_them_are_told_apart(tmp_path, monkeypatch):
    images = [str(picture(tmp_path / f"{name}.bmp", like=name[0])) for name in ("a", "a copy", "b")]
    unnumbered = SimpleNamespace(path=os.path, stat=lambda *_, **__: SimpleNamespace(st_dev=1, st_ino=0))
    monkeypatch.setattr(paths, "os", unnumbered)
    assert find_copies(images[1:], images[:1]) == {images[1]: images[0]}


def test_a_write_waits_a_while_for_a_virus_scanner(tmp_path, monkeypatch):
    replace, waits = os.replace, []

    def scanned(source, target):
        if len(waits) < 2 or target.name == "held":
            raise in_use()
        replace(source, target)

    monkeypatch.setattr(os, "replace", scanned)
    monkeypatch.setattr("time.sleep", waits.append)
    write_text(tmp_path / "free", "text")
    with pytest.raises(fewbox.InputError, match=r"held: .* another process"):
        write_text(tmp_path / "held", "text")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["text"]


@pytest.mark.skipif(sys.platform != "linux", reason="it lists the files that are mapped")
def test_a_run_moves_and_deletes_no_file_that_it_has_open(shapes, tiny, tmp_path, monkeypatch):
    refused = []

    def as_on_windows(function):
        def checked(*names, **options):
            held = [file.path for file in psutil.Process().open_files()]
            held += [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
            refused.extend({*map(str, names)}.intersection(held))
            return function(*names, **options)

        return checked

    for name in ("replace", "rename", "unlink"):
        monkeypatch.setattr(os, name, as_on_windows(getattr(os, name)))
    with (tmp_path / "open").open("w"):
        (tmp_path / "open").unlink()
    assert refused.pop() == str(tmp_path / "open")

    settings = tiny | {"labeled": shapes, "out": tmp_path / "run", "steps": 4}
    with pytest.raises(fewbox.InputError, match="no backbone"):
        fewbox.train(**settings | {"backbone": "nonet"})
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        at_call(patch, Trainer, "step", 3, lambda: signal.raise_signal(signal.SIGINT))
        fewbox.train(**settings)
    model = fewbox.load(fewbox.train(resume=tmp_path / "run"))
    fewbox.train(overwrite=True, **settings | {"steps": 1})
    for _ in range(2):
        fewbox.predict(model, shapes / "0000.jpg", out=tmp_path / "found.json", overwrite=True)
    assert refused == []
