"""Tracing is slow, so each graph is made once and run in all that can run it."""

import ctypes
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from PIL import Image
from predictors.colours import assert_boxes, read_table, run, scene, use_colours, write_truth
from training.test_ranks import ENVIRONMENT

import fewbox
from fewbox.loading.decoding import fitted
from fewbox.predictors.export import as_onnx
from fewbox.predictors.exported import ExportedModel
from fewbox.predictors.latency import exported_seconds
from fewbox.predictors.onnx_fitting import fitting
from fewbox.predictors.runtimes import OnnxRuntime, OpenVino, openvino_core

TREE = {"names": ["part", "bolt", "nut", "washer"], "parents": [-1, 0, 0, 0], "ids": [""] * 4}
VOTING = {"weights": "random", "width": 16, "vote_iou": 0.7}
RED, GREEN = (40, 80, 200, 160), (240, 20, 320, 60)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A folder with the `Colours` model as model.onnx and model.xml. Its white is 1,000."""
    folder = tmp_path_factory.mktemp("exports")
    with pytest.MonkeyPatch.context() as patch:
        (model := use_colours(patch)).value_range = (0, 1000)
        model.save(folder / "colours")
        graph = onnx.load(fewbox.export(folder / "colours", out=folder / "model.onnx"))
        patch.setattr("fewbox.predictors.export.as_onnx", lambda *_: graph)
        fewbox.export(folder / "colours", out=folder / "model.xml")
    return folder


@pytest.fixture(params=["model.onnx", "model.xml"])
def exported(request, exports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return exports / request.param


def assert_alike(found, boxes, scores, labels):
    """Nearly tied scores may swap, so each box is looked for among all."""
    assert len(found) and (labels >= 0).sum() == pytest.approx(len(found), rel=0.02)
    assert np.isfinite(boxes).all()
    ours = np.c_[found.boxes, 100 * found.scores, found.labels]
    gaps = abs(ours[:, None] - np.c_[boxes, 100 * scores, labels]).max(-1).min(-1)
    assert (gaps < 0.02).mean() > 0.97


def test_the_lines_in_the_docs(exports, monkeypatch):
    monkeypatch.chdir(exports)
    onnx.checker.check_model("model.onnx")
    assert str(Path(fewbox.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    page = (Path(__file__).parents[2] / "docs" / "exporting.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(import json.*?)```", page, re.DOTALL)
    assert len([line for line in code.splitlines() if line]) <= 10
    scene((384, 200), red=RED, green=GREEN, blue=(0, 0, 40, 40)).save("part.jpg", quality=100, subsampling=0)
    script = f"import sys; sys.modules['torch'] = sys.modules['fewbox'] = None\n{code}"
    lines = subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()
    assert lines == ["red 0.90 [40, 80, 200, 160]", "green 0.60 [240, 20, 320, 60]"]


def test_a_batch_of_large_images_and_one_with_nothing_in_it(exported):
    runtime, nothing = fewbox.load(exported).runtime, scene((384, 200))
    boxes, scores, labels = runtime.run(np.stack([nothing]))
    assert not boxes.any() and not scores.any() and (labels == -1).all()
    boxes, _, labels = runtime.run(np.stack([nothing, scene((384, 200), red=RED, green=GREEN), nothing]))
    assert (labels >= 0).sum(1).tolist() == [0, 2, 0]
    np.testing.assert_allclose(boxes[1, :2], [RED, GREEN], atol=0.01)


@pytest.mark.parametrize("size", [(333, 190), (40, 61), (96, 50), (2, 700)])
def test_the_graph_scales_as_pillow_does(size):
    image = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    (width, height), graph = fitted(*size, 96), fitting(96, None).SerializeToString()
    wanted = Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR)
    in_openvino = openvino_core().compile_model(openvino_core().read_model(graph), "CPU")
    for cells in (OnnxRuntime(graph).run(image[None])[0], in_openvino(image[None])[0]):
        pixels = cells.reshape(32 * cells.shape[1], -1, 3)
        np.testing.assert_allclose(pixels[:height, :width], wanted, atol=1)


@pytest.mark.skipif(sys.platform != "linux", reason="it asks glibc")
def test_freeing_models_leaves_signals_a_stack_that_is_still_there(exports):
    def signal_stack():
        ctypes.CDLL(None).sigaltstack(None, stack := (ctypes.c_size_t * 3)())
        return stack[0]

    models, stacks = [fewbox.load(exports / "model.xml") for _ in range(2)], set()
    for model in models:
        model.predict(scene((96, 64)))
        stacks.add(signal_stack())
    del model
    while models:
        models.pop(0)
        stacks.add(signal_stack())
    assert len(stacks) == 1


def test_an_export_is_a_model_with_its_tiles_and_its_white(exported):
    model, speck = fewbox.load(exported), (700, 300, 708, 308)
    assert_boxes(model.predict(scene((1500, 400), red=speck), tile=True), 2, red=speck)
    assert_boxes(fewbox.TTA(model).predict(scene((384, 200), red=RED)), red=RED)
    deep = np.asarray(scene((384, 200), (0, 0, 0), red=RED), np.uint16) * 3
    deep[20:60, 240:320, 1] = 250  # too dark to be green, under a white of 1,000
    assert_boxes(model.predict(deep), 4, red=RED)
    assert_boxes(model.predict(deep // 3 * (deep < 300)))
    with pytest.raises(fewbox.InputError, match="on the CPU"):
        fewbox.load(exported, device="cuda")


def test_predict_and_eval_on_an_export_import_no_torch_and_no_telemetry(exported):
    scene((96, 64), red=(10, 20, 40, 60)).save("a.png")
    write_truth("truth.json", {"a.png": {"red": (10, 20, 40, 60)}})
    script = """
import sys
from fewbox.cli import main
assert main(["predict", sys.argv[1], *"a.png --out found.csv --tile-size 80 --draw drawn".split()]) == 0
assert main(["eval", "truth.json", "--model", sys.argv[1], "--json"]) == 0
assert not {"torch", "openvino_telemetry"} & sys.modules.keys()
"""
    _, scores = subprocess.check_output([sys.executable, "-c", script, exported], text=True).split("\n", 1)
    assert json.loads(scores)["AP"] == pytest.approx(1)
    assert [row["left"] for row in read_table("found.csv")] == ["10"]


def test_an_export_of_the_first_release_opens(exports, tmp_path):
    facts = {"classes": '["a", "b", "c"]', "threshold": "0.7", "image_size": "96", "white_level": "4095"}
    onnx.helper.set_model_props(graph := onnx.load(exports / "model.onnx"), facts)
    onnx.save(graph, tmp_path / "old.onnx")
    model = fewbox.load(tmp_path / "old.onnx")
    assert_boxes(model.predict(scene((384, 200), red=RED, green=GREEN)), a=RED)
    assert model.value_range == (0, 4095)


@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv, which torch lacks there")
def test_two_ranks_share_the_images(exports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in range(131):  # more than the ranks take at once
        scene((96, 64), red=(number % 50, 8, 60, 40)).save(f"{number:03}.png")
    line = ["-m", "fewbox", "predict", exports / "model.onnx", ".", "--out", "found.csv"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]} --nproc-per-node 2"
    command = [sys.executable, "-m", "torch.distributed.run", *flags.split(), *line]
    output = subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=120)
    assert output == "Wrote 131 boxes on 131 images to found.csv\n"
    assert [int(row["left"]) for row in read_table("found.csv")] == [number % 50 for number in range(131)]


@pytest.mark.parametrize(
    ("changes", "size"),
    [
        ({"tree": TREE, "backbone": "test_vit", "network": VOTING, "fcos": {"regions": 20}}, None),
        ({"detector": "yolov2"}, None),
        ({"detector": "faster-rcnn", "backbone": "test_resnet"}, (96, 50)),
    ],
    ids=["fcos on a plain ViT with a tree and an RoI head", "yolov2", "faster-rcnn at a fixed size"],
)
def test_onnxruntime_and_openvino_find_what_torch_finds(untrained, shapes, changes, size):
    model = fewbox.load(untrained(image_size=96, **changes), device="cpu", precision="fp32")
    whole = as_onnx(model, size)
    assert not any(each.i for node in whole.graph.node for each in node.attribute if each.name == "antialias")
    graph = whole.SerializeToString()
    for runtime in (OnnxRuntime(graph), OpenVino(graph)):
        for count, own in [(1, size)] if size else [(1, (96, 96)), (3, (96, 50)), (2, (20, 96))]:
            images = [Image.open(shapes / f"000{n}.jpg").resize(own) for n in range(count)]
            for row in zip(model.predict(images, 0), *runtime.run(np.stack(images)), strict=True):
                assert_alike(*row)


@pytest.fixture(scope="module")
def traced():
    """Keeps the graph of the first test that makes it."""
    return []


@pytest.fixture
def plain(untrained, traced, tmp_path, monkeypatch):
    """The file of a ConvNeXt FCOS. Whatever is asked, it exports for 96×64 images and without NMS."""
    monkeypatch.chdir(tmp_path)
    model = fewbox.load(path := untrained(image_size=96), device="cpu", precision="fp32")
    traced[:] = traced or [as_onnx(model, (96, 64), nms=False)]
    monkeypatch.setattr("fewbox.predictors.export.as_onnx", lambda *_: traced[0])
    return path


def test_without_nms_a_graph_runs_in_opencv_too(plain, shapes):
    assert run(f"export {plain.name} --out plain.onnx --size 96 64 --no-nms") == 0
    image = Image.open(shapes / "0000.jpg").resize((96, 64))
    found = fewbox.load("plain.onnx").predict(image, 0)
    assert_alike(
        fewbox.load(plain, precision="fp32").predict(image, 0), found.boxes, found.scores, found.labels
    )

    (network := cv2.dnn.readNetFromONNX("plain.onnx")).setInput(np.float32(image)[None])
    for runtime in (OnnxRuntime, OpenVino):
        outputs = runtime(Path("plain.onnx")).run(np.stack([image]))
        for theirs, ours in zip(network.forward(["boxes", "scores"]), outputs, strict=True):
            np.testing.assert_allclose(theirs, ours, atol=0.01)


def test_a_fixed_graph_takes_an_image_of_another_shape(exports):
    model = fewbox.load(exports / "model.onnx")
    model.runtime.shape = (1, 100, 192, 3)
    image = scene((400, 400), red=RED, green=(240, 300, 320, 380))
    assert_boxes(ExportedModel(model.runtime).predict(image), 8, red=RED, green=(240, 300, 320, 380))


@pytest.mark.parametrize("out", ["small.onnx", "small.xml"])
def test_int8_stays_close_and_says_how_close(plain, shapes, out):
    path = fewbox.export(plain, out=out, size=(96, 64), nms=False, int8=sorted(shapes.glob("000*.jpg")))
    assert path.agreement.images == 3 and 0.5 < path.agreement.kept / path.agreement.boxes <= 1
    pixels = np.stack([Image.open(shapes / "0020.jpg").resize((96, 64))])
    exact = fewbox.load(fewbox.export(plain, out="exact.onnx")).runtime.run(pixels)[1]
    assert 1e-4 < abs(fewbox.load(out).runtime.run(pixels)[1] - exact).mean() < 0.02


def test_an_export_is_timed_from_file_to_result(plain, shapes, monkeypatch):
    monkeypatch.setattr("fewbox.predictors.agreement.time.perf_counter", iter(range(0, 10**6, 2)).__next__)
    assert exported_seconds(fewbox.load(plain), [str(shapes / "0000.jpg")]) == 2
