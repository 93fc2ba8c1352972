import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fewbox.methods.base import Stage
from fewbox.settings import Settings
from fewbox.settings.common import OptimizerSettings
from fewbox.training.budget import Budget, share_steps
from fewbox.training.config import parse_duration
from fewbox.training.muon import Muon
from fewbox.training.optimization import MovingAverage, lr_factor, student_share
from fewbox.training.presets import PRESETS
from fewbox.training.state import StageRecord


@given(st.integers(3, 500), st.lists(st.floats(0.001, 1), min_size=1, max_size=3))
def test_every_stage_gets_a_step_and_all_steps_are_used(steps, shares):
    shared = share_steps(steps, shares)
    assert sum(shared) == steps
    assert min(shared) >= 1


def test_a_stage_takes_its_share_of_the_time_that_is_left():
    budget = Budget(
        Settings(time="1m40s"), [Stage("a", 0.2, None), Stage("b", 0.2, None), Stage("c", 0.6, None)], 0
    )
    budget.reserve = 10
    assert budget.end_of(1, now=50) == pytest.approx(60)
    assert not budget.is_spent(1, StageRecord("b", 50, 60, steps=9, seconds=9, step_seconds=[1]))
    assert budget.is_spent(1, StageRecord("b", 50, 60, steps=9, seconds=9.6, step_seconds=[1]))
    assert parse_duration("1h30m") == 5400


def test_the_preset_has_the_published_warm_up_and_keep_rate_at_its_own_length():
    optimizer, step = OptimizerSettings(**PRESETS["unbiased-teacher-v2-fcos"]()["optimizer"]), 1 / 180_000
    assert [lr_factor(steps * step, optimizer) for steps in (0, 500, 1000, 179_000)] == pytest.approx(
        [0.001, 0.5, 1, 1]
    )
    assert lr_factor(0.05, optimizer, advance=1 / 1000) == pytest.approx(0.5)  # step 50 of a short run
    assert 1 - student_share(0.5, step, optimizer.ema) == pytest.approx(0.9999, abs=1e-9)
    assert 1 - student_share(0.5, 100 * step, optimizer.ema) == pytest.approx(0.99)


def test_the_teacher_moves_towards_the_student_statistics_included():
    student, teacher = torch.nn.BatchNorm2d(1), torch.nn.BatchNorm2d(1)
    student.weight.data.fill_(3)
    student.running_mean.fill_(10)
    MovingAverage(student, teacher).update(0.25)
    assert (teacher.weight.item(), teacher.running_mean.item(), student.weight.item()) == (1.5, 2.5, 3)


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    start = torch.randn(16, 48)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = (
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.05, "orthogonal": True}], torch.float32),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 16, 48):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()  # torch's works in bf16
