"""Containers, small machines and graphics cards, each as the system would describe it."""

import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import fewbox
from fewbox.config import Settings
from fewbox.core import control_groups, hardware, system_cpu, system_memory
from fewbox.training import memory
from fewbox.training.trainer import Trainer

VERSION_1 = "4:memory:/jobs/7\n3:cpu,cpuacct:/docker/unseen\n2:cpuset:/\n"


@pytest.fixture
def limit(tmp_path, monkeypatch):
    """Puts the process in control groups with those files, on a host with 64 cores and 256 GB."""
    monkeypatch.setattr(control_groups, "ROOT", root := tmp_path / "cgroup")
    monkeypatch.setattr(control_groups, "MEMBERSHIPS", root / "memberships")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=256e9, available=200e9))
    unset = ("OMP_", "GOMP_", "FEWBOX_")
    monkeypatch.setattr(os, "environ", {k: v for k, v in os.environ.items() if not k.startswith(unset)})

    def write(files, memberships="0::/jobs/7\n"):
        for name, text in (files | {"memberships": memberships}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}".strip() + "\n")

    return write


def test_the_least_limit_of_all_groups_above_the_process_counts(limit):
    assert (system_memory.total_bytes(), system_cpu.usable_cores()) == (256e9, 64)
    limit({"jobs/7/memory.max": "max", "jobs/7/cpu.max": "max 100000", "jobs/8/memory.max": 5})
    assert (system_memory.total_bytes(), system_cpu.usable_cores()) == (256e9, 64)
    limit({"jobs/memory.max": 10**6, "memory.max": 10**9, "cpu.max": "250000 100000"})
    assert (system_memory.total_bytes(), system_cpu.usable_cores()) == (10**6, 3)
    assert system_memory.free_bytes() < 0


def test_the_first_version_of_control_groups_counts_too(limit):
    limit({"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100_000}, VERSION_1)
    assert system_cpu.usable_cores() == 64
    limit({"cpu,cpuacct/cpu.cfs_quota_us": 50_000, "memory/jobs/7/memory.limit_in_bytes": 10**9}, VERSION_1)
    assert (system_memory.total_bytes(), system_cpu.usable_cores()) == (10**9, 1)


def test_openmp_gets_the_quota_and_a_short_spin_unless_the_user_has_chosen(limit):
    limit({"cpu.max": "200000 100000"})
    fewbox.share_cores()
    assert os.environ["OMP_NUM_THREADS"] == "2" and int(os.environ.pop("GOMP_SPINCOUNT")) < 300_000
    os.environ |= {"OMP_NUM_THREADS": "5", "OMP_WAIT_POLICY": "ACTIVE"}
    fewbox.share_cores()
    assert os.environ["OMP_NUM_THREADS"] == "5" and "GOMP_SPINCOUNT" not in os.environ


def test_the_command_tunes_openmp_before_torch_is_imported():
    script = """
import sys, fewbox.cli
fewbox.share_cores = lambda: sys.exit("torch" in sys.modules or 7)
fewbox.cli.main(["train"])
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 7


def test_a_run_keeps_to_the_quota_and_gives_the_threads_back(limit, shapes, tiny, tmp_path, monkeypatch):
    limit({"cpu.max": "100000 100000"})
    threads, seen, step = [64], [], Trainer.step
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(Trainer, "step", lambda *given: seen.append(threads[-1]) or step(*given))
    fewbox.train(labeled=shapes, out=tmp_path / "run", method="supervised", steps=1, **tiny)
    assert (seen, threads[-1]) == ([1], 64)


@pytest.mark.parametrize(
    ("gigabytes", "ranks", "caches"), [(4, 1, 1), (8, 2, 1), (2, 1, 0.25), (16, 1, 3.95)]
)
def test_the_caches_take_what_memory_is_left(limit, gigabytes, ranks, caches):
    os.environ |= {"FEWBOX_MEMORY_GB": str(gigabytes), "LOCAL_WORLD_SIZE": str(ranks)}
    both = system_memory.cache_bytes(768 * 2**20) + system_memory.cache_bytes(3000 * 2**20)
    assert both / 1e9 == pytest.approx(caches, abs=0.01)


@pytest.mark.parametrize(("cache", "parts"), [(0, 2), (1.5e9, 4), (3e9, 8)])
def test_a_batch_is_split_to_leave_room_for_the_cache(limit, monkeypatch, cache, parts):
    """Of 4 GB, 3 are planned with and 0.8 are in use. Eight images take 2.4, and one always has room."""
    os.environ["FEWBOX_MEMORY_GB"] = "4"
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=0.8e9, vms=0))
    monkeypatch.setattr(memory, "heaviest_image_bytes", lambda *_: 0.3e9)
    reader, cpu = SimpleNamespace(room=cache), hardware.Hardware.choose("cpu")
    trainer = SimpleNamespace(settings=Settings(batch=8), trained=[], reader=reader, hardware=cpu)
    assert memory.parts_that_fit(trainer, SimpleNamespace(sources=["labeled"])) == parts


def test_a_size_of_memory_that_is_no_number_is_named(limit):
    os.environ["FEWBOX_MEMORY_GB"] = "4GB"
    with pytest.raises(fewbox.InputError, match="FEWBOX_MEMORY_GB is '4GB'"):
        system_memory.total_bytes()


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("NVIDIA GeForce GTX 1080 Ti", (6, 1), "fp32"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), "fp32"),
        ("NVIDIA T600 Laptop GPU", (7, 5), "fp32"),
        ("Quadro T2000", (7, 5), "fp32"),
        ("NVIDIA GeForce MX450", (7, 5), "fp32"),
        ("Tesla T4", (7, 5), "fp16"),
        ("Quadro RTX 4000", (7, 5), "fp16"),
        ("NVIDIA RTX A2000", (8, 6), "bf16"),
    ],
)
def test_only_cards_with_tensor_cores_get_16_bits(monkeypatch, name, capability, precision):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert hardware.fastest_precision(torch.device("cuda")) == precision


def test_memory_that_torch_keeps_for_reuse_counts_as_free(monkeypatch):
    cached = [6e9]
    monkeypatch.setattr(torch.cuda, "empty_cache", cached.clear)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (7e9 - sum(cached), 8e9))
    assert memory.free_memory(torch.device("cuda")) == 7e9


@pytest.mark.parametrize(
    ("driver", "cuda", "device", "advice"),
    [
        (True, None, "auto", "pytorch.org"),
        (True, "13.0", "auto", "Update the driver"),
        (True, None, "cpu", None),
        (False, None, "auto", None),
    ],
)
def test_an_unused_nvidia_card_is_named_once(monkeypatch, caplog, driver, cuda, device, advice):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr("shutil.which", lambda _: driver)
    monkeypatch.setattr(hardware, "log", logging.getLogger("card"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    hardware.name_unused_card.cache_clear()
    for _ in range(2):
        hardware.Hardware.choose(device)
    assert [advice in message for message in caplog.messages] == [True] * bool(advice)
