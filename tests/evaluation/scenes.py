"""Made-up truth and detections, and what pycocotools says of them."""

import numpy as np
from pycocotools import mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fewbox.core.boxes import Detections
from fewbox.datasets.dataset import Dataset, Kind, Sample

CLASSES = ("ant", "bee", "cat")
NINE = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100")


def sample(boxes, labels=None, *, crowd=(), difficult=(), path="a.png", **more):
    """`crowd` and `difficult` list the indices of such boxes."""
    rows = np.arange(len(boxes))
    return Sample(
        path,
        Kind.BOXED if len(boxes) else Kind.EMPTY,
        boxes=np.array(boxes, float).reshape(-1, 4),
        labels=np.array(0 * rows if labels is None else labels, np.int64),
        crowd=np.isin(rows, crowd),
        difficult=np.isin(rows, difficult),
        **more,
    )


def detections(boxes, scores, labels=None, classes=CLASSES):
    labels = np.array([0] * len(boxes) if labels is None else labels, np.int64)
    return Detections(np.array(boxes, float).reshape(-1, 4), np.array(scores, float), labels, classes)


def random_truth(seed, images=12, crowd=0.0, difficult=0.0):
    rng = np.random.default_rng(seed)
    samples = []
    for image_id in rng.permutation(images).tolist():
        count = rng.integers(7)
        corners = rng.integers(0, 120, (count, 2))
        flags = rng.random(count)
        samples.append(
            sample(
                np.c_[corners, corners + rng.integers(12, 60, (count, 2)) * rng.integers(1, 4, (count, 1))],
                rng.integers(3, size=count),
                crowd=np.flatnonzero(flags < crowd),
                difficult=np.flatnonzero(flags > 1 - difficult),
                id=image_id,
            )
        )
    return Dataset(CLASSES, samples)


def random_found(seed, truth, error=0.1, decimals=12):
    """Loose, repeated and misnamed copies of the true boxes. Few `decimals` make scores tie."""
    rng = np.random.default_rng(seed + 1_000_000)
    found = []
    for true in truth.samples:
        rows = np.repeat(np.arange(len(true.boxes)), rng.integers(5, size=len(true.boxes)))
        shifts = rng.normal(0, error, (len(rows), 4)).clip(-0.45, 0.45)
        boxes = (true.boxes[rows] + shifts * np.tile(true.boxes[rows, 2:] - true.boxes[rows, :2], 2)).round()
        misnamed = rng.random(len(rows)) < 0.25
        scores = rng.beta(3, 2 + 20 * np.abs(shifts).mean(1) + 4 * misnamed).round(decimals)
        seen = detections(boxes, scores, (true.labels[rows] + misnamed) % 3)
        found.append(seen[np.argsort(-scores, kind="stable")])
    return found


def run_pycocotools(content, results, evaluator=COCOeval):
    truth = COCO()
    truth.dataset = {"info": {}, **content}
    truth.createIndex()
    run = evaluator(truth, truth.loadRes(results), "bbox")
    run.evaluate()
    run.accumulate()
    run.summarize()
    return run


class WithDifficult(COCOeval):
    """Takes a difficult box as a crowd box whose overlap is plain IoU."""

    def computeIoU(self, image, category):
        true, found = self._gts[image, category], self._dts[image, category]
        found = sorted(found, key=lambda row: -row["score"])
        regions = [row["iscrowd"] and not row["difficult"] for row in true]
        return mask.iou([row["bbox"] for row in found], [row["bbox"] for row in true], regions)


def oracle(truth, found):
    def row(image, box, label, **more):
        size = box[2:] - box[:2]
        return {
            "image_id": image.id,
            "category_id": label,
            "bbox": [*box[:2], *size],
            "area": size.prod(),
        } | more

    true = [
        row(s, s.boxes[k], s.labels[k], iscrowd=int(s.ignored[k]), difficult=s.difficult[k])
        for s in truth.samples
        for k in range(len(s.boxes))
    ]
    results = [
        row(s, seen.boxes[k], seen.labels[k], score=seen.scores[k])
        for s, seen in zip(truth.samples, found, strict=True)
        for k in range(len(seen))
    ]
    content = {
        "images": [{"id": s.id} for s in truth.samples],
        "categories": [{"id": label} for label in range(len(truth.classes))],
        "annotations": [box | {"id": number} for number, box in enumerate(true, 1)],
    }
    return run_pycocotools(content, results, WithDifficult)
