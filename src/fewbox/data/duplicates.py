"""Finding the same picture under another name, and keeping it on one side of an evaluation."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
from PIL import Image

from fewbox.data.dataset import Sample
from fewbox.data.images import UnreadableImage, load_image
from fewbox.data.video import split_frame

log = logging.getLogger(__name__)

MAX_COMPARED = 10_000  # more images than this are not all decoded to find those that look alike
THUMBNAIL = 32  # pixels a side
ALIKE = 0.97  # the correlation of two thumbnails
PROBE_BYTES = 4096
# What names the source of a picture: a video, saved frames of one, or Roboflow's augmented copies.
SOURCE = re.compile(r"(.*)(?:frame[=_ -]?\d+(?:\.\w+)?|\.rf\.[0-9a-f]+\.\w+)", re.IGNORECASE)


def content_key(path: str) -> str:
    """A short digest of the file's bytes. A file that cannot be read has its path as its key."""
    file, frame = split_frame(path) or (path, None)
    try:
        status = os.stat(file)
        digest = _digest(file, status.st_size, status.st_mtime_ns)
    except OSError:
        return path
    return digest if frame is None else f"{digest}#{frame}"


@lru_cache(maxsize=1 << 14)
def _digest(file: str, size: int, changed: int) -> str:
    with open(file, "rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]


def _size(path: str) -> Hashable:
    frame = split_frame(path)
    try:
        return os.stat(frame[0] if frame else path).st_size
    except OSError:
        return path


def _middle(path: str) -> Hashable:
    """A few bytes, which tell apart uncompressed images that all have one size."""
    frame = split_frame(path)
    try:
        with open(frame[0] if frame else path, "rb", buffering=0) as file:
            file.seek(file.seek(0, os.SEEK_END) // 2)
            return hash(file.read(PROBE_BYTES))
    except OSError:
        return path


def _same_file(path: str) -> Hashable:
    """Equal for links to one file, which then need to be read only once."""
    try:
        status = os.stat(path)
    except OSError:
        return path
    return status.st_dev, status.st_ino


def remove_leaks(paths: Sequence[str], val_paths: Sequence[str]) -> tuple[list[str], list[str]]:
    """The `paths` whose bytes are not those of any of `val_paths`, and those whose bytes are."""
    sizes = set(map(_size, val_paths))
    suspects = {path: _same_file(path) for path in paths if _size(path) in sizes} if sizes else {}
    files = {file: path for path, file in suspects.items()}
    keys: tuple[Callable[[str], Hashable], ...] = (_middle, content_key)  # the cheaper first
    for key in keys:
        wanted = set(map(key, val_paths)) if files else set()
        files = {file: path for file, path in files.items() if key(path) in wanted}
    removed = [path for path in paths if suspects.get(path) in files]
    return [path for path in paths if suspects.get(path) not in files], removed


def _thumbnail(path: str) -> np.ndarray:
    """A unit vector, whose dot product with another is their correlation."""
    try:
        image = load_image(path, longest=4 * THUMBNAIL)
    except UnreadableImage:
        return np.zeros(THUMBNAIL**2, np.float32)
    pixels = np.asarray(image.resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BOX).convert("L"), np.float32)
    pixels = pixels.ravel() - pixels.mean()
    return pixels / max(float(np.linalg.norm(pixels)), 1e-6)


def group_images(paths: Sequence[str], *, loosely: bool) -> np.ndarray:
    """(N,) a number that copies share; if `loosely`, also near-duplicates and frames of one video."""
    group = np.arange(len(paths))
    inside = {at: [at] for at in range(len(paths))}

    def unite(members: list[int] | np.ndarray) -> None:
        by_size = sorted(set(group[members].tolist()), key=lambda each: (-len(inside[each]), each))
        for smaller in by_size[1:]:
            group[inside[smaller]] = by_size[0]
            inside[by_size[0]] += inside.pop(smaller)

    sizes = list(map(_size, paths))
    counts, by_key = Counter(sizes), dict[str, list[int]]()
    for at, path in enumerate(paths):
        if counts[sizes[at]] > 1:
            by_key.setdefault(content_key(path), []).append(at)
        if loosely and (source := SOURCE.fullmatch(path)):
            by_key.setdefault(source[1], []).append(at)
    for members in by_key.values():
        unite(members)
    if loosely and 0 < len(paths) <= MAX_COMPARED:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            thumbnails = np.stack(list(pool.map(_thumbnail, paths)))
        for start in range(0, len(paths), 1000):
            for alike in thumbnails[start : start + 1000] @ thumbnails[start:].T > ALIKE:
                unite(start + np.flatnonzero(alike))
    return group


def hold_out(
    samples: Sequence[Sample], count: int, seed: int, *, never: Collection[str] = frozenset()
) -> tuple[list[Sample], list[Sample]]:
    """The samples to train on, and about `count` to hold out, with every class on both sides where it can be.

    Near-duplicates and frames of one video stay on one side. `never` are content keys not to hold out.
    """
    paths = [each.path for each in samples]
    barred = [bool(never) and content_key(path) in never for path in paths]
    order = np.random.default_rng(seed).permutation(len(samples)).tolist()
    held = _draw(samples, group_images(paths, loosely=True), order, barred, count) if count > 0 else set()
    if len(held) < count / 4:
        # One video or one fixed scene. Its end is the part least like the rest.
        last_first = sorted(order, key=lambda at: re.sub(r"\d+", lambda n: n[0].zfill(20), paths[at]))[::-1]
        end = _draw(samples, group_images(paths, loosely=False), last_first, barred, count, cover=False)
        if not held and end:
            log.warning("The labeled images are much alike, so held-out scores will flatter. Give --val.")
            held = end
    return [s for at, s in enumerate(samples) if at not in held], [samples[at] for at in sorted(held)]


def _draw(
    samples: Sequence[Sample],
    group: np.ndarray,
    order: list[int],
    barred: list[bool],
    count: int,
    cover: bool = True,
) -> set[int]:
    members: dict[int, list[int]] = {}
    for at in order:
        members.setdefault(group[at], []).append(at)
    classes = {key: {int(c) for at in each for c in samples[at].labels} for key, each in members.items()}
    left = Counter(label for each in classes.values() for label in each)  # groups that stay for training
    free = [key for key, each in members.items() if not any(barred[at] for at in each)]
    held, covered = set[int](), set[int]()

    def take(key: int, most: float) -> None:
        fits = len(held) < count and len(held) + len(members[key]) <= min(most, len(samples) - 1)
        if fits and members[key][0] not in held and all(left[label] > 1 for label in classes[key]):
            held.update(members[key])
            covered.update(classes[key])
            left.subtract(classes[key])

    for label in sorted(left, key=left.__getitem__) if cover else ():
        for key in free:
            if label in classes[key] and label not in covered:
                take(key, 1.5 * count)
    for key in free:
        take(key, 1.5 * count)
    for key in sorted(free, key=lambda key: len(members[key])):  # a few long videos: the shortest
        if len(held) < count / 2:
            take(key, len(samples) / 2)
    return held
