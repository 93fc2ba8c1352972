"""The device and the number format that a network runs in."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

from fewbox.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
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
        try:
            chosen = torch.device(device)
            torch.zeros(1, device=chosen)
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"Cannot use the device {device!r}: {cause}\nTry --device cpu.") from error
        if chosen.type == "cpu":
            tune_cpu()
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
        return module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def fastest_precision(device: torch.device) -> str:
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """An optimizer's tiny moments would otherwise slow its step tenfold on a CPU."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def keep_more_kernels() -> None:
    """Scale jitter needs more than the 1,024 that oneDNN keeps. Each takes up to 0.7 MB."""
    for capacity in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(capacity, "4096")


def tune_cpu() -> None:
    if platform.libc_ver()[0] == "glibc":  # keep freed tensors, instead of faulting their pages in again
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
