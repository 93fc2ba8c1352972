"""A tree of classes, and the part of it that a run needs. Nothing here imports torch."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fewbox.errors import InputError

ROOT = -1  # the parent of the top-level nodes; it has no logit


class MissingClass(InputError):
    def __init__(self, name: str, origin: object) -> None:
        super().__init__(
            f"{origin} has no node for the class {name!r}. Add a line for it, or run `fewbox tree` with it."
        )
        self.name = name


@dataclass(frozen=True)
class Tree:
    """Nodes in the order of their logits. A class is the node that has its name."""

    names: Sequence[str]  # no two are equal
    parents: Sequence[int]
    ids: Sequence[str]  # WordNet's or darknet's; empty where a node has none

    @cached_property
    def children(self) -> dict[int, list[int]]:
        children = defaultdict(list)
        for node, parent in enumerate(self.parents):
            children[parent].append(node)
        return dict(children)

    @cached_property
    def nodes(self) -> dict[str, int]:
        return {name: node for node, name in enumerate(self.names)}

    def upwards(self, node: int) -> Iterator[int]:
        """The node, its parent, and so on to the top level."""
        while node != ROOT:
            yield node
            node = self.parents[node]

    def is_in_order(self) -> bool:
        """Whether parents come before their children, and siblings are adjacent."""
        return all(parent < own[0] == own[-1] + 1 - len(own) for parent, own in self.children.items())

    def named(self, classes: Mapping[int, str]) -> "Tree":
        """With some nodes renamed. Any other node that had one of those names gives it up."""
        taken = set(classes.values())
        names = [
            classes.get(node) or (f"{name} ({self.ids[node] or node})" if name in taken else name)
            for node, name in enumerate(self.names)
        ]
        return replace(self, names=names)

    def pruned(self, keep: Collection[int]) -> "Tree":
        """Only these nodes and the forks above them. Parents come first, and siblings are adjacent."""
        needed = {above for node in keep for above in self.upwards(node)}
        branches = Counter(self.parents[node] for node in needed)
        kept = set(keep) | {node for node in needed if branches[node] > 1}
        below = defaultdict(list)
        for node in sorted(kept):
            below[next((n for n in self.upwards(self.parents[node]) if n in kept), ROOT)].append(node)
        order, parents = list(below[ROOT]), [ROOT] * len(below[ROOT])
        for place, node in enumerate(order):  # which grows, breadth first
            order += below[node]
            parents += [place] * len(below[node])
        return Tree([self.names[node] for node in order], parents, [self.ids[node] for node in order])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def spelling(name: str) -> str:
    """One key for `Traffic_light`, `traffic light` and `trafficlight`."""
    return re.sub(r"[\s_.'-]", "", unicodedata.normalize("NFC", name).casefold())


def other(name: str) -> str:
    """The name of the leaf that stands for those of a class that are none of its kinds in the tree."""
    return f"{name} (other)"


def distinct_names(names: Sequence[str], ids: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({id_})" for name, id_ in zip(names, ids, strict=True)]


def find_nodes(tree: Tree, classes: Sequence[str], origin: object) -> dict[int, str]:
    """The node of each class: by its name or id, else by its spelling, else by what WordNet says it means."""
    from fewbox.classes.wordnet import is_synset_id, senses

    by_id = {id_: node for node, id_ in enumerate(tree.ids)}
    exact, by_spelling = by_id | tree.nodes, defaultdict(list)
    for node, name in enumerate(tree.names):
        by_spelling[spelling(name)].append(node)
    found: dict[int, str] = {}
    for name in classes:
        nodes = [exact[name]] if name in exact else by_spelling[spelling(name)]
        if len(nodes) != 1 and any(map(is_synset_id, tree.ids)):
            nodes = [by_id[sense] for sense in senses(name) if sense in by_id][:1]
        if len(nodes) != 1:
            raise MissingClass(name, origin)
        if found.setdefault(nodes[0], name) != name:
            raise InputError(
                f"{origin}: the classes {found[nodes[0]]!r} and {name!r} are both the node "
                f"{tree.names[nodes[0]]!r}. Give each its own line, or one name in the data."
            )
    return found


def fitted(tree: Tree, classes: Sequence[str], origin: object) -> Tree:
    """The part of a tree that these classes need.

    A softmax over an only child is always 1, which would make every dog a terrier. So a class with
    just one kind below it gets a second, `other`.
    """
    tree = tree.named(find_nodes(tree, classes, origin))
    wanted = [*classes, *map(other, classes)]
    tree = tree.pruned([tree.nodes[name] for name in wanted if name in tree.nodes])
    kinds = [tree.nodes[name] for name in classes if tree.parents[tree.nodes[name]] != ROOT]
    lone = sorted(tree.parents[node] for node in kinds if len(tree.children[tree.parents[node]]) == 1)
    names = [*tree.names, *(other(tree.names[node]) for node in lone)]
    return Tree(names, [*tree.parents, *lone], [*tree.ids, *[""] * len(lone)]).pruned(range(len(names)))


def tree_for(path: Path, classes: Sequence[str]) -> dict[str, Any]:
    """What a model file keeps of the tree in a file."""
    from fewbox.classes.tree_files import read_tree

    return fitted(read_tree(path, classes), classes, path).to_json()
