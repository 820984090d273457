"""What `headrace plan` reports, for this machine or for one that the user describes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from headrace.calibration.probe import has_profile, quick_estimate, this_machine
from headrace.calibration.rates import cpu_rates_of, measure_disk_rate
from headrace.config import ModelConfig, OffloadConfig
from headrace.errors import HeadraceError
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import find_device, open_backend
from headrace.models.registry import build
from headrace.offload.budgets import (
    GROWTH_BYTES,
    LEAST_CACHE_BYTES,
    budgets,
    estimated_budgets,
    host_memory,
    ram_budget,
)
from headrace.offload.cpu_experts import cpu_expert_bytes
from headrace.offload.host_experts import ASKED_TO_COPY, Pinning, try_pinning
from headrace.offload.pinning import RESERVE_BYTES, over_limit
from headrace.offload.staging import BUFFERS, LARGE_READ
from headrace.planner.datasheets import DEFAULT_DISK_RATE, estimate_machine, parse_gpu, parse_pcie_rate
from headrace.planner.fit import fit
from headrace.planner.kernel_costs import LayerCosts
from headrace.planner.machine import Machine
from headrace.planner.scenario import Scenario
from headrace.sizes import GIB, format_size

FORMAT = 1
DEFAULT_LENGTHS = (512, 2048, 8192, 32768)


@dataclass(frozen=True)
class Hardware:
    """The machine to plan for. `gpu`, `link` and `disk` each replace a part of this one."""

    device: str
    products: str
    offload: OffloadConfig
    afresh: bool  # probe again
    gpu: str | None
    link: str | None
    disk: int | None

    @property
    def unprobed(self) -> bool:
        """Whether this GPU has no stored profile. Probing takes too long to do unasked."""
        if self.gpu or self.afresh:
            return False
        return (device := find_device(self.device)).type == "cuda" and not has_profile(device)

    @cached_property
    def machine(self) -> Machine:
        """Its drives are taken to be usual ones, until a plan needs them timed."""
        offload, pcie = self.offload, parse_pcie_rate(self.link) if self.link else None
        if self.gpu:
            machine = estimate_machine(self.gpu, parse_gpu(self.gpu))
        else:
            device = find_device(self.device)
            machine = quick_estimate(device) if self.unprobed else this_machine(device, afresh=self.afresh)
            if machine.gpu and (offload.threads or self.unprobed):
                machine = machine.with_rates(**cpu_rates_of(offload.threads))
        disk = min(self.disk or DEFAULT_DISK_RATE, offload.disk_limit or math.inf) * (
            1 + len(offload.mirrors)
        )
        machine = machine.with_rates(link=pcie, disk=disk).limited(offload.link_limit)
        return machine.with_cpu_rates(None) if offload.cpu_share == 0 else machine


def plan_report(
    file: GgufFile,
    config: ModelConfig,
    hardware: Hardware,
    lengths: Sequence[int],
    depth: int,
    micro_batch: int,
) -> dict[str, Any]:
    """Returns what `plan --json` prints."""
    scenario, lengths = scenario_for(file, config, hardware, lengths, depth)
    needs_disk, offload = scenario.placement.disk_bytes > 0, hardware.offload
    if measured := needs_disk and not hardware.disk and file.has_weights:
        disk = measure_disk_rate(file, offload.mirrors, offload.disk_limit, seconds=0.2)
        scenario = replace(scenario, machine=scenario.machine.with_rates(disk=disk))
    machine, pinning = scenario.machine, _pinning(file, scenario, hardware)
    estimates = {
        "gpu": hardware.gpu,
        "kernels": hardware.unprobed or not (hardware.gpu or machine.has_rate("gemv")),
        "link": hardware.gpu or hardware.link,
        "disk": needs_disk and not measured,
    }
    return {
        "format": FORMAT,
        "model": str(file.path),
        "architecture": scenario.layer_costs.model.loader.architecture,
        "device": machine.name,
        "has_card": bool(machine.gpu),
        "estimated": [part for part, is_estimated in estimates.items() if is_estimated],
        "warnings": list(_cut_budgets(scenario, hardware)),
        "products": "int8" if scenario.layer_costs.backend.int8_gemm else "fp16",
        "link_bytes_per_s": round(machine.rate("link")),
        "disk_bytes_per_s": round(machine.rate("disk")) if needs_disk else None,
        "context": scenario.context,
        "longest_pass": scenario.plan.longest_pass,
        "depth": depth,
        "micro_batch": micro_batch,
        "bytes": scenario.memory_report(),
        "pinning": {**pinning._asdict(), "summary": pinning.describe()},
        "prompts": list(scenario.prompts(lengths, micro_batch, depth)),
        "decode": list(scenario.replies([depth, depth + max(lengths)])),
    }


def scenario_for(
    file: GgufFile,
    config: ModelConfig,
    hardware: Hardware,
    lengths: Sequence[int],
    depth: int,
    defaults: Sequence[int] = DEFAULT_LENGTHS,
) -> tuple[Scenario, Sequence[int]]:
    """The default context is the engine's, grown to hold `lengths`. The default lengths are cut to fit it."""
    scenario = build_scenario(file, config, hardware)
    room = scenario.context - depth if depth < scenario.context else defaults[0]
    lengths = lengths or [min(length, room) for length in defaults]
    if (needed := depth + max(lengths)) <= scenario.context:
        return scenario, lengths
    if config.context is not None:
        raise HeadraceError(f"a prompt needs a context of {needed} tokens, and -c gives {scenario.context}")
    return build_scenario(file, replace(config, context=needed), hardware), lengths


def build_scenario(file: GgufFile, config: ModelConfig, hardware: Hardware) -> Scenario:
    """Plans the model with the CPU backend: nothing is computed, and GPU kernels are slow to import."""
    backend, machine, offload = open_backend("cpu", hardware.products), hardware.machine, hardware.offload
    unplanned, ram = build(file, config), offload.ram
    if hardware.gpu:
        device, limits = (
            torch.device("cuda"),
            partial(estimated_budgets, parse_gpu(hardware.gpu), offload.vram),
        )
    else:
        limits = partial(budgets, device := find_device(hardware.device), offload.vram, ram)
    if machine.gpu:
        backend = backend.as_gpu(
            int8_gemm=machine.integers if hardware.products == "auto" else backend.int8_gemm
        )
    free = ram + GROWTH_BYTES + LEAST_CACHE_BYTES if hardware.gpu and ram is not None else None
    model, plan = fit(unplanned, backend, limits, host_memory(device, offload, free=free))
    buffers = cpu_expert_bytes(model, plan) * offload.has_cpu_experts(bool(machine.gpu))
    if ram is None or not hardware.gpu:
        ram = ram_budget(device, ram, buffers).weights
    buffers += RESERVE_BYTES + BUFFERS * LARGE_READ + plan.activation_offload_bytes  # which are pinned first
    buffers += plan.footprint.offloaded_bytes
    pinned = math.inf if offload.pin_limit is None or not machine.gpu else max(0, offload.pin_limit - buffers)
    costs, footprint = LayerCosts(model, backend, machine), plan.footprint
    return Scenario(
        costs,
        footprint,
        plan.context,
        machine,
        limits(footprint.outside_arena),
        ram,
        pinned,
        offload.cpu_share,
        plan.overflow,
        plan.most_kept,
    )


def _cut_budgets(scenario: Scenario, hardware: Hardware) -> Iterator[str]:
    offload, used = hardware.offload, min(budget.nbytes for budget in scenario.budgets)
    if scenario.machine.gpu and offload.vram and used < offload.vram:
        cut = f"--vram {format_size(offload.vram)} is cut to the {format_size(used)} that"
        if hardware.gpu:
            larger = f"{hardware.gpu},vram={math.ceil(offload.vram / GIB)}GiB"
            yield f"{cut} this GPU has; for one with more, give --gpu {larger!r}"
        else:
            yield f"{cut} is free on this GPU"
    if offload.ram and scenario.ram < offload.ram:
        yield f"--ram {format_size(offload.ram)} is cut to the {format_size(scenario.ram)} that can be spared"


def _pinning(file: GgufFile, scenario: Scenario, hardware: Hardware) -> Pinning:
    """Predicts pinning by trying one page of the file. A system-wide cap shows only at load."""
    offload, nbytes = hardware.offload, scenario.placement.ram_bytes
    if not scenario.machine.gpu:
        return Pinning()
    why_copied = ASKED_TO_COPY if offload.pin == "copy" else ""
    if not (why_copied or hardware.gpu) and file.has_weights:
        why_copied = try_pinning(next(iter(file.tensors.values())).shard, find_device(hardware.device))
    pinned = int(min(nbytes, scenario.pinned))
    in_file, why_unpinned = 0 if why_copied else pinned, over_limit(offload.pin_limit) * (pinned < nbytes)
    return Pinning(in_file, pinned - in_file, nbytes - pinned, why_copied, why_unpinned)
