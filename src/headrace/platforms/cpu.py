"""The cores and the RAM that this process may use, within its affinity and its cgroups' limits."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

WORKER_SHARE = 3 / 4  # of the processors, for threads that spin and would slow the main thread

# By controller, cgroup v2 and then v1: its mount, its limits, its usage, and the prefix of its statistics.
MEMORY_FILES = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
QUOTA_FILES = {
    "": ("sys/fs/cgroup", ("cpu.max",)),
    "cpu": ("sys/fs/cgroup/cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
}


class LoadMeter:
    """Measures how busy the whole system keeps this process's processors."""

    def __init__(self) -> None:
        self._read_at, self._busy_seconds = time.monotonic(), _busy_seconds()

    def idle_processors(self) -> float:
        """The average since the last call."""
        then, before = self._read_at, self._busy_seconds
        self._read_at, self._busy_seconds = time.monotonic(), _busy_seconds()
        return len(_allowed()) - (self._busy_seconds - before) / (self._read_at - then)


def usable_cores(share: float = 1) -> int:
    """The physical cores, but at most a `share` of the processors that this process may keep busy."""
    allowed = usable_processors()
    return max(1, min(psutil.cpu_count(logical=False) or allowed, int(share * allowed)))


def usable_processors() -> int:
    """The logical processors that this process may keep busy."""
    return max(1, min([len(_allowed()), *cgroup_cores()]))


def performance_cores(root: Path = Path("/sys/devices")) -> int | None:
    """How many an Intel processor with efficiency cores has. Otherwise, or under WSL2, `None`."""
    try:
        ranges = [part.split("-") for part in (root / "cpu_core/cpus").read_text().strip().split(",")]
        cpus = (cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1))
        return len({(root / f"system/cpu/cpu{cpu}/topology/core_id").read_text() for cpu in cpus})
    except (OSError, ValueError):
        return None


def available_ram() -> int:
    return min([int(psutil.virtual_memory().available), *cgroup_ram()])


def cgroup_ram(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each limit on this process's cgroup or one above. Page cache counts as free."""
    for controller, group in _cgroups(root, MEMORY_FILES):
        mount, limits, usage, prefix = MEMORY_FILES[controller]
        for folder in (root / mount / part for part in (group, *group.parents)):
            for limit in limits:
                with suppress(OSError, ValueError):  # the cgroup is hidden from a container, or says "max"
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cache = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                    yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache


def cgroup_cores(root: Path = Path("/")) -> Iterator[int]:
    """The whole processors' worth of time under each quota on this process's cgroup or one above."""
    for controller, group in _cgroups(root, QUOTA_FILES):
        mount, files = QUOTA_FILES[controller]
        for folder in (root / mount / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota // period


def _cgroups(root: Path, wanted: Iterable[str]) -> Iterator[tuple[str, Path]]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for controller in set(wanted).intersection(controllers.split(",")):
                yield controller, Path(group.lstrip("/"))


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _busy_seconds() -> float:
    allowed, times = _allowed(), psutil.cpu_times(percpu=True)
    return float(sum(own.user + own.nice + own.system for cpu, own in enumerate(times) if cpu in allowed))
