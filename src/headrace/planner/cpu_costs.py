"""The cost of computing an expert on the CPU, relative to transferring it over PCIe.

In each layer the CPU takes missed experts, those with the fewest tokens first, for as long as that shortens
the longer of the two waits. So these costs set its share.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from headrace.kernels.task_queue import TRANSFER_COST
from headrace.planner.footprint import MoESpec
from headrace.planner.workspace import WorkspacePlan

MAX_COST = TRANSFER_COST << 16  # more than transferring all of a layer's experts
DEVICE_COST = TRANSFER_COST // 20  # a GeForce's memory is 14 to 34 times as fast as its PCIe link

# Without prefetch, PCIe idles for a while in each layer. Up to MAX_CPU_LOAD tokens per average expert, the
# CPU makes up for that if it takes MIN_CPU_SHARE. With under MIN_EXPERTS, no expert has few enough tokens.
MAX_CPU_LOAD, MIN_CPU_SHARE, MIN_EXPERTS = 64, 0.15, 32


class ExpertCosts(NamedTuple):
    """The costs of one expert, in units in which its transfer costs `TRANSFER_COST`."""

    first: int  # for its first token
    further: int  # for each further token
    staging: int = 0  # to copy it into pinned memory instead
    device: int = 0  # for the device to compute it

    @staticmethod
    def for_share(share: float) -> "ExpertCosts":
        """The costs at which the CPU takes `share` of the missed experts, whatever their tokens."""
        first = min(MAX_COST, TRANSFER_COST * (1 - share) / share) if share else MAX_COST
        return ExpertCosts(round(first), 0)


IDLE = ExpertCosts.for_share(0)


class CpuRates(NamedTuple):
    """Rates in bytes of experts per second."""

    pcie: float  # as a kernel fetches them
    first: float  # reading and computing them for one token
    further: float  # computing them for each further token
    staging: float = math.inf  # copying them into pinned memory, if that is needed

    @property
    def costs(self) -> ExpertCosts:
        first, further, staging = (round(TRANSFER_COST * self.pcie / rate) for rate in self[1:])
        return ExpertCosts(first, further, staging, DEVICE_COST)

    def seconds_saved(self, expert_bytes: float) -> float:
        """The transfer time saved by computing one expert on the CPU."""
        return expert_bytes / min(self.pcie, self.staging)

    def share(self, spec: MoESpec, tokens: int) -> float:
        """The CPU's expected share of the missed experts, if their loads are geometric."""
        mean = tokens * spec.top_k / spec.count
        taken = cpu_time = 0.0
        for further in count():
            these = (1 - taken) / (1 + mean) if tokens > 1 else 1.0
            each = self.pcie / self.first + further * self.pcie / self.further
            if (room := (1 - taken - cpu_time) / (1 + each)) <= these or taken > 0.999:
                break
            taken, cpu_time = taken + these, cpu_time + these * each
        return taken + min(room, these)

    def extended(self, plan: WorkspacePlan, moe_specs: Sequence[MoESpec]) -> WorkspacePlan:
        """Turn prefetch off in the plan if CPU experts make waiting for the routers worthwhile."""
        if plan.prefetch and in_cpu_range(moe_specs, plan.tokens):
            routed = [spec for spec in set(moe_specs) if not spec.dense]
            if all(s.count >= MIN_EXPERTS and self.share(s, plan.tokens) >= MIN_CPU_SHARE for s in routed):
                return replace(plan, prefetch=False)
        return plan


def in_cpu_range(moe_specs: Sequence[MoESpec], tokens: int) -> bool:
    """Whether a pass is short enough for CPU experts to be considered."""
    return any(not s.dense and tokens * s.top_k < MAX_CPU_LOAD * s.count for s in moe_specs)
