"""No picture, video or test split is on both sides, and no distinct image is lost for it."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets.builders import BBOX, coco, messages, picture, text
from datasets.test_prepare import sample
from PIL import Image, ImageDraw

from fewbox.config import Settings
from fewbox.datasets import duplicates
from fewbox.datasets.check import check
from fewbox.datasets.dataset import Dataset
from fewbox.datasets.duplicates import content_key, find_copies
from fewbox.datasets.groups import hold_out, source_of
from fewbox.datasets.split import split_dataset
from fewbox.datasets.synthetic import draw_scene
from fewbox.datasets.training_data import Origin, read_training_data


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("fewbox"), "propagate", True)
    caplog.set_level(logging.INFO, "fewbox")
    return caplog


def resized(source, path, size=(75, 60), quality=70):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.open(source).resize(size).save(path, quality=quality)
    return str(path)


def labeled(folder, names):
    """A folder as Roboflow exports a split. Images that are there already are kept."""
    for name in names:
        if not (folder / name).exists():
            picture(folder / name, like=name)
    return coco(folder / "_annotations.coco.json", {name: [BBOX] for name in names})


def numbered(prefix, count):
    return [f"{prefix}{at}.jpg" for at in range(count)]


def frames(clip, numbers):
    return [f"IMG_{clip}_MOV-{at}_jpg.rf.{clip * 1000 + at:032x}.jpg" for at in numbers]


def gather(data, *unlabeled, origin=None, **settings):
    given = Settings(labeled=(str(data),), unlabeled=tuple(map(str, unlabeled)), **settings)
    return read_training_data(given, origin or Origin())


def names(items):
    return [Path(getattr(each, "path", each)).name for each in items]


def clips(samples):
    return {name.split("_")[1] for name in names(samples)}


def test_exact_copies_are_found_under_any_name_without_decoding(tmp_path):
    val, other = (str(picture(tmp_path / name)) for name in ("val.bmp", "other/val.bmp"))
    copy, link = shutil.copy(val, str(tmp_path / "copy.png")), tmp_path / "link.jpg"
    link.symlink_to(val)
    nearly = str(text(tmp_path / "nearly.bmp", (tmp_path / "val.bmp").read_bytes()[:-1] + b"?"))
    found = find_copies([copy, other, "/gone.jpg", nearly, str(link), val], [val], most_bytes=0)
    assert found == dict.fromkeys([copy, str(link), val], val)


@pytest.mark.parametrize(("size", "quality"), [((256, 256), 30), ((100, 100), 75), ((640, 480), 75)])
def test_resized_and_recompressed_copies_are_found(tmp_path, size, quality):
    originals = [str(tmp_path / f"{at}.png") for at in range(8)]
    for at, path in enumerate(originals):
        draw_scene(np.random.default_rng(at), 256)[0].save(path)
    copies = {resized(path, Path(f"{path}.jpg"), size, quality): path for path in originals}
    assert find_copies(list(copies), originals[:6]) == dict(list(copies.items())[:6])


@pytest.mark.parametrize(("gain", "defect"), [(1, 120), (1, 20), (0.1, 10)], ids=["clear", "faint", "dark"])
def test_one_scene_with_another_small_defect_is_no_copy(tmp_path, gain, defect):
    scene = Image.open(picture(tmp_path / "board.png", (512, 512))).convert("L").point(lambda v: v * gain)
    paths = [str(tmp_path / f"{at}.jpg") for at in range(3)]
    for at, path in enumerate(paths):
        board, x = scene.copy(), 30 + 85 * at
        ImageDraw.Draw(board).rectangle((x, 30, x + 9, 39), fill=abs(scene.getpixel((x, 30)) - defect))
        board.save(path, quality=90)
    copy = resized(paths[0], tmp_path / "copy.jpg", (400, 400))
    assert find_copies([*paths[1:], copy], paths[:1]) == {copy: paths[0]}


def test_blank_images_of_other_bytes_are_no_copies(tmp_path):
    for level in (0, 1):
        Image.new("L", (50, 50), level).save(tmp_path / f"{level}.png")
    assert find_copies([str(tmp_path / "0.png")], [str(tmp_path / "1.png")]) == {}


def test_a_large_pool_is_searched_by_name_first_and_the_limit_is_told(tmp_path, monkeypatch, log):
    monkeypatch.setattr(duplicates, "MAX_COMPARED", 2)
    pool = [str(picture(tmp_path / name)) for name in numbered("", 6)]
    exported = resized(pool[4], tmp_path / "4_jpg.rf.0a1b.jpg"), shutil.copy(pool[5], str(tmp_path / "x.jpg"))
    assert set(find_copies(pool, exported, most_bytes=np.inf)) == {pool[4], pool[5]}
    assert "2 of 5 images are searched" in log.text


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("train/IMG_2301_MOV-3_jpg.rf.0a.jpg", "valid/IMG_2301_MOV-17_jpg.rf.1b.jpg", True),
        ("train/IMG_2301_MOV-3_jpg.rf.0a.jpg", "train/IMG_2302_MOV-3_jpg.rf.1b.jpg", False),
        ("train/IMG-3_jpg.rf.0a.jpg", "valid/IMG-3_jpg.rf.1b.jpg", True),
        ("train/IMG-3_jpg.rf.0a.jpg", "train/IMG-4_jpg.rf.1b.jpg", False),
        ("images/train/gate_frame_1.jpg", "images/val/gate_frame_2.jpg", True),
        ("north/video_frame_1.jpg", "south/video_frame_2.jpg", False),
        ("train/frame_1.jpg", "val/frame_2.jpg", False),
        ("a/clip.mp4#frame=0", "a/clip.mp4#frame=10", True),
    ],
)
def test_what_names_say_of_the_source(first, second, same):
    assert (
        source_of(f"/data/{first}") and (source_of(f"/data/{first}") == source_of(f"/data/{second}")) == same
    )


def test_check_names_copies_and_videos_in_two_splits_and_training_keeps_them_apart(tmp_path, log):
    labeled(tmp_path / "train", numbered("t", 5) + frames(1, range(3)))
    resized(tmp_path / "train/t2.jpg", tmp_path / "valid/copy.jpg", (100, 80), 40)
    labeled(tmp_path / "valid", ["copy.jpg", *numbered("v", 2), *frames(1, [7, 8])])
    result = check(tmp_path)
    assert names(each.file for each in result.problems) == ["copy.jpg", *frames(1, [7])]
    assert "t2.jpg" in messages(result) and "2 image(s) of val" in messages(result)
    inputs = gather(tmp_path)
    assert names(inputs.labeled) == ["t0.jpg", "t1.jpg", "t3.jpg", "t4.jpg", *frames(1, range(3))]
    assert names(inputs.val) == ["copy.jpg", "v0.jpg", "v1.jpg"]
    assert "Left out 1 labeled" in log.text and "2 of 5 validation images" in log.text


def test_where_every_video_is_in_both_splits_whole_ones_are_held_out(tmp_path):
    labeled(tmp_path / "train", [name for clip in range(7) for name in frames(clip, range(3))])
    labeled(tmp_path / "valid", [name for clip in range(7) for name in frames(clip, [9])])
    inputs = gather(tmp_path)
    assert (inputs.held_out, len(inputs.val), len(inputs.labeled)) == (True, 3, 18)
    assert clips(inputs.val).isdisjoint(clips(inputs.labeled))


def test_a_single_video_keeps_its_validation_split_with_a_warning(tmp_path, log):
    labeled(tmp_path / "train", frames(1, range(10))), labeled(tmp_path / "valid", frames(1, [20, 21]))
    assert names(gather(tmp_path).val) == frames(1, [20, 21])
    assert "will flatter" in log.text


def test_problems_of_the_validation_data_are_shown(tmp_path, log):
    labeled(tmp_path / "train", numbered("t", 3)), labeled(tmp_path / "valid", numbered("v", 2))
    (tmp_path / "valid/v1.jpg").unlink()
    assert names(gather(tmp_path).val) == ["v0.jpg"]
    assert "v1.jpg" in log.text


@pytest.mark.parametrize("test_has_labels", [True, False])
def test_a_data_set_given_as_unlabeled_leaves_out_its_scored_splits(tmp_path, test_has_labels):
    own, data = labeled(tmp_path / "own", numbered("o", 4)), tmp_path / "data"
    for split in ("train", "valid", "test"):
        file = labeled(data / split, [f"{split}.jpg"])
    if not test_has_labels:
        file.unlink()
    assert names(gather(own, data).unlabeled) == ["train.jpg"]
    assert names(gather(own, data / "test").unlabeled) == ["test.jpg"]


def test_a_test_split_is_left_out_of_a_folder_that_all_splits_share(tmp_path):
    for name in ("a", "b", "new"):
        picture(tmp_path / f"images/{name}.jpg")
    coco(tmp_path / "train.json", {"a.jpg": [BBOX]}), coco(tmp_path / "test.json", {"b.jpg": [BBOX]})
    for pool in (tmp_path, tmp_path / "images"):
        assert names(gather(tmp_path, pool).unlabeled) == ["new.jpg"]


def test_a_folder_named_test_is_no_split_without_one_for_training(tmp_path):
    picture(tmp_path / "rig/test 1/a.jpg"), picture(tmp_path / "rig/night/b.jpg")
    assert len(gather(labeled(tmp_path / "own", numbered("o", 4)), tmp_path / "rig").unlabeled) == 2


def test_an_image_that_has_been_labeled_since_leaves_the_pool(tmp_path):
    pool = [picture(tmp_path / "pool" / name, (200, 160)) for name in numbered("p", 4)]
    resized(pool[0], tmp_path / "export/x.jpg", (100, 80)), shutil.copy(pool[1], tmp_path / "export/y.jpg")
    data = labeled(tmp_path / "export", ["x.jpg", "y.jpg", *numbered("o", 5)])
    assert names(gather(data, tmp_path / "pool").unlabeled) == ["p2.jpg", "p3.jpg"]


@pytest.mark.parametrize(("new", "held"), [(6, 2), (2, 0)])
def test_with_init_most_new_labels_are_trained_on(tmp_path, new, held):
    data = labeled(tmp_path, numbered("old", 40) + numbered("new", new))
    origin = Origin([content_key(str(tmp_path / name)) for name in numbered("old", 40)])
    assert [name[:3] for name in names(gather(data, origin=origin).val)] == ["new"] * held


@pytest.mark.parametrize("files", [numbered("a", 20), frames(1, range(20))], ids=["photos", "one video"])
def test_a_moved_project_gets_the_same_images(tmp_path, files):
    labeled(tmp_path / "first", files)
    first = gather(tmp_path / "first")
    again = gather((tmp_path / "first").rename(tmp_path / "zz 9"))
    assert (len(first.val), names(first.val)) == (3, names(again.val))


@pytest.mark.parametrize("seed", range(4))
def test_what_is_alike_stays_on_one_side_and_rare_classes_on_both(tmp_path, seed):
    groups = [
        [picture(tmp_path / f"{at}-{q}.jpg", like=f"s{at}", quality=q) for q in (60, 90)] for at in range(8)
    ]
    groups += [[picture(tmp_path / f"clip{at}_frame_{n}.jpg") for n in range(2)] for at in range(8)]
    samples = [sample(path, int(at in (0, 9))) for at, group in enumerate(groups) for path in group]
    barred = {content_key(str(group[0])) for group in groups[1:6]}
    train, held = hold_out(samples, 8, seed, never=barred)
    assert (len(held), {*train, *held}) == (8, set(samples))
    paths = {each.path for each in held}
    assert all(len({str(path) in paths for path in group}) == 1 for group in groups)
    assert not barred & set(map(content_key, paths))
    assert [sum(each.labels[0] for each in side) for side in (train, held)] == [2, 2]


def test_one_long_video_does_not_shrink_the_held_out_set(tmp_path, log):
    samples = [sample(picture(tmp_path / name), 0) for name in ["photo.jpg", *numbered("frame_", 39)]]
    assert names(hold_out(samples, 6, 0)[1]) == ["photo.jpg", *numbered("frame_", 39)[-5:]]
    assert "will flatter" in log.text


def test_a_held_out_set_of_another_size_is_told(tmp_path, log):
    samples = [sample(picture(tmp_path / name), 0) for name in frames(1, range(8)) + frames(2, range(12))]
    assert clips(hold_out(samples, 3, 0)[1]) == {"1"}
    assert "8 labeled images are set apart instead of 3" in log.text


@pytest.mark.parametrize("seed", range(3))
def test_split_keeps_groups_whole_and_without_them_draws_by_the_seed_alone(tmp_path, seed):
    photos = [sample(picture(tmp_path / name), 0) for name in numbered("p", 10)]
    drawn = sorted(np.random.default_rng(seed).permutation(10)[:4])
    assert split_dataset(Dataset(("cat",), photos), 0.4, seed)[0].samples == [photos[at] for at in drawn]

    copies = [sample(resized(each.path, tmp_path / "small" / Path(each.path).name), 0) for each in photos]
    kept, hidden = split_dataset(Dataset(("cat",), photos + copies), 0.4, seed)
    assert len(kept.samples) == 8 and set(names(kept.samples)).isdisjoint(names(hidden.samples))

    video = [sample(picture(tmp_path / name), 0) for clip in range(5) for name in frames(clip, range(4))]
    kept, hidden = split_dataset(Dataset(("cat",), video), 0.1, seed)
    assert len(kept.samples) == 4 and clips(kept.samples).isdisjoint(clips(hidden.samples))
