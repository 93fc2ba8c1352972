"""Real processes under torchrun, on gloo over loopback."""

import json
import os
import socket
import sys
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file
from training import rank_worker
from training.test_runs import TWO_STAGE

from fewbox.recipes.table import METHODS

WORKER = str(Path(__file__).with_name("rank_worker.py"))
TORCHRUN = str(Path(__file__).with_name("torchrun.py"))
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
pytestmark = pytest.mark.skipif(
    sys.platform == "win32", reason="torchrun needs libuv, which torch lacks there"
)
DETECTING_METHODS = [name for name in METHODS if name != "pretrain"]


def torchrun(nodes, flags, jobs):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        flags += f" --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free.getsockname()[1]} --rdzv-id job"
    flags += f" --nnodes {nodes} --local-addr 127.0.0.1"
    launcher = psutil.Popen(
        [sys.executable, TORCHRUN, str(nodes), *flags.split(), WORKER, jobs], env=ENVIRONMENT
    )
    try:
        assert launcher.wait(500) == 0
    finally:
        for process in (*launcher.children(recursive=True), launcher) if launcher.is_running() else ():
            process.kill()


def settings(shapes, **changes):
    network = {"weights": "random", "width": 16}
    tiny = {
        "backbone": "test_resnet",
        "network": network,
        "image_size": 64,
        "device": "cpu",
        "precision": "fp32",
    }
    return tiny | {"labeled": str(shapes), "batch": 4, "steps": 4} | changes


def write_jobs(folder, jobs):
    (folder / "jobs.json").write_text(
        json.dumps([{"out": str(folder / name)} | job for name, job in jobs.items()])
    )
    return str(folder / "jobs.json")


def seen(folder, name, rank, kind):
    return {
        key: value
        for key, value in load_file(folder / f"{name}.{rank}.safetensors").items()
        if key.startswith(kind)
    }


@pytest.fixture(scope="module")
def runs(shapes, tmp_path_factory):
    """The folders of the runs of one process and of two."""
    one, two = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("two")
    plain = {
        "optimizer": {"name": "sgd"},
        "method": "unbiased-teacher-v2",
        "backbone": "test_convnext",
        "steps": 2,
        "pseudo": {"margin": 0, "mask": 0, "mixup": 0},  # which each rank draws for itself
    }
    jobs = {"compared": {"settings": settings(shapes, **plain)}}
    with pytest.MonkeyPatch.context() as patch:
        rank_worker.run(patch, one / "compared", **jobs["compared"])

    for method in DETECTING_METHODS:
        detector = TWO_STAGE if method in ("strong-weak", "soft-teacher") else {}
        jobs[method] = {"settings": settings(shapes, method=method, **detector)}
        jobs[f"{method} without boxes"] = {
            "settings": jobs[method]["settings"] | {"parts": 1},
            "fault": "no boxes",
        }
    with_norm = settings(shapes, method="supervised", detector="yolov2", yolov2={"norm": "batch"}, steps=3)
    jobs |= {"nan": {"settings": with_norm, "fault": "nan"}, "parts": {"settings": settings(shapes, parts=2)}}
    torchrun(1, "--nproc-per-node 2", write_jobs(two, jobs))
    return one, two


def test_two_ranks_give_the_gradients_of_one_process(runs):
    one, two = (seen(folder, "compared", 0, "gradient") for folder in runs)
    torch.testing.assert_close(two, one, atol=1e-5, rtol=1e-3)
    metrics = [json.loads((folder / "compared" / "metrics.json").read_text()) for folder in runs]
    assert metrics[0]["pseudo_boxes_per_image"] == metrics[1]["pseudo_boxes_per_image"] > 0
    assert metrics[0]["student_images_per_step"] == metrics[1]["student_images_per_step"] == 8


@pytest.mark.parametrize(
    "name", [*DETECTING_METHODS, *(f"{name} without boxes" for name in DETECTING_METHODS), "nan", "parts"]
)
def test_the_run_finishes_with_identical_finite_teachers(runs, name):
    first, second = (seen(runs[1], name, rank, "teacher") for rank in (0, 1))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert name != "nan" or any(key.endswith("running_var") for key in first)
    assert all(
        tensor.isfinite().all() for tensor in load_file(runs[1] / name / "checkpoint.safetensors").values()
    )
    assert json.loads((runs[1] / name / "metrics.json").read_text())["stopped"] is None


def test_two_nodes_go_on_from_the_checkpoint_when_a_worker_is_killed(shapes, tmp_path):
    job = {"settings": settings(shapes, method="supervised", steps=6, checkpoint_every=2), "fault": "die"}
    torchrun(2, "--max-restarts 3", write_jobs(tmp_path, {"run": job}))
    assert (tmp_path / "run.died").exists()
    history = json.loads((tmp_path / "run" / "metrics.json").read_text())["history"]
    assert [point["step"] for point in history] == [1, 2, 3, 4, 5, 6]
