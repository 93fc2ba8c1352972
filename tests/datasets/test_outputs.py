"""Outputs never replace a person's work, and are not read later as data."""

import errno
import os
from dataclasses import replace

import pytest
from datasets.builders import BBOX, coco, picture, text, voc

import fewbox
from fewbox.core.errors import InputError
from fewbox.core.outputs import Output
from fewbox.datasets.folders import walk
from fewbox.datasets.formats import FORMATS
from fewbox.datasets.read import read_dataset
from fewbox.datasets.write import write_dataset


def test_overwrite_removes_only_what_fewbox_wrote(tmp_path):
    for name in "12":
        picture(tmp_path / f"data/{name}.jpg"), voc(tmp_path / f"data/{name}.xml")
    dataset, out = read_dataset(tmp_path / "data"), tmp_path / "out"
    write_dataset(dataset, "voc", out)
    text(out / "notes.md", "mine")
    with pytest.raises(InputError, match="--overwrite"):
        write_dataset(dataset, "voc", out)
    write_dataset(replace(dataset, samples=dataset.samples[:1]), "voc", out, overwrite=True)
    assert sorted(each.name for each in out.glob("[!.]*")) == ["1.xml", "notes.md"]


def test_a_users_files_are_never_replaced(tmp_path):
    image, labels = picture(tmp_path / "images/a.jpg"), voc(tmp_path / "a.xml")
    before = image.read_bytes(), labels.read_bytes()
    for format in ("yolo", "voc"):
        with pytest.raises(InputError, match="fewbox did not write it"):
            write_dataset(read_dataset(tmp_path), format, tmp_path, overwrite=True)
    assert (image.read_bytes(), labels.read_bytes()) == before


@pytest.fixture
def data(tmp_path):
    for name in "abcd":
        picture(tmp_path / f"data/{name}.jpg")
    return coco(tmp_path / "data/labels.json", {f"{name}.jpg": [BBOX] for name in "abcd"}).parent


@pytest.mark.parametrize("format", FORMATS)
def test_an_output_is_replaced_until_someone_edits_it(tmp_path, data, format):
    (out := tmp_path / "first").mkdir()
    fewbox.convert(data, to=format, out=out)
    out = out.rename(tmp_path / "moved")
    fewbox.convert(data, to=format, out=out, overwrite=True)
    assert fewbox.check(out).boxes == 4
    file = next(out.rglob(f"[!.]*{FORMATS[format].suffix}"))
    file.write_bytes(edited := file.read_bytes() + b"\n")
    with pytest.raises(InputError, match="changed after fewbox wrote it"):
        fewbox.convert(data, to=format, out=out, overwrite=True)
    assert (file.read_bytes(), fewbox.check(out).boxes) == (edited, 4)


@pytest.mark.parametrize("record", [None, "{", '{"content": "labels", "files": {}, "format": 2}'])
def test_without_a_sound_record_nothing_is_replaced(tmp_path, data, record):
    fewbox.convert(data, out=tmp_path / "x.json")
    file = tmp_path / ".x.json.fewbox"
    file.write_text(record) if record else file.unlink()
    with pytest.raises(InputError, match="has no record"):
        fewbox.convert(data, out=tmp_path / "x.json", overwrite=True)


def test_predictions_do_not_replace_converted_labels(tmp_path, data):
    fewbox.convert(data, out=tmp_path / "x.json")
    with pytest.raises(InputError, match="written as labels"):
        Output(tmp_path / "x.json", "predictions", overwrite=True).check()


def test_an_edit_during_the_work_is_kept_and_a_failure_leaves_the_earlier_output(tmp_path):
    output = Output(tmp_path / "x.html", "a report", overwrite=True)
    with output.writing() as scratch:
        scratch.write_text("first")
    with pytest.raises(InputError, match="No space left"), output.writing():
        raise OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(InputError, match="ulimit -n"), output.writing():
        raise OSError(errno.EMFILE, "Too many open files")
    assert output.path.read_text() == "first"
    with pytest.raises(InputError, match="changed after"), output.writing() as scratch:
        scratch.write_text("second"), output.path.write_text("mine")
    assert (output.path.read_text(), len(list(tmp_path.iterdir()))) == ("mine", 2)


def test_no_command_writes_over_its_own_input(tmp_path, data):
    fewbox.convert(data, to="voc", out=tmp_path / "voc")
    with pytest.raises(InputError, match="is an input"):
        fewbox.convert(tmp_path / "voc", to="voc", out=tmp_path / "voc", overwrite=True)
    fewbox.split(data, fraction=0.5, out=tmp_path / "half")
    with pytest.raises(InputError, match="holds the data set"):
        fewbox.split(tmp_path / "half/hidden.json", out=tmp_path / "half", overwrite=True)
    with pytest.raises(InputError, match="did not write it"):
        fewbox.split(data, out=text(tmp_path / "own/hidden.json", "mine").parent, overwrite=True)


def test_the_suffix_picks_the_format(tmp_path, data):
    suffixes = {each.suffix: name for name, each in reversed(FORMATS.items()) if not each.per_image}
    for suffix, format in suffixes.items():
        fewbox.convert(data, out=tmp_path / f"x{suffix}")
        assert read_dataset(tmp_path / f"x{suffix}", images=data).format == format
    assert (suffixes[".json"], suffixes[".xml"]) == ("coco", "cvat")


def test_a_split_and_a_run_in_the_data_folder_are_not_data(data):
    before = fewbox.check(data)
    fewbox.split(data, fraction=0.5, out=data / "half")
    for name in ("config.yaml", "model.safetensors", "metrics.json"):
        text(data / "run" / name, "{")
    picture(data / "run/.steps/1.jpg"), voc(data / "run/control/a.xml")
    assert (fewbox.check(data), fewbox.check(data / "half").boxes) == (before, 2)


def test_labels_saved_over_an_output_are_a_persons(data):
    fewbox.convert(data, out=data / "copy.json")
    assert str(data / "copy.json") not in walk(data)
    assert str(coco(data / "copy.json", {"a.jpg": []})) in walk(data)


def test_converted_splits_make_a_data_set(tmp_path, data):
    for split in ("train", "val"):
        fewbox.convert(data, out=tmp_path / f"set/annotations/{split}.json")
    assert fewbox.check(tmp_path / "set").splits == {"train": 4, "val": 4}


@pytest.mark.latin_1
def test_a_name_in_latin_1_is_refused_by_name(tmp_path):
    name = os.fsdecode(b"caf\xe9")
    picture(tmp_path / f"data/{name}.jpg"), voc(tmp_path / f"data/{name}.xml", filename="x.jpg")
    assert fewbox.check(tmp_path / "data").boxed == 1
    for command in (fewbox.convert, fewbox.split):
        with pytest.raises(InputError, match=r"caf.\.jpg has a name that is not UTF-8"):
            command(tmp_path / "data", out=tmp_path / "out")
