"""Comparing the models of a run on its held-out images, and keeping the best."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from torch import Tensor, nn

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset, Sample
from fewbox.evaluation.intervals import compare
from fewbox.evaluation.scores import score
from fewbox.inference.model import Model
from fewbox.training import ranks
from fewbox.training.inputs import Inputs
from fewbox.training.state import State


def predict_on(
    model: Model, samples: Sequence[Sample], threshold: float = 0
) -> tuple[Dataset, list[Detections]]:
    """The readable samples, and what the model finds in them."""
    results = ranks.map_shared(
        lambda own: list(model.stream([sample.path for sample in own], threshold)), samples
    )
    readable = [
        sample for sample, found in zip(samples, results, strict=True) if isinstance(found, Detections)
    ]
    return Dataset(model.classes, readable), [found for found in results if isinstance(found, Detections)]


def copy_of_weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in network.state_dict().items()}


@contextmanager
def with_weights(network: nn.Module, weights: dict[str, Tensor]) -> Iterator[None]:
    own = copy_of_weights(network)
    network.load_state_dict(weights)
    try:
        yield
    finally:
        network.load_state_dict(own)


def judge(name: str, model: Model, inputs: Inputs, state: State) -> None:
    """Keep the teacher as the best model, unless an earlier one scores higher."""
    verdict = state.record.verdict
    truth, found = predict_on(model, inputs.val)
    if truth.samples and not state.best:
        verdict["first_stage"] = score(truth, found).to_json()
    elif truth.samples:
        with with_weights(model.detector, state.best):
            _, rival = predict_on(model, inputs.val)
        verdict["gain"] = asdict(compare(truth, rival, found))
        if (
            verdict["gain"]["AP"] < 0 and not inputs.has_unboxed_classes()
        ):  # which the first model cannot find
            return
    verdict["kept"], state.best = name, copy_of_weights(model.detector)
