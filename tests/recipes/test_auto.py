"""The choices that `auto` makes."""

import pytest
import torch
from safetensors.torch import load_file

import fewbox
from fewbox.recipes import auto, trial
from fewbox.recipes.trial import harmless_flips
from fewbox.report.summary import run_summary
from fewbox.runs.run import Run


@pytest.mark.parametrize(
    ("gain", "kept", "last"), [(0.01, "all images", "second round"), (-0.01, "labels alone", "all labels")]
)
def test_the_last_phase_goes_on_from_the_better_model_and_is_averaged_with_it(
    shapes, tiny, tmp_path, monkeypatch, gain, kept, last
):
    fits, fit = [], Run.fit
    monkeypatch.setattr(auto, "gain", lambda *_: {"AP": gain, "low": None, "high": None})
    monkeypatch.setattr(auto, "LEARNT_AFTER", 0.1)
    monkeypatch.setattr(Run, "fit", lambda *given: fits.append((*given[1:], fit(*given))) or fits[-1][-1])
    metrics = fewbox.train(labeled=shapes, out=tmp_path, steps=6, **tiny).metrics
    assert (metrics["kept"], metrics["stages"][-1]["name"], metrics["refit"]) == (kept, last, True)
    assert [len(phase.sources["labeled"]) for _, phase, _ in fits] == [17, 17, 20]

    name = "head.class_output.weight"
    first, second, third = (result.weights()[name] for *_, result in fits)
    best = 0.6 * second + 0.4 * first if gain > 0 else first
    torch.testing.assert_close(fits[2][0].weights()[name], best, atol=1e-7, rtol=0)
    torch.testing.assert_close(
        load_file(tmp_path / "model.safetensors")[name], 0.6 * third + 0.4 * best, atol=1e-7, rtol=0
    )


def test_a_val_set_is_never_trained_on(shapes, tiny, tmp_path):
    fewbox.split(shapes, fraction=0.7, out=tmp_path / "parts")
    parts = {"labeled": tmp_path / "parts" / "labeled.json", "val": tmp_path / "parts" / "hidden.json"}
    run = fewbox.train(out=tmp_path / "run", steps=3, **parts, **tiny)
    assert (len(fewbox.load(run).trained_on), run.metrics["refit"]) == (14, False)


def test_the_trial_gives_a_trained_backbone_twice_the_time_and_the_benefit_of_the_doubt(
    shapes, tmp_path, monkeypatch
):
    ends = []

    def try_out(run, settings, until):
        ends.append(until)
        return [0.36 if "vit" in settings.backbone else 0.33] * 3

    def start(run, settings, _):
        raise fewbox.InputError(settings.backbone)

    monkeypatch.setattr("time.monotonic", lambda: 0)
    monkeypatch.setattr(trial, "try_out", try_out)
    monkeypatch.setattr(Run, "start", start)
    with pytest.raises(fewbox.InputError, match="convnext_atto"):
        fewbox.train(labeled=shapes, out=tmp_path, time="10m", device="cpu")
    assert ends == pytest.approx([48 / 600, 72 / 600])


def test_only_flips_that_cost_a_model_little_are_used():
    assert harmless_flips(0.3, 0.29, 0.1) == {"augment": {"flip": 0.5, "upside_down": 0}}
    assert harmless_flips(0.6, 0.2, 0.1) == {"augment": {"flip": 0, "upside_down": 0}}
    assert harmless_flips(0.01, 0, 0.02) == {}


@pytest.mark.parametrize(("least", "stage"), [(2, "first round"), (3, "all labels")])
def test_a_short_run_on_crops_keeps_to_its_labels_and_says_so(
    shapes, tiny, tmp_path, monkeypatch, least, stage
):
    monkeypatch.setattr(auto, "LEAST_STEPS_ON_CROPS", least)
    run = fewbox.train(
        labeled=shapes, out=tmp_path, steps=4, augment={"crop": 32}, **tiny | {"image_size": 96}
    )
    assert [each["name"] for each in run.metrics["stages"] if each["steps"]][1] == stage
    assert ("were not used" in run_summary(run.metrics, tmp_path)) == (stage == "all labels")
