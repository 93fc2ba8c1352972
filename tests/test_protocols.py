"""The commands of docs/protocols.md, run as written on miniatures of COCO and VOC."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from fewbox.cli import main
from fewbox.config.layers import Request
from fewbox.config.parsing import to_settings
from fewbox.recipes.presets.semi_supervised import PRESETS
from fewbox.recipes.table import with_detector

PAGE = (Path(__file__).parents[1] / "docs" / "protocols.md").read_text("utf-8")
SHRINK = shlex.split(
    "--steps 2 --image-size 48 --backbone test_resnet --network.weights random --network.width 8 "
    "--device cpu --precision fp32"
)
TWO_STAGE = (
    "--faster-rcnn.hidden 8 --faster-rcnn.proposals 8 --faster-rcnn.regions 8 --faster-rcnn.candidates 20"
)
VOC_XML = """<annotation><filename>{}.jpg</filename><size><width>40</width><height>30</height></size>
<object><name>dog</name><difficult>0</difficult>
<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>30</xmax><ymax>25</ymax></bndbox></object></annotation>"""


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content) if isinstance(content, str) else Image.fromarray(content).save(path)


def write_miniatures():
    random = np.random.default_rng(0)

    def picture():
        return random.integers(256, size=(30, 40, 3), dtype=np.uint8)

    categories = [{"id": 18, "name": "dog"}, {"id": 24, "name": "zebra"}]  # VOC has only the first
    for split, ids in {"train": range(1, 41), "val": range(41, 44), "unlabeled": range(44, 49)}.items():
        images = [{"id": id, "file_name": f"{id:012}.jpg", "width": 40, "height": 30} for id in ids]
        boxes = [
            {"id": id, "image_id": id, "category_id": 24 if id % 4 else 18, "bbox": [4, 4, 26, 21]}
            for id in ids
        ]
        for image in images:
            write(Path(f"coco/{split}2017", image["file_name"]), picture())
        name, boxes = ("image_info", []) if split == "unlabeled" else ("instances", boxes)
        listing = {"images": images, "annotations": boxes, "categories": categories}
        write(Path(f"coco/annotations/{name}_{split}2017.json"), json.dumps(listing))
    write(Path("COCO_supervision.txt"), json.dumps({"5.0": {"0": [3, 8]}}))

    for year, sets in {2007: {"test": range(4, 7)}, 2012: {}}.items():
        root = Path(f"VOCdevkit/VOC{year}")
        for number in range(7):  # VOC12, too, holds images that are not in trainval
            write(root / f"JPEGImages/{year}_{number}.jpg", picture())
            write(root / f"Annotations/{year}_{number}.xml", VOC_XML.format(f"{year}_{number}"))
        for name, numbers in (sets | {"train": range(2), "val": range(2, 4), "trainval": range(4)}).items():
            write(root / f"ImageSets/Main/{name}.txt", "".join(f"{year}_{number}\n" for number in numbers))


@pytest.mark.skipif(sys.platform == "win32", reason="the page's commands are for a POSIX shell")
def test_every_command_of_the_page_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)
    write_miniatures()
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).replace("\\\n", "")
    for command in filter(str.strip, re.split(r"^(fewbox .*)$", script, flags=re.MULTILINE)):
        if not command.startswith("fewbox"):
            subprocess.run(re.sub(r"(?m)^python", sys.executable, command), shell=True, check=True)
            continue
        _, name, *flags = shlex.split(command)
        if name == "train":
            two_stage = PRESETS[flags[flags.index("--preset") + 1]]()["detector"] == "faster-rcnn"
            flags += SHRINK + TWO_STAGE.split() * two_stage
        assert main([name, *flags]) == 0, command
        printed = capsys.readouterr().out
        if name == "eval":
            assert {"AP", "VOC_AP50_11_point", "VOC_AP50_all_point", "per_iou"} <= json.loads(printed).keys()

    def summary(run):
        images = json.loads((run / "metrics.json").read_text())["images"]
        settings = yaml.safe_load((run / "config.yaml").read_text())
        return images["labeled"], images["unlabeled"], settings["batch"], settings["unlabeled_batch"]

    assert {run.name: summary(run) for run in Path("runs").iterdir()} == {
        "coco-10": (4, 36, 8, 8),
        "coco-5": (2, 38, 8, 40),
        "coco-additional": (40, 5, 32, 32),
        "voc": (4, 4, 16, 16),
        "voc-coco": (4, 4 + 10, 8, 8),
    }


def test_each_preset_is_a_pairing_that_works_and_is_on_the_page():
    for name, preset in PRESETS.items():
        assert with_detector(Request(preset()), {}).settings.detector == preset()["detector"]
        assert all(f"`{part}`" in PAGE for part in re.split(r"(?=-coco|-voc)", name))


@pytest.mark.parametrize(
    ("name", "burn_in", "keep_rate", "class_weight"),
    [
        ("unbiased-teacher-v2-fcos", 30_000, 0.9999, 2),
        ("unbiased-teacher-v2-fcos-coco-2", 15_000, 0.9999, 3),
        ("unbiased-teacher-v2-faster-rcnn", 2000, 0.9996, 4),
        ("unbiased-teacher-coco-additional", 90_000, 0.9996, 2),
    ],
)
def test_shares_of_the_run_come_to_the_published_steps(name, burn_in, keep_rate, class_weight):
    settings = to_settings(PRESETS[name](), name)
    assert settings.pseudo.burn_in * settings.steps == pytest.approx(burn_in)
    assert settings.optimizer.warmup * settings.steps == pytest.approx(1000)
    assert 1 - 1 / (settings.optimizer.ema * settings.steps) == pytest.approx(keep_rate)
    assert settings.pseudo.class_weight == class_weight
