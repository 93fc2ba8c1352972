"""The part of a class tree that a run needs. Nothing here imports torch."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fewbox.classes.nodes import ROOT, Tree, other, spelling
from fewbox.classes.tree_files import read_tree
from fewbox.classes.wordnet import is_synset_id, senses
from fewbox.core.errors import InputError


class MissingClass(InputError):
    def __init__(self, name: str, origin: object) -> None:
        super().__init__(
            f"{origin} has no node for the class {name!r}. Add a line for it, or run `fewbox tree` with it."
        )
        self.name = name


def find_nodes(tree: Tree, classes: Sequence[str], origin: object) -> dict[int, str]:
    """The node of each class: by its name or id, else by its spelling, else by what WordNet says it means."""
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
    return fitted(read_tree(path, classes), classes, path).to_json()
