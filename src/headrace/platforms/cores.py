"""How many threads can compute at once without waiting for each other."""

import os
import time
from pathlib import Path

import psutil

from headrace.platforms.cgroups import cgroup_cores

LANE_SHARE = 3 / 4  # of the processors: its threads spin, and would slow the host's


def usable_cores(share: float = 1) -> int:
    """One for each physical core, but at most a `share` of the processors that this process may keep busy."""
    allowed = len(_allowed())
    return max(
        1, min(psutil.cpu_count(logical=False) or allowed, int(share * min([allowed, *cgroup_cores()])))
    )


class LoadMeter:
    """How many of this process's processors the whole system keeps busy."""

    def __init__(self) -> None:
        self._read_at, self._busy_seconds = time.monotonic(), _busy_seconds()

    def idle_processors(self) -> float:
        """On average, since the last call."""
        then, before = self._read_at, self._busy_seconds
        self._read_at, self._busy_seconds = time.monotonic(), _busy_seconds()
        return len(_allowed()) - (self._busy_seconds - before) / (self._read_at - then)


def performance_cores(root: Path = Path("/sys/devices")) -> int | None:
    """How many an Intel processor with efficiency cores has. Otherwise, or under WSL2, `None`."""
    try:
        spans = [span.split("-") for span in (root / "cpu_core/cpus").read_text().strip().split(",")]
        cpus = (cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))
        return len({(root / f"system/cpu/cpu{cpu}/topology/core_id").read_text() for cpu in cpus})
    except (OSError, ValueError):
        return None


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _busy_seconds() -> float:
    allowed, times = _allowed(), psutil.cpu_times(percpu=True)
    return float(sum(own.user + own.nice + own.system for cpu, own in enumerate(times) if cpu in allowed))
