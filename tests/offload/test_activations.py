import math
from dataclasses import replace

import pytest
import torch
from support.golden import RECENT, golden
from support.logits import error, tolerance
from support.placement import Forward, load_with, plan_for, run

from headrace.engine import loader
from headrace.planner import workspace
from headrace.planner.footprint import Footprint, LinearSize, MoESpec
from headrace.planner.memory import Budget, plan_memory
from headrace.runner import batch, forward
from headrace.runner.batch import BatchEntry
from headrace.sizes import GIB, MIB

PIECE, HELD = 16, 32


def load_parking(path, device, monkeypatch):
    """A plan by which all but the shortest passes park. Kernels are warmed up for the usual pieces."""
    fit = loader.fit

    def fit_with_parking(*arguments):
        model, plan = fit(*arguments)
        footprint = replace(plan.footprint, offloadable=4 * math.prod(model.hidden_shape))
        return model, replace(plan, footprint=footprint, longest_resident=HELD)

    monkeypatch.setattr(loader, "fit", fit_with_parking)
    engine = load_with(path, device, 99)
    for module in (batch, forward, workspace):
        monkeypatch.setattr(module, "CHUNK_TOKENS", PIECE)
    engine.runner._workspace_for.cache_clear()
    return engine


@pytest.mark.parametrize("name", RECENT)
def test_a_parked_residual_gives_the_right_logits(name, device, monkeypatch):
    model = golden(name)
    with load_parking(model.path, device, monkeypatch) as engine:
        for length in (3 * PIECE, 4 * PIECE + 1, 6 * PIECE - 3):  # whole and not; an odd and an even count
            assert plan_for(engine, length).workspace.activation_offload
            logits = run(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:length], outputs=length))
            assert error(logits, model.by_transformers[:length]) < tolerance(device)


def test_a_parked_pass_survives_a_guest_and_follows_a_cancelled_one(device, monkeypatch):
    model = golden("deepseek4")
    with load_parking(model.path, device, monkeypatch) as engine:
        alone = run(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:70]))
        cancelled = Forward(engine, BatchEntry(engine.kv_cache.open(), model.prompt[5:90]))
        next(cancelled)
        cancelled.close()
        for _ in (out := Forward(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:70]))):
            run(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:1]))
        assert torch.equal(out.values, alone)


@pytest.mark.parametrize(("expert_bytes", "parks"), [(8 * MIB, True), (MIB // 4, False)])
def test_the_residual_is_parked_where_that_moves_less_than_another_pass(expert_bytes, parks):
    residual, moe_specs = 64 << 10, (MoESpec(256, 8, expert_bytes, 0, 4096),) * 40
    small = LinearSize(0, 1024)
    footprint = Footprint(
        GIB, small, LinearSize(0, residual + 8192), small, small, moe_specs, offloadable=residual
    )
    plan = plan_memory(footprint, 32768, [Budget("the card", 5 * GIB // 2)])
    assert plan.longest_resident < 32768
    assert (plan.passes(32768) == 1) == plan.workspace_for(plan.longest_pass).activation_offload == parks
    assert plan.activation_offload_bytes == parks * 32768 * residual
    assert not plan.workspace_for(plan.longest_resident).activation_offload
    assert plan.workspace_for(plan.longest_pass).nbytes <= plan.pool_bytes
