"""A machine's rates, as the cost model uses them, and estimates of them from GPU datasheets.

docs/planner.md gives the source of each figure.
"""

import math
from dataclasses import dataclass, replace
from statistics import harmonic_mean
from typing import Annotated, NamedTuple

from pydantic import Field

from headrace.errors import HeadraceError
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.planner.cpu_costs import CpuRates
from headrace.sizes import parse_rate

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

    def _estimate(self, name: str) -> float:
        """A rate that a profile may lack."""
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


PCIE_X16 = {"pcie3": 12e9, "pcie4": 25e9, "pcie5": 43e9}  # what a copy reaches, not the wire's rate
PCIE_RATES = PCIE_X16 | {"thunderbolt": 6e9}
PCIE_RATES |= {f"{name}x{n}": rate * n / 16 for name, rate in PCIE_X16.items() for n in (4, 8, 16)}
DEFAULT_DISK_RATE = 3.5e9


class Datasheet(NamedTuple):
    gibibytes: int
    processors: int
    megahertz: int
    gigabytes: int  # memory bandwidth, per second
    pcie: str
    hopper: bool = False


DATASHEETS = {
    "rtx-3060": Datasheet(12, 28, 1777, 360, "pcie4"),
    "rtx-3090": Datasheet(24, 82, 1695, 936, "pcie4"),
    "rtx-4060": Datasheet(8, 24, 2460, 272, "pcie4x8"),
    "rtx-4060-ti": Datasheet(8, 34, 2535, 288, "pcie4x8"),
    "rtx-4060-ti-16gb": Datasheet(16, 34, 2535, 288, "pcie4x8"),
    "rtx-4070": Datasheet(12, 46, 2475, 504, "pcie4"),
    "rtx-4090": Datasheet(24, 128, 2520, 1008, "pcie4"),
    "rtx-5090": Datasheet(32, 170, 2407, 1792, "pcie5"),
    "h100": Datasheet(80, 132, 1830, 3350, "pcie5", hopper=True),
    "h200": Datasheet(141, 132, 1830, 4800, "pcie5", hopper=True),
}

# What the kernels reach on Hopper, fitted to whole runs: as shares of the memory bandwidth,
BANDWIDTH_SHARES = {"memory": 0.85, "combine": 0.6, "expand": 0.29}
# and as amounts per SM and clock cycle.
PER_CYCLE = {"decode": 12, "sort": 0.6, "delta_rule": 25, "scan": 21}
ON_HOPPER = {"dense": 2320, "grouped": 2150, "attend": 1650, "prefix": 2570, "integer": 2000}
# An estimate: three quarters of a GeForce's 512 operations, and half of its 2,048 in int8.
ON_GEFORCE = {"dense": 384, "grouped": 384, "attend": 384, "prefix": 384, "integer": 1024}
HOST_RATES = {"launches": 4e4, "lookup": 2e9, "lane": 40e9, "lane_further": 150e9}


def find_datasheet(name: str) -> Datasheet:
    key = "-".join(name.lower().replace("_", " ").split())
    if sheet := DATASHEETS.get(key) or DATASHEETS.get(f"rtx-{key.removeprefix('rtx')}"):
        return sheet
    raise HeadraceError(f"--gpu {name!r} has no data sheet here; choose from {', '.join(DATASHEETS)}")


def parse_pcie_rate(name: str) -> float:
    try:
        return PCIE_RATES.get(name.strip().lower()) or parse_rate(name)
    except HeadraceError:
        raise HeadraceError(
            f"--link {name!r} is neither a rate like 6GB/s nor one of {', '.join(PCIE_RATES)}"
        ) from None


def estimate_machine(name: str, sheet: Datasheet) -> Machine:
    cycles = sheet.processors * sheet.megahertz * 1e6
    per_cycle = PER_CYCLE | (ON_HOPPER if sheet.hopper else ON_GEFORCE)
    rates = {kind: amount * cycles for kind, amount in per_cycle.items()}
    rates |= {kind: share * sheet.gigabytes * 1e9 for kind, share in BANDWIDTH_SHARES.items()}
    rates |= HOST_RATES | {"link": PCIE_RATES[sheet.pcie]}
    return Machine(name, GpuSpec(sheet.processors, sheet.hopper), not sheet.hopper, rates)
