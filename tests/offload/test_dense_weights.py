"""Models whose dense weights do not fit on the device."""

import re

import pytest
import torch
from support.fake_gpu import FakeGpu
from support.golden import NAMES, case, golden
from support.placement import Forward, load_with, run

import headrace
from headrace.errors import BudgetError
from headrace.planner import fit
from headrace.planner.footprint import measure
from headrace.runner.batch import BatchEntry
from headrace.sizes import parse_size


def conversation(engine, prompt):
    with engine.session() as session:
        return torch.stack([session.prefill(part) for part in (prompt[:-2], prompt[-2:-1], prompt[-1:])])


@pytest.fixture
def offloading_all(monkeypatch):
    def offload(model, backend):
        footprint = measure(model, backend)
        return footprint.offloading(len(footprint.dense_layers))

    return lambda: monkeypatch.setattr(fit, "measure", offload)


@pytest.mark.parametrize("name", [case(name) for name in NAMES])
def test_offloading_them_changes_no_bit(name, device, offloading_all):
    model, results = golden(name), []
    for _ in range(2):
        with headrace.load(model.path, device=device, context=256) as engine:
            results.append((conversation(engine, model.prompt[:40]), engine.plan.footprint))
        offloading_all()
    (right, resident), (ours, offloaded) = results
    assert torch.equal(ours, right)
    assert offloaded.offloaded_bytes and not resident.offloaded


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4-edge"])  # the second has matrices in `finish`
def test_a_step_between_a_prefills_layers_disturbs_neither(name, device, offloading_all):
    model = golden(name)
    offloading_all()
    with headrace.load(model.path, device=device, context=256, slots=2) as engine:

        def entry(tokens):
            return BatchEntry(engine.kv_cache.open(), tokens)

        long, short = (model.prompt * 9)[:70], model.prompt[:1]
        right_long, right_short = run(engine, entry(long)), run(engine, entry(short))
        engine.kv_cache.reserve({(steps := entry(short)).sequence: 1})
        for _ in (forward := Forward(engine, entry(long))):
            assert torch.equal(run(engine, BatchEntry(steps.sequence, short)), right_short)
            engine.kv_cache.rewind(steps.sequence, 0)
        assert torch.equal(forward.values, right_long)


def test_a_gpu_runs_it_without_graphs(monkeypatch, offloading_all):
    model, backend, results = golden("deepseek-v3"), FakeGpu(monkeypatch).backend, []
    for _ in range(2):
        with load_with(model.path, backend, 9) as engine:
            results.append((conversation(engine, model.prompt[:40]), bool(engine.runner.graphs._by_shape)))
        offloading_all()
    (right, had_graphs), (ours, has_graphs) = results
    assert torch.equal(ours, right) and had_graphs and not has_graphs


def test_the_least_budget_that_is_named_works(tiny_gguf, monkeypatch):
    def least():
        with pytest.raises(BudgetError) as refusal:
            headrace.load(tiny_gguf, device="cpu", context=64, vram=1000)
        return parse_size(re.search(r"at least ([\d.]+\w+)", str(refusal.value))[1])

    resident = least()
    monkeypatch.setattr(fit, "MIN_DENSE_OFFLOAD", 0)
    offloaded = int(1.01 * least())
    assert offloaded < resident
    with headrace.load(tiny_gguf, device="cpu", context=64, vram=offloaded) as engine:
        assert engine.plan.footprint.offloaded and engine.logits([1, 2, 3]).isfinite().all()
