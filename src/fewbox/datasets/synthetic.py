"""A made-up data set of small parts on a workbench, for the demo and the tests."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

CLASSES = ("bolt", "nut", "washer")
OVERSAMPLING = 2  # parts are drawn larger and shrunk, for smooth edges


def polygon(corners: int, radius: float) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    return radius * np.column_stack([np.cos(angles), np.sin(angles)])


def bar(start: float, end: float, half_width: float) -> np.ndarray:
    return np.array([(start, -half_width), (end, -half_width), (end, half_width), (start, half_width)])


# Each part's polygons at radius 1, with their brightness.
PARTS = {
    "bolt": [(bar(-1.2, 1.3, 0.27), 1), (bar(-1.3, -0.8, 0.55), 0.85)]
    + [(bar(x, x + 0.08, 0.27), 0.6) for x in np.arange(0, 1.2, 0.24)],
    "nut": [(polygon(6, 1), 1), (polygon(24, 0.62), 0.8), (polygon(24, 0.42), 0.25)],
    "washer": [(polygon(32, 1), 1), (polygon(24, 0.45), 0.25)],
}


def draw_scene(random: np.random.Generator, size: int) -> tuple[Image.Image, list[tuple[int, list[float]]]]:
    """An image, and each part's class and COCO box."""
    side = size * OVERSAMPLING
    stains = random.uniform(40, 110, 3) + random.normal(0, 12, (6, 6, 1))
    image = Image.fromarray(stains.clip(0, 255).astype(np.uint8)).resize(
        (side, side), Image.Resampling.BICUBIC
    )
    pen = ImageDraw.Draw(image)
    for line in random.uniform(0, side, (6, 4)):
        pen.line(line.tolist(), fill=(int(random.integers(30, 150)),) * 3, width=OVERSAMPLING)

    parts, placed = [], list[tuple[np.ndarray, float]]()
    for _ in range(random.integers(3, 9)):
        radius = side * random.uniform(0.06, 0.13)
        center = random.uniform(1.45 * radius, side - 1.45 * radius, 2)
        if any(np.linalg.norm(center - other) < 1.1 * (radius + reach) for other, reach in placed):
            continue
        placed.append((center, radius))
        label, angle = int(random.integers(len(CLASSES))), random.uniform(0, 2 * np.pi)
        turn = radius * np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
        metal = random.uniform(150, 240) * np.array([1, random.uniform(0.85, 1), random.uniform(0.55, 1)])
        outlines = [(points @ turn + center, shade) for points, shade in PARTS[CLASSES[label]]]
        for points, shade in outlines:
            pen.polygon(points.flatten().tolist(), fill=tuple((metal * shade).astype(int)))
        corners = np.concatenate([points for points, _ in outlines]) / OVERSAMPLING
        parts.append((label, [*corners.min(0).round(1), *np.ptp(corners, axis=0).round(1)]))
    return image.reduce(OVERSAMPLING).filter(ImageFilter.GaussianBlur(random.uniform(0, 0.8))), parts


def write_scenes(folder: Path, count: int, labeled: int, size: int, seed: int) -> None:
    """Write images and labels.json, which has the boxes of only the first `labeled` of them."""
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(seed)
    images, annotations = [], list[dict[str, object]]()
    for number in range(count):
        image, parts = draw_scene(random, size)
        image.save(folder / f"{number:04}.jpg", quality=92)
        if number < labeled:
            images.append({"id": number, "file_name": f"{number:04}.jpg", "width": size, "height": size})
            for label, box in parts:
                annotations.append(
                    {"id": len(annotations), "image_id": number, "category_id": label, "bbox": box}
                )
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    coco = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "labels.json").write_text(json.dumps(coco), encoding="utf-8")
