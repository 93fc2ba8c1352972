"""The libraries that run an exported file: onnxruntime for .onnx, and OpenVINO for .xml.

Both report their use to their makers unless told otherwise, so they are imported only here.
"""

import os
import sys
import threading
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from fewbox.core.errors import needs_extra
from fewbox.core.system_cpu import fewer_threads


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    with needs_extra("export"):
        return import_module("onnxruntime")


def import_openvino() -> Any:
    """It sends nothing if its package for telemetry cannot be imported."""
    hidden: dict[str, Any] = dict.fromkeys({"openvino_telemetry"} - sys.modules.keys())
    sys.modules.update(hidden)
    try:
        with needs_extra("openvino"):
            return import_module("openvino")
    finally:
        for name in hidden:
            del sys.modules[name]


@cache
def openvino_core() -> Any:
    """One for good. Each swaps the stack for signals, so Ctrl-C crashes once two are freed out of order."""
    return import_openvino().Core()


def threads() -> int:
    """As many as torch would use. 0 leaves the choice to the runtime."""
    told = os.environ.get("OMP_NUM_THREADS", "")
    return int(told) if told.isdecimal() else fewer_threads() or 0


class OnnxRuntime:
    def __init__(self, model: Path | bytes) -> None:
        library = import_onnxruntime()
        options = library.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads(), 3  # errors only
        self.session = library.InferenceSession(model, options, ["CPUExecutionProvider"])
        self.metadata = self.session.get_modelmeta().custom_metadata_map
        self.shape = self.session.get_inputs()[0].shape

    def run(self, images: np.ndarray) -> Sequence[np.ndarray]:
        return self.session.run(None, {"images": images})


class OpenVino:
    """It also reads ONNX, whose metadata it keeps."""

    def __init__(self, model: Path | bytes) -> None:
        self.library = import_openvino()
        self.core = openvino_core()
        self.model = self.core.read_model(model)
        stored = self.model.get_rt_info(["framework"]).astype(dict)
        self.metadata = {key: value.astype(str) for key, value in stored.items()}
        self.shape = [
            side.get_length() if side.is_static else None for side in self.model.input().partial_shape
        ]
        self.compiled: dict[tuple[int, ...] | None, Any] = {}  # by the shape of the input; None is any
        self.lock = threading.Lock()  # a compiled model has one set of buffers

    def run(self, images: np.ndarray) -> Sequence[np.ndarray]:
        """Most sources have one size, and a graph that is fixed to it takes up to a quarter less time."""
        with self.lock:
            shape = images.shape if images.shape in self.compiled or not self.compiled else None
            if shape not in self.compiled:
                self.compiled[shape] = self.compile(shape)
            return self.compiled[shape](images).to_tuple()

    def compile(self, shape: tuple[int, ...] | None) -> Any:
        model = self.model.clone()
        if shape and None in self.shape:
            model.reshape(list(shape))
        # Some CPUs would get 16 bits, which cannot hold a pixel position.
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads()}
        return self.core.compile_model(model, "CPU", options)

    def save(self, path: Path) -> None:
        """The weights go to a .bin file beside it."""
        self.library.save_model(self.model, path, compress_to_fp16=False)


Runtime = OnnxRuntime | OpenVino  # in the `shape` of its input, a side that is fixed is an int
RUNTIMES: dict[str, type[Runtime]] = {".onnx": OnnxRuntime, ".xml": OpenVino}


def is_exported(model: object) -> bool:
    return (
        isinstance(model, str | Path) and Path(model).suffix.lower() in RUNTIMES and not Path(model).is_dir()
    )
