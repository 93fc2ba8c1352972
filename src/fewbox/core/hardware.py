"""The device and the number format that a network runs in."""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
from torch import nn

from fewbox.core.errors import InputError
from fewbox.core.system_cpu import fewer_threads

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Turing cards that only their names tell from the others. On them fp16 is slow, and gives NaN.
NO_TENSOR_CORES = re.compile(r"GTX 16\d\d|MX ?[45]50|\bT(\d00|550|1[02]00|2000)\b")
Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str

    @classmethod
    def choose(cls, device: str = "auto", precision: str = "auto") -> "Hardware":
        if device == "auto":
            accelerator = torch.accelerator.current_accelerator(check_available=True)
            device = accelerator.type if accelerator else "cpu"
            if not accelerator:
                name_unused_card()
        try:
            chosen = torch.zeros(1, device=device).device  # with its index: a new thread's "cuda" is cuda:0
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"Cannot use the device {device!r}: {cause}\nTry --device cpu.") from error
        return cls(chosen, fastest_precision(chosen) if precision == "auto" else precision)

    def __str__(self) -> str:
        return f"{self.device} in {self.precision}"

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def loaders(self) -> int:
        """Threads that decode images."""
        return min(8, max(1 if self.device.type == "cpu" else 2, torch.get_num_threads()))

    @property
    def batch_pixels(self) -> int:
        """For prediction. On a CPU, larger batches only fall out of the cache."""
        return 2**19 if self.device.type == "cpu" else 2**22

    def seed(self, seed: int) -> None:
        """Seed torch's generators for the host and for this device, and no others."""
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            state = torch.Generator(self.device).manual_seed(seed).get_state()
            torch.get_device_module(self.device).set_rng_state(state, self.device)

    def own_generators(self) -> AbstractContextManager[None]:
        """Give the caller's random state back afterwards."""
        devices = [] if self.device.type == "cpu" else [self.device]
        return torch.random.fork_rng(devices, device_type=self.device.type)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.dtype, enabled=self.precision != "fp32")

    @contextmanager
    def repeatable(self) -> Iterator[None]:
        """On a CPU, have the gradients of indexing added in a fixed order, not as threads get to them."""
        options: Any = torch.utils.deterministic
        mode, fills = torch.get_deterministic_debug_mode(), options.fill_uninitialized_memory
        torch.set_deterministic_debug_mode("warn" if self.device.type == "cpu" else mode)
        options.fill_uninitialized_memory = False  # an extra pass over every new tensor
        try:
            yield
        finally:
            torch.set_deterministic_debug_mode(mode)
            options.fill_uninitialized_memory = fills

    def place(self, module: Module) -> Module:
        if self.device.type == "cpu" and self.precision == "bf16":
            for layer in module.modules():  # timm's attention is a fifth faster here as plain products
                if hasattr(layer, "fused_attn"):
                    layer.fused_attn = False  # type: ignore[assignment]
        if self.device.type == "mps":  # batch norm's backward pass fails there in channels-last
            for layer in module.modules():
                if isinstance(layer, nn.BatchNorm2d):
                    layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
            return module.to(self.device)
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


@cache
def name_unused_card() -> None:
    """Say once why an NVIDIA card goes unused. On Windows, pip's torch is for the CPU alone."""
    if shutil.which("nvidia-smi") and "CUDA_VISIBLE_DEVICES" not in os.environ:
        cause = "this torch is for the CPU alone. Install torch and torchvision for CUDA, as pytorch.org says"
        if torch.version.cuda:
            cause = f"torch finds no card for CUDA {torch.version.cuda}. Update the driver"
        log.warning("NVIDIA's driver is here, but the CPU is used: %s, or pass --device cpu.", cause)


@contextmanager
def threads_within_quota() -> Iterator[None]:
    """torch starts a thread for each core of the host, however few a container may use."""
    before, most = torch.get_num_threads(), fewer_threads()
    if most is None or before <= most:
        yield
        return
    torch.set_num_threads(most)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        has_tensor_cores = major == 7 and not NO_TENSOR_CORES.search(torch.cuda.get_device_name(device))
        return "bf16" if major >= 8 else "fp16" if has_tensor_cores else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


@contextmanager
def more_kernels() -> Iterator[None]:
    """Scale jitter needs more than the 1,024 that oneDNN keeps. Each takes up to 0.7 MB."""
    unset = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"} - os.environ.keys()
    os.environ.update(dict.fromkeys(unset, "4096"))
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]
