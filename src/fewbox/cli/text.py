"""Results as text for a terminal."""

import json
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbox.api.demo import Demo
    from fewbox.api.training import Run
    from fewbox.data.check import CheckResult
    from fewbox.data.dataset import Dataset
    from fewbox.evaluation.scores import Scores


def as_json(result: Any) -> str:
    return json.dumps(result.to_json(), indent=1)


def points(share: float | None) -> str:
    """A score from 0 to 100. One with no true box to measure is -1."""
    return "-" if share is None or share < 0 else f"{100 * share:.1f}"


def columns(rows: dict[str, Any]) -> str:
    width = max(map(len, rows), default=0)
    return "\n".join(f"  {name:{width}}  {value:>6}" for name, value in rows.items())


def headline(scores: dict[str, Any]) -> str:
    return "  ".join(f"{name} {points(scores[name])}" for name in ("AP", "AP50", "AP75"))


def scores(result: "Scores") -> str:
    values = result.to_json()
    others = {name: points(value) for name, value in values.items() if isinstance(value, float)}
    per_class = {name: points(value) for name, value in values["per_class"].items()}
    return f"Scores, from 0 to 100\n{columns(others)}\nAP of each class\n{columns(per_class)}"


def check(result: "CheckResult") -> str:
    kinds = {kind: getattr(result, kind) for kind in ("boxed", "empty", "tagged", "unlabeled")}
    sections = {
        f"{result.images} images, read as {result.format}": kinds,
        "Splits": result.splits,
        f"{result.boxes} boxes" if result.boxes else "Classes": result.classes,
        "Box sizes: counts by COCO's limits, then sides in pixels": result.box_sizes,
    }
    lines = [f"{title}\n{columns(rows)}" for title, rows in sections.items() if rows]
    lines.append(f"Problems: {len(result.problems) or 'none'}")
    return "\n".join(lines + [f"  {problem.file}: {problem.message}" for problem in result.problems])


def split(parts: "tuple[Dataset, Dataset]") -> str:
    return f"{len(parts[0].samples)} images keep their boxes, and {len(parts[1].samples)} have them hidden."


def run(result: "Run") -> str:
    metrics = result.metrics
    lines = [f"Trained for {metrics['steps']} steps in {metrics['seconds']:.0f} s."]
    if "top1" in metrics:
        accuracies = f"top-1 {points(metrics['top1'])}  top-5 {points(metrics['top5'])}"
        lines.append(f"On {metrics['images']['held_out']} held-out images: {accuracies}")
    elif metrics["val"]:
        lines.append(f"On {metrics['images']['held_out']} held-out images: {headline(metrics['val'])}")
    if gain := metrics.get("gain"):
        change, low, high = (f"{100 * gain[key]:+.1f}" for key in ("AP", "low", "high"))
        lines.append(f"Over the first stage: {change} AP ({low} to {high}). Kept: {metrics['kept']}.")
    if metrics["pseudo_boxes_per_image"]:
        lines.append(f"Pseudo boxes per image at the end: {metrics['pseudo_boxes_per_image']:.2f}")
    lines.append(f"Model: {result.folder / 'model.safetensors'}\nReport: {result.folder / 'report.html'}")
    return "\n".join(lines)


def demo(result: "Demo") -> str:
    return (
        f"{run(result.run)}\nOn new images: {headline(result.scores.to_json())}\nDrawn boxes: {result.drawn}"
    )
