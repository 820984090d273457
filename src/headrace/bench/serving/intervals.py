"""A confidence interval for the ratio of two servers' speeds, from visits in the order A B A ... A.

A visit is one observation, however many runs it has: they share a process, its memory layout and the
machine's state. Log times are fitted with a level for each side and a linear drift that both share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median, variance

# Student's t for 95%, by the number of visits to B. The degrees of freedom are 2, 4, 6...
T_95 = {2: 4.303, 3: 2.776, 4: 2.447, 5: 2.306, 6: 2.228, 7: 2.179, 8: 2.145, 9: 2.120, 10: 2.101}
RESOLUTION = 0.001  # the interval's minimum half-width


@dataclass(frozen=True)
class Ratio:
    """The ratios are of speeds, so above 1 is faster. The field names are keys of `ab --json`."""

    a_seconds: float
    b_seconds: float
    ratio: float  # B over A
    low: float
    high: float
    drift: float  # A's last visit over its first

    @property
    def verdict(self) -> str:
        return "B is slower" if self.high < 1 else "B is faster" if self.low > 1 else "within noise"


def compare(visits: Sequence[Sequence[float]]) -> Ratio:
    """Estimates the ratio with its 95% interval, from the seconds of each visit's warm runs."""
    logs = [[math.log(seconds) for seconds in visit] for visit in visits]
    levels, rounds = [median(visit) for visit in logs], len(visits) // 2
    a, b = fmean(levels[::2]), fmean(levels[1::2])
    # Both sides are centred on the middle visit, so the drift is independent of their difference.
    points = [(index - rounds, level - (b if index % 2 else a)) for index, level in enumerate(levels)]
    slope = sum(when * offset for when, offset in points) / sum(when**2 for when, _ in points)
    between = sum((offset - slope * when) ** 2 for when, offset in points) / (len(visits) - 3)
    # So few visits can agree by chance, but they cannot be steadier than their own runs allow.
    within = median(variance(visit) / len(visit) if len(visit) > 1 else 0 for visit in logs)
    margin = T_95[rounds] * math.sqrt(max(between, within) * (1 / rounds + 1 / (rounds + 1)))
    margin = max(margin, RESOLUTION)
    return Ratio(*map(math.exp, (a, b, a - b, a - b - margin, a - b + margin, levels[0] - levels[-1])))
