from types import SimpleNamespace

import pytest

from headrace.platforms import cpu
from headrace.platforms.cpu import cgroup_cores, cgroup_ram, performance_cores


def test_idle_processors_are_those_of_this_process(monkeypatch):
    times, seconds = iter([10, 12]), iter([(5, 5, 5), (7, 5.5, 7)])
    monkeypatch.setattr(cpu, "time", SimpleNamespace(monotonic=times.__next__))
    monkeypatch.setattr(cpu, "_allowed", lambda: {0, 1})
    monkeypatch.setattr(
        cpu.psutil,
        "cpu_times",
        lambda percpu: [SimpleNamespace(user=user, nice=1, system=1) for user in next(seconds)],
    )
    assert cpu.LoadMeter().idle_processors() == 0.75


def test_performance_cores_are_counted_without_their_second_threads(tmp_path):
    assert performance_cores(tmp_path) is None
    files = {f"system/cpu/cpu{n}/topology/core_id": f"{n // 2 * 4}\n" for n in range(12)}
    for name, text in {"cpu_core/cpus": "0-3,6\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert performance_cores(tmp_path) == 3


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000\n", "a/b/cpu.max": "max 100000\n"}, [2]),
        ("4:cpu,cpuacct:/a", {"cpu/a/cpu.cfs_quota_us": "600000", "cpu/a/cpu.cfs_period_us": "100000"}, [6]),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_a_container_limits_the_cores(tmp_path, groups, files, cores):
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": t for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_cores(tmp_path)) == cores


@pytest.mark.parametrize(
    ("groups", "files", "available"),
    [
        (
            "0::/user/app",
            {
                "user/app": {"max": "max", "high": 900, "current": 300, "stat": "inactive_file 50\nfile 999"},
                "user": {"max": 800, "high": "max", "current": 700, "stat": "active_file 20"},
            },
            [650, 120],
        ),
        (  # a container sees its own group at the root
            "4:blkio,memory:/docker/abc\n1:cpu:/\n0::/",
            {"memory": {"limit_in_bytes": 500, "usage_in_bytes": 200, "stat": "total_inactive_file 7"}},
            [307],
        ),
        ("0::/", {}, []),
    ],
)
def test_every_cgroup_above_the_process_limits_it(tmp_path, groups, files, available):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(groups + "\n")
    for group, values in files.items():
        (folder := tmp_path / "sys/fs/cgroup" / group).mkdir(parents=True, exist_ok=True)
        for name, value in values.items():
            (folder / f"memory.{name}").write_text(f"{value}\n")
    assert list(cgroup_ram(tmp_path)) == available
