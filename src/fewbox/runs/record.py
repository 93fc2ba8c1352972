"""What a run has done so far, as its checkpoint keeps it. Needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

REPORT_SECONDS = 4  # kept back from a budget in time, with what scoring takes
FIRST_WEIGHTS, STORED = "first weights", "stored"  # a step's name, and the result of one that has a file


@dataclass
class Stage:
    """A part of the run that takes time: a phase of training, or a labelling pass."""

    began: float  # in the budget's unit
    steps: int = 0
    seconds: float = 0


@dataclass
class Record:
    """All that a checkpoint holds beside tensors."""

    steps: int = 0
    seconds: float = 0
    stages: dict[str, Stage] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)  # of the finished steps of the recipe, by name
    step_seconds: list[float] = field(default_factory=list)  # of the last phase's most recent steps
    history: list[dict[str, Any]] = field(default_factory=list)
    pending: dict[str, tuple[float, float]] = field(default_factory=dict)  # sums not yet in the history
    watched: int = 0  # the number of the latest of the regular scores on held-out images


@dataclass(frozen=True)
class Update:
    """What `train` tells its callback."""

    stage: str
    step: int
    seconds: float
    done: float  # the share of the budget, from 0 to 1
    values: dict[str, float]  # the means of the losses and counts of the latest steps, as in metrics.json
    scores: dict[str, Any] | None  # as `eval --json`, if the held-out images have just been scored


Callback = Callable[[Update], object]
