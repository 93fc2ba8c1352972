"""How long a model takes for an image once it is exported."""

from collections.abc import Sequence

from fewbox.core.errors import needs_extra
from fewbox.datasets.images import image_size
from fewbox.loading.decoding import fitted
from fewbox.predictors.agreement import timed
from fewbox.predictors.exported import ExportedModel
from fewbox.predictors.model import Model
from fewbox.predictors.runtimes import OpenVino, import_openvino

TIMED_IMAGES = 9


def exported_seconds(model: Model, paths: Sequence[str], int8: bool = True) -> float:
    """The median from file to result in OpenVINO, of a graph whose size is fixed to suit the first image."""
    import_openvino()  # before the seconds that tracing takes
    with needs_extra("export"):
        from fewbox.predictors.export import as_onnx
        from fewbox.predictors.quantization import quantized

    graph = as_onnx(model, fitted(*image_size(paths[0]), model.settings.image_size))
    if int8:
        inputs = ExportedModel(OpenVino(graph.SerializeToString())).inputs(paths[:2])
        graph = quantized(graph, inputs, outputs_too=False)
    few = [paths[at % len(paths)] for at in range(TIMED_IMAGES + 1)]
    return timed(ExportedModel(OpenVino(graph.SerializeToString())), few)[1]
