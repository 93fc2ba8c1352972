"""How long a model takes for an image once it is exported."""

from collections.abc import Sequence

from fewbox.core.errors import needs_extra
from fewbox.predictors.agreement import timed
from fewbox.predictors.exported import ExportedModel
from fewbox.predictors.model import Model
from fewbox.predictors.runtimes import OpenVino, import_openvino

TIMED_IMAGES = 9


def exported_seconds(model: Model, paths: Sequence[str]) -> float:
    """The median from file to result, of what `fewbox export --out FILE.xml` writes."""
    import_openvino()  # before the seconds that tracing takes
    with needs_extra("export"):
        from fewbox.predictors.export import as_onnx

    exported = ExportedModel(OpenVino(as_onnx(model).SerializeToString())).with_options()
    return timed(exported, [paths[at % len(paths)] for at in range(TIMED_IMAGES + 1)])[1]
