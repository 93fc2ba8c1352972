"""Comparing the models of a run on its held-out images, and keeping the best."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict

from torch import Tensor, nn

from fewbox.boxes import Detections
from fewbox.data.dataset import Dataset, Sample
from fewbox.data.images import UnreadableImage
from fewbox.evaluation.intervals import compare
from fewbox.evaluation.scores import score
from fewbox.inference.model import Model
from fewbox.training import ranks
from fewbox.training.inputs import Inputs
from fewbox.training.state import State

LEARNT_AFTER = 25  # passes over the labeled images


def predict_on(
    model: Model, samples: Sequence[Sample], threshold: float = 0
) -> tuple[Dataset, list[Detections]]:
    """The readable samples, and what the model finds in them."""

    def predict(own: Sequence[Sample]) -> list[Detections | UnreadableImage]:
        """Each image is asked only about its labellers' classes, so that to them a terrier is a dog."""
        results: dict[str, Detections | UnreadableImage] = {}
        for declared in {sample.declared for sample in own}:
            wanted = None if declared is None else [at in declared for at in range(len(model.classes))]
            paths = [sample.path for sample in own if sample.declared == declared]
            results.update(zip(paths, model.stream(paths, threshold, wanted=wanted), strict=True))
        return [results[sample.path] for sample in own]

    results = ranks.map_shared(predict, samples)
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


def blend(share: float, batch: int, inputs: Inputs, state: State) -> None:
    """A model and the one that it went on from make different mistakes, and their mean makes fewer.

    That holds if the earlier one had learnt its labels. With many labels it is merely less trained.
    """
    if "gain" not in state.record.verdict and inputs.has_unboxed_classes():
        return  # the best so far is the first model, which cannot find them
    passes = state.record.stages[0].steps * batch / len(inputs.labeled)
    for name, tensor in state.teacher.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(state.best[name].to(tensor), share * min(1, passes / LEARNT_AFTER))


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
        if verdict["gain"]["AP"] < 0 and not inputs.has_unboxed_classes():
            return
    verdict["kept"], state.best = name, copy_of_weights(model.detector)
