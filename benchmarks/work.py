"""The arithmetic and the gradient size of one step of `unbiased-teacher-v2-fcos`, to estimate from."""

import tempfile
from pathlib import Path

from torch.utils.flop_counter import FlopCounterMode

import fewbox
from fewbox.datasets.synthetic import write_scenes
from fewbox.training.trainer import Trainer

SIZE = 256
gradients = Trainer.gradients


def counted(self, stage, *arguments):
    with FlopCounterMode(display=False) as counter:
        result = gradients(self, stage, *arguments)
    megabytes = sum(parameter.nbytes for parameter in self.trained) / 1e6
    teraflop = counter.get_total_flops() / SIZE**2 / 1e6
    print(f"{stage.name}: {teraflop:.2f} TFLOP for each megapixel at batch 1+1; gradient {megabytes:.0f} MB")
    return result


if __name__ == "__main__":
    Trainer.gradients = counted
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(data := Path(folder, "data"), count=8, labeled=4, size=SIZE, seed=0)
        small = {"image_size": SIZE, "batch": 1, "steps": 2, "augment": {"scale": (1, 1)}}
        fewbox.train(labeled=data, preset="unbiased-teacher-v2-fcos", out=Path(folder, "run"), **small)
