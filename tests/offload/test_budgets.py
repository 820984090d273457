"""How much of the GPU and of RAM an engine may take."""

import math
from types import SimpleNamespace

import pytest
import torch
from support.placement import EXPERTS, LAYERS, STORED_BYTES, load_with

from headrace.engine.async_engine import CacheLimits
from headrace.offload import budgets
from headrace.planner.memory import tightest
from headrace.platforms import cpu
from headrace.sizes import GIB, MIB

GPU = torch.device("cuda")


@pytest.mark.parametrize(
    ("ram", "buffers", "weights"), [(None, 0, 9728 * MIB), (GIB, 0, GIB), (99 * GIB, GIB, 8704 * MIB)]
)
def test_weights_and_buffers_leave_room_for_the_prefix_cache_within_the_cgroup(
    monkeypatch, ram, buffers, weights
):
    monkeypatch.setattr(cpu.psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GIB))
    monkeypatch.setattr(cpu, "cgroup_ram", lambda: [20 * GIB, 12 * GIB])
    budget = budgets.ram_budget(GPU, ram, buffers)
    assert budget.weights == weights
    assert buffers + weights + budget.left_after(weights) == 10 * GIB


@pytest.mark.parametrize("lacking", [False, True])
def test_ram_that_experts_take_is_not_offered_to_the_prefix_cache(heavy_gguf, monkeypatch, lacking):
    """However free the system goes on calling their pages."""
    with load_with(heavy_gguf, "cpu", 0.5) as engine:
        free = engine.plan.arena_bytes + LAYERS * EXPERTS * STORED_BYTES * (1 if lacking else 8) // 2
    monkeypatch.setattr(budgets, "free_ram", lambda: free)
    with load_with(heavy_gguf, "cpu", 0.5) as engine:
        taken = engine.plan.arena_bytes - engine.plan.state_bytes + engine.tiers.ram_bytes
        assert (engine.tiers.ram_bytes < LAYERS * EXPERTS * STORED_BYTES) == lacking
        assert free // 16 <= engine.spare_ram <= free - taken


@pytest.mark.parametrize(
    ("system", "vram", "left_free"),
    [
        ("headless", 8 * GIB, 0),
        ("headless", None, 512 * MIB),
        ("display", 8 * GIB, 512 * MIB),
        ("display", 4 * GIB, 3 * GIB + 400 * MIB),
        ("wsl", 8 * GIB, GIB),
        ("wsl", None, GIB),
    ],
)
def test_a_budget_as_large_as_the_gpu_leaves_room_for_a_display(monkeypatch, system, vram, left_free):
    free, context = 7 * GIB, 400 * MIB
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, 8 * GIB))
    monkeypatch.setattr(budgets, "_taken", lambda device: context)
    monkeypatch.setattr(budgets, "_has_display", lambda device: system == "display")
    monkeypatch.setattr(budgets, "is_wsl", lambda: system == "wsl")
    arena = tightest(budgets.budgets(GPU, vram, None, 0), 0).arena_bytes(0)
    assert free - arena - budgets.LOOSE_BYTES == left_free


@pytest.mark.parametrize(
    ("asked", "spare", "given"),
    [
        (None, 40 * GIB, 8 * GIB),
        (None, 6 * GIB, 3 * GIB),
        (None, 600 * MIB, 512 * MIB),
        (None, 100 * MIB, 100 * MIB),
        (GIB, 6 * GIB, GIB),
        (16 * GIB, 6 * GIB, 6 * GIB),
        (math.inf, 6 * GIB, math.inf),
    ],
)
def test_the_prefix_cache_stays_within_what_the_weights_leave(asked, spare, given):
    assert CacheLimits(asked).ram_within(spare) == given
