"""A `predict` that is stopped or killed, and then run again."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from predictors.colours import GREEN, read_table, run, scene, write_video
from pycocotools.coco import COCO

from fewbox.predictors.model import Model

COUNT = 6


@pytest.fixture
def seen(colours, monkeypatch):
    """The names of the images that the model has answered. `seen.before[3]()` is called before the fourth."""

    class Seen(list):
        before: dict

    def detect(model, samples, threshold):
        for sample in samples:
            seen.before.pop(len(seen), int)()
            seen.append(Path(sample.path).name)
            yield from original(model, [sample], threshold)

    Path("many").mkdir()
    for number in range(COUNT):
        scene((96, 64), red=(number, 8, 60, 40)).save(f"many/{number}.png")
    seen, original = Seen(), Model.detect
    monkeypatch.setattr(Model, "detect", detect)
    return seen


def interrupt():
    signal.raise_signal(signal.SIGINT)


def killed_before(number, line, seen):
    """Goes to a copy of the folder as it was at that moment, as a kill would leave it."""
    seen.before = {number: lambda: shutil.copytree(".", "../" + Path.cwd().name + "-killed")}
    assert run(line) == 0
    for name in os.listdir():
        if name not in ("many", "colours"):
            os.remove(name)
    shutil.copytree(f"../{Path.cwd().name}-killed", ".", dirs_exist_ok=True)
    seen.clear()


def test_ctrl_c_writes_what_is_done_and_the_same_command_goes_on(seen, capsys):
    line, seen.before = "predict colours many --out found.json --draw drawn", {2: interrupt}
    assert run(line) == 130
    assert "has 3 of 6 images" in capsys.readouterr().err
    assert len(COCO("found.json").imgs) == len(list(Path("drawn").glob("*.jpg"))) == 3
    assert run(line + " --threshold 0.2") == 2  # another command, which must ask to replace it

    scene((96, 64), green=GREEN).save("many/1.png")
    assert run(line) == 0
    assert seen[3:] == ["1.png", "3.png", "4.png", "5.png"]
    assert [box["bbox"][0] for box in COCO("found.json").anns.values()] == [0, 50, 2, 3, 4, 5]
    assert len(list(Path("drawn").glob("*.jpg"))) == COUNT
    assert run(line) == 2 and not list(Path().glob(".*.journal"))


def test_a_killed_table_has_its_rows_and_goes_on(seen):
    killed_before(4, line := "predict colours many --out found.csv", seen)
    assert len(read_table("found.csv")) == 4
    journal = Path(".found.csv.journal")
    journal.write_bytes(journal.read_bytes()[:-9])  # in the middle of a line
    assert run(line) == 0
    assert seen == ["3.png", "4.png", "5.png"]
    assert [row["left"] for row in read_table("found.csv")] == list("012345")


def test_a_table_that_a_person_went_on_with_is_left_alone(seen):
    killed_before(4, line := "predict colours many --out found.csv --overwrite", seen)
    Path("found.csv").write_text(edited := Path("found.csv").read_text().replace("red", "pink"))
    assert (run(line), Path("found.csv").read_text()) == (2, edited)


def test_tracks_go_on_as_if_nothing_had_happened(seen):
    write_video("clip.mov", [scene((96, 64), red=(4 * n, 8, 4 * n + 20, 40)) for n in range(COUNT)])
    line, seen.before = "predict colours clip.mov --track --out found.csv --draw drawn.mp4", {2: interrupt}
    assert (run(line), run(line), len(seen)) == (130, 0, COUNT)
    assert [row["track"] for row in read_table("found.csv")] == ["", *"11111"]


def test_a_second_command_on_the_same_output_is_refused(seen):
    line, statuses = "predict colours many --out found.csv", []
    seen.before = {2: lambda: statuses.append(run(line))}
    assert (run(line), statuses, len(read_table("found.csv"))) == (0, [2], COUNT)
