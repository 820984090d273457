"""Measures a machine's rates for the cost model, and stores them as a profile."""

import logging
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from headrace.calibration.rates import cpu_rates_of, run_isolated, time_calls
from headrace.calibration.trials import CPU_SCALE, GPU_SCALE, Scale, Trials
from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, atomic_file
from headrace.kernels.backend import Backend, open_backend
from headrace.planner.datasheets import Datasheet, estimate_machine
from headrace.planner.kernel_costs import KernelCost
from headrace.planner.machine import DECODE_KINDS, HOST_KINDS, Machine
from headrace.platforms.cuda import KILOHERTZ, MEMORY_BITS, MEMORY_KILOHERTZ, Driver
from headrace.platforms.system import cache_folder
from headrace.sizes import GIB, MIB
from headrace.version import VERSION

log = logging.getLogger(__name__)

# The share of a GPU kernel's rate in a short trial that it keeps in a whole pass. Fitted to real runs.
SUSTAINED = 0.87
PROFILE = FileKind("a profile", lambda path: True)  # Headrace owns the name, and replaces a damaged file


class Profile(BaseModel):
    format: Literal[1]
    headrace: str  # the version that measured it, for the record
    machine: Machine


def this_machine(device: torch.device, *, afresh: bool = False) -> Machine:
    """Load the device's profile, or measure and store it. That takes 2 GiB of a GPU: call it early."""
    path = profile_path(device)
    if not afresh and (machine := _stored(path)):
        return machine
    if device.type == "cuda":
        log.info("Timing this GPU's kernels. It is done once, and compiling them may take a minute")
    machine = run_isolated(_probe, device)
    profile = Profile(format=1, headrace=VERSION, machine=machine)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, kind=PROFILE) as temporary:
            temporary.write_text(profile.model_dump_json(indent=2, by_alias=True))
    except (OSError, HeadraceError) as error:
        log.warning("this machine's profile was not saved: %s", error)
    return machine


def has_profile(device: torch.device) -> bool:
    return _stored(profile_path(device)) is not None


def quick_estimate(device: torch.device) -> Machine:
    """Estimate a GPU that has no profile: time PCIe, and derive the rest from its attributes."""
    gpu, attribute = torch.cuda.get_device_properties(device), partial(Driver().attribute, device)
    gigabytes = 2 * attribute(MEMORY_KILOHERTZ) * attribute(MEMORY_BITS) // 8 // 10**6
    sizes = gpu.total_memory // GIB, gpu.multi_processor_count, attribute(KILOHERTZ) // 1000, gigabytes
    pinned = torch.empty(32 * MIB, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(pinned, device=device)
    pcie = pinned.nbytes / _seconds(lambda: target.copy_(pinned, non_blocking=True), device, 0.03)
    return estimate_machine(gpu.name, Datasheet(*sizes, hopper=gpu.major == 9)).with_rates(link=pcie)


def profile_path(device: torch.device) -> Path:
    if device.type == "cpu":
        return cache_folder() / "profiles" / f"cpu-{torch.get_num_threads()}-threads.json"
    return cache_folder() / "profiles" / f"GPU-{torch.cuda.get_device_properties(device).uuid}.json"


def measure(backend: Backend, scale: Scale, name: str) -> Machine:
    """Time each trial, and bisect for the rate at which its `KernelCost` equals that time."""
    device, trials = backend.device, Trials(backend, scale)
    machine = Machine(name, getattr(backend.kernels, "gpu", None), backend.int8_gemm, rates := {})

    def timed(work: Callable[[], object]) -> float:
        return _seconds(work, device, scale.seconds)

    pinned = torch.ones(16 * scale.tokens * scale.width, dtype=torch.uint8, pin_memory=device.type == "cuda")
    table, target = pinned.view(-1, scale.width).numpy(), torch.empty_like(pinned, device=device)
    draw, rows = np.random.default_rng(0).integers, target.view(table.shape)[: scale.tokens]

    def look_up() -> None:
        rows.copy_(torch.from_numpy(table[draw(len(table), size=len(rows))]))

    rates["link"] = pinned.nbytes / timed(lambda: target.copy_(pinned, non_blocking=True))
    rates["lookup"] = rows.nbytes / timed(look_up)
    rates["launches"] = 1 / timed(trials.idle_launch())
    if machine.gpu:
        rates |= cpu_rates_of(None)
    for trial in trials:
        seconds, low, high = timed(_captured(trial.run, device) if trial.in_graph else trial.run), 1.0, 1e17
        while high > 1.001 * low:
            rates[trial.rate] = middle = math.sqrt(low * high)
            trial.cost(cost := KernelCost(machine, backend))
            low, high = (middle, high) if cost.seconds > seconds else (low, middle)
    return machine


def sustained(machine: Machine) -> Machine:
    """A decode step draws too little power to slow a GPU."""
    slowed = (name for name in machine.rates if name.partition(" ")[0] not in HOST_KINDS | DECODE_KINDS)
    return machine.with_rates(**{name: SUSTAINED * machine.rates[name] for name in slowed})


def _probe(device: torch.device) -> Machine:
    try:
        backend = open_backend(str(device), "auto")
        if device.type == "cpu":
            with torch.random.fork_rng([]):
                return measure(backend, CPU_SCALE, "CPU")
        return sustained(measure(backend, GPU_SCALE, torch.cuda.get_device_name(device)))
    except torch.OutOfMemoryError:
        raise HeadraceError(f"timing {device} needs 2GiB of its memory; stop what else is using it") from None


def _seconds(work: Callable[[], object], device: torch.device, duration: float) -> float:
    """Seconds per call, in the fastest of three streams that together last about `duration`."""
    time_calls(work, device)  # compiles
    once = time_calls(work, device)
    return once if once > duration else time_calls(work, device, math.ceil(duration / 3 / once), 3)


def _captured(work: Callable[[], object], device: torch.device) -> Callable[[], object]:
    if device.type != "cuda":
        return work
    time_calls(work, device)  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        work()
    return graph.replay


def _stored(path: Path) -> Machine | None:
    """Read a profile. None if it is missing, damaged or of another format."""
    try:
        profile = Profile.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, ValidationError):
        return None
    return profile.machine if profile.machine.is_complete() else None
