"""A model as one ONNX graph, from the bytes of images to their boxes.

B is the number of images.
"""

import json
import logging
import warnings

import onnx
import torch
from onnx_ir.passes.common import LiftConstantsToInitializersPass
from onnxscript import ir, optimizer
from timm.layers import LayerNorm2d
from torch import Tensor, nn

from fewbox.core.batches import PADDING_BYTE, Images
from fewbox.core.stored import FORMATS
from fewbox.loading.decoding import SIZE_MULTIPLE, Size
from fewbox.models.base import Detector
from fewbox.models.fcos import Fcos
from fewbox.predictors.folding import folded
from fewbox.predictors.model import Model
from fewbox.predictors.onnx_fitting import FOLDED, fitting
from fewbox.predictors.onnx_operators import TRANSLATIONS, ChannelNorm, PlainResize

OPSET = 20
JOINTS = ["cells", "size", "original"]  # the outputs of `fitting`, and the inputs of `Finder`
OUTPUTS = ["boxes", "scores", "labels"]


class Finder(nn.Module):
    def __init__(self, detector: Detector, nms: bool) -> None:
        super().__init__()
        self.detector, self.nms = folded(detector, torch.float32).cpu(), nms
        for name, layer in list(self.detector.named_modules()):
            if type(layer) is LayerNorm2d:
                self.detector.set_submodule(name, ChannelNorm(layer))
        if not nms and isinstance(self.detector, Fcos):
            self.detector.roi_head = None  # it chooses its regions by NMS

    def forward(self, cells: Tensor, size: Tensor, original: Tensor) -> tuple[Tensor, ...]:
        """`size` and `original` are the width and height of every image.

        `cells` is (B, rows, 32, columns, 32, 3) pixels, so the tracer knows that strides divide the canvas.
        """
        pixels = cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        images = Images(pixels / 255, size.expand(pixels.shape[0], 2))
        to_original = (original / size).repeat(2)
        with PlainResize():
            if not self.nms:
                every = self.detector.candidates(self.detector(images)).clipped(images.sizes)
                return every.boxes * to_original, every.scores
            found = self.detector.detect(images)
        return found.boxes * to_original * found.present[..., None], found.scores, found.labels


def traced(finder: Finder, cells: list[int], free: tuple[int, ...]) -> onnx.ModelProto:
    """`cells` is the shape of an example, and `free` are those of its dimensions that may differ."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            finder.eval().requires_grad_(False),
            (torch.zeros(cells), torch.ones(2), torch.ones(2)),
            dynamic_shapes=(dict.fromkeys(free, torch.export.Dim.DYNAMIC), None, None),
            input_names=JOINTS,
            output_names=OUTPUTS if finder.nms else OUTPUTS[:2],
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            optimize=False,  # its rules take a sum with 1e-9 for one with 0, and leave a division by zero
            verbose=False,
        )
    assert program is not None
    optimizer.inline(program.model)
    return program.model_proto


def as_onnx(model: Model, size: Size | None = None, nms: bool = True) -> onnx.ModelProto:
    """With `size`, it takes one image of that width and height. Without `nms`, it gives every prediction."""
    longest = model.settings.image_size
    fit = fitting(longest, size)
    if size:
        cells = [side.dim_value for side in fit.graph.output[0].type.tensor_type.shape.dim]
    else:  # no two sizes are alike or 1, which the tracer would take for a rule
        rows = max(longest // SIZE_MULTIPLE, 4)
        cells = [2, rows, SIZE_MULTIPLE, rows + 1, SIZE_MULTIPLE, 3]
    finder = traced(Finder(model.detector, nms), cells, () if size else (0, 1, 3))

    fit = onnx.compose.add_prefix(fit, "fit/", rename_inputs=False)
    fit.ir_version, joints = finder.ir_version, [(f"fit/{name}", name) for name in JOINTS]
    joined = ir.from_proto(onnx.compose.merge_models(fit, finder, joints, name="fewbox"))
    optimizer.fold_constants(
        joined, onnx_shape_inference=bool(size), input_size_limit=FOLDED, output_size_limit=FOLDED
    )
    optimizer.remove_unused_nodes(joined)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(joined)  # as OpenCV needs them
    whole = ir.to_proto(joined)
    for output in () if size else whole.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "batch"
    for node in whole.graph.node:
        node.ClearField("metadata_props")  # stack traces, with the paths of this machine

    black, white = model.value_range or (None, None)
    facts = model.facts() | {"format": FORMATS["model"], "image_size": longest, "padding": PADDING_BYTE}
    facts |= {"black_level": black, "white_level": white}
    onnx.helper.set_model_props(whole, {name: json.dumps(each) for name, each in facts.items()})
    return whole
