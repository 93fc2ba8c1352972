"""Exported models: their speed beside Ultralytics' nano model, and the AP that exporting costs.

The default model of a data set is the run $FEWBOX_RUNS/NAME, trained on a tenth of the labels if it is
missing. If there is a run NAME-latency beside it, from `train --latency`, it is measured too.
"""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from common import DATA, DATA_SETS, FEWBOX, ULTRALYTICS_PYTHON, split
from common import fewbox as command
from turns import Side, alternate, line

RUNS = Path(os.environ.get("FEWBOX_RUNS", Path(__file__).parents[2] / "runs")).absolute()
SETS = ("hit-uav", "deeppcb", "nuclei")
IMAGES, FRAMES = 12, 40  # in a turn
LARGE, FRAME = (3840, 3072), (1280, 720)  # pixels
PAN = 8  # pixels a frame
ACCURACY_HEADER = ["Data", "AP in torch", "ONNX", "OpenVINO", "ONNX in int8", "OpenVINO in int8"]


def default_run(name, folder):
    if not (RUNS / name).exists():
        labeled = split(name, 0.1, 0, folder) / "labeled.json"
        command("train", "--labeled", labeled, "--time", "10m", "--out", RUNS / name)
    return RUNS / name


def images_of(data):
    from fewbox.datasets.read import read_dataset

    return [sample.path for sample in read_dataset(data).samples]


def exported(run, name, folder, *files):
    """A file whose name starts with int8 is quantised on the training images. The model is traced once."""
    from unittest.mock import patch

    import fewbox
    from fewbox.predictors.export import as_onnx

    graph = as_onnx(fewbox.load(run, device="cpu", precision="fp32"))
    with patch("fewbox.predictors.export.as_onnx", return_value=graph):
        for file in files:
            images = images_of(DATA_SETS[name][0]) if file.startswith("int8") else None
            yield fewbox.export(run, out=folder / run.name / file, int8=images)


def accuracy(folder, turns):
    import fewbox

    for name in SETS:
        run, data = default_run(name, folder), DATA_SETS[name][1][0]
        files = exported(run, name, folder, "fp32.onnx", "fp32.xml", "int8.onnx", "int8.xml")
        scores = (fewbox.evaluate(data, model=each, device="cpu", precision="fp32") for each in (run, *files))
        yield [name, *(f"{100 * each.AP:.2f}" for each in scores)]


def inputs(folder):
    """Some images of hit-uav, the same enlarged, and a video that pans over one of those."""
    import av
    from PIL import Image

    small, large = images_of(DATA / "hit-uav" / "val.json")[:IMAGES], []
    for number, path in enumerate(small):
        Image.open(path).convert("RGB").resize(LARGE).save(file := folder / f"{number}.jpg", quality=90)
        large.append(file)
    scene = Image.open(small[0]).convert("RGB").resize((FRAME[0] + PAN * FRAMES, FRAME[0]))
    with av.open(video := folder / "pan.mp4", "w") as container:
        stream = container.add_stream("h264", 30, width=FRAME[0], height=FRAME[1])
        for left in range(0, PAN * FRAMES, PAN):
            frame = scene.crop((left, 280, left + FRAME[0], 280 + FRAME[1]))
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return small, large, video


def our_results(turns, model, sources):
    import fewbox

    fewbox.keep_freed_memory()
    loaded = fewbox.load(model, device="cpu")
    for _ in turns:
        for source in sources:
            list(loaded.stream(source))


def our_video(turns, model, video, options):
    import fewbox

    loaded = fewbox.load(model)
    for _ in turns:
        fewbox.predict(loaded, video, out=f"{video}.{len(options)}.csv", overwrite=True, **options)


def first_result(turns, model, image):
    for _ in turns:
        line = [*FEWBOX, "predict", model, image, "--out", f"{model}.csv", "--overwrite"]
        subprocess.run(line, check=True, stdout=subprocess.DEVNULL)


def peer_results(turns, form, size, sources, folder):
    """YOLO26n with random weights, in torch, or in OpenVINO as fp32 or int8. It is told to stay offline."""
    sys.modules["openvino_telemetry"] = None
    os.environ.update(
        YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=folder
    )
    from ultralytics import YOLO

    model, home = YOLO("yolo26n.yaml"), Path(folder, f"peer-{form}-{size}")
    if form != "torch":
        if not home.exists():
            home.mkdir()
            with chdir(home):
                export_peer(model, size, form == "int8")
        model = YOLO(next(home.glob("*_openvino_model")), task="detect")
    for _ in turns:
        for source in sources:
            list(model.predict(source, imgsz=size, stream=True, device="cpu"))


def export_peer(model, size, int8):
    """Its own int8 export wants a labeled data set. This also quantises the head, so it is no slower."""
    import nncf
    import numpy as np
    import openvino

    (file,) = Path(model.export(format="openvino", imgsz=size)).glob("*.xml")
    if int8:
        noise = nncf.Dataset([np.random.default_rng(0).random((1, 3, size, size), np.float32)])
        small = nncf.quantize(
            openvino.Core().read_model(file), noise, subset_size=1, preset=nncf.QuantizationPreset.MIXED
        )
        openvino.save_model(small, file.with_stem("int8"))
        for suffix in (".xml", ".bin"):
            file.with_stem("int8").with_suffix(suffix).replace(file.with_suffix(suffix))


def speed(folder, turns):
    from fewbox.api.inference import facts_of

    def peer(form, run, sources):
        size = facts_of(run)["settings"]["image_size"]
        return Side(peer_results, (form, size, sources, folder), ULTRALYTICS_PYTHON)

    run, (small, large, video) = default_run("hit-uav", folder), inputs(folder)
    onnx, int8 = exported(run, "hit-uav", folder, "fp32.onnx", "int8.xml")
    works = {
        f"{IMAGES} images of 512 px": small,
        f"{IMAGES} of 12 megapixels": large,
        f"{FRAMES} frames of 720p": [video],
    }
    for work, sources in works.items():
        forms = ("torch", "fp32", "int8")
        ours, *peers = alternate(
            turns, Side(our_results, (int8, sources)), *(peer(form, run, sources) for form in forms)
        )
        for form, other in zip(forms, peers, strict=True):
            yield line(
                f"{work}, int8", f"YOLO26n in {form if form == 'torch' else f'OpenVINO {form}'}", ours, other
            )

    options = {"track": True, "draw": folder / "drawn.mp4"}
    sides = alternate(turns, Side(our_video, (int8, video, options)), Side(our_video, (int8, video, {})))
    yield line("Those frames with `--track` and `--draw`", "Without them", *sides)
    for side, name in zip(
        alternate(turns, *(Side(first_result, (each, small[0])) for each in (onnx, int8))),
        ("ONNX", "OpenVINO int8"),
        strict=True,
    ):
        yield [f"The whole command on one image, {name}", "", side, "", "", "", ""]

    for name in SETS:
        if (quick := RUNS / f"{name}-latency").exists():
            images = images_of(DATA_SETS[name][1][0])[:IMAGES]
            (file,) = exported(quick, name, folder, "fp32.xml")
            sides = alternate(
                turns, Side(our_results, (file, images)), peer("int8", default_run(name, folder), images)
            )
            yield line(f"{IMAGES} images of `{name}`, `--latency`", "YOLO26n in OpenVINO int8", *sides)
