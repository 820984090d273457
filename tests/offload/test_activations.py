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

CHUNK, LONGEST_RESIDENT = 16, 32


def load_offloading(path, device, monkeypatch):
    """All but the shortest passes offload their activations. Warm-up still uses the usual chunks."""
    fit = loader.fit

    def fit_with_offload(*arguments):
        model, plan = fit(*arguments)
        footprint = replace(plan.footprint, offloadable=4 * math.prod(model.hidden_shape))
        return model, replace(plan, footprint=footprint, longest_resident=LONGEST_RESIDENT)

    monkeypatch.setattr(loader, "fit", fit_with_offload)
    engine = load_with(path, device, 99)
    for module in (batch, forward, workspace):
        monkeypatch.setattr(module, "CHUNK_TOKENS", CHUNK)
    engine.runner._plan_for.cache_clear()
    return engine


@pytest.mark.parametrize("name", RECENT)
def test_offloaded_activations_give_the_right_logits(name, device, monkeypatch):
    model = golden(name)
    with load_offloading(model.path, device, monkeypatch) as engine:
        for length in (3 * CHUNK, 4 * CHUNK + 1, 6 * CHUNK - 3):  # whole and not; an odd and an even count
            assert plan_for(engine, length).workspace.activation_offload
            logits = run(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:length], outputs=length))
            assert error(logits, model.by_transformers[:length]) < tolerance(device)


def test_offloaded_activations_survive_interleaved_steps_and_a_cancelled_pass(device, monkeypatch):
    model = golden("deepseek4")
    with load_offloading(model.path, device, monkeypatch) as engine:
        alone = run(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:70]))
        cancelled = Forward(engine, BatchEntry(engine.kv_cache.open(), model.prompt[5:90]))
        next(cancelled)
        cancelled.close()
        for _ in (out := Forward(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:70]))):
            run(engine, BatchEntry(engine.kv_cache.open(), model.prompt[:1]))
        assert torch.equal(out.values, alone)


@pytest.mark.parametrize(("expert_bytes", "offloads"), [(8 * MIB, True), (MIB // 4, False)])
def test_activations_are_offloaded_where_that_moves_less_than_another_pass(expert_bytes, offloads):
    residual, moe_specs = 64 << 10, (MoESpec(256, 8, expert_bytes, 0, 4096),) * 40
    small = LinearSize(0, 1024)
    footprint = Footprint(
        GIB, small, LinearSize(0, residual + 8192), small, small, moe_specs, offloadable=residual
    )
    plan = plan_memory(footprint, 32768, [Budget("the GPU", 5 * GIB // 2)])
    assert plan.longest_resident < 32768
    assert (plan.passes(32768) == 1) == plan.workspace_for(plan.longest_pass).activation_offload == offloads
    assert plan.activation_offload_bytes == offloads * 32768 * residual
    assert not plan.workspace_for(plan.longest_resident).activation_offload
    assert plan.workspace_for(plan.longest_pass).nbytes <= plan.pool_bytes
