"""A pretend accelerator, which shows on any machine the faults that a CPU hides.

Its tensors are CPU tensors whose storage has a tag. They say that they are on "mps", the strictest real
device, and they refuse what it does: tensors of the host beside them, NumPy, float64, and training a batch
norm in channels-last. The mode is a function mode, since `.device` and `.numpy()` never reach the dispatcher.
"""

import threading
from contextlib import contextmanager

import pytest
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from fewbox.models import suppression

DEVICE, HOST = torch.device("mps", 0), torch.device("cpu")
MOVES = {"to", "cpu", "type_as", "as_tensor", "tensor", "new_tensor"}
TAKE_ANY_DEVICE = {"copy_", "_parse_to", "_has_compatible_shallow_copy_type", "data", "expand_as", "view_as"}


class DeviceFault(Exception):
    """A real device would raise here."""


def is_on_device(tensor):
    return hasattr(tensor.untyped_storage(), "pretend")


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def tag(result, name):
    for tensor in tensors_in([result]):
        if tensor.dtype == torch.float64:
            raise DeviceFault(f"{name} makes float64 on the device")
        tensor.untyped_storage().pretend = True
    return result


class Generator(torch.Generator):
    def __new__(cls, device=HOST):
        return super().__new__(cls)

    def __init__(self, device=HOST):
        self.pretend = torch.device(device).type != "cpu"


class PretendDevice(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, keywords or {}
        if name in ("__get__", "__set__"):
            name = function.__self__.__name__
        if name in TAKE_ANY_DEVICE:
            return function(*arguments, **keywords)
        if name in MOVES:
            return move(function, name, arguments, keywords)
        if name == "greedy_nms.default":  # torch would run its body outside the mode
            with self:
                return suppression.greedy_nms._init_fn(*arguments, **keywords)

        given = [*arguments, *keywords.values()]
        places = {is_on_device(tensor) for tensor in tensors_in(given)}
        if len(places) > 1 and not may_mix(name, given):
            raise DeviceFault(f"{name} mixes tensors of the host and of the device")
        there = True in places
        if there and name in ("device", "is_cpu", "is_mps"):
            return DEVICE if name == "device" else name == "is_mps"
        if there and name in ("numpy", "__array__"):
            raise DeviceFault("NumPy cannot read a tensor on the device")
        if there and name == "batch_norm" and given[0].requires_grad and not given[0].is_contiguous():
            raise DeviceFault("batch norm has no backward pass in channels-last")
        if keywords.get("device") is not None:
            there = torch.device(keywords["device"]).type == DEVICE.type
            keywords = keywords | {"device": HOST} if there else keywords
        if keywords.get("generator") and getattr(keywords["generator"], "pretend", False) != there:
            raise DeviceFault(f"{name} draws from a generator of another device")
        result = function(*arguments, **keywords)
        return tag(result, name) if there else result


def may_mix(name, given):
    """The host may give a device's tensor its indices, and single numbers that are in no list."""
    if name.endswith("item__") or (name.endswith("_") and not name.endswith("__")):  # indexing, or in place
        if not is_on_device(next(tensors_in(given))):
            return False
        given = given[2:] if name.endswith("item__") else given
    return all(map(is_on_device, tensors_in(v for v in given if not isinstance(v, Tensor) or v.ndim)))


def move(function, name, arguments, keywords):
    """A call that may copy to the host or to the device."""
    given = [*arguments, *keywords.values()]
    named = [torch.device(value).type != "cpu" for value in given if isinstance(value, str | torch.device)]
    held = [is_on_device(value) for value in given if isinstance(value, Tensor)]
    there = name != "cpu" and [False, *(held[:1] if name == "new_tensor" else held), *named][-1]

    def on_host(value):
        return HOST if isinstance(value, str | torch.device) else value

    result = function(*map(on_host, arguments), **{key: on_host(value) for key, value in keywords.items()})
    result = result.clone() if is_on_device(result) != there else result
    return tag(result, name) if there else result


@contextmanager
def pretend_device():
    """Here and in new threads, "mps" is the pretend device, and the best one present."""
    run, backward, autocast = threading.Thread.run, BackwardCFunction.apply, torch.autocast.__init__

    def run_in_mode(thread):
        with PretendDevice():
            run(thread)

    def backward_in_mode(node, *gradients):
        with PretendDevice():
            return backward(node, *tag(gradients, "backward"))

    with pytest.MonkeyPatch.context() as patch, PretendDevice():
        patch.setattr(threading.Thread, "run", run_in_mode)
        patch.setattr(torch.autocast, "__init__", lambda own, _, *a, **k: autocast(own, "cpu", *a, **k))
        patch.setattr(BackwardCFunction, "apply", backward_in_mode)
        patch.setattr(torch.accelerator, "current_accelerator", lambda **_: DEVICE)
        patch.setattr(torch, "Generator", Generator)
        patch.setattr(torch.mps, "get_rng_state", lambda _: torch.get_rng_state())
        patch.setattr(torch.mps, "set_rng_state", lambda state, _: torch.set_rng_state(state))
        yield DEVICE.type
