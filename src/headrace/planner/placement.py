"""Which experts stay on the GPU, which in RAM, and which on disk.

All experts are put in one order. The GPU takes its share from the front, and RAM from the back:

    | GPU ->                  disk                  <- RAM |

So RAM duplicates nothing on the GPU until nothing is left on disk. Each tier has a similar share of every
layer, which lets the disk, PCIe and the GPU work at once. If the two ends meet, the GPU never evicts an
expert that RAM lacks, and the disk is not needed again. Otherwise this is only how they begin: RAM is then
a cache, and the sizes stay while the experts change places.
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
    ram_bytes: int  # some may be on the GPU too
    disk_bytes: int  # in neither: what a long prefill reads from disk
    on_gpu: tuple[int, ...]  # how many of each layer's experts
    first_in_ram: tuple[int, ...]  # RAM holds each layer's experts from this one to the last
    diskless: bool  # the GPU can keep all the experts before those, during any pass


@lru_cache(maxsize=4)
def placement_order(moe_specs: tuple[MoESpec, ...]) -> tuple[int, ...]:
    """Return the layer of each expert in the order: every layer's first, then every layer's second...

    The golden ratio spreads an incomplete round over the depth of the model.
    """
    layers = sorted(range(len(moe_specs)), key=lambda layer: layer * GOLDEN_RATIO % 1)
    ranks = range(max(spec.count for spec in moe_specs))
    return tuple(layer for rank in ranks for layer in layers if rank < moe_specs[layer].count)


def ram_for_experts(model: Model, plan: MemoryPlan, ram: int, *, on_gpu: bool) -> int:
    """What is left of `ram` after the embeddings, all else that is offloaded and, on a CPU, the arena."""
    arena = 0 if on_gpu else plan.arena_bytes - plan.state_bytes
    return max(0, ram - arena - ram_beside_experts(model, plan))


def ram_beside_experts(model: Model, plan: MemoryPlan) -> int:
    embeddings = sum(table.tensor.nbytes for table in model.embeddings)
    return embeddings + plan.footprint.offloaded_bytes + plan.activation_offload_bytes


def place_experts(plan: MemoryPlan, room: int, tokens: int | None = None) -> Placement:
    """Place the experts for a pass of `tokens` (default: the longest), with `room` bytes of RAM."""
    moe_specs, tokens = plan.footprint.moe_specs, min(tokens or plan.longest_pass, plan.longest_pass)
    layers = np.array(placement_order(moe_specs))
    sizes = np.array([spec.expert_bytes for spec in moe_specs])[layers]
    borrowed = plan.workspace_for(tokens).nbytes if tokens > SHORT_PASS else 0
    gpu_end = np.count_nonzero(sizes.cumsum() <= plan.pool_bytes - borrowed)
    ram_start = np.count_nonzero(sizes[::-1].cumsum() > (room if plan.offloads else 0))
    return Placement(
        gpu_bytes=int(sizes[:gpu_end].sum()),
        ram_bytes=int(sizes[ram_start:].sum()),
        disk_bytes=int(sizes[gpu_end:ram_start].sum()),
        on_gpu=tuple(np.bincount(layers[:gpu_end], minlength=len(moe_specs)).tolist()),
        first_in_ram=tuple(np.bincount(layers[:ram_start], minlength=len(moe_specs)).tolist()),
        diskless=not ram_start or bool(sizes[:ram_start].sum() <= plan.kept_bytes),
    )
