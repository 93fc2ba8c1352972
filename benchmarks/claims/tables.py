"""The tables and the plot, from the arms' JSON files alone. An arm that has none shows as a dash."""

import json
import math
from pathlib import Path
from statistics import fmean

from claims.arms import SPLITS, UNBOXED, YOLO_SIZES
from matplotlib.figure import Figure

IOUS = [f"{percent / 100:.2f}" for percent in range(55, 100, 5)]
# Liu, Ma and Kira's gains over no box loss, at those IoUs.
PAPER_GAINS = {
    "confidence": (0.89, 0.85, 0.43, 0.55, 0.41, 0.05, -0.11, -0.33, -0.03),
    "v2": (1.07, 1.25, 1.56, 1.67, 2.09, 2.34, 2.14, 1.61, 0.23),
}
BOX_LOSSES = {"none": "No box loss", "confidence": "Confidence thresholding", "v2": "Listen2Student"}


class Results:
    """Gives NaN for what is missing."""

    def __init__(self, folder: Path):
        self.arms = {path.stem: json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))}

    def percent(self, arm, *keys):
        value = self.arms.get(arm, {})
        for key in keys:
            value = value.get(key, {})
        return math.nan if value == {} else 100 * value

    def score(self, arm, *keys):
        return self.percent(arm, "scores", *(keys or ["AP"]))

    def judged(self, arm, name):
        """The mean over the periods of training."""
        periods = self.arms.get(arm, {}).get("judged") or []
        return fmean([period[name] for period in periods if name in period] or [math.nan])

    def gains(self, loss):
        at = [[self.score(f"faster-rcnn-0-{own}", "per_iou", iou) for own in (loss, "none")] for iou in IOUS]
        return [own - base for own, base in at]


def shown(value, form=".1f"):
    return "–" if math.isnan(value) else format(value, form).replace("-", "−")


def table(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell if isinstance(cell, str) else shown(cell) for cell in line] for line in lines)
    return f"## {title}\n\n" + "".join(f"| {' | '.join(line)} |\n" for line in cells)


def against_labels_alone(results):
    def row(name, start, arm, baseline, paper):
        def each_split(pattern, form=".1f"):
            return ", ".join(shown(pattern(split), form) for split in SPLITS)

        def gain(split):
            alone = [results.score(f"{baseline}-{split}-{kind}") for kind in ("supervised", "control")]
            best = max((own for own in alone if not math.isnan(own)), default=math.nan)
            return results.score(f"{start}-{split}-{arm}") - best

        arms = (baseline, "supervised"), (baseline, "control"), (start, arm)
        scores = [each_split(lambda at, own=own: results.score(f"{own[0]}-{at}-{own[1]}")) for own in arms]
        return [name, *scores, each_split(gain, "+.1f"), paper]

    rows = [
        row("Unbiased Teacher v2, Faster R-CNN", "faster-rcnn", "v2", "faster-rcnn", "23.86 → 33.50"),
        row("Unbiased Teacher v2, FCOS", "fcos", "v2", "fcos", "20.98 → 32.61"),
        row("Strong-weak heads", "two-heads", "strong-weak", "faster-rcnn", "23.86 → 32.50"),
        row("The same with one head", "two-heads", "one-head", "faster-rcnn", ""),
    ]
    header = ["AP on two splits", "Supervised", "Control", "Method", "Gain", "The paper, 10% of COCO"]
    return table("Against the labels alone", header, rows)


def listen2student(results):
    papers = {"none": 0, **{loss: fmean(gains) for loss, gains in PAPER_GAINS.items()}}
    rows = [
        [name, *(results.score(f"faster-rcnn-0-{loss}", key) for key in ("AP", "AP50", "AP75"))]
        + (
            [shown(fmean(results.gains(loss)), "+.2f"), shown(papers[loss], "+.2f")]
            if papers[loss]
            else ["", ""]
        )
        for loss, name in BOX_LOSSES.items()
    ]
    return table(
        "Listen2Student", ["Box loss", "AP", "AP50", "AP75", "Gain over AP55 to AP95", "The paper's"], rows
    )


def gate(results):
    names = "gate", "teacher_nearer", "teacher_nearer_passed"
    rows = [
        [name, *(shown(results.judged(f"{arm}-0-v2", key), ".0%") for key in names)]
        for name, arm in {"Faster R-CNN": "faster-rcnn", "FCOS": "fcos"}.items()
    ]
    return table(
        "The gate", ["", "Edges that pass", "Teacher nearer the truth: all edges", "Those that pass"], rows
    )


def fcos_choices(results):
    arms = [
        ("Class score, hard labels, standard assignment", "standard-0-v2", "17.79"),
        ("Box score", "standard-0-box-score", "15.12"),
        ("Soft labels", "standard-0-soft", ""),
        ("Centre sampling", "center-0-v2", "14.96"),
    ]
    rows = [
        [name, results.score(arm), shown(results.judged(arm, "precision"), ".2f"), paper]
        for name, arm, paper in arms
    ]
    return table("Choices for FCOS", ["", "AP", "Precision of pseudo-labels", "The paper"], rows)


def agreement(results):
    def figure(name):
        return shown(fmean(results.judged(f"two-heads-{split}-strong-weak", name) for split in SPLITS), ".3f")

    ways = {
        "score": "Score",
        "published": "Agreement on one proposal",
        "agreement": "Agreement on all proposals",
    }
    rows = [
        [
            name,
            *map(figure, (f"by_{way}_precision", f"by_{way}_strict", f"by_{way}_iou", f"{way}_correlation")),
        ]
        for way, name in ways.items()
    ]
    return table(
        "Agreement",
        ["Picked by", "Precision at IoU 0.5", "At 0.75", "Mean IoU", "Correlation with the true IoU"],
        rows,
    )


def yolov2(results):
    steps = [
        ("Nine hand-picked priors", "hand-picked", "69.6"),
        ("Five clustered priors", "clusters", "74.4"),
        ("And the passthrough", "passthrough", "75.4"),
        ("And multi-scale training", "multi-scale", "76.8"),
    ]
    rows = [
        [name, results.score(f"yolo-{arm}", "AP50"), results.score(f"yolo-{arm}"), paper]
        for name, arm, paper in steps
    ]
    return table("YOLOv2's steps", ["", "AP50", "AP", "The paper's AP50"], rows)


def yolov2_sizes(results):
    rows = [
        [f"AP50, {name}", *(results.percent(f"yolo-{arm}", "sizes", str(size)) for size in YOLO_SIZES)]
        for name, arm in {"multi-scale": "multi-scale", "trained at one size": "passthrough"}.items()
    ]
    rows.append(["Images a second", *(results.percent("yolo-speed", str(size)) / 100 for size in YOLO_SIZES)])
    return table("One model at several sizes", ["Pixels", *map(str, YOLO_SIZES)], rows)


def yolo9000(results):
    def mean(arm, unboxed):
        per_class = results.arms.get(arm, {}).get("scores", {}).get("per_class", {})
        return fmean(
            [100 * own for name, own in per_class.items() if (name in UNBOXED) == unboxed] or [math.nan]
        )

    arms = {"Tree": "yolo9000-tree", "Flat": "yolo9000-flat", "Flat, with all boxes": "yolo-passthrough"}
    rows = [[name, mean(arm, True), mean(arm, False)] for name, arm in arms.items()]
    return table("YOLO9000", ["Classes", "AP of the four", "AP of the other sixteen"], rows)


def every_arm(results):
    rows = [
        [
            name,
            *(results.score(name, key) for key in ("AP", "AP50", "AP75")),
            *(
                shown(results.judged(name, key), ".2f")
                for key in ("boxes", "precision", "recall", "iou", "gate")
            ),
            shown(arm["seconds_per_step"], ".3f"),
        ]
        for name, arm in results.arms.items()
        if "scores" in arm
    ]
    header = [
        "Arm",
        "AP",
        "AP50",
        "AP75",
        "Pseudo-labels",
        "Precision",
        "Recall",
        "IoU",
        "Gate",
        "Seconds a step",
    ]
    return table("Every arm", header, rows)


def plot_gains(results, path):
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes, ious = figure.subplots(), list(map(float, IOUS))
    for (loss, published), colour in zip(PAPER_GAINS.items(), ("tab:orange", "tab:blue"), strict=True):
        axes.plot(ious, results.gains(loss), "o-", color=colour, label=BOX_LOSSES[loss])
        axes.plot(ious, published, ":", color=colour, label="The same in the paper")
    axes.axhline(0, color="grey", linewidth=0.5)
    axes.set(xlabel="IoU", ylabel="AP gained over no box loss")
    axes.legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def write_tables(folder: Path) -> str:
    results = Results(folder)
    makers = (
        against_labels_alone,
        listen2student,
        gate,
        fcos_choices,
        agreement,
        yolov2,
        yolov2_sizes,
        yolo9000,
    )
    text = "\n".join(make(results) for make in (*makers, every_arm))
    (folder / "tables.md").write_text(text, encoding="utf-8")
    plot_gains(results, folder / "listen2student.png")
    return text
