"""KV arrays that grow into the expert cache and overflow into RAM give the bits of those that stay put."""

from dataclasses import replace

import pytest
import torch
from support.drafting import foretell, with_head
from support.fake_gpu import FakeGpu
from support.golden import NAMES, golden
from support.long_context import overflow
from support.placement import (
    DETERMINISTIC,
    Forward,
    cached_experts,
    continue_from,
    load_with,
    random_ids,
    run,
)

from headrace.config import SpeculativeConfig
from headrace.kv_cache.host_state import restore_sequence
from headrace.runner.batch import BatchEntry

CONTEXT, DEVICE_TOKENS = 700, 300
QUICK = ["qwen35moe", "deepseek4", "gemma4-edge"]  # the last has layers that read another's entries
UNPINNED = replace(DETERMINISTIC, pin_limit=0)


def conversations(engine):
    """Two that move each other, outgrow the device, and shrink again. Returns logits, and what overflowed."""
    first, second = engine.session(), engine.session()
    turns = [(first, 70), (second, 55), (first, 1), (first, 190), (second, 1), (second, 1), (second, 135)]
    logits, offloaded = [], []
    for seed, (session, count) in enumerate([*turns, (first, 1), (first, 3), (second, 1), (second, 40)]):
        logits.append(session.prefill(random_ids(count, seed, 264)))
        offloaded.append(len(getattr(engine.runner.kv, "offloaded", ())))
    stored = second.host_state()
    second.close()
    continue_from(second, restore_sequence(engine.kv_cache, stored))
    logits.append(second.prefill([7]))
    second.close()
    first.rewind(0)
    logits += [first.prefill([token] * count) for token, count in ((5, 9), (6, 1))]
    return torch.stack(logits), offloaded


def compare(path, device, monkeypatch, **options):
    with load_with(path, device, 99, CONTEXT, **options) as engine:
        right, _ = conversations(engine)
    overflow(monkeypatch, DEVICE_TOKENS)
    with load_with(path, device, 99, CONTEXT, **options) as engine:
        logits, offloaded = conversations(engine)
        assert offloaded[0] == 0 < offloaded[-2] and not engine.runner.kv.offloaded
    assert torch.equal(logits, right)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.thorough) for name in NAMES]
)
def test_logits_do_not_depend_on_where_kv_entries_are(name, device, monkeypatch):
    compare(golden(name).path, device, monkeypatch)


@pytest.mark.parametrize("offload", [DETERMINISTIC, UNPINNED], ids=["pinned", "unpinned"])
def test_quantized_entries_overflow_too(offload, device, monkeypatch):
    compare(
        golden("qwen35").path, device, monkeypatch, offload=offload, cache_type_k="q8_0", cache_type_v="q4_0"
    )


@pytest.mark.parametrize("name", ["qwen35", pytest.param("qwen4exp", marks=pytest.mark.thorough)])
def test_graphs_follow_the_arrays(name, monkeypatch):
    gpu = FakeGpu(monkeypatch)
    monkeypatch.setattr("headrace.runner.warmup.CHUNK_TOKENS", 4)  # fewer graphs
    compare(golden(name).path, gpu.backend, monkeypatch)
    assert gpu.replays > 2 * 6


@pytest.mark.parametrize("offload", [DETERMINISTIC, UNPINNED], ids=["pinned", "unpinned"])
def test_a_step_runs_between_the_layers_of_a_staged_prefill(offload, device, monkeypatch):
    def interleaved():
        with load_with(golden("qwen35").path, device, 99, CONTEXT, offload=offload, slots=2) as engine:
            reply, prompt = engine.kv_cache.open(), engine.kv_cache.open()
            run(engine, BatchEntry(reply, random_ids(200, 0, 264)), BatchEntry(prompt, [3] * 150))
            prefill = Forward(engine, BatchEntry(prompt, random_ids(100, 1, 264)))
            steps = [run(engine, BatchEntry(reply, [layer])) for layer in prefill]
            return torch.cat([*steps, prefill.values])

    right = interleaved()
    overflow(monkeypatch, DEVICE_TOKENS)
    assert torch.equal(interleaved(), right)


def test_drafts_are_verified_against_entries_in_ram(device, tmp_path, monkeypatch):
    def reply(history=None):
        speculation = SpeculativeConfig.parse("draft-mtp", 3, None)
        with load_with(path, device, 99, CONTEXT, speculation=speculation) as engine:
            (session := engine.session()).prefill(random_ids(370, 0, 264))
            if history:
                foretell(engine, [history], lambda position: position % 5 == 0)
            list(session.generate(20, ignore_eos=True, temperature=0))
            return session.tokens, session.draft.accepted

    path = with_head("qwen35", tmp_path / "headed.gguf")
    right, _ = reply()
    overflow(monkeypatch, DEVICE_TOKENS)
    tokens, accepted = reply(right)
    assert tokens == right and accepted


def test_the_expert_cache_has_the_memory_that_no_sequence_uses(heavy_gguf, device):
    def fill():
        for seed in range(3):
            engine.logits(random_ids(32, seed))
        return len(cached_experts(engine))

    with load_with(heavy_gguf, device, 0.1, 16384) as engine:
        plan, spec = engine.plan, engine.plan.footprint.moe_specs[0]
        idle, sequence = fill(), engine.kv_cache.open()
        assert idle * spec.expert_bytes > plan.pool_bytes + plan.footprint.kv.nbytes(16384) * 3 // 4
        engine.kv_cache.reserve({sequence: 16000})
        assert len(cached_experts(engine)) * spec.expert_bytes <= plan.pool_bytes
        engine.kv_cache.rewind(sequence, 0)
        assert fill() == idle
