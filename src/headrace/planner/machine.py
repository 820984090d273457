"""What a prediction knows of a machine."""

import math
from dataclasses import dataclass, replace
from statistics import harmonic_mean

from headrace.kernels.gpu.tiles import GpuSpec
from headrace.planner.prices import LaneRates

KINDS = {"link", "lookup", "launches", "memory", "combine", "sort", "dense", "grouped", "integer"}
KINDS |= {"expand", "decode", "attend", "delta_rule", "scan"}
CARD_KINDS = {"prefix", "lane", "lane_further"}
OF_THE_HOST = {"link", "disk", "lookup", "launches", "lane", "lane_further"}
FETCH_RATE = 42e9  # the most that a kernel reads from RAM, however fast the link


@dataclass(frozen=True)
class Machine:
    """Each rate is so much a second:

    link, disk, memory, combine   bytes
    lookup                        bytes of embeddings, gathered by the host and sent
    lane, lane_further            bytes of experts that the CPU lane computes: for one token, and for one more
    launches                      kernels that the host starts
    dense, grouped, integer       operations of products with plain weights
    expand TYPE, decode TYPE      weights, read for an expansion or inside a product
    attend SIZE, prefix SIZE      operations of attention with heads of that size: ours, and PyTorch's
    delta_rule, scan              values of a state, each updated by one token
    sort                          (token, expert) pairs, each looked at by one expert
    """

    name: str
    card: GpuSpec | None  # a CPU has none
    integers: bool  # whether `--products auto` chooses int8
    rates: dict[str, float]

    def rate(self, name: str, variant: object = "") -> float:
        """A type or a size that has no rate of its own gets the mean of those that do."""
        return self.rates.get(f"{name} {variant}".strip()) or harmonic_mean(
            [rate for key, rate in self.rates.items() if key.partition(" ")[0] == name]
        )

    @property
    def lane(self) -> LaneRates | None:
        if "lane" not in self.rates:
            return None
        return LaneRates(min(FETCH_RATE, self.rate("link")), self.rate("lane"), self.rate("lane_further"))

    def without_lane(self) -> "Machine":
        return replace(self, rates={name: rate for name, rate in self.rates.items() if name != "lane"})

    def is_whole(self) -> bool:
        """Whether it has all that a prediction needs, the disk apart."""
        found = {name.partition(" ")[0] for name in self.rates}
        usable = all(0 < rate < math.inf for rate in self.rates.values())
        return (
            usable
            and found >= KINDS
            and (not self.card or (found >= CARD_KINDS and self.card.processors > 0))
        )

    def limited(self, link_limit: int | None) -> "Machine":
        return self.but(link=min(self.rate("link"), link_limit or math.inf))

    def but(self, **rates: float | None) -> "Machine":
        return replace(self, rates=self.rates | {name: rate for name, rate in rates.items() if rate})
