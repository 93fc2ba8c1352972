"""COCO JSON: one file with images, categories and annotations."""

import math
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np

from fewbox.core.boxes import NO_TRACK
from fewbox.core.errors import InputError
from fewbox.datasets.dataset import Dataset, Problem
from fewbox.datasets.files import read_json
from fewbox.datasets.formats.listing import BOX, Entry, Listing, boxes_of
from fewbox.datasets.formats.shapes import Corners, enclose, enclose_rotated

Id = int | str
Segmentation = list[list[float] | float] | dict[str, Any] | None  # polygons, or a run-length mask
SPLIT_MARK = "A part of a data set, written by fewbox split"


class Image(msgspec.Struct, gc=False):
    id: Id
    file_name: str = ""
    width: float | None = None
    height: float | None = None
    path: str | None = None
    coco_url: str | None = None  # LVIS gives no file name
    drawn_by_model: bool = False


class Category(msgspec.Struct):
    id: Id
    name: str | int
    supercategory: Any = None


class Attributes(msgspec.Struct, gc=False):
    rotation: Any = 0  # CVAT's, in degrees


class Annotation(msgspec.Struct, gc=False):
    image_id: Id
    category_id: Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | int | None = False
    score: float | None = None
    segmentation: msgspec.Raw = msgspec.Raw()  # decoded only where there is no bbox
    attributes: Attributes | list[Any] | None = None
    bbox_mode: int | str = 1  # Detectron2's BoxMode


class File(msgspec.Struct):
    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation] | None = None
    info: Any = None


def read(files: Sequence[str]) -> Listing:
    return Listing.join([_read_file(file) for file in files])


def _read_file(file: str) -> Listing:
    content = read_json(file, File, "a COCO data set")
    annotations, labeled = content.annotations or [], content.annotations is not None
    images = _unique(content.images, "file_name", "image", file)
    categories = _unique(content.categories, "name", "category", file)
    categories = [each for each in categories if not _is_placeholder(each, categories, annotations)]
    categories.sort(key=lambda each: (isinstance(each.id, str), each.id))
    boxes = box_table(annotations, [each.id for each in images], [each.id for each in categories], file)

    if (unknown := np.flatnonzero(boxes["label"] < 0)).size:
        raise InputError(
            f"{file}: annotations[{unknown[0]}] has category_id {annotations[unknown[0]].category_id!r}, "
            "which is not among the categories. Add it there."
        )
    problems = []
    if orphans := np.count_nonzero(boxes["image"] < 0):
        message = f"{orphans} annotation(s) were dropped: their image_id is not among the images. Add those."
        problems.append(Problem(file, message))
    info = content.info if isinstance(content.info, dict) else {}
    entries = [
        Entry(
            file,
            each.file_name or each.coco_url or str(each.id),
            each.width or 0,
            each.height or 0,
            each.id,
            each.path or "",
            labeled,
            each.drawn_by_model,
            upright=info.get("contributor") == "Label Studio",
        )
        for each in images
    ]
    names = [str(each.name) for each in categories]
    keep = boxes["image"] >= 0
    for at in np.flatnonzero(keep & (boxes["corners"][:, 2] == 0)):
        if not annotations[at].bbox and not boxes["corners"][at].any():  # as camera traps label a whole image
            entries[boxes["image"][at]].tags += (names[boxes["label"][at]],)
            keep[at] = False
    ids = {each.id: at for at, each in enumerate(categories)}
    boxes, closed = boxes if keep.all() else boxes[keep], info.get("description") == SPLIT_MARK
    return Listing(entries, names, boxes, {file: names.copy()}, problems, ids, closed)


def _plain(id: Id) -> Id:
    return int(id) if isinstance(id, str) and id.isdecimal() and len(id) < 19 else id


def _unique(items: list[Any], name: str, what: str, file: str) -> list[Any]:
    """The items without repeats, and with ids such as "7" as numbers."""
    by_id: dict[Id, Any] = {}
    for item in items:
        item.id = _plain(item.id)
        first = by_id.setdefault(item.id, item)
        if first is not item and getattr(first, name) != getattr(item, name):
            raise InputError(
                f"{file}: the {what} id {item.id!r} is given to both {getattr(first, name)!r} and "
                f"{getattr(item, name)!r}, so their boxes cannot be told apart. Give each its own id."
            )
    return list(by_id.values())


def _is_placeholder(category: Category, categories: list[Category], annotations: list[Annotation]) -> bool:
    """Roboflow's parent of all classes, or a background class, with id 0 and no boxes."""
    if category.id != 0:
        return False
    is_parent = any(each.supercategory == category.name for each in categories if each is not category)
    is_root = category.supercategory in ("none", None, "")
    is_background = str(category.name).strip("_").lower() == "background"
    if not ((is_parent and is_root) or is_background):
        return False
    return not {0, "0"} & set(map(attrgetter("category_id"), annotations))


def box_table(
    annotations: list[Annotation], image_ids: Sequence[Id | None], category_ids: Sequence[Id], file: str
) -> np.ndarray:
    """The annotations as rows of BOX. An id that is not listed gives the index -1."""
    table = np.empty(len(annotations), BOX)
    table["image"] = _positions([each.image_id for each in annotations], image_ids)
    table["label"] = _positions([each.category_id for each in annotations], category_ids)
    table["area"] = _floats([each.area for each in annotations])
    table["score"] = _floats([each.score for each in annotations])
    table["crowd"] = np.fromiter([each.iscrowd for each in annotations], bool, len(annotations))
    table["difficult"] = False
    bboxes = (
        each.bbox
        if each.bbox and len(each.bbox) == 4 and each.bbox_mode == 1 and not each.attributes
        else _enclosing(each, file)
        for each in annotations
    )
    corners = np.fromiter(chain.from_iterable(bboxes), float, 4 * len(annotations)).reshape(-1, 4)
    with np.errstate(all="ignore"):  # what is not finite is refused later
        corners[:, 2:] += corners[:, :2]
    table["corners"] = corners
    return table


def _floats(values: list[float | None]) -> np.ndarray | float:
    return np.array(values, float) if any(values) or 0 in values else math.nan


def _positions(wanted: list[Id], ids: Sequence[Id | None]) -> np.ndarray:
    index = {id: at for at, id in enumerate(ids)}
    index |= {id: index.get(_plain(id), -1) for id in set(wanted).difference(index)}
    return np.fromiter(map(index.__getitem__, wanted), np.int64, len(wanted))


def _enclosing(annotation: Annotation, file: str) -> Sequence[float]:
    """The (x, y, width, height) around a box, a polygon or a mask; of no size if there is none."""
    bbox, place = annotation.bbox or (), f"{file}: an annotation of image {annotation.image_id!r}"
    mode = str(annotation.bbox_mode).removeprefix("BoxMode.")
    if mode not in ("0", "XYXY_ABS", "1", "XYWH_ABS"):
        raise InputError(f"{place} has bbox_mode {mode}, which is not read. Give its bbox in mode 0 or 1.")
    if len(bbox) == 4:
        x, y, width, height = bbox
        if mode in ("0", "XYXY_ABS"):
            return _as_bbox((x, y, width, height))
        degrees = getattr(annotation.attributes, "rotation", 0)
        if not degrees or not isinstance(degrees, int | float):
            return bbox
        return _as_bbox(enclose_rotated((x, y, x + width, y + height), degrees))
    try:
        parts = msgspec.json.decode(annotation.segmentation or b"[]", type=Segmentation, strict=False) or []
        if isinstance(parts, dict):
            import hotcoco  # slow to import, and rarely needed

            return hotcoco.mask.to_bbox(parts).tolist()
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError, msgspec.DecodeError) as error:
        raise InputError(f"{place} has no bbox, and its mask is broken: {error}. Export it again.") from error
    flat = [value for part in parts for value in (part if isinstance(part, list) else [part])]
    if len(flat) < 2 and len(bbox) >= 6 and len(bbox) % 2 == 0:
        flat = list(bbox)
    if len(flat) >= 2:
        return _as_bbox(enclose(list(zip(flat[::2], flat[1::2], strict=False))))
    if bbox:
        raise InputError(
            f"{place} has a bbox of {len(bbox)} numbers. "
            "Give [x, y, width, height], or the corners as a segmentation."
        )
    return 0, 0, 0, 0


def _as_bbox(corners: Corners) -> Corners:
    left, top, right, bottom = corners
    return left, top, right - left, bottom - top


def write(dataset: Dataset, names: Sequence[str], description: str = "Written by fewbox") -> bytes:
    """Ids are kept where CVAT can import them: it needs numbers, and takes category 0 for none."""
    listed = [pair for pair in zip(names, dataset.samples, strict=True) if pair[1].is_annotated]
    ids: Sequence[Id | None] = [sample.id for _, sample in listed]
    if len({id for id in ids if isinstance(id, int)}) < len(ids):
        ids = range(1, len(ids) + 1)
    category_ids = {at: id for id, at in dataset.category_ids.items() if isinstance(id, int) and id > 0}
    if len(category_ids) != len(dataset.classes):
        category_ids = {at: at + 1 for at in range(len(dataset.classes))}
    images, annotations = [], list[dict[str, Any]]()
    for id, (name, sample) in zip(ids, listed, strict=True):
        image = {"id": id, "file_name": name, "width": sample.width, "height": sample.height}
        image |= {"path": sample.path} if name != sample.path else {}
        images.append(image | ({} if sample.scores is None else {"drawn_by_model": True}))
        bboxes = sample.boxes.astype(float)
        bboxes[:, 2:] -= bboxes[:, :2]
        areas = (bboxes[:, 2] * bboxes[:, 3] if sample.areas is None else sample.areas).round(6).tolist()
        columns = boxes_of(sample, dataset.classes), sample.labels.tolist(), bboxes.round(6).tolist(), areas
        for box, label, bbox, area in zip(*columns, strict=True):
            row = {"id": len(annotations) + 1, "image_id": id, "category_id": category_ids[label]}
            shape = {"bbox": bbox, "segmentation": [], "area": area}
            row |= shape | {"iscrowd": int(box.crowd or box.difficult)}
            row |= {} if box.track == NO_TRACK else {"track_id": box.track}
            annotations.append(row if sample.scores is None else row | {"score": box.score})
    categories = [{"id": category_ids[at], "name": name} for at, name in enumerate(dataset.classes)]
    content = {"info": {"description": description}, "licenses": [], "images": images}
    return msgspec.json.encode({**content, "categories": categories, "annotations": annotations})
