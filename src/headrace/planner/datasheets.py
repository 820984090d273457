"""Cards and links that one need not own. docs/planner.md says where each figure is from."""

from typing import NamedTuple

from headrace.errors import HeadraceError
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.planner.machine import Machine
from headrace.sizes import parse_rate

SIXTEEN_LANES = {"pcie3": 12e9, "pcie4": 25e9, "pcie5": 43e9}  # what a copy reaches, not the wire's rate
LINKS = SIXTEEN_LANES | {"thunderbolt": 6e9}
LINKS |= {
    f"{name}x{lanes}": rate * lanes / 16 for name, rate in SIXTEEN_LANES.items() for lanes in (4, 8, 16)
}
USUAL_DRIVE = 3.5e9


class Sheet(NamedTuple):
    gibibytes: int
    processors: int
    megahertz: int
    gigabytes: int  # a second, of its memory
    link: str
    hopper: bool = False


SHEETS = {
    "rtx-3060": Sheet(12, 28, 1777, 360, "pcie4"),
    "rtx-3090": Sheet(24, 82, 1695, 936, "pcie4"),
    "rtx-4060": Sheet(8, 24, 2460, 272, "pcie4x8"),
    "rtx-4060-ti": Sheet(8, 34, 2535, 288, "pcie4x8"),
    "rtx-4060-ti-16gb": Sheet(16, 34, 2535, 288, "pcie4x8"),
    "rtx-4070": Sheet(12, 46, 2475, 504, "pcie4"),
    "rtx-4090": Sheet(24, 128, 2520, 1008, "pcie4"),
    "rtx-5090": Sheet(32, 170, 2407, 1792, "pcie5"),
    "h100": Sheet(80, 132, 1830, 3350, "pcie5", hopper=True),
    "h200": Sheet(141, 132, 1830, 4800, "pcie5", hopper=True),
}

# What our kernels reach on Hopper cards, fitted to whole runs: shares of the memory's rate,
BY_BYTE = {"memory": 0.85, "combine": 0.6, "expand": 0.29}
# and amounts for each processor's clock tick.
BY_TICK = {"decode": 12, "sort": 0.6, "delta_rule": 25, "scan": 21}
ON_HOPPER = {"dense": 2320, "grouped": 2150, "attend": 1650, "prefix": 2570, "integer": 2000}
# A guess: three quarters of the 512 operations that a GeForce can do, and half of its 2,048 in int8.
ON_GEFORCE = {"dense": 384, "grouped": 384, "attend": 384, "prefix": 384, "integer": 1024}
ON_THE_HOST = {"launches": 4e4, "lookup": 2e9, "lane": 40e9, "lane_further": 150e9}


def sheet_of(name: str) -> Sheet:
    key = "-".join(name.lower().replace("_", " ").split())
    if sheet := SHEETS.get(key) or SHEETS.get(f"rtx-{key.removeprefix('rtx')}"):
        return sheet
    raise HeadraceError(f"--gpu {name!r} has no data sheet here; choose from {', '.join(SHEETS)}")


def link_rate(name: str) -> float:
    try:
        return LINKS.get(name.strip().lower()) or parse_rate(name)
    except HeadraceError:
        raise HeadraceError(
            f"--link {name!r} is neither a rate like 6GB/s nor one of {', '.join(LINKS)}"
        ) from None


def estimated(name: str, sheet: Sheet) -> Machine:
    ticks, by_tick = (
        sheet.processors * sheet.megahertz * 1e6,
        BY_TICK | (ON_HOPPER if sheet.hopper else ON_GEFORCE),
    )
    rates = {kind: amount * ticks for kind, amount in by_tick.items()}
    rates |= {kind: share * sheet.gigabytes * 1e9 for kind, share in BY_BYTE.items()}
    rates |= ON_THE_HOST | {"link": LINKS[sheet.link]}
    return Machine(name, GpuSpec(sheet.processors, sheet.hopper), not sheet.hopper, rates)
