import subprocess
import sys

import pytest

import fewbox
from fewbox.classes import wordnet
from fewbox.classes.tree_files import read_tree
from fewbox.core.errors import InputError


def ancestors(tree, name):
    return [tree.names[node] for node in tree.upwards(tree.nodes[name])][1:]


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("diningtable", "dining table"),
        ("tvmonitor", "television monitor"),
        ("pottedplant", "pot plant"),
        ("traffic_light", "traffic light"),
        ("Hot-Dog", "hotdog"),
        ("Platelets", "platelet"),
        ("puppies", "puppy"),
        ("n02084071", "dog"),
    ],
)
def test_names_resolve_as_data_sets_spell_them(name, word):
    assert wordnet.concept(wordnet.senses(name)[0]).word == word


def test_the_usual_senses_and_the_released_ids_are_in_the_table(real_data):
    ids = (real_data / "darknet/9k.labels").read_text().split()
    assert {*ids, *wordnet.USUAL_SENSES.values()} <= wordnet.rows().keys()


def test_a_concept_with_two_paths_takes_the_one_that_adds_fewer_edges():
    dog, wolf, canine, domestic_animal = "n02084071", "n02114100", "n02083346", "n01317541"
    assert wordnet.shortest_path_tree([dog])[dog] == domestic_animal
    assert wordnet.shortest_path_tree([dog, wolf])[dog] == canine


def test_the_command_nests_pins_and_reports(tmp_path):
    names = ["terrier", "dog", "cat", "mouse", "Mouse=n03793489", "crazing", "pit=none", "sofa", "couch"]
    made = fewbox.tree(names, out=tmp_path / "pets.tree", darknet=tmp_path / "darknet")
    tree = read_tree(tmp_path / "pets.tree")
    assert ancestors(tree, "terrier")[:2] == ["dog", "carnivore"]
    assert ancestors(tree, "mouse")[0] == "instrumentality"
    assert ancestors(tree, "couch")[0] == "sofa"
    assert ancestors(tree, "crazing") == ancestors(tree, "pit") == []
    assert "crazing  has no WordNet sense" in str(made) and "n02084071  dog: a member of" in str(made)
    assert ancestors(read_tree(tmp_path / "darknet.tree"), "terrier") == ancestors(tree, "terrier")
    with pytest.raises(InputError, match="--overwrite"):
        fewbox.tree(["dog"], out=tmp_path / "pets.tree")
    with pytest.raises(InputError, match="no such noun"):
        fewbox.tree(["dog=n123"], out=tmp_path / "other.tree")


def test_names_come_from_files_and_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.names").write_text("bus\ntraffic light\n")
    (tmp_path / "train").mkdir()
    (tmp_path / "train/boxes.json").write_text(
        '{"images": [{"id": 1, "file_name": "a.jpg", "width": 9, "height": 9}],'
        '"categories": [{"id": 1, "name": "dog"}],'
        '"annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}]}'
    )
    assert list(fewbox.tree(["train", "own.names"], out="a").senses) == ["dog", "bus", "traffic light"]
    assert list(fewbox.tree(["train", "tv/monitor"], out="b").senses) == ["train", "tv/monitor"]
    with pytest.raises(InputError, match="missing"):
        fewbox.tree(["train/missing"], out="c")


def test_tree_and_anchors_import_no_torch():
    code = "import sys, fewbox; fewbox.tree, fewbox.anchors; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
