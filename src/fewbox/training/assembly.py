"""Putting together the parts of a run, once its settings are chosen."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch

from fewbox.batches import pack_features, stack_images, to_floats
from fewbox.data.stores import Encoder, FeatureStore, ImageStore
from fewbox.data.views import canvas_for
from fewbox.detectors.backbones import Backbone
from fewbox.detectors.base import Detector
from fewbox.errors import InputError
from fewbox.hardware import Hardware
from fewbox.inference.model import Model
from fewbox.methods import METHODS
from fewbox.methods.base import Source, Stage
from fewbox.settings import Settings
from fewbox.training.budget import Budget
from fewbox.training.folder import RunFolder
from fewbox.training.inputs import Inputs
from fewbox.training.loop import Trainer
from fewbox.training.memory import parts_that_fit
from fewbox.training.state import State
from fewbox.training.step import Stepper
from fewbox.training.supply import Supply

log = logging.getLogger(__name__)


def plan(settings: Settings, inputs: Inputs) -> list[Stage]:
    """The method's stages, if the run has the images that they need."""
    counts: dict[Source, int] = {
        "labeled": len(inputs.labeled),
        "unlabeled": len(inputs.unlabeled),
        "tagged": len(inputs.tagged),
    }
    present = [source for source in counts if counts[source]]
    stages = METHODS[settings.method].stages(settings, present)
    if inputs.tagged:  # every method learns from tags where it learns from boxes
        stages = [stage.with_tags() for stage in stages]
    for source in counts:
        used = any(source in stage.sources for stage in stages)
        if used and source not in present:
            raise InputError(
                f"{settings.method} needs {source} images. Give --{source}, or use --method auto."
            )
        if source in present and not used:
            log.warning("%s does not use the %d %s images.", settings.method, counts[source], source)
    return stages


def encoder_of(detector: Detector, hardware: Hardware) -> Encoder:
    backbone = detector.backbone
    if (
        not isinstance(backbone, Backbone)
        or not backbone.plain
        or any(p.requires_grad for p in backbone.parameters())
    ):
        raise InputError(
            "--augment.cached-poses needs a plain ViT backbone, with --network.frozen-stride 32."
        )
    backbone, stride = copy.deepcopy(backbone), backbone.strides[0]
    backbone.body.to(hardware.dtype)  # once, where autocast would cast its weights for each image

    @torch.no_grad()
    def encode(pixels: np.ndarray) -> np.ndarray:
        height, width, _ = pixels.shape
        images = to_floats(
            stack_images([torch.tensor(pixels)], *canvas_for([(width, height)])).to(hardware.device)
        )
        features = backbone.extract(images.pixels)[0][0, :, : -(-height // stride), : -(-width // stride)]
        return pack_features(features.permute(1, 2, 0)).contiguous().cpu().numpy()

    return Encoder(encode, stride, backbone.channels[0])


def assemble(
    settings: Settings,
    stages: list[Stage],
    inputs: Inputs,
    detector: Detector,
    hardware: Hardware,
    started: float,
    folder: RunFolder | None,
) -> Trainer:
    state = State(detector, settings.optimizer, hardware)
    if settings.augment.cached_poses:
        store: ImageStore = FeatureStore(settings, inputs.white_level, encoder_of(state.teacher, hardware))
    else:
        store = ImageStore(settings, inputs.white_level)
    supply = Supply(settings, inputs, store)
    stepper = Stepper(state, settings, hardware, torch.from_numpy(inputs.boxes_per_image()).float())
    if settings.parts is None:
        kinds = {(stage.losses, stage.sources): stage for stage in stages}.values()
        settings = replace(
            settings, parts=max(parts_that_fit(stepper, s, supply.streams(0, s, {})) for s in kinds)
        )
    model = Model(
        state.teacher, settings, hardware, white_level=inputs.white_level, source_size=inputs.source_size()
    )
    return Trainer(settings, stages, supply, state, stepper, model, Budget(settings, stages, started), folder)
