"""The demo: a whole run on a small data set that it draws itself."""

from dataclasses import dataclass
from pathlib import Path

from fewbox.api import PathLike
from fewbox.api.predicting import predict
from fewbox.api.scoring import evaluate
from fewbox.api.training import Run, train
from fewbox.core.outputs import Output, refuse_existing
from fewbox.datasets.synthetic import write_scenes
from fewbox.datasets.write import annotation_output, image_output
from fewbox.evaluation.scores import Scores

LABELED, UNLABELED, TEST, SIZE = 16, 300, 40, 192


@dataclass(frozen=True)
class Demo:
    run: Run
    scores: Scores  # on images that the run never saw
    drawn: Path


def demo(*, out: PathLike = "runs/demo", time: str = "100s", overwrite: bool = False) -> Demo:
    """Draw images of bolts, nuts and washers, label a few, train on all, and score and draw the result.

    Args:
        out: The folder for the run. The images and the drawings go inside it.
        time: The budget for training.
        overwrite: Replace an earlier demo that nobody has changed.
    """
    folder = Path(out)
    data = Output(folder / "data", "labels", True, (".jpg", ".json"), "coco")
    found, drawn = (
        annotation_output(folder / "found.json", None, "predictions", True),
        image_output(folder / "drawn", True),
    )
    for output in (data, found, drawn):
        output.check()
    refuse_existing(folder, overwrite)
    with data.writing() as scratch:
        write_scenes(scratch / "bench", LABELED + UNLABELED, LABELED, SIZE, seed=0)
        write_scenes(scratch / "new", TEST, TEST, SIZE, seed=1)
    run = train(labeled=data.path / "bench", out=folder, time=time, overwrite=True)
    scores = evaluate(data.path / "new", model=folder)
    predict(folder, [data.path / "new"], out=found.path, draw=drawn.path, overwrite=True)
    return Demo(run, scores, drawn.path)
