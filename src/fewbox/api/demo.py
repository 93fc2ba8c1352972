"""The demo: a whole run on a small data set that it draws itself."""

from dataclasses import dataclass
from pathlib import Path

from fewbox.api import PathLike
from fewbox.api.inference import predict
from fewbox.api.scoring import evaluate
from fewbox.api.training import Run, train
from fewbox.data.synthetic import write_scenes
from fewbox.evaluation.scores import Scores
from fewbox.outputs import refuse_existing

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
        overwrite: Replace an earlier demo.
    """
    folder = Path(out)
    refuse_existing(folder, overwrite)
    write_scenes(folder / "data" / "bench", LABELED + UNLABELED, LABELED, SIZE, seed=0)
    write_scenes(folder / "data" / "new", TEST, TEST, SIZE, seed=1)
    run = train(labeled=folder / "data" / "bench", out=folder, time=time, overwrite=True)
    scores = evaluate(folder / "data" / "new", model=folder)
    predict(
        folder, [folder / "data" / "new"], out=folder / "found.json", draw=folder / "drawn", overwrite=True
    )
    return Demo(run, scores, folder / "drawn")
