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
from headrace.planner.footprint import MoESpec
from headrace.planner.workspace import WorkspacePlan

HIGHEST_PRICE = TRANSFER_COST << 16  # more than all of a layer's experts cost the link

# A pass that waits for its routers leaves the link idle for a while in each layer. Up to so many tokens for
# the average expert, the lane makes up for that if it takes this share. Few experts have no quiet ones.
REACH, WORTHWHILE_SHARE, FEWEST_EXPERTS = 64, 0.15, 32


class ExpertCosts(NamedTuple):
    """Of an expert, in units of which one that crosses the link takes `TRANSFER_COST`."""

    first: int  # for its first token
    further: int  # for each other
    staging: int = 0  # to copy it into pinned memory instead

    @staticmethod
    def for_share(share: float) -> "ExpertCosts":
        """At which the lane takes that share of the absent experts, whatever their tokens."""
        return ExpertCosts(
            round(min(HIGHEST_PRICE, TRANSFER_COST * (1 - share) / share)) if share else HIGHEST_PRICE, 0
        )


IDLE = ExpertCosts.for_share(0)


class CpuRates(NamedTuple):
    """Bytes of experts a second."""

    pcie: float
    first: float  # that the lane reads and computes for one token
    further: float  # that it computes for one more
    staging: float = math.inf  # that the CPU copies into pinned memory, if it must

    @property
    def costs(self) -> ExpertCosts:
        return ExpertCosts(*(round(TRANSFER_COST * self.pcie / rate) for rate in self[1:]))

    def seconds_saved(self, expert_bytes: float) -> float:
        """By an expert that need not cross the link."""
        return expert_bytes / min(self.pcie, self.staging)

    def share(self, spec: MoESpec, tokens: int) -> float:
        """Of the absent experts that have tokens, whose loads are as uneven as `routed_share` takes them."""
        mean = tokens * spec.top_k / spec.count
        taken = lane = 0.0
        for further in count():
            these = (1 - taken) / (1 + mean) if tokens > 1 else 1.0
            each = self.pcie / self.first + further * self.pcie / self.further
            if (room := (1 - taken - lane) / (1 + each)) <= these or taken > 0.999:
                break
            taken, lane = taken + these, lane + these * each
        return taken + min(room, these)

    def extended(self, plan: WorkspacePlan, moe_specs: Sequence[MoESpec]) -> WorkspacePlan:
        """The same, but waiting for its routers if the lane makes that worth while."""
        if plan.prefetch and in_cpu_range(moe_specs, plan.tokens):
            routed = [spec for spec in set(moe_specs) if spec.top_k < spec.count]
            if all(
                b.count >= FEWEST_EXPERTS and self.share(b, plan.tokens) >= WORTHWHILE_SHARE for b in routed
            ):
                return replace(plan, prefetch=False)
        return plan


def in_cpu_range(moe_specs: Sequence[MoESpec], tokens: int) -> bool:
    return any(spec.top_k < spec.count and tokens * spec.top_k < REACH * spec.count for spec in moe_specs)
