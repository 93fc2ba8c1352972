"""The report: one HTML file with no script and no link to anything outside it."""

from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fewbox.core.boxes import Detections
from fewbox.core.outputs import write_text
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.images import ValueRange
from fewbox.evaluation.intervals import interval
from fewbox.evaluation.scores import score_table
from fewbox.evaluation.table import tabulate
from fewbox.evaluation.threshold import rates, sweep
from fewbox.report import summary
from fewbox.report.charts import Chart
from fewbox.report.errors import Errors
from fewbox.report.pictures import gallery, worst_images

UNIT_SQUARE = ((0, 0), (1, 1))
MAIN_CURVES = {
    "held_out_mAP": "mAP on some of the held-out images",
    "loss": "Loss",
    "lr": "Learning rate",
    "pseudo_boxes": "Pseudo-labels per unlabeled image",
    "gate_share": "Share of pseudo-label edges in the regression loss",
}


def write_report(
    path: Path,
    *,
    title: str,
    truth: Dataset,
    found: Sequence[Detections],
    threshold: float,
    value_range: ValueRange | None = None,
    run: dict[str, Any] | None = None,
    pseudo: Sequence[tuple[Sample, Detections]] = (),
) -> None:
    """Report on one `Detections` per sample of `truth`, low scores included.

    `run` is the content of metrics.json. `pseudo` holds unlabeled images with their pseudo-labels. All boxes
    are in the pixels of the original image.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fewbox.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(points=summary.points, signed=summary.signed, grouped="{:,}".format)
    templates.globals.update(summary=summary, counted=summary.counted, rates=rates)
    curves = _training_curves(run["history"]) if run else {}
    page = templates.get_template("page.html").render(
        title=title,
        run=run,
        stages=_stages(run) if run else [],
        threshold=threshold,
        curves=[curves.pop(name) for name in MAIN_CURVES if name in curves],
        more_curves=list(curves.values()),
        pseudo=gallery(((sample, [(own, [])], None) for sample, own in pseudo), value_range),
        **_findings(truth, found, threshold, value_range),
    )
    write_text(Path(path), page.encode(errors="replace").decode())  # a file name need not be valid Unicode


def _findings(
    truth: Dataset, found: Sequence[Detections], threshold: float, value_range: ValueRange | None
) -> dict[str, Any]:
    table = tabulate(truth, found)
    if not len(table.objects):
        return {"scores": None}
    scores, errors = score_table(table), Errors(table, threshold)
    counts = errors.counts("labels", len(truth.classes))
    rows = zip(truth.classes, counts, strict=True)
    classes = [(name, scores.per_class.get(name, -1), own) for name, own in rows if own.any()]
    thresholds = np.union1d(np.linspace(0, 1, 201), [threshold])
    curves, chosen = sweep(table, errors.matches, thresholds), rates(*counts.sum(0))
    by_recall = {"": np.c_[curves["Recall"], curves["Precision"]]}
    by_threshold = {name: np.c_[thresholds, values] for name, values in curves.items()}
    by_iou = {"": np.array(list(scores.per_iou.items()), float) * (1, 100)}
    return {
        "scores": scores,
        "interval": interval(truth, found),
        "images": len(truth.samples),
        "total": counts.sum(0),
        "classes": sorted(classes, key=lambda row: -row[1]),
        "charts": [
            Chart("PR curve", "recall", by_recall, UNIT_SQUARE, (chosen["Recall"], chosen["Precision"])),
            Chart("By threshold", "threshold", by_threshold, UNIT_SQUARE, (threshold, chosen["F1"])),
            Chart("mAP by IoU", "IoU", by_iou, [(0.5, 0)]),
        ],
        "errors": errors,
        "worst": gallery(worst_images(errors), value_range),
    }


def _stages(run: dict[str, Any]) -> list[tuple[str, int, timedelta]]:
    """Each stage's name, steps and time, then the rest of the run, then the total that they add up to."""
    names = [*(stage["name"] for stage in run["stages"]), "Outside the stages", "Total"]
    steps = [stage["steps"] for stage in run["stages"]]
    # The ends are rounded, so that the whole seconds add up too.
    ends = np.cumsum([0, *(stage["seconds"] for stage in run["stages"])])
    ends = np.r_[ends, run["seconds"]].clip(max=run["seconds"]).round()
    times = [timedelta(seconds=seconds) for seconds in (*np.diff(ends), ends[-1])]
    return list(zip(names, [*steps, run["steps"] - sum(steps), run["steps"]], times, strict=True))


def _training_curves(history: list[dict[str, Any]]) -> dict[str, Chart]:
    """A chart for each recorded value, with a line for each stage."""
    stages: dict[str, list[dict[str, Any]]] = {}
    for point in history:
        stages.setdefault(point["stage"], []).append(point)
    charts = {}
    for name in sorted({name for point in history for name in point["values"]}):
        lines = {
            stage: np.array([(point["step"], point["values"].get(name)) for point in points], float)
            for stage, points in stages.items()
        }
        title = MAIN_CURVES.get(name) or name.replace("/", ": ").replace("_", " ").capitalize()
        charts[name] = Chart(title, "step", lines, [(0, 0), (history[-1]["step"], 0)])
    return charts
