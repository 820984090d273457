"""What `headrace plan` reports, for this machine or for one that the user describes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from headrace.calibration.probe import has_profile, quick_estimate, this_machine
from headrace.calibration.rates import measure_disk_rate, measure_staging_rate
from headrace.config import ModelConfig, OffloadConfig
from headrace.errors import HeadraceError
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import find_device, open_backend
from headrace.models.registry import build
from headrace.offload.budgets import budgets, estimated_budgets, ram_budget
from headrace.offload.cpu_experts import cpu_expert_bytes
from headrace.offload.host_experts import ASKED_TO_COPY, Pinning, try_pinning
from headrace.offload.pinning import RESERVE_BYTES, over_limit
from headrace.offload.staging import BUFFERS, LARGE_READ
from headrace.planner.fit import fit
from headrace.planner.kernel_costs import LayerCosts
from headrace.planner.machine import DEFAULT_DISK_RATE, estimate_machine, find_datasheet, parse_pcie_rate
from headrace.planner.scenario import Scenario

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


def plan_report(
    file: GgufFile,
    config: ModelConfig,
    hardware: Hardware,
    lengths: Sequence[int],
    depth: int,
    micro_batch: int,
) -> dict[str, Any]:
    """Returns what `plan --json` prints. The default context is the engine's, grown to hold `lengths`."""
    scenario = build_scenario(file, config, hardware)
    room = scenario.context - depth if depth < scenario.context else DEFAULT_LENGTHS[0]
    lengths = lengths or [min(length, room) for length in DEFAULT_LENGTHS]
    if (needed := depth + max(lengths)) > scenario.context:
        if config.context is not None:
            raise HeadraceError(
                f"a prompt needs a context of {needed} tokens, and -c gives {scenario.context}"
            )
        scenario = build_scenario(file, replace(config, context=needed), replace(hardware, afresh=False))
    needs_disk = scenario.placement.disk_bytes > 0
    mirrors, limit = hardware.offload.mirrors, hardware.offload.disk_limit
    if measured := needs_disk and not hardware.disk and file.has_weights:
        disk = measure_disk_rate(file, mirrors, limit, seconds=0.2)
    else:
        disk = min(hardware.disk or DEFAULT_DISK_RATE, limit or math.inf) * (1 + len(mirrors))
    pinning = _pinning(file, scenario, hardware)
    pcie = scenario.machine.rate("link")
    if pinning.unpinned:  # unpinned experts transfer no faster than the CPU stages them
        share = pinning.unpinned / scenario.placement.ram_bytes
        staging = measure_staging_rate(hardware.offload.threads)
        pcie = 1 / ((1 - share) / pcie + share / min(pcie, staging))
    machine = scenario.machine.with_rates(disk=disk, link=pcie)
    scenario = replace(scenario, machine=machine)
    estimates = {
        "gpu": hardware.gpu,
        "kernels": hardware.unprobed,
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
        "products": "int8" if scenario.layer_costs.backend.int8_gemm else "fp16",
        "link_bytes_per_s": round(machine.rate("link")),
        "disk_bytes_per_s": round(disk) if needs_disk else None,
        "context": scenario.context,
        "longest_pass": scenario.plan.longest_pass,
        "depth": depth,
        "micro_batch": micro_batch,
        "bytes": scenario.memory_report(),
        "pinning": {**pinning._asdict(), "summary": pinning.describe()},
        "prompts": list(scenario.prompts(lengths, micro_batch, depth)),
    }


def _pinning(file: GgufFile, scenario: Scenario, hardware: Hardware) -> Pinning:
    """Predicts pinning by trying one page of the file. A system-wide cap shows only at load."""
    offload, nbytes = hardware.offload, scenario.placement.ram_bytes
    if not scenario.machine.gpu:
        return Pinning()
    why_copied = ASKED_TO_COPY if offload.pin == "copy" else ""
    if not (why_copied or hardware.gpu) and file.has_weights:
        why_copied = try_pinning(next(iter(file.tensors.values())).shard, find_device(hardware.device))
    buffers = RESERVE_BYTES + BUFFERS * LARGE_READ + scenario.plan.activation_offload_bytes
    buffers += cpu_expert_bytes(scenario.layer_costs.model, scenario.plan) * offload.has_cpu_experts(True)
    pinned = nbytes if offload.pin_limit is None else min(nbytes, max(0, offload.pin_limit - buffers))
    in_file, why_unpinned = 0 if why_copied else pinned, over_limit(offload.pin_limit) * (pinned < nbytes)
    return Pinning(in_file, pinned - in_file, nbytes - pinned, why_copied, why_unpinned)


def build_scenario(file: GgufFile, config: ModelConfig, hardware: Hardware) -> Scenario:
    """Plans the model with the CPU backend: nothing is computed, and GPU kernels are slow to import."""
    backend, pcie = open_backend("cpu", hardware.products), hardware.link and parse_pcie_rate(hardware.link)
    unplanned, vram, ram = build(file, config), hardware.offload.vram, hardware.offload.ram
    if hardware.gpu:
        datasheet = find_datasheet(hardware.gpu)
        machine, limits = (
            estimate_machine(hardware.gpu, datasheet),
            partial(estimated_budgets, datasheet, vram),
        )
        device = torch.device("cuda")
    else:
        device = find_device(hardware.device)
        machine = (
            quick_estimate(device) if hardware.unprobed else this_machine(device, afresh=hardware.afresh)
        )
        limits = partial(budgets, device, vram, ram)
    if machine.gpu:
        int8 = machine.integers if hardware.products == "auto" else backend.int8_gemm
        backend = replace(
            backend, dtype=torch.float16, ffn_dtype=torch.bfloat16, tensor_cores=True, int8_gemm=int8
        )
    model, plan = fit(unplanned, backend, limits)
    if ram is None or not hardware.gpu:
        buffers = cpu_expert_bytes(model, plan) * hardware.offload.has_cpu_experts(bool(machine.gpu))
        ram = ram_budget(device, ram, buffers).weights
    machine = machine.with_rates(link=pcie or None).limited(hardware.offload.link_limit)
    if hardware.offload.cpu_share == 0:
        machine = machine.with_cpu_rates(None)
    costs, footprint = LayerCosts(model, backend, machine), plan.footprint
    return Scenario(costs, footprint, plan.context, machine, limits(footprint.outside_arena), ram)
