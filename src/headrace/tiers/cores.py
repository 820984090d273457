"""How many threads can compute at once without waiting for each other."""

import os

import psutil

from headrace.tiers.cgroups import cgroup_cores

LANE_SHARE = 3 / 4  # of the processors: its threads spin, and would slow the host's


def usable_cores(share: float = 1) -> int:
    """One for each physical core, but at most a `share` of the processors that this process may keep busy."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(
        1, min(psutil.cpu_count(logical=False) or allowed, int(share * min([allowed, *cgroup_cores()])))
    )
