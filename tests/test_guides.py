"""The commands and the Python examples of the README and the guides, run as written at a small size."""

import re
import shlex
import shutil
from pathlib import Path

import av
import pytest
import yaml
from PIL import Image
from predictors.test_darknet import CFG, write_weights

import fewbox
from fewbox.cli import COMMANDS, main
from fewbox.predictors.darknet import describe

ROOT = Path(__file__).parents[1]
# The protocols have a test of their own, which builds the data sets that they name.
PAGES = [
    ROOT / "README.md",
    *(page for page in sorted(ROOT.glob("docs/**/*.md")) if page.stem != "protocols"),
]
SMALL = {"backbone": "test_resnet", "image_size": 64, "batch": 2, "device": "cpu", "precision": "fp32"}
SMALL_NETWORK = {"weights": "random", "width": 16}


def examples(page):
    """Each block of Python, and each fewbox command as its words."""
    for language, block in re.findall(r"```(\w*)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        if language == "python":
            yield block
        else:
            lines = re.findall(r"(?m)^(?:torchrun .* -m )?fewbox (.*)", block.replace("\\\n", ""))
            yield from (shlex.split(line, comments=True) for line in lines)


@pytest.fixture(scope="module")
def home(shapes, tmp_path_factory):
    """A folder with all that the pages name."""
    folder = tmp_path_factory.mktemp("home")
    for name in ("my-data", "test-data"):
        shutil.copytree(shapes, folder / name)
    for name, numbers in (
        ("new-images", (30, 31)),
        ("sorted-images/nut", (32, 33)),
        ("sorted-images/screw", (34, 35)),
    ):
        (folder / name).mkdir(parents=True)
        for number in numbers:
            shutil.copy(shapes / f"00{number}.jpg", folder / name)
    shutil.copy(shapes / "0036.jpg", folder / "part.jpg")
    fewbox.convert(shapes, to="cvat", out=folder / "corrected.xml")
    (folder / "more-names.names").write_text("screw\n")
    (folder / "coco.names").write_text("a\nb\nc\n")
    (folder / "yolov2.cfg").write_text(CFG)
    write_weights(folder / "yolov2.weights", describe(folder / "yolov2.cfg")[1])
    with av.open(folder / "clip.mp4", "w") as video:
        stream = video.add_stream("mpeg4", 10, width=96, height=96)
        video.mux(
            [*stream.encode(av.VideoFrame.from_image(Image.open(folder / "part.jpg"))), *stream.encode()]
        )
    (folder / "small.yaml").write_text(yaml.safe_dump({"network": SMALL_NETWORK}))
    plain = {
        "method": "supervised",
        "network": SMALL_NETWORK | {"vote_iou": 0},
        "fcos": {"regions": 0, "depth": 0},
    }
    fewbox.train(labeled=folder / "my-data", out=folder / "run", steps=3, **plain | SMALL)  # quick to export
    return folder


def shrunk(words):
    """The last of a repeated flag counts, but two kinds of budget are refused."""
    if words[0] not in ("train", "pretrain") or "--resume" in words:
        return words
    kept = re.sub(r"--(time|steps|network.weights) \S+", "", shlex.join(words))
    flags = [word for name, value in SMALL.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    return [*shlex.split(kept), *flags, "--steps", "4", "--config", "small.yaml"]


def forget_outputs(words):
    for flag, path in zip(words, map(Path, words[1:]), strict=False):
        if flag in ("--out", "--draw", "--report"):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.stem)
def test_every_example_of_the_page_runs(page, home, slim, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    train, small = (
        fewbox.train,
        SMALL | {"time": None, "steps": 4, "overwrite": True, "network": SMALL_NETWORK},
    )
    for example in examples(page):
        if isinstance(example, list):
            forget_outputs(example)
            assert main(shrunk(example)) == 0, example
            continue
        with monkeypatch.context() as patch:
            patch.setattr(fewbox, "train", lambda **given: train(**given | small), raising=False)
            exec(example, {})


def test_the_reference_has_every_command_and_every_name_of_the_api():
    page = (ROOT / "docs" / "commands.md").read_text("utf-8")
    assert [name for name in COMMANDS if f"| `{name}" not in page] == []
    assert [name for name in fewbox.__all__ if f"fewbox.{name}" not in page] == []


def test_links_lead_to_pages_and_headings_that_exist():
    def headings(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return ["", *(re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles)]

    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for path, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists() and (not heading or heading in headings(target)), (
                page.name,
                path,
                heading,
            )
