"""What `loading/decoding.py` does, as an ONNX graph: scale images to a model's size, and pad them.

ONNX's own Resize would have to antialias, which OpenVINO does wrongly and TensorRT not at all.
B is the number of images, and T of the rows that are blended into one.
"""

# onnxscript compiles these functions from their source, and its types do not describe what it takes.
# mypy: ignore-errors

import onnx
from onnxscript import FLOAT, UINT8, ir, optimizer, script
from onnxscript import opset20 as op

from fewbox.core.batches import PADDING_BYTE
from fewbox.loading.decoding import SIZE_MULTIPLE as CELL
from fewbox.loading.decoding import Size

FLOAT32, INT64 = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
FOLDED = 2**20  # elements: the weights of the scaling become constants where the size is fixed


@script()
def scale_rows(pixels, count):
    """(B, count, W, 3) from (B, H, W, 3), by Pillow's bilinear filter: a triangle as wide as two new rows."""
    height, wanted = op.Cast(op.Gather(op.Shape(pixels), 1), to=FLOAT32), op.Cast(count, to=FLOAT32)
    reach = op.Max(height / wanted, 1.0)
    centres = op.Unsqueeze(op.Range(0.5, wanted, 1.0), [1]) * (height / wanted) - 0.5
    rows = op.Ceil(centres - reach) + op.Range(0.0, op.Floor(2.0 * reach) + 1.0, 1.0)  # (count, T)
    inside = op.Clip(rows, 0.0, height - 1.0)
    weights = op.Relu(reach - op.Abs(rows - centres)) * op.Cast(op.Equal(rows, inside), to=FLOAT32)
    shares = op.Unsqueeze(weights / op.ReduceSum(weights, [1]), [1])  # (count, 1, T)
    taken = op.Gather(op.Reshape(pixels, [0, 0, -1]), op.Cast(inside, to=INT64), axis=1)
    return op.Reshape(op.MatMul(shares, taken), [0, 0, -1, 3])


def fitting(longest: int, fixed: Size | None) -> onnx.ModelProto:
    """It gives the arguments of `export.Finder`. `fixed` is the size of the one image that it takes."""
    shape = (1, fixed[1], fixed[0], 3) if fixed else ("batch", "height", "width", 3)
    cell_shape, grey = (shape[0], "rows", CELL, "columns", CELL, 3), float(PADDING_BYTE)

    @script()
    def fit(images):
        sides = op.Shape(images, start=1, end=3)  # height and width
        long_side = op.ReduceMax(sides, keepdims=0)
        # Rounded in whole numbers: OpenVINO turns this fraction upside down in floats.
        fitted = op.Max((2 * sides * longest + long_side) / (2 * long_side), 1)
        pixels = op.Cast(images, to=FLOAT32)
        if op.Equal(long_side, longest):
            small = op.Identity(pixels)
        else:
            turned = op.Transpose(scale_rows(pixels, op.Gather(fitted, 0)), perm=[0, 2, 1, 3])
            small = op.Round(op.Transpose(scale_rows(turned, op.Gather(fitted, 1)), perm=[0, 2, 1, 3]))

        cell = op.Unsqueeze(CELL, [0])
        grid = (fitted + cell - 1) / cell
        padded = op.Pad(small, op.Concat([0, 0, 0, 0, 0], grid * cell - fitted, [0], axis=0), grey)
        cells = op.Reshape(padded, op.Concat([0], grid[:1], cell, grid[1:], cell, [3], axis=0))
        size = op.Cast(op.Gather(fitted, [1, 0]), to=FLOAT32)
        original = op.Cast(op.Gather(sides, [1, 0]), to=FLOAT32)
        return cells, size, original

    graph = fit.to_model_proto(
        input_types=[UINT8[shape]], output_types=[FLOAT[cell_shape], FLOAT[2], FLOAT[2]]
    )
    optimizer.inline(model := ir.from_proto(graph))
    optimizer.fold_constants(
        model, onnx_shape_inference=True, input_size_limit=FOLDED, output_size_limit=FOLDED
    )
    optimizer.remove_unused_nodes(model)
    return ir.to_proto(model)
