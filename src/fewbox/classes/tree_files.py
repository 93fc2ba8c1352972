"""Trees as files: an outline, which `fewbox tree` and users write, and darknet's .tree, .names and .map."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from fewbox.classes.nodes import ROOT, Tree, distinct_names, spelling
from fewbox.core.errors import InputError
from fewbox.core.stored import FORMATS, check_format

MAX_BYTES = 5_000_000  # YOLO9000's tree has 140 kB
MAX_DEPTH = 50
HEADER = re.compile(r"# fewbox tree, format (\d{1,9})")
DARKNET_LINE = re.compile(r"(\S+)\s+(-?\d{1,9})")
# One node of an outline's line: a name, bare or in JSON's quotes, maybe its id, then an arrow or the end.
OUTLINE_NODE = re.compile(
    r'\s*(?:(?P<quoted>"(?:[^"\\\t]|\\["\\/bfnrt]|\\u[0-9a-f]{4})+")|(?P<bare>[^"\s>→#=][^>→#=\t]*+))'
    r"(?:\s*=\s*(?P<id>n\d{8}))?\s*(?:[>→]|(?:#.*)?$)"
)


def numbered_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that hold something, each with its number."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is not a text file of under {MAX_BYTES // 10**6} MB. Check the path.")
        lines = path.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path}: {error}. It must be text, saved as UTF-8.") from error
    return [(number, line.rstrip()) for number, line in enumerate(lines, 1) if line.strip()]


def read_names(path: Path) -> list[str]:
    return [line.strip() for _, line in numbered_lines(path)]


def read_map(path: Path, tree: Tree) -> list[int]:
    """The node of each class of a data set."""
    nodes: dict[int, int] = {}
    for number, line in numbered_lines(path):
        if not re.fullmatch(r"\s*\d{1,9}", line) or int(line) >= len(tree.names):
            raise InputError(f"{path}, line {number}: give a node's number, 0 to {len(tree.names) - 1}.")
        if nodes.setdefault(int(line), number) != number:
            raise InputError(f"{path}, line {number}: repeats line {nodes[int(line)]}. Give another node.")
    return list(nodes)


def read_tree(path: Path, classes: Collection[str] = ()) -> Tree:
    """A tree in either form. Darknet's maps beside it say which nodes the `classes` are."""
    lines = numbered_lines(path)
    if header := lines and HEADER.fullmatch(lines[0][1]):
        check_format(int(header[1]), "tree", path)
    nodes = [(number, line) for number, line in lines if not line.lstrip().startswith("#")]
    if not nodes:
        raise InputError(f"{path} holds no tree. Write a name on each line, indented under its parent.")
    first = DARKNET_LINE.fullmatch(nodes[0][1].strip())
    if first and not header and (path.suffix == ".tree" or int(first[2]) == ROOT):
        return with_maps(read_darknet_tree(path, nodes), path, classes)
    return read_outline(path, nodes)


def checked(tree: Tree, path: Path, numbers: Sequence[int]) -> Tree:
    """`numbers` holds the line of each node."""
    for node, number in enumerate(numbers):
        seen: set[int] = set()
        for above in tree.upwards(node):
            if above in seen:
                raise InputError(
                    f"{path}, line {numbers[above]}: {tree.names[above]!r} is its own ancestor. "
                    "Give it another parent, to break the cycle."
                )
            if len(seen) == MAX_DEPTH:
                raise InputError(f"{path}, line {number}: a cycle, or over {MAX_DEPTH} levels. Shorten it.")
            seen.add(above)
    return tree


def read_outline(path: Path, lines: Sequence[tuple[int, str]]) -> Tree:
    """A node's parent is the name before it in `a > b > c`, else the last name on a line less indented."""
    parents: dict[str, str | None] = {}
    ids: dict[str, str] = {}
    numbers: dict[str, int] = {}  # the line that gave a node its parent
    ends: dict[str, int] = {}  # the line that ends with a node
    above: list[tuple[int, str]] = []  # indentation and name
    for number, line in lines:
        indentation = len(line.expandtabs(4)) - len(line.expandtabs(4).lstrip())
        above = [(own, name) for own, name in above if own < indentation]
        parent = above[-1][1] if above else None
        for name, id_ in outline_nodes(line, f"{path}, line {number}"):
            if parent is not None and parents.get(name) not in (None, parent):
                raise InputError(
                    f"{path}, line {number}: {name!r} is repeated from line {numbers[name]}, under another "
                    "parent. Remove or rename one."
                )
            if parents.get(name) is None:
                parents[name], ids[name], numbers[name] = parent, id_, number
            parent = name
        if ends.setdefault(name, number) != number:
            raise InputError(
                f"{path}, line {number}: {name!r} is repeated from line {ends[name]}. Remove one."
            )
        above.append((indentation, name))
    nodes = {None: ROOT} | {name: node for node, name in enumerate(parents)}
    tree = Tree(list(parents), [nodes[parent] for parent in parents.values()], list(ids.values()))
    return checked(tree, path, list(numbers.values()))


def outline_nodes(line: str, place: str) -> list[tuple[str, str]]:
    """The names on a line, each with its id. The dashes and colons of a YAML outline are passed over."""
    text, nodes, start = line.strip().removeprefix("- ").replace(" -> ", " > "), [], 0
    while start < len(text):
        if not (found := OUTLINE_NODE.match(text, start)):
            raise InputError(f'{place}: expected a name, or `a > b`. Put a name with #, = or > in "quotes".')
        name = json.loads(found["quoted"], strict=False) if found["quoted"] else found["bare"].rstrip(" :-")
        nodes.append((name, found["id"] or ""))
        start = found.end()
    return nodes


def outline(tree: Tree, node: int = ROOT, depth: int = 0) -> str:
    text = f"# fewbox tree, format {FORMATS['tree']}\n" if node == ROOT else ""
    for child in tree.children.get(node, ()):
        name, id_ = tree.names[child], tree.ids[child]
        if not re.fullmatch(r"\w([\w ()'.,/-]*[\w).])?", name):
            name = json.dumps(name).replace(">", r"\u003e")
        text += "  " * depth + (f"{name} = {id_}\n" if id_ else f"{name}\n") + outline(tree, child, depth + 1)
    return text


def read_darknet_tree(path: Path, lines: Sequence[tuple[int, str]]) -> Tree:
    """Lines of an id and the place of its parent. A .names file beside it names the nodes."""
    numbers: dict[str, int] = {}
    parents = []
    for number, line in lines:
        place = f"{path}, line {number}"
        if not (found := DARKNET_LINE.fullmatch(line.strip())):
            raise InputError(f"{place}: expected an id without spaces, then its parent's number or -1.")
        if numbers.setdefault(found[1], number) != number:
            raise InputError(
                f"{place}: the id {found[1]!r} is repeated from line {numbers[found[1]]}. Rename one."
            )
        if not ROOT <= int(found[2]) < len(lines):
            raise InputError(f"{place}: the parent {found[2]} is unknown. Give -1, or 0 to {len(lines) - 1}.")
        parents.append(int(found[2]))
    tree = checked(Tree(list(numbers), parents, list(numbers)), path, list(numbers.values()))
    names = path.with_suffix(".names")
    return with_names(tree, names) if names.is_file() and names != path else tree


def with_names(tree: Tree, path: Path) -> Tree:
    names = read_names(path)
    if len(names) != len(tree.ids):
        raise InputError(
            f"{path} has {len(names)} names, but its tree has {len(tree.ids)} nodes. Give one each."
        )
    return replace(tree, names=distinct_names(names, tree.ids))


def with_maps(tree: Tree, path: Path, classes: Collection[str]) -> Tree:
    """Beside 9k.tree, coco9k.map gives the nodes of the classes in coco.names."""
    wanted, ending = {spelling(name) for name in classes}, f"{path.stem}.map"
    for file in sorted(path.parent.glob("*.map")):
        names_file = file.with_name(file.name.removesuffix(ending) + ".names")
        if file.name.endswith(ending) and names_file.is_file():
            pairs = mapped(tree, file, names_file).items()
            tree = tree.named({node: name for node, name in pairs if spelling(name) in wanted})
    return tree


def mapped(tree: Tree, map_file: Path, names_file: Path) -> dict[int, str]:
    nodes, names = read_map(map_file, tree), read_names(names_file)
    if len(nodes) != len(set(names)) or len(nodes) != len(names):
        raise InputError(f"{map_file} has {len(nodes)} lines. Give {names_file} as many different names.")
    return dict(zip(nodes, names, strict=True))


def darknet_files(tree: Tree, classes: Sequence[str]) -> dict[str, str]:
    """The text of each of darknet's files, by suffix."""
    ids = [id_ or f"node{node}" for node, id_ in enumerate(tree.ids)]
    return {
        ".tree": "".join(f"{id_} {parent}\n" for id_, parent in zip(ids, tree.parents, strict=True)),
        ".names": "".join(f"{name}\n" for name in tree.names),
        ".map": "".join(f"{tree.nodes[name]}\n" for name in classes),
    }
