"""The benchmark of the papers' claims."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import fewbox
from fewbox.recipes.table import METHODS


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module


def test_a_judged_run_trains_as_the_run_did(benchmark, shapes, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fewbox.report.page.write_report", lambda *_, **__: None)
    monkeypatch.setattr("fewbox.models.fcos_head.CLASS_PRIOR", 0.4)  # so a new teacher gives pseudo-labels
    monkeypatch.setitem(METHODS, name := "unbiased-teacher-v2", METHODS[name])
    fewbox.split(shapes, fraction=0.5, out=tmp_path / "split")
    data = {"labeled": tmp_path / "split" / "labeled.json", "unlabeled": tmp_path / "split" / "unlabeled.txt"}
    (data["unlabeled"]).write_text("".join(data["unlabeled"].read_text().splitlines(True)[:10]))
    fewbox.train(out=tmp_path / "run", method=name, steps=3, **data, **tiny)
    periods = benchmark("mechanisms").judge_run(
        tmp_path / "run", tmp_path / "split" / "hidden.json", tmp_path / "again"
    )
    assert periods[0]["boxes"] > 0 and 0 <= periods[0]["recall"] <= 1
    first, second = (load_file(tmp_path / run / "model.safetensors") for run in ("run", "again"))
    assert all(torch.equal(first[key], second[key]) for key in first)


def test_ways_of_picking_are_compared_at_equal_counts(benchmark):
    # Class, score, both agreements, whether it is clean, and the true IoU.
    rows = np.array([[0, 0.9, 0.5, 0.9, 0, 0.2], [0, 0.8, 0.9, 0.5, 1, 0.8], [1, 0.3, 0.9, 0.9, 1, 0.6]])
    figures = benchmark("mechanisms").at_equal_counts(rows)
    assert (figures["by_score_iou"], figures["by_agreement_iou"]) == pytest.approx((0.4, 0.7))


def test_a_gain_is_over_the_better_run_on_the_labels_alone(benchmark, tmp_path):
    for arm, score in {"supervised": 0.2, "control": 0.21, "v2": 0.25}.items():
        (tmp_path / f"fcos-0-{arm}.json").write_text(json.dumps({"scores": {"AP": score}}))
    tables = benchmark("claims.tables")
    assert "FCOS | 20.0, – | 21.0, – | 25.0, – | +4.0, – |" in tables.against_labels_alone(
        tables.Results(tmp_path)
    )
