"""All that changes in a run, and its checkpoint."""

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import Tensor

from fewbox.detectors.base import Detector
from fewbox.hardware import Hardware
from fewbox.settings.common import OptimizerSettings
from fewbox.stored import read_facts, read_tensors, write_tensors
from fewbox.training.optimization import MovingAverage, create_optimizer


@dataclass
class StageRecord:
    name: str
    began: float  # seconds into the run, at its first step
    ends: float  # when a budget in time has it end
    steps: int = 0
    seconds: float = 0
    step_seconds: list[float] = field(default_factory=list)  # of its most recent steps
    finished: bool = False


@dataclass
class Record:
    """The state that is not tensors."""

    steps: int = 0
    seconds: float = 0
    failures: int = 0  # non-finite steps in a row
    stages: list[StageRecord] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    pending: dict[str, tuple[float, float]] = field(default_factory=dict)  # sums not yet in the history
    verdict: dict[str, Any] = field(default_factory=dict)  # what was learnt from the held-out images

    def count_step(self, now: float, step_seconds: float) -> None:
        stage = self.stages[-1]
        self.steps, stage.steps = self.steps + 1, stage.steps + 1
        self.seconds, stage.seconds = now, now - stage.began
        stage.step_seconds = [*stage.step_seconds[-499:], step_seconds]


class State:
    def __init__(self, network: Detector, settings: OptimizerSettings, hardware: Hardware) -> None:
        self.student = hardware.place(network).train()
        self.teacher = copy.deepcopy(self.student).eval().requires_grad_(False)
        self.average = MovingAverage(self.student, self.teacher)
        self.optimizer = create_optimizer(self.student, settings, hardware)
        self.scaler = torch.GradScaler(hardware.device.type, 2.0**12, enabled=hardware.precision == "fp16")
        self.device = hardware.device
        self.record = Record()
        self.memory: dict[str, Tensor] = {}  # the method's
        self.best: dict[str, Tensor] = {}  # the weights that did best on the held-out images
        self.pseudo: dict[str, Tensor] = {}  # the boxes of the last labelling pass

    def start_from(self, weights: dict[str, Tensor]) -> None:
        self.student.load_state_dict(weights)
        self.teacher.load_state_dict(weights)
        self.optimizer.state.clear()

    def save(self, path: Path) -> None:
        moments = self.optimizer.state_dict()["state"]
        parts = {
            "student": self.student.state_dict(),
            "teacher": self.teacher.state_dict(),
            "optimizer": {
                f"{index}/{name}": value for index in moments for name, value in moments[index].items()
            },
            "memory": self.memory,
            "best": self.best,
            "pseudo": self.pseudo,
        }
        tensors = {f"{part}/{name}": value for part in parts for name, value in parts[part].items()}
        write_tensors(
            path, "checkpoint", tensors, {"record": self.record, "scaler": self.scaler.state_dict()}
        )

    def load(self, path: Path) -> None:
        facts, tensors = read_facts(path, "checkpoint"), read_tensors(path)

        def part(prefix: str) -> dict[str, Tensor]:
            return {
                name[len(prefix) :]: value.clone()
                for name, value in tensors.items()
                if name.startswith(prefix)
            }

        self.record = msgspec.convert(facts["record"], Record)
        self.scaler.load_state_dict(facts["scaler"])
        self.student.load_state_dict(part("student/"))
        self.teacher.load_state_dict(part("teacher/"))
        self.memory = {name: value.to(self.device) for name, value in part("memory/").items()}
        self.best, self.pseudo = part("best/"), part("pseudo/")
        parameters = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        for index, parameter in enumerate(parameters):
            for name, value in part(f"optimizer/{index}/").items():
                # Fused optimizers need moments laid out in memory as their parameter is.
                laid_out = (
                    value.to(self.device) if name == "step" else torch.empty_like(parameter).copy_(value)
                )
                self.optimizer.state[parameter][name] = laid_out
