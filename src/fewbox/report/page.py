"""The report: one HTML file with no script and no link to anything outside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset
from fewbox.evaluation.intervals import interval
from fewbox.evaluation.scores import score_table
from fewbox.evaluation.table import tabulate
from fewbox.outputs import write_text
from fewbox.report.charts import Chart, line_chart
from fewbox.report.mistakes import Mistakes
from fewbox.report.pictures import pseudo_images, worst_images

UNIT_SQUARE = ((0, 0), (1, 1))
MAIN_CURVES = {
    "loss": "Loss",
    "lr": "Learning rate",
    "pseudo_boxes": "Pseudo boxes per unlabeled image",
    "gate_share": "Share of pseudo-box edges that teach",
}


def write_report(
    path: Path,
    *,
    title: str,
    truth: Dataset,
    found: Sequence[Detections],
    threshold: float,
    white_level: int | None = None,
    run: dict[str, Any] | None = None,
    pseudo: Sequence[tuple[str, Detections]] = (),
) -> None:
    """Report on one `Detections` per sample of `truth`, low scores included.

    `run` is the content of metrics.json. `pseudo` holds unlabeled images with the teacher's boxes. All boxes
    are in the pixels of the original image.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fewbox.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters.update(points=_points, percent=_percent, duration=_duration, grouped="{:,}".format)
    curves = _training_curves(run["history"]) if run else {}
    page = templates.get_template("page.html").render(
        title=title,
        run=run,
        threshold=threshold,
        curves=[curves.pop(name) for name in MAIN_CURVES if name in curves],
        more_curves=list(curves.values()),
        pseudo=pseudo_images(pseudo, white_level),
        **_findings(truth, found, threshold, white_level),
    )
    write_text(Path(path), page.encode(errors="replace").decode())  # a file name need not be valid Unicode


def _findings(
    truth: Dataset, found: Sequence[Detections], threshold: float, white_level: int | None
) -> dict[str, Any]:
    table = tabulate(truth, found)
    if not table.true.counted.any():
        return {"scores": None}
    scores, mistakes = score_table(table), Mistakes(table, threshold)
    per_class, total = mistakes.per_class(), mistakes.at(np.array([threshold]))[0]
    classes = [
        (name, scores.per_class.get(name, -1), per_class[label])
        for label, name in enumerate(truth.classes)
        if per_class.objects[label] or per_class.false_alarms[label]
    ]
    thresholds = np.union1d(np.linspace(0, 1, 201), [threshold])
    sweep = mistakes.at(thresholds)
    trade = {"Precision": sweep.precision, "Recall": sweep.recall, "F1": sweep.f1}
    by_iou = np.array(list(scores.per_iou.items()), float) * (1, 100)
    return {
        "scores": scores,
        "interval": interval(truth, found),
        "images": len(truth.samples),
        "total": total,
        "classes": sorted(classes, key=lambda row: -row[1]),
        "charts": [
            line_chart(
                "Precision against recall",
                "recall",
                {"": np.c_[sweep.recall, sweep.precision]},
                span=UNIT_SQUARE,
                mark=(float(total.recall), float(total.precision)) if total.precision >= 0 else None,
            ),
            line_chart(
                "By threshold",
                "threshold",
                {name: np.c_[thresholds, values] for name, values in trade.items()},
                span=UNIT_SQUARE,
                mark=(threshold, float(total.f1)),
            ),
            line_chart("AP by the overlap demanded", "IoU", {"": by_iou}, span=[(0.5, 0)]),
        ],
        "kinds": mistakes.kinds(),
        "confusions": mistakes.confusions(),
        "worst": worst_images(truth, mistakes, white_level),
    }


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
        charts[name] = line_chart(title, "step", lines, span=[(0, 0), (history[-1]["step"], 0)])
    return charts


def _points(score: float) -> str:
    """A score out of 100, or a dash for one that could not be measured."""
    return f"{100 * score:.1f}" if score >= 0 else "–"


def _percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0 else "–"


def _duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
