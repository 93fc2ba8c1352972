"""When two class names are one class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence


def normalize_name(name: str) -> str:
    """The name without what cannot be seen: outer and odd spaces, control codes, how an accent is encoded."""
    name = name.encode(errors="backslashreplace").decode()  # a folder's name need not be UTF-8
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", unicodedata.normalize("NFC", name)).split())


def class_key(class_lists: Iterable[Sequence[str]]) -> Callable[[str], str]:
    """A function that gives one key to all spellings of a class.

    Case and outer spaces make no difference, unless one of the lists has both spellings (`K` and `k`).
    """
    cased = set()
    for names in class_lists:
        spellings = Counter(name.casefold() for name in set(map(normalize_name, names)))
        cased |= {folded for folded, count in spellings.items() if count > 1}

    def key(name: str) -> str:
        name = normalize_name(name)
        return name if name.casefold() in cased else name.casefold()

    return key


def merge_names(
    names: Sequence[str], class_lists: Iterable[Sequence[str]]
) -> tuple[tuple[str, ...], list[int]]:
    """The classes among `names`, each in its first spelling, and the class of each name."""
    key = class_key(class_lists)
    spelling: dict[str, str] = {}
    for name in names:
        spelling.setdefault(key(name), normalize_name(name))
    index = {each: at for at, each in enumerate(spelling)}
    return tuple(spelling.values()), [index[key(name)] for name in names]
