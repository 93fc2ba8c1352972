"""A model as one ONNX graph, from the bytes of images to their boxes.

B is the number of images, N of candidates and M of boxes per image.
"""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import onnx
import torch
from onnxscript import opset20, optimizer
from torch import Tensor, nn

from fewbox.core.batches import PADDING_BYTE, Images
from fewbox.core.outputs import whole_file
from fewbox.loading.decoding import SIZE_MULTIPLE
from fewbox.models.base import Detector
from fewbox.predictors.model import Model

OPSET = 20
GROUPS_PER_ROW = 128  # groups are set apart on a grid, as 32 bits could not hold a line of thousands

# What `ImageReader` does, in ONNX's own text: scale to the model's size, and pad to its canvas.
FITTING = """
<ir_version: {ir}, opset_import: ["": {opset}]>
fit (uint8[batch, height, width, 3] images)
    => (uint8[batch, rows, {cell}, columns, {cell}, 3] cells, float[2] size, float[2] original)
<double longest = {{{longest}}}, double one = {{1}}, uint8 grey = {{{grey}}}, int64[1] cell = {{{cell}}},
 int64[2] axes = {{1, 2}}, int64[2] no_pad = {{0, 0}}, int64[2] width_first = {{1, 0}},
 int64[6] cell_order = {{0, 2, 4, 3, 4, 1}}>
{{
    shape = Shape <start = 1, end = 3> (images)
    sides = Cast <to = 11> (shape)
    long_side = ReduceMax (sides)
    scale = Div (longest, long_side)
    scaled = Mul (sides, scale)
    rounded = Round (scaled)
    at_least_one = Max (rounded, one)
    fitted = Cast <to = 7> (at_least_one)

    planes = Transpose <perm = [0, 3, 1, 2]> (images)
    kept = Shape <end = 2> (planes)
    wanted = Concat <axis = 0> (kept, fitted)
    small_planes = Resize <mode = "linear", antialias = 1, exclude_outside = 1> (planes, , , wanted)
    small = Transpose <perm = [0, 2, 3, 1]> (small_planes)

    negative = Neg (fitted)
    missing = Mod (negative, cell)
    pads = Concat <axis = 0> (no_pad, missing)
    pixels = Pad (small, pads, grey, axes)
    canvas = Add (fitted, missing)
    grid = Div (canvas, cell)
    numbers = Concat <axis = 0> (kept, grid, cell)
    cell_shape = Gather (numbers, cell_order)
    cells = Reshape (pixels, cell_shape)

    fitted_size = Gather (fitted, width_first)
    size = Cast <to = 1> (fitted_size)
    original_size = Gather (shape, width_first)
    original = Cast <to = 1> (original_size)
}}
"""
JOINTS = ["cells", "size", "original"]  # the outputs of that, and the inputs of `Finder`
OUTPUTS = ["boxes", "scores", "labels"]


class Finder(nn.Module):
    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, cells: Tensor, size: Tensor, original: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`size` and `original` are the width and height of every image.

        `cells` is (B, rows, 32, columns, 32, 3) bytes, so the tracer knows that strides divide the canvas.
        """
        pixels = cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        images = Images(pixels.float() / 255, size.expand(pixels.shape[0], 2))
        found = self.detector.detect(images)
        boxes = found.boxes * (original / size).repeat(2) * found.present[..., None]
        return boxes, found.scores, found.labels


def onnx_nms(boxes: Any, scores: Any, groups: Any, iou: float, limit: int) -> Any:
    """`greedy_nms` in ONNX's operators."""
    op: Any = opset20  # its annotations refuse the plain numbers that it takes
    row, column = (op.Unsqueeze(f(groups, GROUPS_PER_ROW), [2]) for f in (op.Div, op.Mod))
    span = op.Add(op.Sub(op.ReduceMax(boxes), op.ReduceMin(boxes)), 1.0)
    apart = op.Add(boxes, op.Mul(op.CastLike(op.Concat(column, row, column, row, axis=2), boxes), span))
    chosen = op.NonMaxSuppression(apart, op.Unsqueeze(scores, [1]), [limit], [iou], [0.0])
    places = op.Gather(chosen, [0, 2], axis=1)  # (kept, 2) image and box
    kept = op.ScatterND(op.Mul(scores, 0.0), places, op.GatherND(scores, places))  # (B, N), 0 if dropped
    best, index = op.TopK(op.Pad(kept, [0, 0, 0, limit]), [limit])
    return op.Where(op.Greater(best, 0.0), index, -1)


def traced(model: Model) -> onnx.ModelProto:
    """The detector, for any batch and canvas."""
    rows = max(model.settings.image_size // SIZE_MULTIPLE, 4)
    # No two sizes are alike or 1, which the tracer would take for a rule.
    example = torch.zeros(2, rows, SIZE_MULTIPLE, rows + 1, SIZE_MULTIPLE, 3, dtype=torch.uint8)
    free = dict.fromkeys((0, 1, 3), torch.export.Dim.DYNAMIC)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            Finder(model.folded or model.detector).eval(),
            (example, torch.ones(2), torch.ones(2)),
            dynamic_shapes=(free, None, None),
            input_names=JOINTS,
            output_names=OUTPUTS,
            opset_version=OPSET,
            custom_translation_table={torch.ops.fewbox.greedy_nms.default: onnx_nms},
            optimize=False,  # its rules take a sum with 1e-9 for one with 0, and leave a division by zero
            verbose=False,
        )
    assert program is not None
    optimizer.inline(program.model)
    optimizer.fold_constants(program.model)
    optimizer.remove_unused_nodes(program.model)
    return program.model_proto


def write_onnx(model: Model, path: Path) -> None:
    finder = traced(model)
    text = FITTING.format(
        ir=finder.ir_version,
        opset=OPSET,
        longest=model.settings.image_size,
        cell=SIZE_MULTIPLE,
        grey=PADDING_BYTE,
    )
    fitting = onnx.compose.add_prefix(onnx.parser.parse_model(text), "fit/", rename_inputs=False)
    whole = onnx.compose.merge_models(
        fitting, finder, [(f"fit/{name}", name) for name in JOINTS], name="fewbox"
    )
    for output in whole.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in whole.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine
    facts = {"classes": model.classes, "threshold": model.threshold, "image_size": model.settings.image_size}
    black, white = model.value_range or (None, None)
    facts |= {"source_size": model.source_size, "black_level": black, "white_level": white}
    onnx.helper.set_model_props(whole, {name: json.dumps(value) for name, value in facts.items()})
    with whole_file(path) as scratch:
        scratch.write_bytes(whole.SerializeToString())
