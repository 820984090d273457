"""How many experts a decode step can prefetch for a layer without being delayed."""

from headrace.planner.footprint import Footprint

SMALL_KERNEL_SECONDS = 70e-6  # of a layer, whatever the memory's rate
GEMV_EFFICIENCY = 0.6  # of the memory's rate
PRECISION = 0.7  # the share of prefetched experts that a trained model then uses


def prefetch_counts(footprint: Footprint, memory_rate: float, pcie_rate: float) -> list[int]:
    """For each layer, those that PCIe moves while the GPU computes one. Rates are in bytes a second.

    An expert that would arrive a little late is taken too: if it is used, the rest of its time is saved.
    """
    specs, counts = footprint.moe_specs, []
    for spec in specs:
        nbytes = footprint.weights / len(specs) + spec.top_k * spec.expert_bytes
        idle = SMALL_KERNEL_SECONDS + nbytes / (GEMV_EFFICIENCY * memory_rate)
        count = int(idle * pcie_rate / spec.expert_bytes + PRECISION)
        counts.append(0 if spec.dense else min(count, spec.top_k))
    return counts
