"""Post-training quantisation of an ONNX graph's convolutions to int8."""

import tempfile
from collections.abc import Iterable
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from fewbox.predictors.runtimes import import_onnxruntime


def quantized(graph: onnx.ModelProto, inputs: Iterable[np.ndarray], outputs_too: bool) -> onnx.ModelProto:
    """Each activation's range is the mean of its ranges on the `inputs`.

    onnxruntime uses integers only where a convolution has its `outputs_too` in them. OpenVINO needs none.
    """
    import_onnxruntime()
    library, feeds = import_module("onnxruntime.quantization"), ({"images": each} for each in inputs)
    options: dict[str, object] = {"CalibMovingAverage": True, "QuantizeBias": outputs_too}
    options |= {} if outputs_too else {"OpTypesToExcludeOutputQuantization": ["Conv"]}
    library.quant_utils.add_pre_process_metadata(marked := deepcopy(graph))  # or it advises that step
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(marked, original := Path(folder, "fp32.onnx"))
        library.quantize_static(
            original,
            result := Path(folder, "int8.onnx"),
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=inner_convolutions(graph.graph),
            per_channel=True,
            reduce_range=True,  # 7-bit weights, whose sums cannot overflow on a CPU without VNNI
            activation_type=library.QuantType.QUInt8,
            extra_options=options,
        )
        whole = onnx.load(result)
    onnx.helper.set_model_props(whole, {each.key: each.value for each in graph.metadata_props})
    return whole


def inner_convolutions(graph: onnx.GraphProto) -> list[str]:
    """Not those that give scores and boxes, nor the means of a `ChannelNorm`."""
    kernels = {each.name for each in graph.initializer if each.dims[:1] != [1] and "output" not in each.name}
    return [node.name for node in graph.node if node.op_type == "Conv" and node.input[1] in kernels]
