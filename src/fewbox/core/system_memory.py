"""How much memory this process may use, and how it is divided."""

import ctypes
import os
import platform
import re

import psutil

from fewbox.core import ranks
from fewbox.core.control_groups import memory_limit
from fewbox.core.errors import InputError

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
USABLE_SHARE = 0.75  # the rest is for the system and other programs
WORKING_BYTES = 2e9  # torch, the default networks, their compiled kernels and a step
FULL_CACHE_BYTES = 3768 * 2**20  # of images and of features together
LEAST_CACHE_SHARE = 1 / 16


def total_bytes() -> float:
    """The machine's, or less under a container's limit or if FEWBOX_MEMORY_GB says so."""
    if not re.fullmatch(r"inf|\d*\.?\d+", told := os.environ.get("FEWBOX_MEMORY_GB") or "inf"):
        raise InputError(f"FEWBOX_MEMORY_GB is {told!r}. Set it to a number, such as 4.")
    return min(psutil.virtual_memory().total, memory_limit(), float(told) * 1e9)


def allowed_bytes() -> float:
    """What this rank plans to stay under."""
    return USABLE_SHARE * total_bytes() / ranks.local_count()


def cache_bytes(most: int) -> int:
    """The size of a cache. Where memory is short, all of them shrink alike."""
    spare = allowed_bytes() - WORKING_BYTES
    return int(most * min(1, max(LEAST_CACHE_SHARE, spare / FULL_CACHE_BYTES)))


def used_bytes() -> int:
    if GLIBC:
        GLIBC.malloc_trim(0)  # or what malloc keeps for reuse counts as taken
    return psutil.Process().memory_info().rss


def free_bytes() -> float:
    """What this rank can still take before it is killed or swapped out."""
    process, share = psutil.Process(), 1 / ranks.local_count()
    free = min(share * total_bytes() - used_bytes(), share * psutil.virtual_memory().available)
    if hasattr(process, "rlimit") and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) > 0:
        return min(free, address_space - process.memory_info().vms)
    return free


def keep_freed_memory() -> None:
    """Have malloc reuse the memory of freed tensors, which speeds up a CPU, until the process ends."""
    if GLIBC:
        trim_threshold, most_mappings = -1, -4
        GLIBC.mallopt(trim_threshold, 2**31 - 1)
        GLIBC.mallopt(most_mappings, 0)
