"""A tree of classes, and the names of its nodes. Nothing here imports torch."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

ROOT = -1  # the parent of the top-level nodes; it has no logit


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
