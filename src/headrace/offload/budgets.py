"""The budgets of GPU memory and of RAM."""

import os
from typing import NamedTuple

import pynvml
import torch

from headrace.config import OffloadConfig
from headrace.errors import BudgetError
from headrace.models.model import Model
from headrace.offload.cpu_experts import cpu_expert_bytes
from headrace.planner.datasheets import Datasheet
from headrace.planner.fit import HostMemory
from headrace.planner.memory import Budget, MemoryPlan
from headrace.planner.placement import Placement, place_experts, ram_beside_experts, ram_for_experts
from headrace.platforms.cpu import available_ram
from headrace.platforms.cuda import has_watchdog, is_wsl
from headrace.sizes import GIB, MIB, format_size

DESKTOP_BYTES = 512 * MIB  # left free on a GPU with a display, and on any if no budget is given
WSL_BYTES = 1 * GIB  # instead: allocations fail there well before the reported memory is gone
SYSTEM_BYTES = 1 * GIB  # left free in RAM
GROWTH_BYTES = 1 * GIB  # that a process with a GPU takes after planning: kernels' code and transfer buffers
LEAST_CACHE_BYTES = 512 * MIB  # of RAM that weights leave to the prefix cache, or a sixteenth if that is less

# Outside the arena: the code of our kernels and cuDNN's, and the little that PyTorch allocates by itself.
LOOSE_BYTES = 224 * MIB


def free_ram() -> int:
    return max(0, available_ram() - SYSTEM_BYTES)


class RamBudget(NamedTuple):
    """Free RAM is counted once, before anything is pinned: pinned pages of a file still pass for free."""

    total: int  # for weights and the prefix cache
    weights: int

    def left_after(self, used: int) -> int:
        return max(self.total - used, _least_cache(self.total))


def ram_budget(device: torch.device, ram: int | None, buffers: int = 0, free: int | None = None) -> RamBudget:
    """Never more than is free: the system cannot take pinned pages back, and would kill a process instead."""
    free = free_ram() if free is None else free
    total = max(0, free - buffers - (GROWTH_BYTES if device.type == "cuda" else 0))
    most = total - _least_cache(total)
    return RamBudget(total, most if ram is None else min(ram, most))


def host_memory(device: torch.device, offload: OffloadConfig, *, free: int | None = None) -> HostMemory:
    """Places any plan's experts in the RAM that is `free`, or that is free now."""
    on_gpu, now = device.type == "cuda", free_ram() if free is None else free

    def place(model: Model, plan: MemoryPlan) -> tuple[Placement, int]:
        buffers = cpu_expert_bytes(model, plan) * offload.has_cpu_experts(on_gpu)
        ram = ram_budget(device, offload.ram, buffers, now)
        if (dense := plan.footprint.offloaded_bytes) > ram.weights:
            raise BudgetError(
                f"{format_size(dense)} of dense weights do not fit on the GPU, and RAM has only "
                f"{format_size(ram.weights)} for them; raise --vram or --ram"
            )
        placement = place_experts(plan, ram_for_experts(model, plan, ram.weights, on_gpu=on_gpu))
        used = placement.ram_bytes + ram_beside_experts(model, plan) + (0 if on_gpu else plan.arena_bytes)
        return placement, ram.left_after(used)

    return place


def _least_cache(total: int) -> int:
    return min(LEAST_CACHE_BYTES, total // 16)


def budgets(device: torch.device, vram: int | None, ram: int | None, loose: int) -> list[Budget]:
    """Every limit on the arena. On a CPU the arena is in RAM, and stands in for the GPU."""
    if device.type == "cpu":
        limits = (
            [Budget("the free RAM", ram_budget(device, None).weights)]
            if ram is None
            else [Budget("--ram", ram, counts_state=False)]
        )
        return limits if vram is None else [*limits, Budget("--vram", vram)]
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info(device)
    return _gpu_budgets(free - _margin(device, vram), _taken(device), vram, loose)


def estimated_budgets(sheet: Datasheet, vram: int | None, loose: int) -> list[Budget]:
    """Those of a GPU that nothing else is using."""
    taken = _context_bytes(sheet.processors * (2048 if sheet.hopper else 1536))
    margin = DESKTOP_BYTES if vram is None else 0
    return _gpu_budgets(int(sheet.gibibytes * GIB) - taken - margin, taken, vram, loose)


def _gpu_budgets(free: int, taken: int, vram: int | None, loose: int) -> list[Budget]:
    available = max(0, free + taken)
    overhead = taken + LOOSE_BYTES + loose
    limits = [Budget("the GPU's free memory", available, overhead)]
    return limits if vram is None else [Budget("--vram", vram, overhead), *limits]


def _margin(device: torch.device, vram: int | None) -> int:
    """Other programs' windows come and go, so they need room whatever the budget."""
    if is_wsl():
        return WSL_BYTES
    return DESKTOP_BYTES if vram is None or _has_display(device) else 0


def _has_display(device: torch.device) -> bool:
    try:
        handle = nvml_handle(device)
        drawing = pynvml.nvmlDeviceGetDisplayActive(handle) or pynvml.nvmlDeviceGetGraphicsRunningProcesses(
            handle
        )
    except pynvml.NVMLError:
        return True  # it may have
    return bool(drawing) or has_watchdog(device)


def nvml_handle(device: torch.device) -> object:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(device).uuid}")


def _taken(device: torch.device) -> int:
    """What this process holds on the GPU already: mostly the CUDA context.

    WSL2 and containers hide the driver's figure, so an estimate is the floor.
    """
    properties = torch.cuda.get_device_properties(device)
    threads = properties.multi_processor_count * properties.max_threads_per_multi_processor
    estimate = int(_context_bytes(threads) + torch.cuda.memory_reserved(device))
    try:
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(nvml_handle(device))
    except pynvml.NVMLError:
        return estimate
    return max([estimate, *(p.usedGpuMemory or 0 for p in processes if p.pid == os.getpid())])


def _context_bytes(threads: int) -> int:
    """A fixed part, and a 1 KiB stack for each thread that the GPU can run."""
    return 320 * MIB + 1024 * threads
