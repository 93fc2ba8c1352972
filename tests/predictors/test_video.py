"""OpenCV reads what is written here, with its own FFmpeg."""

import json
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from PIL import Image
from predictors.colours import RED, assert_boxes, read_table, run, scene, write_video

import fewbox

TIMES = [0, 40, 80, 400, 440, 1500, 1540]  # milliseconds


def frames_of(path):
    """Each frame's milliseconds and RGB pixels."""
    video = cv2.VideoCapture(path)
    while (pixels := video.read()[1]) is not None:
        yield video.get(cv2.CAP_PROP_POS_MSEC), pixels[..., ::-1].astype(int)


def moving(count, step=4):
    """Red moves right, and is hidden in frame 4. Green comes in at frame 3, and moves down."""
    for n in range(count):
        red = {} if n == 4 else {"red": (step * n, 40, step * n + 8, 60)}
        yield scene((96, 64), **red, **({"green": (70, n, 90, n + 20)} if n >= 3 else {}))


def test_each_result_has_its_frame_its_time_and_its_image(colours):
    write_video("clip.mov", frames := list(moving(7)), TIMES)
    results = list(fewbox.load(colours).stream("clip.mov", video_stride=2))
    assert [(each.frame, each.seconds) for each in results] == [(0, 0), (2, 0.08), (4, 0.44), (6, 1.54)]
    assert [each.image for each in results[::-1]] == frames[::-2]
    assert results[1].rows()[0]["image"] == str(Path("clip.mov").absolute())


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_a_drawn_video_has_the_times_and_the_colours_of_its_source(colours, suffix):
    write_video("clip.mov", [scene((95, 63), (30 * n, 140, 140), red=RED) for n in range(7)], TIMES)
    assert run(f"predict colours clip.mov --out found.csv --draw drawn{suffix}") == 0
    times, frames = zip(*frames_of(f"drawn{suffix}"), strict=True)
    assert times == pytest.approx(TIMES)
    assert [float(row["seconds"]) for row in read_table("found.csv")] == [each / 1000 for each in TIMES]
    np.testing.assert_allclose(
        [each[55, 85] for each in frames], [(30 * n, 140, 140) for n in range(7)], atol=8
    )
    assert all(each[45, 5:14].max(-1).min() < 90 for each in frames)  # the dark rim of the box


@pytest.mark.skipif(
    not hasattr(av.VideoStream, "set_display_rotation"), reason="this PyAV writes no rotation"
)
@pytest.mark.parametrize("degrees", [90, -90, 180])
def test_a_rotated_video_is_read_and_drawn_upright(colours, degrees):
    write_video("phone.mov", [scene((96, 64), red=RED)] * 2, rotation=degrees)
    _, shown = next(frames_of("phone.mov"))
    box = Image.fromarray(shown[..., 0] > 200).getbbox()
    assert box != RED
    assert_boxes(next(fewbox.load(colours).stream("phone.mov")), red=box)
    fewbox.predict(colours, "phone.mov", out="found.json", draw="drawn.mp4", threshold=1)
    assert abs(next(frames_of("drawn.mp4"))[1] - shown).mean() < 8


def test_tracks_last_through_a_gap_and_never_into_another_video(colours, capsys):
    for name in ("a.mov", "b.mov"):
        write_video(name, list(moving(8)))
    assert run("predict colours a.mov b.mov --out found.csv --track") == 0
    assert capsys.readouterr().out.endswith("Distinct objects: 4\n  red: 2\n  green: 2\n")
    rows = read_table("found.csv")
    red, green = ([row["track"] for row in rows if row["class"] == name] for name in ("red", "green"))
    assert (red, green) == (["", *"111111", "", *"333333"], ["", *"2222", "", *"4444"])

    fewbox.predict(colours, "a.mov", out="found.json", track=True, classes=["green"])
    boxes = json.loads(Path("found.json").read_text())["annotations"]
    assert [box.get("track_id") for box in boxes] == [None, 1, 1, 1, 1]


def test_a_small_fast_object_in_a_time_lapse_keeps_its_track(colours):
    write_video("slow.mov", list(moving(8, step=9)), range(0, 10**6, 60_000))
    assert fewbox.predict(colours, "slow.mov", out="a.csv", track=True).objects == {"red": 1, "green": 1}


def test_frames_from_a_camera_are_tracked(colours):
    *_, last = fewbox.load(colours).stream(moving(7), track=True)
    assert (last.frame, last.tracks.tolist(), last.to_supervision().tracker_id.tolist()) == (
        6,
        [1, 2],
        [1, 2],
    )
