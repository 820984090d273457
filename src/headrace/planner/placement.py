"""Which experts stay on the card, which in RAM, and which on disk.

All the experts stand in one line. The card takes its share from the front, and RAM from the back:

    | card ->                  disk                  <- RAM |

So no RAM is spent on what the card keeps until nothing is left on disk, and each has a like share of every
layer, which lets the drive, the link and the card work at once. If the two meet, the card never gives up
an expert that RAM lacks, and the disk is not needed again.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from headrace.models.model import Model
from headrace.planner.footprint import MoESpec
from headrace.planner.memory import SHORT_PASS, MemoryPlan

GOLDEN_RATIO = 0.6180339887


@dataclass(frozen=True)
class Placement:
    gpu_bytes: int
    ram_bytes: int  # some may be on the card too
    disk_bytes: int  # in neither: what a long prompt reads from the drives
    on_gpu: tuple[int, ...]  # how many of each layer's experts
    first_in_ram: tuple[int, ...]  # RAM holds each layer's experts from this one to the last
    diskless: bool  # the card can keep all before those, whatever the pass


@lru_cache(maxsize=4)
def placement_order(moe_specs: tuple[MoESpec, ...]) -> tuple[int, ...]:
    """The layer of each expert in the line: every layer's first, then every layer's second, and so on.

    The golden ratio spreads an unfinished round over the depth of the model.
    """
    layers = sorted(range(len(moe_specs)), key=lambda layer: layer * GOLDEN_RATIO % 1)
    ranks = range(max(spec.count for spec in moe_specs))
    return tuple(layer for rank in ranks for layer in layers if rank < moe_specs[layer].count)


def ram_for_experts(model: Model, plan: MemoryPlan, ram: int, *, on_gpu: bool) -> int:
    """What is left of `ram` by the embeddings, a parked residual and, without a card, by the arena."""
    arena = 0 if on_gpu else plan.arena_bytes - plan.state_bytes
    return max(0, ram - arena - ram_beside_experts(model, plan))


def ram_beside_experts(model: Model, plan: MemoryPlan) -> int:
    return plan.activation_offload_bytes + sum(table.tensor.nbytes for table in model.embeddings)


def place_experts(plan: MemoryPlan, room: int, tokens: int | None = None) -> Placement:
    """With `room` bytes of RAM for experts, during a pass of so many tokens: by default the longest."""
    moe_specs, tokens = plan.footprint.moe_specs, min(tokens or plan.longest_pass, plan.longest_pass)
    layers = np.array(placement_order(moe_specs))
    sizes = np.array([spec.expert_bytes for spec in moe_specs])[layers]
    lent = plan.workspace_for(tokens).nbytes if tokens > SHORT_PASS else 0
    card_end = np.count_nonzero(sizes.cumsum() <= plan.pool_bytes - lent)
    ram_start = np.count_nonzero(sizes[::-1].cumsum() > (room if plan.offloads else 0))
    return Placement(
        gpu_bytes=int(sizes[:card_end].sum()),
        ram_bytes=int(sizes[ram_start:].sum()),
        disk_bytes=int(sizes[card_end:ram_start].sum()),
        on_gpu=tuple(np.bincount(layers[:card_end], minlength=len(moe_specs)).tolist()),
        first_in_ram=tuple(np.bincount(layers[:ram_start], minlength=len(moe_specs)).tolist()),
        diskless=not ram_start or bool(sizes[:ram_start].sum() <= plan.pool_bytes - plan.largest_workspace),
    )
