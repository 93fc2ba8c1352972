"""Decoding images and making a weak and a strong view of each at 384 px, with no cache."""

from pathlib import Path

from common import DATA
from turns import Side, alternate, line

SIZE, BATCH = 384, 8


def our_views(turns, folder):
    from dataclasses import replace

    from fewbox.config.parsing import to_settings
    from fewbox.core.hardware import Hardware
    from fewbox.datasets.images import list_images
    from fewbox.loading.loader import DataLoader
    from fewbox.loading.reader import ImageReader
    from fewbox.recipes.presets import PRESETS

    augment = PRESETS["unbiased-teacher-v2-fcos"]()["augment"] | {"scale": (1, 1)}
    settings, paths = to_settings({"image_size": SIZE, "augment": augment}, "views"), list_images([folder])
    for _ in turns:
        loader = DataLoader(
            {"labeled": paths}, 0, 1, settings, reader := ImageReader(Hardware.choose("cpu"), None)
        )
        for step in range(len(paths) // BATCH):
            views = loader.views("labeled", step, range(BATCH))
            replace(views, weak=reader.to_floats(views.weak)).strong_where([True] * BATCH)


def stock_views(turns, folder):
    import torch
    from PIL import Image
    from torchvision.transforms import v2

    from fewbox.loading.views import ERASINGS

    weak = v2.Compose([v2.Resize(None, max_size=SIZE), v2.RandomHorizontalFlip()])
    to_floats = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    strong = v2.Compose(
        [
            v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(7, (0.1, 2.0))], 0.5),
            to_floats,
            *(v2.RandomErasing(*erasing, value="random") for erasing in ERASINGS),
        ]
    )
    for _ in turns:
        for path in sorted(Path(folder).iterdir()):
            image = weak(Image.open(path).convert("RGB"))
            to_floats(image), strong(image)


def rows(folder, turns):
    from PIL import Image

    photos = sorted(DATA.glob("voc07/**/*.jpg"))
    for name, size, count in (("small", (500, 375), 192), ("12-megapixel", (4000, 3000), 48)):
        (own := folder / name).mkdir()
        for path in photos[:count]:
            Image.open(path).resize(size, Image.Resampling.BILINEAR).save(own / path.name, quality=92)
        sides = alternate(turns, Side(our_views, (own,)), Side(stock_views, (own,)))
        yield line(f"Views of {count} {name} JPEGs", "Pillow, torchvision", *sides)
