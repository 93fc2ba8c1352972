"""WordNet's nouns, and YOLO9000's rule for making a tree of them."""

import lzma
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from fewbox.classes.nodes import ROOT, Tree, distinct_names, spelling

TABLE = Path(__file__).with_name("wordnet.xz")  # made by scripts/make_wordnet_table.py
# Class names of well-known data sets that WordNet lacks, or takes for something else.
USUAL_SENSES = {
    "cake": "n07628870",
    "chicken": "n01791625",
    "kite": "n03621473",
    "motorbike": "n03790512",
    "people": "n00007846",
    "plant": "n00017222",
    "plate": "n03959485",
    "pottedplant": "n11536230",
    "seal": "n02076196",
    "sportsball": "n02778669",
    "stopsign": "n06794110",
    "toilet": "n04446521",
    "trafficsign": "n06794110",
    "van": "n04520170",
}


class Concept(NamedTuple):
    hypernyms: list[str]
    word: str
    definition: str


@cache
def rows() -> dict[str, str]:
    lines = lzma.decompress(TABLE.read_bytes()).decode().splitlines()
    return {f"n{line[:8]}": line[9:] for line in lines}


def concept(id_: str) -> Concept:
    hypernyms, words, definition = rows()[id_].split("\t")
    word = words.partition(":")[0].replace("_", " ")
    return Concept([f"n{offset}" for offset in hypernyms.split()], word, definition)


@cache
def index() -> dict[str, dict[int, str]]:
    """The senses of each spelling, by rank."""
    ranked: dict[str, dict[int, str]] = defaultdict(dict)
    for id_, row in rows().items():
        for entry in row.split("\t")[1].split():
            word, _, rank = entry.rpartition(":")
            ranked[spelling(word)][int(rank)] = id_
    return dict(ranked)


def is_synset_id(name: str) -> bool:
    return re.fullmatch(r"n\d{8}", name) is not None


def senses(name: str) -> list[str]:
    """The ids of what a class name may mean, likeliest first. A plural may mean what its singular does."""
    if is_synset_id(name):
        return [name] if name in rows() else []
    key = spelling(name)
    forms = [key, key.removesuffix("s"), key.removesuffix("es"), re.sub("ies$", "y", key)]
    usual = [USUAL_SENSES[form] for form in forms if form in USUAL_SENSES]
    listed = [id_ for form in forms for _, id_ in sorted(index().get(form, {}).items())]
    return list(dict.fromkeys(usual + listed))


def paths_to_root(id_: str) -> list[list[str]]:
    above = [path for hypernym in concept(id_).hypernyms for path in paths_to_root(hypernym)]
    return [[id_, *path] for path in above or [[]]]


def shortest_path_tree(ids: Collection[str]) -> dict[str, str | None]:
    """Each concept's parent. Concepts with one path go in first, then each other by the fewest new edges.

    Of equal paths, the one through more of the `ids` wins, and then the one that WordNet lists first.
    """
    parents: dict[str, str | None] = {}
    paths = {id_: paths_to_root(id_) for id_ in ids}

    def new_edges(path: list[str]) -> int:
        return next((place for place, id_ in enumerate(path) if id_ in parents), len(path))

    for id_ in sorted(paths, key=lambda id_: (len(paths[id_]) > 1, id_)):
        path = min(paths[id_], key=lambda path: (new_edges(path), -len(paths.keys() & path)))
        parents |= zip(path[: new_edges(path)], [*path[1:], None], strict=False)
    return parents


def word_tree(chosen: Mapping[str, str | None]) -> Tree:
    """A tree of the class names, given the sense of each.

    A name with no sense is at the top level. One whose sense an earlier name has is a kind of that one.
    """
    parents = shortest_path_tree({id_ for id_ in chosen.values() if id_})
    nodes = {id_: node for node, id_ in enumerate(parents)}
    ids, above = list(parents), [nodes[parent] if parent else ROOT for parent in parents.values()]
    words = distinct_names([concept(id_).word for id_ in ids], ids)
    classes: dict[int, str] = {}
    for name, id_ in chosen.items():
        if id_ and nodes[id_] not in classes:
            classes[nodes[id_]] = name
        else:
            classes[len(ids)] = name
            words, above, ids = [*words, name], [*above, nodes[id_] if id_ else ROOT], [*ids, ""]
    return Tree(words, above, ids).named(classes).pruned(classes)
