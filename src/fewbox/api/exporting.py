"""`export`: a model as ONNX or in OpenVINO's form, in fp32 or int8."""

import logging
import random
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fewbox.api import PathLike, Sources
from fewbox.api.inference import facts_of, listed, load_model
from fewbox.core.errors import InputError, needs_extra
from fewbox.core.outputs import Output
from fewbox.core.stored import model_file
from fewbox.core.terminal import show_logs
from fewbox.datasets.images import UnreadableImage, load_image
from fewbox.loading.decoding import SIZE_MULTIPLE
from fewbox.predictors.exported import ExportedModel
from fewbox.predictors.runtimes import RUNTIMES, OpenVino, import_onnxruntime, import_openvino, is_exported

if TYPE_CHECKING:
    from fewbox.predictors.agreement import Agreement

log = logging.getLogger(__name__)

CALIBRATED, COMPARED = 64, 32  # images of --int8, at most
MOST_SIDE = 8192  # pixels of --size


class ExportedPath(type(Path())):  # type: ignore[misc]
    """The path of an export. After --int8, it also says how far that agrees with the original."""

    agreement: "Agreement | None" = None


def export(
    model: PathLike,
    /,
    *,
    out: PathLike,
    size: tuple[int, int] | None = None,
    nms: bool = True,
    int8: Sources | None = None,
    overwrite: bool = False,
) -> ExportedPath:
    """Write a model as ONNX or for OpenVINO, with scaling, normalisation and NMS inside.

    Args:
        model: A model file or a run folder.
        out: The .onnx file to write, or OpenVINO's .xml file, which gets a .bin file beside it.
        size: Fix the graph to one image of this width and height. By default it takes any size and batch.
        nms: With --size, leave out NMS and all that depends on it, for runtimes such as OpenCV's.
        int8: Quantise to 8 bits, on these images, which should be like those that it will see.
        overwrite: Replace an earlier output that nobody has changed.
    """
    show_logs()
    path = ExportedPath(out)
    _check(model, path, size, nms)
    runtime = RUNTIMES[path.suffix]
    output = Output(Path(out), "a model", overwrite, beside=(f"{path.stem}.bin",) * (runtime is OpenVino))
    output.check([model_file(Path(model))])
    paths = [] if int8 is None else _readable(int8, CALIBRATED + COMPARED)
    import_onnxruntime()
    if runtime is OpenVino:
        import_openvino()
    with needs_extra("export"):
        import_module("onnxscript")
    from fewbox.predictors.agreement import agreement
    from fewbox.predictors.export import as_onnx
    from fewbox.predictors.quantization import quantized

    graph = as_onnx(load_model(model, "cpu", "fp32"), size, nms)
    if paths:
        original, spared = ExportedModel(runtime(graph.SerializeToString())), len(paths) // 3
        graph = quantized(graph, original.inputs(paths[spared:]), outputs_too=runtime is not OpenVino)
        copy = ExportedModel(runtime(graph.SerializeToString()))
        path.agreement = agreement(original, copy, paths[:spared] or paths)
    with output.writing() as scratch:
        if runtime is OpenVino:
            OpenVino(graph.SerializeToString()).save(scratch)
        else:
            scratch.write_bytes(graph.SerializeToString())
    return path


def _check(model: PathLike, out: Path, size: tuple[int, int] | None, nms: bool) -> None:
    if is_exported(model):
        raise InputError(
            f"{model} is an export itself. Give the model file or the run that it was made from."
        )
    settings: dict[str, Any] = facts_of(model)["settings"]
    if out.suffix not in RUNTIMES:
        raise InputError(f"--out is {out}. Give a file name that ends in .onnx, or in .xml for OpenVINO.")
    if size and not SIZE_MULTIPLE <= min(size) <= max(size) <= MOST_SIDE:
        raise InputError(
            f"--size is {size[0]} {size[1]}. Each side must be from {SIZE_MULTIPLE} to {MOST_SIDE}."
        )
    if nms:
        return
    if not size:
        raise InputError("--no-nms is for runtimes that need a fixed size too. Add --size WIDTH HEIGHT.")
    if settings["detector"] == "faster-rcnn":
        raise InputError("faster-rcnn chooses its regions by NMS. Leave out --no-nms.")
    if settings.get("fcos", {}).get("regions") or settings["network"].get("vote_iou"):
        log.warning(
            "Without NMS there is no RoI head and no box voting. `fewbox eval` tells what that costs."
        )


def _readable(images: Sources, count: int) -> list[str]:
    """Up to `count` of the images, in a seeded order."""
    (paths, _), chosen = listed(images, stride=10), list[str]()
    random.Random(0).shuffle(paths)
    for path in paths:
        try:
            load_image(path, longest=SIZE_MULTIPLE)
        except UnreadableImage as error:
            log.warning("Skipped: %s", error)
            continue
        if len(chosen := [*chosen, path]) == count:
            break
    if not chosen:
        raise InputError("None of the images of --int8 can be read. Give others.")
    return chosen
