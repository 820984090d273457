import math
import re

from headrace.bench.kernel_checks import compare
from headrace.bench.kernel_checks.compare import Outcome

SOUND = Outcome("product", "Q4_K [b]rows[/b]", 1e-4, 1e-3)


def test_outcomes_are_listed_as_text(cli, monkeypatch):
    monkeypatch.setattr(compare, "check_kernels", lambda device, progress: [SOUND])
    out = cli("check").out
    assert re.search(r"product +Q4_K \[b\]rows\[/b\] +1\.0e-04 +1\.0e-03 +ok", out)
    assert out.endswith("All 1 checks passed.\n")


def test_a_failed_check_fails_the_command(cli, monkeypatch):
    outcomes = [Outcome("combine", "far", 0.5, 1e-3), Outcome("route", "lost", math.nan, 1e-3), SOUND]
    monkeypatch.setattr(compare, "check_kernels", lambda device, progress: outcomes)
    result = cli("check", status=1)
    assert re.findall(r"(\w+) .* FAILED", result.out) == ["combine", "route"]
    assert result.err == "Error: 2 of 3 checks failed\n"
