"""Results as text for a terminal."""

import json
from typing import TYPE_CHECKING, Any

from fewbox.report.summary import gain_text, headline, points, run_summary

if TYPE_CHECKING:
    from fewbox.api.demo import Demo
    from fewbox.api.exporting import ExportedPath
    from fewbox.api.training import Run
    from fewbox.datasets.check import CheckResult
    from fewbox.datasets.dataset import Dataset
    from fewbox.evaluation.scores import Scores


def as_json(result: Any) -> str:
    return json.dumps(result.to_json(), indent=1)


def columns(rows: dict[str, Any]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:{width}}  {value:>6}" for name, value in rows.items())


def scores(result: "Scores") -> str:
    values = result.to_json()
    others = {name: points(value) for name, value in values.items() if isinstance(value, float)}
    per_class = {name: points(value) for name, value in values["per_class"].items()}
    text = f"Scores, from 0 to 100\n{columns(others)}\nAP of each class\n{columns(per_class)}"
    if gain := getattr(result, "gain", None):
        text += f"\nThe other model: {headline(values['against'])}\nAgainst it: {gain_text(gain)}"
    return text


def check(result: "CheckResult") -> str:
    kinds = {kind: getattr(result, kind) for kind in ("boxed", "empty", "tagged", "unlabeled")}
    sections = {
        f"{result.images} images, read as {result.format}": kinds,
        "Splits": result.splits,
        f"{result.boxes} boxes" if result.boxes else "Classes": result.classes,
        **{f"Classes in {split}": counts for split, counts in result.split_classes.items()},
        "Box sizes: counts by COCO's limits, then sides in pixels": result.box_sizes,
    }
    lines = [f"{title}\n{columns(rows)}" for title, rows in sections.items() if rows]
    lines.append(f"Problems: {len(result.problems) or 'none'}")
    return "\n".join(lines + [f"  {problem.file}: {problem.message}" for problem in result.problems])


def split(parts: "tuple[Dataset, Dataset]") -> str:
    return f"{len(parts[0].samples)} images keep their boxes, and {len(parts[1].samples)} have them hidden."


def run(result: "Run") -> str:
    return run_summary(result.metrics, result.folder)


def export(path: "ExportedPath") -> str:
    return f"{path}\n{path.agreement}" if path.agreement else str(path)


def demo(result: "Demo") -> str:
    return (
        f"{run(result.run)}\nOn new images: {headline(result.scores.to_json())}\nDrawn boxes: {result.drawn}"
    )
