"""Each read from a GPU waits for all the work before it. So a step makes few, however large its batch."""

from collections import Counter

import pytest
import torch
from torch.overrides import TorchFunctionMode

import fewbox
from fewbox.training.trainer import Trainer

READS = {"item", "tolist", "cpu", "numpy", "nonzero", "masked_select", "unique", "__bool__", "__int__"}
READS |= {"__float__", "__index__", "greedy_nms.default"}  # the last copies its boxes to the host, once


class Reads(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        index = arguments[1] if name in ("__getitem__", "__setitem__") else ()
        parts = index if isinstance(index, tuple) else [index]
        if name in READS or any(getattr(part, "dtype", None) == torch.bool for part in parts):
            self.counts[name] += 1
        return function(*arguments, **keywords or {})


@pytest.mark.parametrize(
    ("recipe", "most"),
    [
        ({"method": "supervised"}, 3),
        ({"method": "supervised", "detector": "yolov2"}, 3),
        ({"method": "auto"}, 5),
        ({"preset": "unbiased-teacher-v2-fcos"}, 9),
        ({"method": "unbiased-teacher-v2", "detector": "faster-rcnn"}, 9),
    ],
)
def test_a_step_reads_only_a_few_values(shapes, tiny, tmp_path, monkeypatch, recipe, most):
    steps, take_step = [], Trainer.step

    def counted(*arguments):
        with Reads() as reads:
            result = take_step(*arguments)
        steps.append(reads.counts)
        return result

    monkeypatch.setattr(Trainer, "step", counted)
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)
    fewbox.train(labeled=shapes, out=tmp_path, steps=4, **tiny | recipe | {"batch": 10})
    assert all(0 < counts.total() <= most for counts in steps), [each.total() for each in steps]
