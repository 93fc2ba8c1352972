"""Small data sets, made on the spot. Images are 100×80 unless told."""

import json
import zlib

import numpy as np
from PIL import Image

BOX = [10, 20, 50, 60]
BBOX = [10, 20, 40, 40]
ROW = "0 0.3 0.5 0.4 0.5"


def picture(path, size=(100, 80), like=None, **options):
    """A blocky image that its path decides, or `like`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(str(like or path.parts[-3:]).encode()))
    blocks = Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8))
    blocks.resize(size, Image.Resampling.NEAREST).save(path, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def dump(path, content):
    return text(path, json.dumps(content))


def coco(path, boxes, classes=("cat",), size=(100, 80)):
    """`boxes` maps a file name to its bboxes, or to the fields of its annotations."""
    images = [
        {"id": at, "file_name": name, "width": size[0], "height": size[1]} for at, name in enumerate(boxes, 1)
    ]
    annotations = [
        {"image_id": at, "category_id": 1} | (each if isinstance(each, dict) else {"bbox": each})
        for at, own in enumerate(boxes.values(), 1)
        for each in own
    ]
    categories = [
        each if isinstance(each, dict) else {"id": at, "name": each} for at, each in enumerate(classes, 1)
    ]
    return dump(path, {"images": images, "annotations": annotations, "categories": categories})


def voc_object(name="cat", box=BOX, more=""):
    edges = "".join(
        f"<{tag}>{each}</{tag}>" for tag, each in zip(("xmin", "ymin", "xmax", "ymax"), box, strict=True)
    )
    return f"<object>{more}<name>{name}</name><bndbox>{edges}</bndbox></object>"


def voc(path, objects=None, filename=None, size=(100, 80)):
    head = f"<filename>{filename or path.stem + '.jpg'}</filename>"
    head += f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return text(path, f"<annotation>{head}{voc_object() if objects is None else objects}</annotation>")


def cvat(path, body):
    labels = "<meta><task><labels><label><name>cat</name></label></labels></task></meta>"
    return text(path, f"<annotations><version>1.1</version>{labels}{body}</annotations>")


def cvat_image(name, shapes=None, more=""):
    box = '<box label="cat" xtl="10" ytl="20" xbr="50" ybr="60"/>'
    return f'<image name="{name}" width="100" height="80" {more}>{box if shapes is None else shapes}</image>'


def region(**value):
    value = value or {"x": 10, "y": 25, "width": 40, "height": 50, "rectanglelabels": ["cat"]}
    return {"to_name": "image", "original_width": 100, "original_height": 80, "value": value}


def kinds(dataset, root):
    return {each.path.removeprefix(f"{root}/"): each.kind for each in dataset.samples}


def boxes(dataset):
    """Each box with its class name."""
    return [
        (dataset.classes[label], box)
        for each in dataset.samples
        for label, box in zip(each.labels, each.boxes.round(2).tolist(), strict=True)
    ]


def messages(result):
    return "\n".join(f"{each.file}: {each.message}" for each in result.problems)
