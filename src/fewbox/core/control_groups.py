"""The limits that a container, systemd or Slurm sets on this process, in both versions of Linux's cgroups."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT, MEMBERSHIPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def groups(controller: str) -> Iterator[Path]:
    """The folder of this process's group, and those of all above it, whose limits hold too."""
    for line in MEMBERSHIPS.read_text("utf-8").splitlines() if MEMBERSHIPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2 has one tree for all
            own = Path(name.lstrip("/"))
            yield from (ROOT / controllers / each for each in (own, *own.parents))


def numbers(folder: Path, *names: str) -> list[int]:
    """Those in the named files. None at all if a file is missing or sets no limit: `max`, or -1."""
    with suppress(OSError, ValueError):
        found = [int(word) for name in names for word in (folder / name).read_bytes().split()]
        return found if min(found) > 0 else []
    return []


def memory_limit() -> float:
    """In bytes."""
    limits = (numbers(g, "memory.max") or numbers(g, "memory.limit_in_bytes") for g in groups("memory"))
    return min((limit for (limit,) in filter(None, limits)), default=float("inf"))


def cpu_quota() -> float:
    """In cores."""
    pairs = (
        numbers(g, "cpu.max") or numbers(g, "cpu.cfs_quota_us", "cpu.cfs_period_us") for g in groups("cpu")
    )
    return min((quota / period for quota, period in filter(None, pairs)), default=float("inf"))
