"""Real processes under torchrun, on gloo over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fewbox.recipes.table import METHODS

WORKER = str(Path(__file__).with_name("rank_worker.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
ENVIRONMENT = os.environ | {
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
DETECTING_METHODS = [name for name in METHODS if name != "pretrain"]


def rendezvous():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free.getsockname()[1]}"]


def settings(shapes, **changes):
    network = {"weights": "random", "width": 16}
    tiny = {
        "backbone": "test_convnext",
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
        "steps": 2,
        "pseudo": {"margin": 0},
    }
    jobs = {"compared": {"settings": settings(shapes, **plain)}}
    subprocess.run([sys.executable, WORKER, write_jobs(one, jobs)], env=ENVIRONMENT, check=True, timeout=200)

    for method in DETECTING_METHODS:
        detector = "faster-rcnn" if method in ("strong-weak", "soft-teacher") else "fcos"
        jobs[method] = {"settings": settings(shapes, method=method, detector=detector)}
        jobs[f"{method} without boxes"] = jobs[method] | {"fault": "no boxes"}
    darknet = settings(shapes, method="supervised", detector="yolov2", backbone="darknet19", steps=3)
    jobs |= {"nan": {"settings": darknet, "fault": "nan"}, "parts": {"settings": settings(shapes, parts=2)}}
    command = [*TORCHRUN, *rendezvous(), "--nproc-per-node", "2", WORKER, write_jobs(two, jobs)]
    subprocess.run(command, env=ENVIRONMENT, check=True, timeout=500)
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
    assert all(
        tensor.isfinite().all() for tensor in load_file(runs[1] / name / "checkpoint.safetensors").values()
    )
    assert json.loads((runs[1] / name / "metrics.json").read_text())["stopped"] is None


def test_two_nodes_go_on_from_the_checkpoint_when_a_worker_is_killed(shapes, tmp_path):
    job = {"settings": settings(shapes, method="supervised", steps=6, checkpoint_every=2), "fault": "die"}
    command = [*TORCHRUN, *rendezvous(), "--nnodes", "2", "--max-restarts", "3", "--rdzv-id", "job"]
    command += [WORKER, write_jobs(tmp_path, {"run": job})]
    nodes = [subprocess.Popen(command, env=ENVIRONMENT) for _ in range(2)]
    try:
        assert [node.wait(200) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert (tmp_path / "run.died").exists()
    history = json.loads((tmp_path / "run" / "metrics.json").read_text())["history"]
    assert [point["step"] for point in history] == [1, 2, 3, 4, 5, 6]
