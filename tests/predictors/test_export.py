import logging
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image
from predictors.colours import scene

import fewbox

TREE = {"names": ["part", "bolt", "nut", "washer"], "parents": [-1, 0, 0, 0], "ids": [""] * 4}
VOTING = {"weights": "random", "width": 16, "vote_iou": 0.7}


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """With pytest's handler on it, torch records a stack for each step of tracing, which takes long."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda _: None)


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def run(session, images):
    return session.run(None, {"images": np.stack(images)})


def test_the_lines_in_the_docs_and_an_image_with_nothing_in_it(colours):
    fewbox.export(colours, out="model.onnx")
    onnx.checker.check_model("model.onnx")
    assert str(Path(fewbox.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    page = (Path(__file__).parents[2] / "docs" / "predicting.md").read_text()
    (code,) = re.findall(r"```python\n(import json.*?)```", page, re.DOTALL)
    assert len([line for line in code.splitlines() if line]) <= 10
    image = scene((384, 200), red=(40, 80, 200, 160), green=(240, 20, 320, 60), blue=(0, 0, 40, 40))
    image.save("part.jpg", quality=100, subsampling=0)
    script = f"import sys; sys.modules['torch'] = sys.modules['fewbox'] = None\n{code}"
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["red 0.90 [40, 80, 200, 160]", "green 0.60 [240, 20, 320, 60]"]

    session, nothing = session_of("model.onnx"), scene(image.size)
    boxes, scores, labels = run(session, [nothing])
    assert not boxes.any() and not scores.any() and (labels == -1).all()
    assert (run(session, [nothing, image, nothing])[2] >= 0).sum(1).tolist() == [0, 3, 0]


@pytest.mark.parametrize(
    "changes",
    [
        {"detector": "fcos", "tree": TREE},
        {"detector": "fcos", "backbone": "test_vit", "network": VOTING, "fcos": {"regions": 20}},
        {"detector": "faster-rcnn", "backbone": "test_resnet"},
        {"detector": "yolov2"},
    ],
    ids=["fcos with a tree", "fcos on a plain ViT with an RoI head", "faster-rcnn", "yolov2"],
)
def test_onnxruntime_finds_what_torch_finds(untrained, shapes, tmp_path, changes):
    path = untrained(image_size=96, **changes)
    model, session = (
        fewbox.load(path, precision="fp32"),
        session_of(fewbox.export(path, out=tmp_path / "m.onnx")),
    )
    for count, size in [(1, (96, 96)), (3, (96, 50)), (2, (20, 96))]:
        images = [Image.open(shapes / f"000{n}.jpg").resize(size) for n in range(count)]
        for found, boxes, scores, labels in zip(model.predict(images, 0), *run(session, images), strict=True):
            assert len(found) and (labels >= 0).sum() == pytest.approx(len(found), rel=0.02)
            assert np.isfinite(boxes).all()
            # Nearly tied scores may swap, so each box is looked for among all.
            ours = np.c_[found.boxes, 100 * found.scores, found.labels]
            gaps = abs(ours[:, None] - np.c_[boxes, 100 * scores, labels]).max(-1).min(-1)
            assert (gaps < 0.02).mean() > 0.97
