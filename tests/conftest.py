import gc
import logging
import os
import sys
from functools import partialmethod
from pathlib import Path

import jinja2
import pytest
from hypothesis import settings

from fewbox.core.system_memory import keep_freed_memory
from fewbox.datasets.synthetic import write_scenes

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime as a user's program would
gc.set_threshold(100_000)  # torch leaves a million objects, which a full collection walks each time
keep_freed_memory()
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86400:  # a longer one can overflow in the hub's client
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public data sets, which is not part of the repository."""
    folder = Path(os.environ.get("FEWBOX_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no public data sets here: set FEWBOX_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder of 40 images of 96 px with bolts, nuts and washers; labels.json has the boxes of 20."""
    folder = tmp_path_factory.mktemp("shapes")
    write_scenes(folder, count=40, labeled=20, size=96, seed=0)
    return folder


@pytest.fixture
def tiny():
    """Settings for a run that takes a second or two, and downloads nothing."""
    return {
        "backbone": "test_convnext",
        "network": {"weights": "random", "width": 16},
        "image_size": 64,
        "batch": 2,
        "device": "cpu",
        "precision": "fp32",
    }


@pytest.fixture
def slim(monkeypatch):
    """A narrow RoI head, few objects to judge flips by, and one small picture: a tiny run costs less."""
    monkeypatch.setattr("fewbox.recipes.flips.MOST_IMAGES", 2)
    monkeypatch.setattr("fewbox.models.roi_head.HIDDEN", 32)
    monkeypatch.setattr("fewbox.report.pictures.MAX_PICTURES", 1)
    monkeypatch.setattr("fewbox.report.pictures.SIDE", 96)


@pytest.fixture(scope="session", autouse=True)
def no_repeated_work(tmp_path_factory):
    """Compile the report's templates once, and keep pytest's handler from logging each step of an export."""
    compiled = jinja2.FileSystemBytecodeCache(tmp_path_factory.mktemp("templates"))
    environment = partialmethod(jinja2.Environment.__init__, bytecode_cache=compiled)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jinja2.Environment, "__init__", environment)
        patch.setattr(logging.getLogger("torch.__trace"), "addHandler", lambda _: None)
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("latin_1") and sys.platform != "linux":
        pytest.skip("other systems refuse such names")


@pytest.fixture
def two_backbones(monkeypatch):
    """`auto` has a trial between two tiny backbones, however short its run, under these settings."""
    from fewbox.recipes.choices import Networks

    monkeypatch.setattr("fewbox.recipes.choices.NETWORKS", [Networks(0, "test_resnet", "test_vit", 16)])
    monkeypatch.setattr("fewbox.recipes.trial.STEPS", (1, 1000))
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    return {"image_size": 64, "batch": 2, "device": "cpu", "precision": "fp32"}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Logs may hold file names that are not Unicode, which xdist cannot send between its processes."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report
