"""What the names of files and folders say in the layouts that data sets come in."""

import os
import re
from collections.abc import Collection
from functools import cache, lru_cache

from fewbox.core.paths import shared_prefix
from fewbox.datasets.files import stem

_WORD = r"(trainval|train|val|test)(?:ing|id|idation)?(?:set)?"
_FILLER = r"(?:obj|data|set|split|images?|imgs?|labels?|annotations?|coco|voc|yolo|[\d_ -])*"

IMAGE_FOLDER = re.compile(r"(jpeg|png)?images?|imgs?", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"labels?|annotations?|annots?|anns?|xmls?", re.IGNORECASE)
NOTES = re.compile(r"readme.*|licen[cs]e.*|notes|requirements", re.IGNORECASE)
MASK_FOLDER = re.compile(
    r"segmentation(class|object)\w*|masks|trimaps?|panoptic_\w+|\w+_pixelmaps|\w*visuali[sz]ations?",
    re.IGNORECASE,
)
# Names that photos have too: a folder `mask` may hold faces.
_MASK_WORD = r"(?:mask|trimap|seg|segmentation|label|annotation|gt|vis|viz|preview|overlay)s?"
MAYBE_MASK_FOLDER = re.compile(rf"(\w+[_-])?{_MASK_WORD}", re.IGNORECASE)
MASK_ENDING = re.compile(rf"[_.-]{_MASK_WORD}$", re.IGNORECASE)


def split_in(name: str) -> str:
    """The split that a file name like `instances_train2017` speaks of, or an empty string."""
    found = set(re.findall(f"(?<![a-z]){_WORD}(?![a-z])", name.lower()))
    return "trainval" if found == {"train", "val"} else found.pop() if len(found) == 1 else ""


def folder_split(name: str) -> str:
    """The split that a folder holds. `valid` and `obj_train_data` hold one; `test_rig` does not."""
    match = re.fullmatch(_FILLER + _WORD + _FILLER, name.lower())
    return match[1] if match else ""


def split_name(name: str) -> str:
    """One spelling for each split."""
    return folder_split(name) or name.strip().lower()


def is_layout_folder(name: str) -> bool:
    """Whether a folder of this name is a part of a data set, not a whole one."""
    return bool(folder_split(name) or IMAGE_FOLDER.fullmatch(name) or LABEL_FOLDER.fullmatch(name))


@lru_cache(maxsize=4096)
def shared_folder(folder: str) -> str:
    """What a folder of images and the folder of their labels have in common."""
    parts = folder.split(os.sep)
    return os.sep.join(p for p in parts if not (IMAGE_FOLDER.fullmatch(p) or LABEL_FOLDER.fullmatch(p)))


def tails(path: str) -> list[str]:
    """Ever shorter ends of a path from another machine. None loses a last folder that names its split."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")][-16:]
    last = next((at for at in range(len(parts))[:-3:-1] if folder_split(parts[at])), len(parts))
    return ["/".join(parts[at:]) for at in range(last + 1)]


def masks_among(images: Collection[str]) -> set[str]:
    """The masks and previews: those in a folder named for them, or named so after another of the images."""
    shared = len(shared_prefix(images))

    @cache
    def lies_in(folder: str, names: re.Pattern[str]) -> bool:
        return any(map(names.fullmatch, folder[shared:].split(os.sep)))

    masks, suspects, photos = set(), {}, set()
    for path in images:
        folder, name = path.rpartition(os.sep)[0], stem(path)
        if lies_in(folder, MASK_FOLDER):
            masks.add(path)
        elif (original := MASK_ENDING.sub("", name)) != name or lies_in(folder, MAYBE_MASK_FOLDER):
            suspects[path] = original
        else:
            photos.add(name)
    return masks.union(path for path, original in suspects.items() if original in photos)
