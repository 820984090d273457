"""Measuring a machine's rates, and keeping them as a profile."""

import logging
import math
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ValidationError

from headrace.calibration.rates import cpu_expert_rates
from headrace.calibration.trials import CARD_SCALE, CPU_SCALE, Scale, Trials
from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, atomic_file
from headrace.kernels.backend import Backend, open_backend
from headrace.planner.kernel_costs import KernelCost
from headrace.planner.machine import OF_THE_HOST, Datasheet, Machine, estimate_machine
from headrace.platforms.cpu import WORKER_SHARE, usable_cores
from headrace.platforms.cuda import KILOHERTZ, MEMORY_BITS, MEMORY_KILOHERTZ, Driver
from headrace.platforms.system import cache_folder
from headrace.sizes import GIB, MIB
from headrace.version import VERSION

log = logging.getLogger(__name__)

# Of the rate that a card's kernel reaches in a short trial of its own, what it keeps in a whole pass. Fitted.
SUSTAINED = 0.87
PROFILE = FileKind(
    "a profile", lambda path: True
)  # the name is Headrace's own, and a damaged one is replaced


class Profile(BaseModel):
    format: Literal[1]
    headrace: str  # the version that measured it, for the record. New rates would take a new format
    machine: Machine


def this_machine(device: torch.device, *, afresh: bool = False) -> Machine:
    """From its profile, or else by a probe. That takes 2 GiB of a card, so ask before loading."""
    path = profile_path(device)
    if not afresh and (machine := _stored(path)):
        return machine
    if device.type == "cpu":
        machine = _probe(device)
    else:
        log.info("Timing this card's kernels. It is done once, and compiling them may take a minute")
        # In another process, so that their code stays out of this one's `--vram`.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
            machine = other.submit(_probe, device).result()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_file(path, kind=PROFILE) as draft:
            draft.write_text(
                Profile(format=1, headrace=VERSION, machine=machine).model_dump_json(indent=2, by_alias=True)
            )
    except (OSError, HeadraceError) as error:
        log.warning("this machine's profile was not saved: %s", error)
    return machine


def has_profile(device: torch.device) -> bool:
    return _stored(profile_path(device)) is not None


def quick_estimate(device: torch.device) -> Machine:
    """A card with no profile, in a moment: its link is timed, and the rest follows from its attributes."""
    card, says = torch.cuda.get_device_properties(device), partial(Driver().attribute, device)
    gigabytes = 2 * says(MEMORY_KILOHERTZ) * says(MEMORY_BITS) // 8 // 10**6
    sizes = card.total_memory // GIB, card.multi_processor_count, says(KILOHERTZ) // 1000, gigabytes
    pinned = torch.empty(32 * MIB, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(pinned, device=device)
    link = pinned.nbytes / _seconds(lambda: target.copy_(pinned, non_blocking=True), device, 0.03)
    return estimate_machine(card.name, Datasheet(*sizes, "pcie4", hopper=card.major == 9)).with_rates(
        link=link
    )


def profile_path(device: torch.device) -> Path:
    if device.type == "cpu":
        return cache_folder() / "profiles" / f"cpu-{torch.get_num_threads()}-threads.json"
    return cache_folder() / "profiles" / f"GPU-{torch.cuda.get_device_properties(device).uuid}.json"


def measure(backend: Backend, scale: Scale, name: str) -> Machine:
    """Each trial gives the rate at which its tally is the time that it took."""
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
        rates["lane"], rates["lane_further"] = cpu_expert_rates(usable_cores(WORKER_SHARE))
    for trial in trials:
        seconds, low, high = timed(trial.run), 1.0, 1e17
        while high > 1.001 * low:
            rates[trial.rate] = middle = math.sqrt(low * high)
            trial.tally(tally := KernelCost(machine, backend))
            low, high = (middle, high) if tally.seconds > seconds else (low, middle)
    return machine


def sustained(machine: Machine) -> Machine:
    return machine.with_rates(
        **{name: SUSTAINED * rate for name, rate in machine.rates.items() if name not in OF_THE_HOST}
    )


def _probe(device: torch.device) -> Machine:
    try:
        backend = open_backend(str(device), "auto")
        if device.type == "cpu":
            with torch.random.fork_rng([]):
                return measure(backend, CPU_SCALE, "CPU")
        return sustained(measure(backend, CARD_SCALE, torch.cuda.get_device_name(device)))
    except torch.OutOfMemoryError:
        raise HeadraceError(f"timing {device} needs 2GiB of its memory; stop what else is using it") from None


def _seconds(work: Callable[[], object], device: torch.device, span: float) -> float:
    """Of one run in a stream of them: the best of three streams that last about `span` together."""

    def each(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return (time.perf_counter() - start) / runs

    each(1)  # which compiles
    once = each(1)
    return once if once > span else min(each(math.ceil(span / 3 / once)) for _ in range(3))


def _stored(path: Path) -> Machine | None:
    """A profile that is missing, damaged or of another format is as good as none."""
    try:
        profile = Profile.model_validate_json(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, ValidationError):
        return None
    return profile.machine if profile.machine.is_whole() else None
