"""A run's results in words, for the terminal and the page. It loads no library, as `--help` imports it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fewbox.evaluation.intervals import Gain


def run_summary(metrics: dict[str, Any], folder: Path) -> str:
    """`metrics` is the content of metrics.json."""
    lines = [f"Trained for {metrics['steps']} steps in {metrics['seconds']:.0f} s."]
    held_out = counted(metrics["images"]["held_out"], "held-out image")
    if tiles := metrics.get("tiles"):
        lines.append(f"It learnt from tiles of {tiles['side']} px, and predicts in such tiles.")
        held_out = f"{counted(tiles['held_out'], 'tile')} of {held_out}"
    if "top1" in metrics:
        lines.append(f"On {held_out}: top-1 {points(metrics['top1'])}  top-5 {points(metrics['top5'])}")
    elif metrics["val"]:
        lines.append(f"On {held_out}: {headline(metrics['val'])}")
    if metrics["val"] and metrics["refit"]:
        lines.append(
            "These scores are from before the last stage: the saved model went on to train on those images."
        )
    if control := metrics.get("control"):
        lines.append(f"The control, on the labels alone: {headline(control['val'])}")
        lines.append(f"Against the control: {_difference(**control['gain'])}")
    elif kinds := extra_images(metrics):
        lines.append(f"What the {kinds} images added was not measured. Train with --control to measure it.")
    if metrics.get("too_short"):
        lines.append(
            "The unlabeled images were not used: this budget is better spent on the labels. Raise it."
        )
    if metrics["pseudo_boxes_per_image"]:
        lines.append(f"Pseudo-labels per image at the end: {metrics['pseudo_boxes_per_image']:.2f}")
    if seconds := metrics.get("exported_seconds_per_image"):
        lines.append(f"Exported for OpenVINO, this network took {1000 * seconds:.1f} ms an image here.")
    elif seconds := metrics.get("seconds_per_image"):
        unit = "a tile" if metrics["tiles"] else "an image"
        lines.append(f"It took {1000 * seconds:.0f} ms {unit} to predict, on {metrics['hardware']}.")
    return "\n".join([*lines, f"Model: {folder / 'model.safetensors'}", f"Report: {folder / 'report.html'}"])


def gain_text(gain: "Gain") -> str:
    """Such as "+2.0 mAP (95% interval +1.2 to +2.8): better."."""
    return _difference(gain.AP, gain.low, gain.high)


def _difference(AP: float, low: float | None, high: float | None) -> str:
    if low is None or high is None:
        return f"{signed(AP)} mAP, on too few images to tell it from chance."
    return f"{signed(AP)} mAP (95% interval {signed(low)} to {signed(high)}): {verdict(low, high)}."


def verdict(low: float, high: float) -> str:
    return "better" if low > 0 else "worse" if high < 0 else "no clear difference"


def extra_images(metrics: dict[str, Any]) -> str:
    """The kinds of image without boxes that a run learnt from, such as "unlabeled and tagged"."""
    kinds = ("tagged",) if metrics["method"] == "supervised" else ("unlabeled", "tagged")
    return " and ".join(kind for kind in kinds if metrics["images"][kind] and not metrics.get("too_short"))


def headline(scores: dict[str, Any]) -> str:
    return "  ".join(f"m{name} {points(scores[name])}" for name in ("AP", "AP50", "AP75"))


def points(score: float) -> str:
    """A score out of 100, or a dash for one with no object to measure it on."""
    return "-" if score < 0 else f"{100 * score:.1f}"


def signed(difference: float) -> str:
    return f"{100 * difference:+.1f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
