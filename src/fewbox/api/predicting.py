"""`predict`: from images and videos to annotations, tables and drawings."""

import logging
import os
import uuid
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path

from fewbox.api import PathLike, Sources
from fewbox.api.inference import ModelLike, Precision, Written, facts_of, listed, predictor_for, tiling
from fewbox.core import ranks
from fewbox.core.boxes import Detections
from fewbox.core.drawing import draw as drawing_of
from fewbox.core.errors import InputError, Interrupted
from fewbox.core.outputs import Output
from fewbox.core.stored import model_file
from fewbox.core.terminal import show_logs
from fewbox.datasets.dataset import Dataset, Sample
from fewbox.datasets.formats import FORMATS, csv
from fewbox.datasets.video import is_video, split_frame, writing_video
from fewbox.datasets.write import annotation_output, as_jpeg, image_output, output_stems, write_annotations
from fewbox.predictors.base import Predictor, Result, as_sample
from fewbox.predictors.journal import Journal, detect_shared, stamp
from fewbox.predictors.reporting import Reporter, Selection
from fewbox.predictors.results import mention_tiles, tracked
from fewbox.predictors.runtimes import is_exported
from fewbox.runs.signals import stop_requests

log = logging.getLogger(__name__)

DRAWN_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv")  # containers that hold H.264 at any frame's own time
Sink = Callable[[Sample, Detections], None]  # takes each image with its boxes


def predict(
    model: ModelLike,
    images: Sources,
    /,
    *,
    out: PathLike,
    format: str | None = None,
    draw: PathLike | None = None,
    threshold: float | None = None,
    classes: Sequence[str] | None = None,
    class_thresholds: Mapping[str, float] | None = None,
    min_recall: float | None = None,
    min_precision: float | None = None,
    val: PathLike | None = None,
    track: bool = False,
    descend: bool = False,
    tile: bool = False,
    tile_size: int | None = None,
    video_stride: int = 1,
    device: str = "auto",
    precision: Precision = "auto",
    overwrite: bool = False,
) -> Written:
    """Find the objects in images and videos. If it is stopped, the same command goes on from there.

    Args:
        model: A model file, a run folder, or a file that `export` wrote.
        images: Images, folders, text files of paths, or videos.
        out: The file or, for yolo, voc and labelme, the folder to write.
        format: coco, yolo, voc, cvat, labelme, label-studio or csv. By default, the suffix of --out says.
        draw: Also write each image with its boxes to this folder, or a video to this .mp4 file.
        threshold: The lowest score to report; by default, the one chosen in training.
        classes: Report only these classes.
        class_thresholds: Classes that have a threshold of their own, such as: nut 0.6 bolt 0.3
        min_recall: Give each class the highest threshold that found this share of its held-out objects.
        min_precision: Give each class the lowest threshold at which this share of its boxes was right.
        val: Labeled images to measure that recall or precision on, in place of training's held-out ones.
        track: Give each object of a video an id, and count the distinct ones.
        descend: With a class tree, stop at an inner node where no kind of it is sure enough.
        tile: Cut each image into tiles as large as the training images were. For mosaics and scans.
        tile_size: Cut each image into tiles of this many pixels.
        video_stride: Every how many frames of a video are used.
        device: cpu, cuda, cuda:1, mps, or the best one present.
        precision: By default, 16 bits where the hardware gains from them.
        overwrite: Replace earlier outputs that nobody has changed.
    """
    show_logs()
    selection = Selection(threshold, classes, class_thresholds, min_recall, min_precision)
    if val and not selection.rates:
        raise InputError("--val is only for --min-recall and --min-precision. Add one, or leave it out.")
    side, identity = tiling(tile, tile_size), _identity(model)
    if is_exported(model):  # its facts take as long to read as all of it
        model = predictor_for(model, device, precision)
    _check_classes(facts_of(model), selection, descend)
    output = annotation_output(Path(out), format, "predictions", overwrite)
    paths, unreadable = listed(images, video_stride)
    drawings = _drawing_output(Path(draw), paths, overwrite) if draw else None
    if drawings and drawings.path.resolve() == output.path.resolve():
        raise InputError(f"--out and --draw are both {out}. Give each its own path.")
    if track:
        _check_tracking(paths, output)

    sources = list(map(os.path.abspath, [images] if isinstance(images, str | Path) else images))
    command = {"model": identity, "images": sources, "selection": selection, "val": val, "track": track}
    command |= {"format": output.annotations, "draw": draw and os.path.abspath(draw), "precision": precision}
    journal = Journal(output.path, command | {"tile": side, "descend": descend, "stride": video_stride})

    def check() -> None:
        files = {frame[0] if (frame := split_frame(path)) else path for path in paths}
        for each in filter(None, (output, drawings)):
            replace(each, overwrite=overwrite or journal.is_begun()).check(files)

    with ranks.joined(), ExitStack() as held:
        ranks.on_writer(check)
        predictor = predictor_for(model, device, precision).with_options(side, descend)
        if val:
            from fewbox.api.scoring import curves_on

            predictor = copy(predictor)
            predictor.curves = curves_on(val, predictor)
        reporter, stop = Reporter(predictor, selection, track), held.enter_context(stop_requests())
        ranks.on_writer(lambda: held.enter_context(journal.opened()))
        left = ranks.on_writer(lambda: [path for path in paths if path not in journal.places])
        if len(left) < len(paths):
            log.info("Going on: %d of %d images were done before.", len(paths) - len(left), len(paths))
        fresh = detect_shared(predictor, left, reporter.least, stop.agreed)
        if not ranks.is_writer():
            deque(fresh, maxlen=0)  # its share of the work
        results = journal.complete(paths, predictor.classes, fresh)
        written = ranks.on_writer(lambda: _write(results, paths, reporter, output, drawings))
    if (done := written.images + len(written.unreadable)) < len(paths):
        raise Interrupted(f"Stopped. {out} has {done} of {len(paths)} images. The same command goes on.")
    if ranks.is_writer():
        journal.path.unlink()
    return replace(written, out=Path(out), unreadable=unreadable + written.unreadable)


def _identity(model: ModelLike) -> object:
    """What tells the model from another. That of a predictor in memory is never met again."""
    if isinstance(model, Predictor):
        return uuid.uuid4()
    return os.path.abspath(file := model_file(Path(model))), stamp(file)


def _check_classes(facts: dict, selection: Selection, descend: bool) -> None:
    if descend and not facts["tree"]:
        raise InputError(
            "--descend needs a class tree, and the model has none. Leave it out, or train with --tree."
        )
    selection.by_class(facts | {"classes": facts["tree"]["names"]} if descend else facts)


def _check_tracking(paths: list[str], output: Output) -> None:
    if still := next((path for path in paths if not split_frame(path)), None):
        raise InputError(
            f"--track follows objects through videos, and {still} is an image. Give only videos."
        )
    if "tracks" not in FORMATS[output.annotations].holds:
        log.warning("%s output cannot hold the ids of tracks. csv and coco can.", output.annotations)


def _drawing_output(path: Path, paths: list[str], overwrite: bool) -> Output:
    if not is_video(path.name) or path.is_dir():
        return image_output(path, overwrite)
    if path.suffix.lower() not in DRAWN_VIDEOS:
        raise InputError(
            f"--draw is {path}. Give a video's name that ends in one of {', '.join(DRAWN_VIDEOS)}."
        )
    videos = {frame and frame[0] for frame in map(split_frame, paths)}
    if len(videos) > 1 or None in videos:
        raise InputError(f"--draw {path} needs one video as the only input. Give a folder to draw in.")
    return Output(path, "a video", overwrite)


def _write(
    results: Iterator[tuple[str, Result]],
    paths: list[str],
    reporter: Reporter,
    output: Output,
    drawings: Output | None,
) -> Written:
    """A table and drawings are written as the results come. Other formats need all of them first."""
    predictor, unreadable = reporter.predictor, []
    dataset = None if output.annotations == "csv" else Dataset(predictor.classes, [])
    sizes, boxes = Counter[tuple[int, int]](), 0
    with ExitStack() as stack:
        sinks = [stack.enter_context(_drawing_sink(drawings, paths))] if drawings else []
        sinks.append(
            stack.enter_context(_annotation_sink(output, dataset) if dataset else _table_sink(output))
        )
        for path, result in tracked(results, len(paths), "Predicting"):
            if not isinstance(found := reporter.report(sample := as_sample(path), result), Detections):
                log.warning("%s", found)
                unreadable.append(path)
                continue
            sizes[found.size] += 1
            boxes += len(found)
            for sink in sinks:
                sink(sample.with_detections(found), found)
    mention_tiles(sizes, predictor)
    objects = reporter.tracker.counts() if reporter.tracker else None
    return Written(output.path, sizes.total(), boxes, unreadable, objects, dataset)


@contextmanager
def _table_sink(output: Output) -> Iterator[Sink]:
    with output.appending() as append:
        append(csv.PREDICTION_HEADER)
        yield lambda sample, found: append(csv.write(Dataset(found.classes, [sample]), [""], header=False))


@contextmanager
def _annotation_sink(output: Output, dataset: Dataset) -> Iterator[Sink]:
    yield lambda sample, _: dataset.samples.append(sample)
    write_annotations(dataset, output)


@contextmanager
def _drawing_sink(output: Output, paths: list[str]) -> Iterator[Sink]:
    with output.writing() as scratch:
        if output.content == "a video":
            with writing_video(scratch, paths[0].rpartition("#")[0]) as add:
                yield lambda _, found: add(found.draw(), found.frame or 0)
            return
        names = dict(zip(paths, output_stems(paths), strict=True))

        def save(sample: Sample, found: Detections) -> None:
            (file := scratch / f"{names[sample.path]}.jpg").parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(as_jpeg(drawing_of(found.image, found), 90))

        yield save
