"""How much memory this process may use: the machine's, or less under a container's or a shell's limit."""

import ctypes
import platform
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")


def container_limit() -> float:
    for name in ("memory.max", "memory/memory.limit_in_bytes"):  # the two versions of Linux's control groups
        with suppress(OSError, ValueError):
            return int((CGROUP / name).read_text())
    return float("inf")


def total_bytes() -> int:
    return int(min(psutil.virtual_memory().total, container_limit()))


def free_bytes() -> float:
    process = psutil.Process()
    used = process.memory_info()
    free = min(psutil.virtual_memory().available, container_limit() - used.rss)
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return min(free, address_space - used.vms)
    return free


def keep_freed_memory() -> None:
    """Have malloc reuse the memory of freed tensors, which speeds up a CPU, until the process ends."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(most_mappings, 0)
