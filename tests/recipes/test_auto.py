"""The choices that `auto` makes."""

from types import SimpleNamespace

import pytest
import torch
import yaml
from safetensors.torch import load_file

import fewbox
from fewbox.config.ranges import parse_latency
from fewbox.core.hardware import Hardware
from fewbox.recipes import auto, latency, speed
from fewbox.report.summary import run_summary
from fewbox.runs.run import Run
from fewbox.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("slim")


@pytest.mark.parametrize(
    ("gain", "kept", "last"), [(0.01, "all images", "second round"), (-0.5, "labels alone", "all labels")]
)
def test_the_last_phase_goes_on_gently_from_the_better_model_with_the_held_out_images(
    shapes, tiny, tmp_path, monkeypatch, gain, kept, last
):
    fits, fit = [], Run.fit
    monkeypatch.setattr(auto, "gain", lambda *_: {"AP": gain, "low": None, "high": None})
    monkeypatch.setattr(auto, "LEARNT_AFTER", 0.1)
    monkeypatch.setattr(Run, "fit", lambda *given: fits.append((*given[1:], fit(*given))) or fits[-1][-1])
    metrics = fewbox.train(labeled=shapes, out=tmp_path, steps=6, **tiny).metrics
    assert (metrics["kept"], metrics["stages"][-1]["name"], metrics["refit"]) == (kept, last, True)
    assert [len(phase.sources["labeled"]) for _, phase, _ in fits] == [17, 17, 17 + 3 * 3]
    assert fits[2][0].settings.optimizer.lr == pytest.approx(0.4 * fits[0][0].settings.optimizer.lr)

    name = "head.class_output.weight"
    first, second, third = (result.weights()[name] for *_, result in fits)
    best = 0.6 * second + 0.4 * first if gain > 0 else first
    torch.testing.assert_close(fits[2][0].weights()[name], best, atol=1e-7, rtol=0)
    assert torch.equal(load_file(tmp_path / "model.safetensors")[name], third)


@pytest.mark.parametrize("unlabeled", [(), "none"])
def test_a_run_and_its_control_are_scored_after_as_many_steps(shapes, tiny, tmp_path, unlabeled):
    stages = fewbox.train(labeled=shapes, unlabeled=unlabeled, out=tmp_path, steps=6, **tiny).metrics[
        "stages"
    ]
    assert [stage["steps"] for stage in stages if stage["steps"]] == [2, 3, 1]


def test_a_val_set_is_never_trained_on(shapes, tiny, tmp_path):
    fewbox.split(shapes, fraction=0.7, out=tmp_path / "parts")
    parts = {"labeled": tmp_path / "parts" / "labeled.json", "val": tmp_path / "parts" / "hidden.json"}
    run = fewbox.train(out=tmp_path / "run", steps=3, **parts, **tiny)
    assert (len(fewbox.load(run).trained_on), run.metrics["refit"]) == (14, False)


@pytest.mark.parametrize(
    ("gain", "is_harm"),
    [
        ((-0.04, None, None), False),
        ((-0.05, None, None), True),
        ((-0.1, -0.3, 0.01), False),
        ((-0.01, -0.02, -0.001), True),
    ],
)
def test_unlabeled_images_are_dropped_only_for_a_loss_beyond_chance(gain, is_harm):
    assert auto.harmed(0.3, *gain) == is_harm


@pytest.mark.parametrize(
    ("trial_scores", "later_scores", "student", "teachers"),
    [
        ((0.33, 0.36), (0.4, 0.3), "test_resnet", ["test_resnet", "test_vit"]),  # the benefit of the doubt
        ((0.33, 0.2), (0.4, 0.2), "test_resnet", ["test_resnet"]),
        ((0.33, 0.2), (0.2, 0.4), "test_resnet", ["test_vit"]),
        ((0.2, 0.4), (0.4, 0.2), "test_vit", ["test_vit"]),
    ],
)
def test_the_better_backbone_learns_and_the_other_teaches_too_unless_far_behind(
    shapes, two_backbones, tmp_path, monkeypatch, trial_scores, later_scores, student, teachers
):
    names = "trial of test_resnet", "trial of test_vit", "labels alone", "second teacher"
    scores, seen, label = dict(zip(names, trial_scores + later_scores, strict=True)), [], Run.label
    monkeypatch.setattr(Run, "score", lambda _, name, __: {"AP": scores[name]})
    monkeypatch.setattr(Run, "label", lambda *given: seen.append(given[2]) or label(*given))
    metrics = fewbox.train(labeled=shapes, out=tmp_path, steps=7, **two_backbones).metrics
    assert (metrics["backbone"], metrics["steps"]) == (student, 7)
    assert [each.settings.backbone for each in getattr(seen[0], "members", seen[:1])] == teachers


def test_the_config_of_a_run_with_a_trial_replays_it(shapes, two_backbones, tmp_path):
    flags = {"backbone": "test_resnet", "second_backbone": "test_vit"}
    fewbox.train(labeled=shapes, out=tmp_path / "first", steps=7, **two_backbones | flags)
    fewbox.train(config=tmp_path / "first" / "config.yaml", out=tmp_path / "again")
    first, again = (load_file(tmp_path / name / "model.safetensors") for name in ("first", "again"))
    torch.testing.assert_close(first, again, atol=0, rtol=0)


def test_held_out_scores_are_shown_until_those_images_are_trained_on(shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fewbox.runs.run.LEAST_WATCHED", 8)
    history = fewbox.train(labeled=shapes, unlabeled="none", out=tmp_path, steps=8, **tiny).metrics["history"]
    watched = {stage: [p for p in history if p["stage"] == stage] for stage in ("labels alone", "all labels")}
    assert {"held_out_mAP" in point["values"] for point in watched["labels alone"]} == {True}
    assert {"held_out_mAP" in point["values"] for point in watched["all labels"]} == {False}


@pytest.mark.parametrize(("seconds", "work"), [({8: 0.2}, 0.5333), ({8: 0.03, 64: 0.04}, 21.333)])
def test_work_is_measured_and_a_device_that_waits_for_python_gets_a_larger_batch(monkeypatch, seconds, work):
    hardware = Hardware.choose("cpu")
    monkeypatch.setattr(speed, "seconds_per_step", lambda batch, _: seconds[batch])
    assert speed.work_in(None, 900, hardware) == pytest.approx(work, rel=1e-3)
    assert speed.work_in(1500, None, hardware) == 0.5


def test_the_first_step_is_not_timed(monkeypatch):
    monkeypatch.setattr(speed, "SIDE", 32)
    monkeypatch.setattr(speed, "time", SimpleNamespace(perf_counter=iter([9, 12, 14, 18]).__next__))
    assert speed.seconds_per_step(1, Hardware.choose("cpu")) == 2


@pytest.fixture
def clock(monkeypatch, two_backbones):
    """The usual network takes 40 ms at 96 px, the quick one 20, and the smallest 10, all by their pixels."""
    timed = []

    def exported_seconds(model, _):
        own = model.settings
        timed.append((own.backbone, own.image_size, own.fcos.regions > 0))
        factor = 4 if own.backbone == "test_resnet" else 2 if own.fcos.regions else 1
        return 0.01 * factor * (own.image_size / 96) ** 2

    monkeypatch.setattr(latency, "exported_seconds", exported_seconds)
    monkeypatch.setattr(latency, "QUICK", "test_convnext")
    monkeypatch.setattr("fewbox.recipes.choices.choose_image_size", lambda *_: 96)
    return timed


@pytest.mark.parametrize(
    ("limit", "chosen"),
    [
        ("50ms", ("test_resnet", 96, True)),
        ("0.04s", ("test_convnext", 96, True)),
        ("8ms", ("test_convnext", 64, False)),
    ],
)
def test_latency_takes_the_best_network_that_fits_and_a_replay_needs_no_clock(
    shapes, clock, tmp_path, limit, chosen
):
    run = fewbox.train(labeled=shapes, out=tmp_path / "run", steps=7, latency=limit, batch=2, device="cpu")
    stored = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert (stored["backbone"], stored["image_size"], stored["fcos"]["regions"] > 0) == chosen == clock[-1]
    assert run.metrics["exported_seconds_per_image"] < parse_latency(limit)
    assert "Exported for OpenVINO" in run_summary(run.metrics, run.folder)
    assert ("second teacher" in [each["name"] for each in run.metrics["stages"]]) == (limit != "50ms")
    if limit == "8ms":
        clock.clear()
        fewbox.train(config=run.folder / "config.yaml", out=tmp_path / "again", steps=1)
        assert not clock


def test_a_latency_that_nothing_meets_is_refused_before_training(shapes, clock, tmp_path):
    with pytest.raises(fewbox.InputError, match=r"quickest model takes 4\.4 ms"):
        fewbox.train(labeled=shapes, out=tmp_path, steps=7, latency="2ms", device="cpu")
    with pytest.raises(fewbox.InputError, match="20ms"):
        fewbox.train(labeled=shapes, out=tmp_path, steps=7, latency="20")


@pytest.mark.parametrize(
    ("crop", "bound", "least", "stage"),
    [
        (32, "crops.LEAST_VIEWS_PER_BOX", 600, "first round"),
        (32, "crops.LEAST_VIEWS_PER_BOX", 1500, "all labels"),  # it affords 84,000 crops for some 90 boxes
        (0, "auto.LEAST_EPOCHS", 0.1, "first round"),
        (0, "auto.LEAST_EPOCHS", 1, "more labels"),
    ],
)
def test_a_short_time_is_spent_on_the_labels_and_the_run_says_so(
    shapes, tiny, tmp_path, monkeypatch, crop, bound, least, stage
):
    clock, step = [0.0], Trainer.step  # each step takes ten seconds, and nothing else any
    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(Trainer, "step", lambda *given: clock.__setitem__(0, clock[0] + 10) or step(*given))
    monkeypatch.setattr("fewbox.recipes.auto.LEAST_EPOCHS", 0)
    monkeypatch.setattr(f"fewbox.recipes.{bound}", least)
    run = fewbox.train(
        labeled=shapes, out=tmp_path, time="45s", augment={"crop": crop}, **tiny | {"image_size": 96}
    )
    assert [each["name"] for each in run.metrics["stages"] if each["steps"]][1] == stage
    assert ("were not used" in run_summary(run.metrics, tmp_path)) == (stage != "first round")
    assert len(fewbox.load(run).trained_on) == 20
