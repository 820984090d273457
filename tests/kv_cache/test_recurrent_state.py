"""Recurrent states and sliding-window caches: checkpoints, rewinding, canceling and offloading."""

import pytest
import torch
from support.golden import golden
from support.logits import error, tolerance
from support.placement import load_with, run

import headrace
from headrace.layers.attention import kv_cache
from headrace.planner import footprint
from headrace.runner import batch
from headrace.runner.batch import BatchEntry

SLACK = 20
every_kind = pytest.mark.parametrize("name", ["qwen35moe", "nemotron_h", "gpt-oss"])


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """Sliding-window caches of 128, and chunks that cut across sequences."""
    monkeypatch.setattr(kv_cache, "WINDOW_SLACK", SLACK)
    monkeypatch.setattr(batch, "CHUNK_TOKENS", 48)


@every_kind
def test_a_sequence_rolls_back_to_a_checkpoint(name, device):
    model = golden(name)
    ids, right = model.prompt, model.by_transformers
    with load_with(model.path, device, 99, 4096) as engine:
        manager = engine.kv_cache
        sequence, other = manager.open(), manager.open()
        entries = (
            BatchEntry(other, ids[:7]),
            BatchEntry(sequence, ids[:135] + [0] * 200, 0, checkpoints={5, 131, 135, 300}),
        )
        assert error(run(engine, *entries), right[6:7]) < tolerance(device)
        for length, kept in ((200, 135), (131, 131), (5, 5)):
            assert manager.rewind(sequence, length) == kept
            assert error(run(engine, BatchEntry(sequence, ids[kept:], 3)), right[-3:]) < tolerance(device)


@every_kind
@pytest.mark.parametrize("tokens", [3, 17, 200], ids=["short", "one pass", "several passes"])
def test_a_canceled_prefill_leaves_no_trace(name, device, tokens, monkeypatch):
    def cancel(stage, done, total):
        if done == total:
            raise KeyboardInterrupt

    monkeypatch.setattr(footprint, "MAX_STATES", 2)
    model = golden(name)
    with load_with(model.path, device, 0, 4096) as engine, engine.session() as session:
        session.prefill(model.prompt[:140])
        with pytest.raises(KeyboardInterrupt):
            session.prefill([0] * tokens, cancel)
        assert session.tokens == model.prompt[:140]
        assert error(session.prefill(model.prompt[140:]), model.by_transformers[-1]) < tolerance(device)


@every_kind
def test_sessions_beyond_the_state_pool_are_offloaded_to_the_host(name, device, monkeypatch):
    monkeypatch.setattr(footprint, "MAX_STATES", 2)
    model = golden(name)
    with load_with(model.path, device, 99, 4096) as engine:
        sessions = {length: engine.session() for length in (9, 70, 131, 140)}
        for length, session in sessions.items():
            session.prefill(model.prompt[:length])
        for step in range(3):
            ours = torch.stack([session.prefill([model.prompt[n + step]]) for n, session in sessions.items()])
            assert error(ours, model.by_transformers[[n + step for n in sessions]]) < tolerance(device)


def test_a_sliding_window_cache_rewinds_as_far_as_its_slack(device):
    model = golden("gpt-oss")
    ids, right = model.prompt, model.by_transformers
    with load_with(model.path, device, 99, 4096) as engine, engine.session() as session:
        session.prefill(ids[:100])
        assert session.rewind(2) == 2  # it has not wrapped around yet
        session.prefill(ids[2:140])
        for _ in range(SLACK):
            session.prefill([0])
        assert session.rewind(140) == 140
        assert error(session.prefill(ids[140:]), right[-1]) < tolerance(device)
        assert session.rewind(139) == 0
        assert error(session.prefill(ids), right[-1]) < tolerance(device)


def test_a_short_default_context_gets_no_sliding_window_caches():
    with headrace.load(golden("llama4").path, device="cpu") as engine:
        assert engine.context == 4096
        assert {state.per for state in engine.model.loader.states} == {"token"}


def test_window_layers_take_no_memory_for_a_longer_context():
    def state_bytes(context):
        with headrace.load(golden("gpt-oss").path, device="cpu", context=context) as engine:
            windowed, whole = (layer.mixer for layer in engine.model.layers)
            assert windowed.params.window and not whole.params.window
            return engine.plan.state_bytes, 2 * whole.cache.keys.values.nbytes

    (short, one_layer), (long, _) = state_bytes(1024), state_bytes(4096)
    assert long - short == (4096 - 1024) * one_layer
