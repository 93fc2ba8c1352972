"""Finding the same picture under another name: by its bytes, or resized and recompressed.

Thumbnails only propose a match. Two circuit boards that differ in one defect have the same thumbnail, or
perceptual hash, so each match is confirmed by the largest difference anywhere in the two pictures.
"""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import accumulate

import numpy as np
from PIL import Image

from fewbox.core.paths import identity
from fewbox.core.system_cpu import usable_cores
from fewbox.datasets.files import stem
from fewbox.datasets.images import UnreadableImage, load_image
from fewbox.datasets.locate import UPLOAD_PREFIX
from fewbox.datasets.video import split_frame

log = logging.getLogger(__name__)

Pair = tuple[int, int]  # two positions in a list of images

MAX_COMPARED = 10_000  # images of one list that are decoded
MAX_DECODED_BYTES = 500_000_000  # of unlabeled images, which takes about ten seconds of one core
FRAME_BYTES = 500_000  # a video's frame takes about as long as a JPEG of this size
THUMBNAIL = 32  # pixels a side
ALIKE = 0.98  # the correlation of two thumbnails
NEAREST, SPARE_TRIES = 3, 200
BLOCK = 1000  # rows of a matrix of correlations at a time
# Copies are compared in cells of at least 4 pixels, which average out what JPEG and resizing change. They
# then differ by under 0.1 of their contrast, and distinct images of one scene or texture by over 0.18.
CELL, MOST_CELLS, TOLERANCE = 4, 128, 0.12
# Their errors are also spread out, which those of a faint defect are not.
NOISE_FLOOR, NOISE_PEAK = 6, 8  # grey levels; multiples of the RMS error
CHANNEL_WEIGHTS = (1, 0.3, 0.3)  # Y, Cb, Cr: JPEG keeps colour only coarsely
PROBE_BYTES = 4096
ROBOFLOW = re.compile(r"(.+?)(?:_(?:jpe?g|png|bmp|webp))?\.rf\.[0-9a-z]+", re.IGNORECASE)  # an exported stem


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
        return identity(path)
    except OSError:
        return path


def _same_bytes(paths: Sequence[str], originals: Sequence[str]) -> dict[str, str]:
    """Each of `paths` that has the bytes of one of `originals`, with that one. Few of them are read."""
    sizes = set(map(_size, originals))
    suspects = {path: _same_file(path) for path in paths if _size(path) in sizes} if sizes else {}
    files = {file: path for path, file in suspects.items()}
    sizes = set(map(_size, files.values()))
    originals = [path for path in originals if _size(path) in sizes]
    keys: tuple[Callable[[str], Hashable], ...] = (_middle, content_key)  # the cheaper first
    for key in keys:
        wanted = {key(path): path for path in originals} if files else {}
        found = {file: wanted[own] for file, path in files.items() if (own := key(path)) in wanted}
        files = {file: files[file] for file in found}
    return {path: found[file] for path, file in suspects.items() if file in found}


@lru_cache(maxsize=2 * MAX_COMPARED)
def _thumbnail(path: str, version: Hashable) -> bytes:
    try:
        image = load_image(path, longest=8 * THUMBNAIL)
    except UnreadableImage:
        return bytes(THUMBNAIL**2)
    return image.convert("L").resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR).tobytes()


def _thumbnails(paths: Sequence[str]) -> np.ndarray:
    """(N, D) unit vectors, whose dot products are correlations. A blank image is zero, and like no other."""
    versions = [os.path.exists(path) and os.stat(path).st_mtime_ns for path in paths]
    with ThreadPoolExecutor(usable_cores()) as pool:
        content = b"".join(pool.map(_thumbnail, paths, versions))
    pixels = np.frombuffer(content, np.uint8).reshape(-1, THUMBNAIL**2).astype(np.float32)
    pixels -= pixels.mean(1, keepdims=True)
    return pixels / np.linalg.norm(pixels, axis=1, keepdims=True).clip(min=1e-6)


def _correlations(paths: Sequence[str], originals: Sequence[str] | None) -> Iterator[tuple[int, np.ndarray]]:
    """Each image's position and its correlations: with `originals`, or else with the images before it."""
    columns = _thumbnails(paths if originals is None else originals)
    for start in range(0, len(paths), BLOCK):
        block = _thumbnails(paths[start : start + BLOCK]) @ columns.T
        yield from enumerate(np.tril(block, start - 1) if originals is None else block, start)


def same_picture(first: str, second: str) -> bool:
    """Whether they differ nowhere by more than resizing and compression explain."""
    try:
        images = [load_image(path, longest=2 * CELL * MOST_CELLS) for path in (first, second)]
    except UnreadableImage:
        return False
    width, height = (np.min([each.size for each in images], 0) // CELL).clip(8, MOST_CELLS).tolist()
    one, other = (
        np.asarray(each.resize((width, height), Image.Resampling.BILINEAR).convert("YCbCr"), np.float32)
        for each in images
    )
    errors = (np.abs(one - other) * CHANNEL_WEIGHTS).max(-1)
    noise = NOISE_FLOOR + NOISE_PEAK * np.sqrt(np.mean(errors**2))
    return errors.max() < min(TOLERANCE * np.ptp(one[..., 0]), noise)


def _same_pictures(paths: Sequence[str], originals: Sequence[str] | None = None) -> list[Pair]:
    """Each copy's position, with that of its original: among `originals`, or else earlier among `paths`.

    An image is tried against its nearest few, and an original until a few are no copies of it, the most
    similar first. That bounds the work for a fixed camera, whose thumbnails are all alike.
    """
    suspects: dict[int, list[tuple[float, int]]] = {}
    for at, row in _correlations(paths, originals):
        alike = np.flatnonzero(row > ALIKE)
        for original in alike[np.argsort(-row[alike], stable=True)[:NEAREST]].tolist():
            suspects.setdefault(original, []).append((-row[original], at))

    def confirmed(original: int) -> list[Pair]:
        pairs, tries = [], 1 + SPARE_TRIES // len(suspects)
        for _, at in sorted(suspects[original]):
            if same_picture(paths[at], (originals or paths)[original]):
                pairs.append((at, original))
            elif not (tries := tries - 1):
                break
        return pairs

    with ThreadPoolExecutor(usable_cores()) as pool:
        return [pair for pairs in pool.map(confirmed, suspects) for pair in pairs]


def find_copies(
    paths: Sequence[str], originals: Sequence[str], *, most_bytes: float | None = None
) -> dict[str, str]:
    """Each of `paths` that shows the same picture as one of `originals`, with that one.

    All are compared by their bytes. With `most_bytes`, which may be infinite, only so much is decoded.
    """
    copies = _same_bytes(paths, originals)
    if originals and (rest := [path for path in paths if path not in copies]):
        if most_bytes is not None:
            rest = _within_budget(_named_alike_first(rest, originals), most_bytes)
            originals = _within_budget(originals)
        copies |= {rest[at]: originals[original] for at, original in _same_pictures(rest, originals)}
    return copies


def _named_alike_first(paths: list[str], originals: Sequence[str]) -> list[str]:
    """Labelling tools keep an image's name within the one that they export it under."""
    stems = (UPLOAD_PREFIX.sub("", stem(path)) for path in originals)
    names = {found[1] if (found := ROBOFLOW.fullmatch(each)) else each for each in stems}
    return sorted(paths, key=lambda path: stem(path) not in names)


def _within_budget(paths: Sequence[str], most_bytes: float = np.inf) -> list[str]:
    """The first of them. The bound is no time, since a resumed run must come to the same result."""
    first = paths[:MAX_COMPARED]
    sizes = accumulate(os.path.getsize(path) if os.path.exists(path) else FRAME_BYTES for path in first)
    chosen = [path for path, total in zip(first, sizes, strict=True) if total <= most_bytes]
    if len(chosen) < len(paths):
        log.info(
            "%d of %d images are searched for resized copies, and all for exact ones.",
            len(chosen),
            len(paths),
        )
    return chosen


def copy_pairs(paths: Sequence[str]) -> list[Pair]:
    """Enough pairs of copies to link all that show one picture."""
    sizes = list(map(_size, paths))
    counts, first = Counter(sizes), dict[str, int]()
    exact = [
        (at, first.setdefault(content_key(path), at))
        for at, path in enumerate(paths)
        if counts[sizes[at]] > 1
    ]
    return exact + _same_pictures(_within_budget(paths))


def near_duplicate_pairs(paths: Sequence[str]) -> list[Pair]:
    """Enough pairs to link the near-duplicates: images of one scene, whose details may differ."""
    group, pairs = np.arange(min(len(paths), MAX_COMPARED)), []
    for at, row in _correlations(paths[:MAX_COMPARED], None):
        for other in np.unique(group[row > ALIKE]).tolist():
            group[group == other] = at
            pairs.append((at, other))
    return pairs
