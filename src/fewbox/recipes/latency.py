"""`--latency`: the best network that predicts in a given time, with the usual one as its teacher."""

import logging
from dataclasses import replace

from fewbox.config.layers import Layer, Request, stack
from fewbox.config.ranges import parse_latency
from fewbox.core.errors import InputError
from fewbox.core.hardware import Hardware
from fewbox.datasets.training_data import spread
from fewbox.loading.decoding import SIZE_MULTIPLE
from fewbox.methods.base import Method
from fewbox.models import create_detector
from fewbox.predictors.latency import TIMED_IMAGES, exported_seconds
from fewbox.predictors.model import Model
from fewbox.recipes.choices import affordable
from fewbox.recipes.crops import is_too_short
from fewbox.recipes.trial import settings_with
from fewbox.runs.run import Run

log = logging.getLogger(__name__)

QUICK = "mobilenetv4_conv_small.e2400_r224_in1k"
THIN_HEAD: Layer = {"network": {"width": 32}, "fcos": {"regions": 0}}
SLOWER = 3, 1.5  # the usual and the quick backbone take at least so many times the quick one with a thin head
MARGIN = 0.9  # of the limit: timing is noisy
LEAST_SIZE = 64


def within_latency(run: Run, method: Method) -> Request:
    """The request with a backbone and an image size that keep to the limit, unless it fixes both."""
    request, latency = run.request, run.request.settings.latency
    if not latency or request.fixes("backbone", "image_size"):
        return request
    convnet, limit = affordable(run)[1].convnet, MARGIN * parse_latency(latency)
    teacher = settings_with(run, request, method, convnet)
    usual: Layer = {"backbone": convnet, "image_size": teacher.image_size}

    def seconds(choice: Layer) -> float:
        own = Request(stack(choice, request.given))
        settings = settings_with(run, own, method, own.settings.backbone)
        name = f"{settings.backbone} at {settings.image_size} px, {settings.network.width} wide"

        def measure() -> float:
            untrained = replace(settings, network=replace(settings.network, weights="random"))
            detector = create_detector(untrained, run.data.classes, run.data.tree).eval()
            model = run.described(Model(detector, settings, Hardware.choose("cpu", "fp32")))
            taken = exported_seconds(model, [each.path for each in spread(run.data.labeled, TIMED_IMAGES)])
            log.info("Exported, %s, takes %.1f ms an image.", name, 1000 * taken)
            return taken

        run.metrics["exported_seconds_per_image"] = run.step(f"time of {name}", measure)
        return run.metrics["exported_seconds_per_image"]

    quick: Layer = usual | {"backbone": QUICK}
    choice = quick | THIN_HEAD
    likely = [
        own for own, factor in zip((usual, quick), SLOWER, strict=True) if factor * seconds(choice) <= limit
    ]
    choice = next((each for each in likely if seconds(each) <= limit), choice)
    while (taken := seconds(choice)) > limit:
        size = int(choice["image_size"] * (limit / taken) ** 0.55 / SIZE_MULTIPLE) * SIZE_MULTIPLE
        if choice["image_size"] <= LEAST_SIZE or request.fixes("image_size"):
            raise InputError(
                f"The quickest model takes {1000 * taken:.1f} ms here. Raise --latency {latency}."
            )
        choice = choice | {"image_size": max(LEAST_SIZE, size)}
    is_taught = (run.data.unlabeled or run.data.tagged) and not is_too_short(run, teacher)
    return Request(stack(choice, {"second_backbone": convnet} if is_taught else {}, request.given))
