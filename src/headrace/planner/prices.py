"""What an expert costs the CPU lane, as against bringing it over the link.

In each layer the lane takes absent experts, the quietest first, for as long as that shortens the longer of
the two waits. So these prices set its share.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from headrace.kernels.task_queue import TRANSFER_COST
from headrace.planner.footprint import Bank
from headrace.planner.passes import PassPlan

HIGHEST_PRICE = TRANSFER_COST << 16  # more than all of a layer's experts cost the link

# A pass that waits for its routers leaves the link idle for a while in each layer. Up to so many tokens for
# the average expert, the lane makes up for that if it takes this share. Few experts have no quiet ones.
REACH, WORTHWHILE_SHARE, FEWEST_EXPERTS = 64, 0.15, 32


class Prices(NamedTuple):
    """Of an expert, in units of which one that crosses the link takes `TRANSFER_COST`."""

    first: int  # for its first token
    further: int  # for each other
    staging: int = 0  # to copy it into pinned memory instead

    @staticmethod
    def for_share(share: float) -> "Prices":
        """At which the lane takes that share of the absent experts, whatever their tokens."""
        return Prices(
            round(min(HIGHEST_PRICE, TRANSFER_COST * (1 - share) / share)) if share else HIGHEST_PRICE, 0
        )


IDLE = Prices.for_share(0)


class LaneRates(NamedTuple):
    """Bytes of experts a second."""

    link: float
    first: float  # that the lane reads and computes for one token
    further: float  # that it computes for one more
    staging: float = math.inf  # that the CPU copies into pinned memory, if it must

    @property
    def prices(self) -> Prices:
        return Prices(*(round(TRANSFER_COST * self.link / rate) for rate in self[1:]))

    def seconds_saved(self, expert_bytes: float) -> float:
        """By an expert that need not cross the link."""
        return expert_bytes / min(self.link, self.staging)

    def share(self, bank: Bank, tokens: int) -> float:
        """Of the absent experts that have tokens, whose loads are as uneven as `routed_share` takes them."""
        mean = tokens * bank.chosen / bank.count
        taken = lane = 0.0
        for further in count():
            these = (1 - taken) / (1 + mean) if tokens > 1 else 1.0
            each = self.link / self.first + further * self.link / self.further
            if (room := (1 - taken - lane) / (1 + each)) <= these or taken > 0.999:
                break
            taken, lane = taken + these, lane + these * each
        return taken + min(room, these)

    def extended(self, plan: PassPlan, banks: Sequence[Bank]) -> PassPlan:
        """The same, but waiting for its routers if the lane makes that worth while."""
        if plan.ahead and within_reach(banks, plan.tokens):
            routed = [bank for bank in set(banks) if bank.chosen < bank.count]
            if all(
                b.count >= FEWEST_EXPERTS and self.share(b, plan.tokens) >= WORTHWHILE_SHARE for b in routed
            ):
                return replace(plan, ahead=False)
        return plan


def within_reach(banks: Sequence[Bank], tokens: int) -> bool:
    return any(bank.chosen < bank.count and tokens * bank.chosen < REACH * bank.count for bank in banks)
