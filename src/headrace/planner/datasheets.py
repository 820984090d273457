"""GPUs and links by name or description, and estimates of their rates. docs/planner.md has the sources."""

import difflib
import re
from typing import Any, NamedTuple

from headrace.errors import HeadraceError
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.planner.machine import Machine
from headrace.sizes import GIB, parse_rate, parse_size

PCIE_X16 = {"pcie3": 12e9, "pcie4": 25e9, "pcie5": 43e9}  # what a copy reaches, not the wire's rate
PCIE_RATES = PCIE_X16 | {"thunderbolt": 6e9}
PCIE_RATES |= {f"{name}x{n}": rate * n / 16 for name, rate in PCIE_X16.items() for n in (4, 8, 16)}
DEFAULT_DISK_RATE = 3.5e9


class Datasheet(NamedTuple):
    gibibytes: float
    processors: int
    megahertz: int
    gigabytes: float  # memory bandwidth, per second
    pcie: str = "pcie4"
    hopper: bool = False


# A card that comes with two sizes of memory has the commoner under its plain name.
DATASHEETS = {
    "rtx-3050": Datasheet(8, 20, 1777, 224, "pcie4x8"),
    "rtx-3050-6gb": Datasheet(6, 18, 1470, 168, "pcie4x8"),
    "rtx-3060": Datasheet(12, 28, 1777, 360),
    "rtx-3060-8gb": Datasheet(8, 28, 1777, 240),
    "rtx-3060-ti": Datasheet(8, 38, 1665, 448),
    "rtx-3070": Datasheet(8, 46, 1725, 448),
    "rtx-3070-ti": Datasheet(8, 48, 1770, 608),
    "rtx-3080": Datasheet(10, 68, 1710, 760),
    "rtx-3080-12gb": Datasheet(12, 70, 1710, 912),
    "rtx-3080-ti": Datasheet(12, 80, 1665, 912),
    "rtx-3090": Datasheet(24, 82, 1695, 936),
    "rtx-3090-ti": Datasheet(24, 84, 1860, 1008),
    "rtx-4060": Datasheet(8, 24, 2460, 272, "pcie4x8"),
    "rtx-4060-ti": Datasheet(8, 34, 2535, 288, "pcie4x8"),
    "rtx-4060-ti-16gb": Datasheet(16, 34, 2535, 288, "pcie4x8"),
    "rtx-4070": Datasheet(12, 46, 2475, 504),
    "rtx-4070-super": Datasheet(12, 56, 2475, 504),
    "rtx-4070-ti": Datasheet(12, 60, 2610, 504),
    "rtx-4070-ti-super": Datasheet(16, 66, 2610, 672),
    "rtx-4080": Datasheet(16, 76, 2505, 717),
    "rtx-4080-super": Datasheet(16, 80, 2550, 736),
    "rtx-4090": Datasheet(24, 128, 2520, 1008),
    "rtx-4090-d": Datasheet(24, 114, 2520, 1008),
    "rtx-5050": Datasheet(8, 20, 2572, 320, "pcie5x8"),
    "rtx-5060": Datasheet(8, 30, 2497, 448, "pcie5x8"),
    "rtx-5060-ti": Datasheet(8, 36, 2572, 448, "pcie5x8"),
    "rtx-5060-ti-16gb": Datasheet(16, 36, 2572, 448, "pcie5x8"),
    "rtx-5070": Datasheet(12, 48, 2512, 672, "pcie5"),
    "rtx-5070-ti": Datasheet(16, 70, 2452, 896, "pcie5"),
    "rtx-5080": Datasheet(16, 84, 2617, 960, "pcie5"),
    "rtx-5090": Datasheet(32, 170, 2407, 1792, "pcie5"),
    "rtx-5090-d": Datasheet(32, 170, 2407, 1792, "pcie5"),
    "rtx-5090-d-v2": Datasheet(24, 170, 2407, 1344, "pcie5"),
    "rtx-3050-laptop": Datasheet(4, 16, 1343, 192, "pcie4x8"),
    "rtx-3050-laptop-6gb": Datasheet(6, 20, 1492, 168, "pcie4x8"),
    "rtx-3050-a-laptop": Datasheet(4, 14, 1343, 192, "pcie4x8"),
    "rtx-3050-ti-laptop": Datasheet(4, 20, 1035, 192, "pcie4x8"),
    "rtx-3060-laptop": Datasheet(6, 30, 1425, 336),
    "rtx-3070-laptop": Datasheet(8, 40, 1560, 448),
    "rtx-3070-ti-laptop": Datasheet(8, 46, 1410, 448),
    "rtx-3080-laptop": Datasheet(8, 48, 1545, 448),
    "rtx-3080-laptop-16gb": Datasheet(16, 48, 1545, 448),
    "rtx-3080-ti-laptop": Datasheet(16, 58, 1260, 512),
    "rtx-4050-laptop": Datasheet(6, 20, 1755, 192, "pcie4x8"),
    "rtx-4060-laptop": Datasheet(8, 24, 1890, 256, "pcie4x8"),
    "rtx-4070-laptop": Datasheet(8, 36, 1695, 256, "pcie4x8"),
    "rtx-4080-laptop": Datasheet(12, 58, 1665, 432),
    "rtx-4090-laptop": Datasheet(16, 76, 1695, 576),
    "rtx-5050-laptop": Datasheet(8, 20, 1500, 384, "pcie5x8"),
    "rtx-5060-laptop": Datasheet(8, 26, 1455, 384, "pcie5x8"),
    "rtx-5070-laptop": Datasheet(8, 36, 1425, 384, "pcie5x8"),
    "rtx-5070-ti-laptop": Datasheet(12, 46, 1447, 672, "pcie5"),
    "rtx-5080-laptop": Datasheet(16, 60, 1500, 896, "pcie5"),
    "rtx-5090-laptop": Datasheet(24, 82, 1515, 896, "pcie5"),
    "h100": Datasheet(80, 132, 1830, 3350, "pcie5", hopper=True),
    "h200": Datasheet(141, 132, 1830, 4800, "pcie5", hopper=True),
}
EXAMPLE = "vram=16GiB,sms=48,mhz=1560,bandwidth=448GB/s"

# What the kernels reach on Hopper, fitted to whole runs: as shares of the memory bandwidth,
BANDWIDTH_SHARES = {"memory": 0.85, "combine": 0.6, "expand": 0.29, "gemv": 0.8}
# and as amounts per SM and clock cycle. GEMV has the lower of its two rates.
PER_CYCLE = {"decode": 12, "sort": 0.6, "delta_rule": 25, "scan": 21, "gemv": 10}
ON_HOPPER = {"dense": 2320, "grouped": 2150, "attend": 1650, "prefix": 2570, "integer": 2000}
# An estimate: three quarters of a GeForce's 512 operations, and half of its 2,048 in int8.
ON_GEFORCE = {"dense": 384, "grouped": 384, "attend": 384, "prefix": 384, "integer": 1024}
HOST_RATES = {"launches": 4e4, "lookup": 2e9, "lane": 40e9, "lane_further": 150e9}


def parse_gpu(text: str) -> Datasheet:
    """Read a GPU's name, a description like `EXAMPLE`, or a name and then what differs from it."""
    first, *settings = (part.strip() for part in text.split(","))
    known = {} if "=" in first else _named(first)._asdict()
    try:
        fields: dict[str, Any] = known | dict(map(_setting, settings if known else [first, *settings]))
    except HeadraceError as error:
        raise HeadraceError(f"--gpu {error}") from None
    if not fields.keys() >= set(Datasheet._fields[:4]):
        raise HeadraceError(f"--gpu {text!r} is not a whole description; write it like {EXAMPLE}")
    return Datasheet(**fields)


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
    for kind, share in BANDWIDTH_SHARES.items():
        rates[kind] = min(rate := share * sheet.gigabytes * 1e9, rates.get(kind, rate))
    rates |= HOST_RATES | {"link": PCIE_RATES[sheet.pcie]}
    return Machine(name, GpuSpec(sheet.processors, sheet.hopper), not sheet.hopper, rates)


def _named(name: str) -> Datasheet:
    """It may be written as the driver or a shop does: `NVIDIA GeForce RTX 4060 Laptop GPU`, `3060 12GB`."""

    def squeezed(text: str) -> str:
        return re.sub(r"nvidia|geforce|rtx|gpu|[\s_-]", "", text.lower()).replace("mobile", "laptop")

    keys = {squeezed(f"{key}{sheet.gibibytes}gb"): key for key, sheet in DATASHEETS.items()}
    keys |= (plain := {squeezed(key): key for key in DATASHEETS})
    if key := keys.get(squeezed(name)):
        return DATASHEETS[key]
    close = [plain[each] for each in difflib.get_close_matches(squeezed(name), plain)]
    raise HeadraceError(
        f"--gpu {name!r} has no data sheet here; choose from {', '.join(close or DATASHEETS)}, "
        f"or describe it like {EXAMPLE}"
    )


def _setting(text: str) -> tuple[str, float]:
    key, _, value = (part.strip() for part in text.lower().partition("="))
    if key == "vram":
        return "gibibytes", parse_size(value) / GIB
    if key == "bandwidth":
        return "gigabytes", parse_rate(value) / 1e9
    if key in ("sms", "mhz") and re.fullmatch(r"[1-9][0-9]{0,4}", value):
        return {"sms": "processors", "mhz": "megahertz"}[key], int(value)
    raise HeadraceError(f"{text!r} is not part of a description like {EXAMPLE}")
