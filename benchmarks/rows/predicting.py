"""Using a model. The networks are untrained, on both sides."""

import json
import struct
from itertools import cycle
from pathlib import Path

from common import DATA, PEER_PYTHON
from rows.stock import WIDTH, stock_detector
from turns import Side, alternate, line

FOLDER_IMAGES = {"fcos": 64, "faster-rcnn": 24}  # our time also has the loading of the model in it
SINGLE_IMAGES = 8


def linked_images(folder, count):
    """A folder of links to bccd's images, which repeat after 364."""
    (own := folder / f"images-{count}").mkdir()
    for number, image in zip(range(count), cycle(sorted(DATA.glob("bccd/JPEGImages/*.jpg")))):
        (own / f"{number}.jpg").symlink_to(image)
    return own


def untrained_model(path, values):
    from fewbox.config.parsing import to_settings
    from fewbox.core.hardware import Hardware
    from fewbox.models import create_detector
    from fewbox.predictors.model import Model

    settings = to_settings(values, path)
    Model(create_detector(settings, ["a", "b", "c"], None), settings, Hardware.choose("cpu")).save(path)
    return path


def our_command(turns, command, model, images, options):
    import fewbox

    fewbox.keep_freed_memory()  # as the command does
    for _ in turns:
        getattr(fewbox, command)(model, images, out=f"{images}.json", overwrite=True, device="cpu", **options)


def our_calls(turns, model, images):
    import fewbox

    loaded = fewbox.load(model, device="cpu")
    for _ in turns:
        for path in Path(images).iterdir():
            loaded.predict(path)


def stock_loop(turns, detector, tuned, images):
    import torch
    from PIL import Image
    from torchvision.transforms.functional import to_tensor

    model = stock_detector(detector, tuned).eval()
    for _ in turns:
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=tuned):
            found = [
                model([to_tensor(Image.open(path).convert("RGB"))])[0] for path in Path(images).iterdir()
            ]
        rows = [{key: values.tolist() for key, values in each.items()} for each in found]
        Path(f"{images}.stock.json").write_text(json.dumps(rows))


def beside_torchvision(folder, turns):
    from fewbox.recipes.presets import PRESETS

    few = linked_images(folder, SINGLE_IMAGES)
    for detector, count in FOLDER_IMAGES.items():
        many = linked_images(folder, count)
        values = PRESETS[f"unbiased-teacher-v2-{detector}"]() | {"image_size": WIDTH}
        model = untrained_model(folder / f"{detector}.safetensors", values)
        works = {
            f"`predict` on {count} images": (many, Side(our_command, ("predict", model, many, {}))),
            f"`model.predict`, {SINGLE_IMAGES} calls": (few, Side(our_calls, (model, few))),
        }
        for work, (images, ours) in works.items():
            peers = (Side(stock_loop, (detector, tuned, images)) for tuned in (False, True))
            yield line(f"{work}, `{detector}`", "torchvision", *alternate(turns, ours, *peers))


def opencv_calls(turns, cfg, weights, images):
    import cv2

    network = cv2.dnn.readNetFromDarknet(cfg, weights)
    for _ in turns:
        for path in Path(images).iterdir():
            network.setInput(cv2.dnn.blobFromImage(cv2.imread(str(path)), 1 / 255, (416, 416), swapRB=True))
            network.forward()


def beside_opencv(folder, turns):
    """On square images, since fewbox would not compute the padding of others."""
    from PIL import Image

    import fewbox
    from fewbox.models import create_detector
    from fewbox.models.darknet import stored_tensors
    from fewbox.predictors.darknet import describe

    cfg, weights, model = (
        DATA / "darknet" / "yolov2-voc.cfg",
        folder / "own.weights",
        folder / "own.safetensors",
    )
    tensors = stored_tensors(create_detector(describe(cfg)[0], list(map(str, range(20))), None))
    weights.write_bytes(
        struct.pack("<3iq", 0, 2, 0, 0) + b"".join(x.detach().numpy().tobytes() for x in tensors)
    )
    fewbox.import_darknet(cfg, weights, out=model)
    (images := folder / "square").mkdir()
    for path in linked_images(folder, SINGLE_IMAGES).iterdir():
        Image.open(path).resize((416, 416)).save(images / path.name)
    sides = Side(our_calls, (model, images)), Side(opencv_calls, (cfg, weights, images), PEER_PYTHON)
    yield line(f"YOLOv2 at 416 px, {SINGLE_IMAGES} calls", "OpenCV 4", *alternate(turns, *sides))


def growth(folder, turns):
    """With a very small network, so that all else shows."""
    small = {"backbone": "test_convnext", "image_size": 64, "network": {"weights": "random", "width": 16}}
    model = untrained_model(folder / "small.safetensors", small)
    many, few = linked_images(folder, 10_000), linked_images(folder, 1000)
    for command, options in (("predict", {}), ("suggest", {"count": 100})):
        sides = alternate(1, *(Side(our_command, (command, model, own, options)) for own in (few, many)))
        yield line(f"`{command}` on 1,000 images", "Itself on 10,000", *sides, memory=True)


def class_losses(turns, on_tree, rows):
    import torch

    from fewbox.classes.tree_files import read_tree
    from fewbox.classes.tree_space import TreeSpace

    tree = read_tree(DATA / "darknet" / "9k.tree")
    space = TreeSpace(tree.names, tree.to_json())
    loss = space.cross_entropy if on_tree else torch.nn.functional.cross_entropy
    logits, labels = torch.randn(rows, space.size, requires_grad=True), torch.randint(space.size, (rows,))
    for _ in turns:
        torch.autograd.grad(loss(logits, labels).sum(), logits)


def tree_loss(folder, turns):
    """867 rows are YOLO9000's predictors in one image."""
    sides = alternate(5 * turns, *(Side(class_losses, (on_tree, 867)) for on_tree in (True, False)))
    yield line("The tree loss, 867 × 9,418", "A flat softmax", *sides)
