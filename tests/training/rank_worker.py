"""What each process of test_ranks.py runs: some tiny runs, with a record of what this rank saw."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save_file

import fewbox
from fewbox.core import ranks
from fewbox.training.trainer import Trainer


def run(patch, out, settings, fault=None):
    steps, seen, gradients = [], {}, Trainer.gradients

    def watched(self, stage, parts, progress):
        steps.append(self)
        if ranks.index() == 1 and fault:
            parts = [spoil(part, fault, len(steps), out) for part in parts]
        result = gradients(self, stage, parts, progress)
        now = {f"gradient/{index}": p.grad for index, p in enumerate(self.trained) if p.grad is not None}
        now |= {f"teacher/{name}": value for name, value in self.teacher.state_dict().items()}
        seen.update({name: value.contiguous().clone() for name, value in now.items()})
        return result

    patch.setattr(Trainer, "gradients", watched)
    patch.setattr("fewbox.models.fcos_head.CLASS_PRIOR", 0.4)  # so even a new teacher gives pseudo-labels
    patch.setattr("fewbox.models.roi_head.HIDDEN", 32)
    patch.setattr("fewbox.recipes.flips.MOST_IMAGES", 2)
    patch.setattr("fewbox.report.pictures.MAX_PICTURES", 1)
    fewbox.train(out=out, **settings)
    save_file(seen, f"{out}.{ranks.index()}.safetensors")


def spoil(batch, fault, step, out):
    if fault == "die" and step == 4 and not Path(f"{out}.died").exists():
        Path(f"{out}.died").touch()
        psutil.Process().kill()
    views = batch["labeled"]
    if fault == "nan" and step == 2:
        boxes = replace(views.targets.boxes, boxes=views.targets.boxes.boxes * torch.nan)
        weak = replace(views.weak, pixels=views.weak.pixels * torch.nan)
        return batch | {"labeled": replace(views, weak=weak, targets=replace(views.targets, boxes=boxes))}
    if fault == "no boxes":
        nothing = {source: views.targets.boxes.where(torch.tensor(False)) for source, views in batch.items()}
        return {
            source: replace(
                views, targets=replace(views.targets, boxes=nothing[source]), readable=~views.readable
            )
            for source, views in batch.items()
        }
    return batch


if __name__ == "__main__":
    with ranks.joined():
        for job in json.loads(Path(sys.argv[1]).read_text()):
            with pytest.MonkeyPatch.context() as patch:
                run(patch, **job)
