"""Which images each stage trains on, with the boxes of the last labelling pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch import Tensor

from fewbox.data.dataset import Kind, Sample
from fewbox.data.stores import ImageStore
from fewbox.data.streams import Stream
from fewbox.inference.model import Model
from fewbox.methods.base import Source, Stage
from fewbox.settings import Settings
from fewbox.training.inputs import Inputs
from fewbox.training.labelling import label, pack, with_packed_boxes

MOST_LABELLED = 200_000  # images of one source in a pass, whose boxes are held in memory


@dataclass(frozen=True)
class Supply:
    settings: Settings
    inputs: Inputs
    store: ImageStore

    def images(self, source: Source, stage: Stage) -> Sequence[Sample | str]:
        inputs = self.inputs
        if source == "labeled":
            return inputs.to_train_on(stage.refit)
        return inputs.tagged if source == "tagged" else inputs.unlabeled

    def batch(self, source: Source) -> int:
        return getattr(self.settings, "batch" if source == "labeled" else f"{source}_batch")

    def streams(self, number: int, stage: Stage, pseudo: dict[str, Tensor]) -> dict[Source, Stream]:
        """`number` is the stage's place in the run, and `pseudo` what `label` gave for it."""
        streams, size = {}, round(stage.size_factor * self.settings.image_size)
        settings = replace(self.settings, image_size=size)
        for place, source in enumerate(stage.sources):
            images = self.images(source, stage)
            if stage.labelling and f"{source}/rows" in pseudo:
                pool = self.pool(source, stage)
                labelled = with_packed_boxes(pool, pseudo[f"{source}/rows"], pseudo[f"{source}/counts"])
                images = stage.labelling.sift(labelled, self.inputs.boxes_per_image()) or pool[:1]
            elif source != "labeled" and self.store.encodes:
                images = self.pool(source, stage)
            key = number, place
            streams[source] = Stream(
                images, self.batch(source), key, len(self.inputs.classes), settings, self.store
            )
        return streams

    def pool(self, source: Source, stage: Stage) -> list[Sample]:
        """A source's images in a random order that holds for the run, cut to as many as it can use."""
        images, settings, inputs = self.images(source, stage), self.settings, self.inputs
        most = settings.steps * self.batch(source) // 2 if settings.steps else MOST_LABELLED
        others = len(inputs.unlabeled) + len(inputs.tagged)
        room = self.store.capacity(inputs.labeled + inputs.val) * len(images) / others
        count = max(1, int(min(most, room, MOST_LABELLED)))
        order = np.random.default_rng(settings.seed).permutation(len(images))[:count]
        return [
            Sample(image, Kind.UNLABELED) if isinstance(image, str) else image
            for image in (images[i] for i in order)
        ]

    def label(self, stage: Stage, model: Model, enough: Callable[[float], bool]) -> dict[str, Tensor]:
        """Label the stage's sources in turn. `enough` is told the share of the pass that ends with each."""
        assert stage.labelling
        pseudo, sources = {}, [source for source in stage.sources if source != "labeled"]
        for done, source in enumerate(sources, 1):
            pool, until = self.pool(source, stage), partial(enough, done / len(sources))
            found = label(model, self.store, pool, stage.labelling, until)
            pseudo[f"{source}/rows"], pseudo[f"{source}/counts"] = pack(found)
        return pseudo
