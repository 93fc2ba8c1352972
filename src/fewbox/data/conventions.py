"""What the names of files and folders say in the layouts that data sets come in."""

import os
import re
from functools import lru_cache

IMAGE_FOLDER = re.compile(r"(jpeg|png)?images?|imgs?", re.IGNORECASE)
LABEL_FOLDER = re.compile(r"labels?|annotations?|annots?|anns?|xmls?", re.IGNORECASE)
MASK_FOLDER = re.compile(r"segmentation(class|object)\w*|masks?|panoptic_\w+|\w+_pixelmaps", re.IGNORECASE)
_SPLIT = re.compile(r"(?<![a-z])(trainval|train|val|test)(?:ing|id|idation)?(?:set)?(?![a-z])", re.IGNORECASE)


def split_in(name: str) -> str:
    """The split that a name like `valid` or `instances_train2017` speaks of, or an empty string."""
    found = {word.lower() for word in _SPLIT.findall(name)}
    return "trainval" if found == {"train", "val"} else found.pop() if len(found) == 1 else ""


def split_name(name: str) -> str:
    """One spelling for each split."""
    return split_in(name) or name.strip().lower()


@lru_cache(maxsize=4096)
def shared_folder(folder: str) -> str:
    """What a folder of images and the folder of their labels have in common."""
    parts = folder.split(os.sep)
    return os.sep.join(p for p in parts if not (IMAGE_FOLDER.fullmatch(p) or LABEL_FOLDER.fullmatch(p)))


def tails(path: str) -> list[str]:
    """Ever shorter ends of a path from another machine. None loses the folder that names its split."""
    parts = [part for part in path.replace("\\", "/").split("/") if part not in ("", ".", "..")][-16:]
    last = max(
        (at for at, part in enumerate(parts) if _SPLIT.fullmatch(part.rstrip("0123456789"))), default=16
    )
    return ["/".join(parts[at:]) for at in range(min(last, len(parts)) + 1)]
