"""A machine's rates, as the cost model uses them."""

import math
from dataclasses import dataclass, replace
from statistics import harmonic_mean
from typing import Annotated

from pydantic import Field

from headrace.kernels.gpu.tiles import GpuSpec
from headrace.planner.cpu_costs import CpuRates

KINDS = {"link", "lookup", "launches", "memory", "combine", "sort", "dense", "grouped", "integer"}
KINDS |= {"expand", "decode", "attend", "delta_rule", "scan"}
GPU_KINDS = {"prefix", "lane", "lane_further"}
HOST_KINDS = {"link", "disk", "lookup", "launches", "lane", "lane_further", "staging"}
DECODE_KINDS = {"gemv", "gemvs", "graph"}
FETCH_RATE = 42e9  # the fastest that a kernel reads from RAM, however fast PCIe is


@dataclass(frozen=True)
class Machine:
    """A machine's rates. Profiles store these fields and these keys of `rates`, each so much per second:

    link, disk, memory, combine   bytes; link is PCIe
    lookup                        bytes of embeddings, gathered by the host and copied
    lane, lane_further            bytes of CPU experts, for the first token and for each further one
    staging                       bytes that CPU threads copy into pinned memory
    launches                      kernel launches
    graph, gemvs                  kernels in a CUDA graph: on one token, and GEMVs before their first byte
    gemv TYPE                     bytes of weights in a GEMV
    dense, grouped, integer       FLOPs of dense, grouped and int8 GEMM on dequantized weights
    expand TYPE, decode TYPE      weights dequantized: into a buffer, and inside a GEMM
    attend SIZE, prefix SIZE      FLOPs of attention with heads of that size: Triton's, and PyTorch's
    delta_rule, scan              state values, each updated by one token
    sort                          (token, expert) pairs, each scanned by one expert
    """

    name: str
    gpu: Annotated[GpuSpec | None, Field(alias="card")]  # a CPU has none
    integers: bool  # whether `--products auto` chooses int8
    rates: dict[str, float]

    def rate(self, name: str, variant: object = "") -> float:
        """Look up a rate. A type or size that has none gets the harmonic mean of those that do."""
        if rate := self.rates.get(f"{name} {variant}".strip()):
            return rate
        alike = [rate for key, rate in self.rates.items() if key.partition(" ")[0] == name]
        return harmonic_mean(alike) if alike else self._estimate(name)

    def has_rate(self, name: str) -> bool:
        return any(key.partition(" ")[0] == name for key in self.rates)

    def _estimate(self, name: str) -> float:
        """A rate that an older profile lacks, or that a CPU's is not timed for."""
        return {"gemv": 0.8 * self.rates["memory"], "gemvs": 3e5, "graph": 5e5, "staging": 28e9}[name]

    @property
    def cpu_rates(self) -> CpuRates | None:
        if "lane" not in self.rates:
            return None
        return CpuRates(min(FETCH_RATE, self.rate("link")), self.rate("lane"), self.rate("lane_further"))

    def with_cpu_rates(self, rates: CpuRates | None) -> "Machine":
        if rates:
            return self.with_rates(lane=rates.first, lane_further=rates.further)
        return replace(self, rates={name: rate for name, rate in self.rates.items() if name != "lane"})

    def is_complete(self) -> bool:
        """Whether it has every rate that the cost model needs, except the disk's."""
        found = {name.partition(" ")[0] for name in self.rates}
        usable = all(0 < rate < math.inf for rate in self.rates.values())
        gpu_complete = not self.gpu or (found >= GPU_KINDS and self.gpu.processors > 0)
        return usable and found >= KINDS and gpu_complete

    def limited(self, link_limit: int | None) -> "Machine":
        return self.with_rates(link=min(self.rate("link"), link_limit or math.inf))

    def with_rates(self, **rates: float | None) -> "Machine":
        """Replace the given rates. None leaves one as it is."""
        return replace(self, rates=self.rates | {name: rate for name, rate in rates.items() if rate})
