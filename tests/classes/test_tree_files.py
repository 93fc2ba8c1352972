import pytest
from hypothesis import given
from hypothesis import strategies as st

from fewbox.classes.tree import MissingClass, Tree, tree_for
from fewbox.classes.tree_files import darknet_files, outline, read_tree
from fewbox.core.errors import InputError

DEFECTS = {"defect": None, "crack": "defect", "hairline": "crack", "wide crack": "crack", "pit": "defect"}


def parents_of(tree):
    tree = Tree(**tree) if isinstance(tree, dict) else tree
    return {name: tree.names[p] if p >= 0 else None for name, p in zip(tree.names, tree.parents, strict=True)}


def written(folder, text, name="classes.txt"):
    (folder / name).write_bytes(text.encode())
    return folder / name


@pytest.mark.parametrize(
    "text",
    [
        "defect\n  crack\n    hairline\n    wide crack\n  pit\n",
        "\ufeff# ours\r\ndefect \r\n\tcrack\r\n\r\n\t\thairline # thin\r\n\t\twide crack\r\n\tpit",
        "defect:\n  crack:\n    - hairline\n    - wide crack\n  pit:\n",
        "defect > crack > hairline\ndefect > crack > wide crack\ndefect > pit\n",
        "crack → hairline\ncrack->wide crack\ndefect -> crack\ndefect → pit\n",
    ],
)
def test_every_way_to_write_an_outline_gives_one_tree(tmp_path, text):
    assert parents_of(read_tree(written(tmp_path, text))) == DEFECTS


def test_a_darknet_tree_takes_its_names_from_beside_it(tmp_path):
    path = written(tmp_path, "a -1\nb 0\nc 1\nd 1\ne 0\n", "own.tree")
    assert parents_of(read_tree(path)) == {"a": None, "b": "a", "c": "b", "d": "b", "e": "a"}
    written(tmp_path, "\n".join(DEFECTS), "own.names")
    assert parents_of(read_tree(path)) == DEFECTS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.tree", "a -1\nb 2\nc 1\n", r"a\.tree, line 2: 'b' is its own ancestor"),
        ("a.tree", "a -1\n\nb 7\n", r"a\.tree, line 3: the parent 7 is unknown"),
        ("a.tree", "a -1\nb 0\nb 0\n", r"a\.tree, line 3: the id 'b' is repeated from line 2"),
        ("a.tree", "a -1\nb\n", r"a\.tree, line 2: expected an id"),
        ("a.txt", "a > b\nb > c\nc > a\n", r"a\.txt, line 3: 'a' is its own ancestor"),
        ("a.txt", "a\n  b\nc\n  b\n", r"a\.txt, line 4: 'b' is repeated from line 2"),
        ("a.txt", "a\n  b\n  b\n", r"a\.txt, line 3: 'b' is repeated from line 2"),
        ("a.txt", "a\n  b = 3\n", r"a\.txt, line 2: expected a name"),
        ("a.txt", "".join(" " * n + f"n{n}\n" for n in range(60)), r"a\.txt, line 51: .* over 50 levels"),
        ("a.txt", "# fewbox tree, format 2\na\n", "format 2.*Upgrade"),
        ("a.txt", "\n# nothing\n", "holds no tree"),
    ],
)
def test_a_bad_tree_is_refused_with_its_file_and_line(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read_tree(written(tmp_path, text, name))


@given(st.text(st.sampled_from('ab01- \t\n>#=":\\')), st.sampled_from(["fuzz.tree", "fuzz.txt"]))
def test_any_text_is_a_tree_or_an_input_error(tmp_path_factory, text, name):
    try:
        tree = read_tree(written(tmp_path_factory.getbasetemp(), text, name))
    except InputError as error:
        assert name in str(error)
    else:
        assert len(tree.pruned(range(len(tree.names))).names) == len(set(tree.names))


@given(
    st.lists(st.text(st.sampled_from('ab1é猫 ->→#=":\\\n'), min_size=1), min_size=1, max_size=6, unique=True)
)
def test_any_name_comes_back_from_an_outline(tmp_path_factory, names):
    tree = Tree(names, [node // 2 - 1 for node in range(len(names))], [""] * len(names))
    path = written(tmp_path_factory.getbasetemp(), outline(tree), "names.tree")
    assert parents_of(read_tree(path)) == parents_of(tree)


def test_a_run_keeps_its_classes_and_the_forks_above_them(tmp_path):
    path = written(tmp_path, "thing > defect > crack > Hair_line\ncrack > wide\ndefect > pit\nthing > tool")
    assert parents_of(tree_for(path, ["pit", "hairline"])) == {
        "defect": None,
        "hairline": "defect",
        "pit": "defect",
    }
    with pytest.raises(MissingClass, match=r"classes\.txt has no node for the class 'dent'"):
        tree_for(path, ["pit", "dent"])


def test_an_only_kind_gets_a_sibling_to_be_told_from(tmp_path):
    tree = tree_for(written(tmp_path, "dog > terrier"), ["dog", "terrier"])
    assert parents_of(tree) == {"dog": None, "terrier": "dog", "dog (other)": "dog"}


def test_darknets_files_are_read_back(tmp_path):
    tree = read_tree(written(tmp_path, "defect > crack > hairline\ncrack > wide crack\ndefect > pit"))
    for suffix, text in darknet_files(tree.pruned(range(5)), ["hairline", "pit"]).items():
        written(tmp_path, text, f"out{suffix}")
    assert (tmp_path / "out.tree").read_text().split()[1::2] == ["-1", "0", "0", "1", "1"]
    assert (tmp_path / "out.map").read_text() == "3\n2\n"
    assert parents_of(read_tree(tmp_path / "out.tree")) == DEFECTS


def test_the_released_tree_finds_classes_by_its_map_and_by_wordnet(real_data):
    classes = (real_data / "darknet/coco.names").read_text().splitlines()
    tree = Tree(**tree_for(real_data / "darknet/9k.tree", [*classes, "Alsatian"]))
    assert tree.ids[tree.nodes["tvmonitor"]] == "n03211117"  # "display" in 9k.names
    assert tree.ids[tree.nodes["Alsatian"]] == "n02106662"  # "German shepherd"
    assert tree.nodes["dog"] in tree.upwards(tree.nodes["Alsatian"])
