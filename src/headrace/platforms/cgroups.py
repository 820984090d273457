"""The memory and processors that a container or service may take, which the system's own figures ignore."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

# By controller, version 2 and then 1: its mount, its limits, its use, and the prefix of its statistics.
VERSIONS = {
    "": ("sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""),
    "memory": ("sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}
QUOTAS = {
    "": ("sys/fs/cgroup", ("cpu.max",)),
    "cpu": ("sys/fs/cgroup/cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")),
}


def cgroup_rooms(root: Path = Path("/")) -> Iterator[int]:
    """The bytes left under each limit on this process's group or one above. Page cache counts as free."""
    for controller, group in _groups(root, VERSIONS):
        mount, limits, usage, prefix = VERSIONS[controller]
        for folder in (root / mount / part for part in (group, *group.parents)):
            for limit in limits:
                with suppress(OSError, ValueError):  # the group is hidden from a container, or says "max"
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    cache = sum(int(counts.get(f"{prefix}{age}_file", 0)) for age in ("active", "inactive"))
                    yield int((folder / limit).read_text()) - int((folder / usage).read_text()) + cache


def cgroup_cores(root: Path = Path("/")) -> Iterator[int]:
    """The whole processors' worth of time under each limit on this process's group or one above."""
    for controller, group in _groups(root, QUOTAS):
        mount, files = QUOTAS[controller]
        for folder in (root / mount / part for part in (group, *group.parents)):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    yield quota // period


def _groups(root: Path, wanted: Iterable[str]) -> Iterator[tuple[str, Path]]:
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            for controller in set(wanted).intersection(controllers.split(",")):
                yield controller, Path(group.lstrip("/"))
