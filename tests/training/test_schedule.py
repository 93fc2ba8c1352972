import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fewbox.config import Settings
from fewbox.config.common import OptimizerSettings
from fewbox.recipes.presets import PRESETS
from fewbox.runs.budget import Budget
from fewbox.runs.record import Record, Stage
from fewbox.training.muon import Muon
from fewbox.training.optimization import EMA, ema_weight, lr_factor


def steps_taken(budget, untils):
    counts = []
    for until in untils:
        stage = Stage(budget.place())
        for _ in budget.positions(stage, until, stage.began, until):
            stage.steps, budget.record.steps = stage.steps + 1, budget.record.steps + 1
        counts.append(stage.steps)
    return counts


@given(st.integers(1, 500), st.lists(st.floats(0.001, 0.999), max_size=1))
def test_all_steps_are_used_and_the_last_phase_gets_one(steps, shares):
    counts = steps_taken(Budget(Settings(steps=steps), Record(), 0), [*shares, 1])
    assert sum(counts) == steps
    assert counts[-1] >= 1 and min(counts) >= (steps > 1)


def test_a_phase_ends_at_its_share_of_the_time_or_with_the_step_nearest_to_it(monkeypatch):
    budget = Budget(Settings(time="1m40s"), Record(step_seconds=[1]), 0)
    budget.first, budget.last = 10, 90  # so the share 0.625 is at 60 s
    for now, room in ((59, True), (59.6, False)):
        monkeypatch.setattr("time.monotonic", lambda now=now: now)
        position = next(budget.positions(Stage(50, steps=9), 0.625, 10, 1), None)
        assert position == (pytest.approx((0.9, 49 / 80, 1 / 80)) if room else None)
    assert Settings(time="1h30m").seconds == 5400


def test_the_preset_has_the_published_warm_up_and_keep_rate_at_its_own_length():
    optimizer, step = OptimizerSettings(**PRESETS["unbiased-teacher-v2-fcos"]()["optimizer"]), 1 / 180_000
    assert [lr_factor(steps * step, optimizer) for steps in (0, 500, 1000, 179_000)] == pytest.approx(
        [0.001, 0.5, 1, 1]
    )
    assert lr_factor(0.05, optimizer, advance=1 / 1000) == pytest.approx(0.5)  # step 50 of a short run
    assert 1 - ema_weight(0.5, step, optimizer.ema, 0) == pytest.approx(0.9999, abs=1e-9)
    assert 1 - ema_weight(0.5, 100 * step, optimizer.ema, 0) == pytest.approx(0.99)


@pytest.mark.parametrize(
    ("preset", "number", "keep_rate"),
    [
        ("unbiased-teacher-v2-faster-rcnn", 2001, 0.9996),
        ("strong-weak", 2001, 0.9999),
        ("soft-teacher", 10, 0.9),
    ],
)
def test_a_preset_has_its_papers_keep_rate_early_in_the_run(preset, number, keep_rate):
    optimizer, step = OptimizerSettings(**PRESETS[preset]()["optimizer"]), 1 / 180_000
    assert 1 - ema_weight(number * step, step, optimizer.ema, optimizer.ema_ramp) == pytest.approx(keep_rate)


def test_the_teacher_moves_towards_the_student_statistics_included():
    student, teacher = torch.nn.BatchNorm2d(1), torch.nn.BatchNorm2d(1)
    student.weight.data.fill_(3)
    student.running_mean.fill_(10)
    EMA(student, teacher).update(0.25)
    assert (teacher.weight.item(), teacher.running_mean.item(), student.weight.item()) == (1.5, 2.5, 3)


def test_muon_steps_as_torchs_does():
    torch.manual_seed(0)
    start = torch.randn(16, 48)
    ours, theirs = start.clone().requires_grad_(), start.clone().requires_grad_()
    optimizers = (
        Muon([{"params": [ours], "lr": 0.1, "weight_decay": 0.05, "orthogonal": True}]),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, 16, 48):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()  # torch's works in bf16
