from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from support.fake_gpu import FakeGpu
from support.placement import LAYERS, STORED_BYTES, let_the_device_fetch, load_with

from headrace.planner.footprint import MoESpec
from headrace.planner.prefetch import prefetch_counts

SHARE = 0.5


def decode(engine, tokens=range(10, 30)):
    with engine.session() as session:
        return torch.stack([session.prefill([token]) for token in tokens])


def test_it_turns_misses_into_hits_and_changes_no_bit(heavy_gguf, device):
    results = []
    for count in (0, 3):
        with load_with(heavy_gguf, device, SHARE) as engine:
            engine.runner.graphs._by_shape.clear()
            let_the_device_fetch(engine, prefetches=count)
            results.append((decode(engine), engine.tiers.uses, engine.bytes_moved))
    (right, plain, _), (logits, uses, moved) = results
    assert torch.equal(logits, right)
    assert sum(uses) == sum(plain) and uses.fetched < plain.fetched
    assert moved > 1.05 * uses.fetched * STORED_BYTES


def test_a_graph_waits_for_what_it_has_prefetched(heavy_gguf, monkeypatch):
    gpu = FakeGpu(monkeypatch)
    with load_with(heavy_gguf, gpu.backend, 9) as engine:
        right = decode(engine)
    with load_with(heavy_gguf, gpu.backend, SHARE) as engine:
        assert all(engine.runner.streamer.fetch.prefetcher.counts)
        assert torch.equal(decode(engine), right)
        assert engine.bytes_moved > 1.05 * engine.tiers.uses.fetched * STORED_BYTES


def test_an_interrupt_leaves_no_expert_entered_that_was_not_fetched(heavy_gguf, monkeypatch):
    with load_with(heavy_gguf, "cpu", SHARE) as engine:
        right, kernels = decode(engine), engine.backend.kernels
        let_the_device_fetch(engine, prefetches=3)
        engine.runner.arena.cache.clear()
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            calls = iter([kernels.fetch, Mock(side_effect=KeyboardInterrupt)])  # the second is speculative
            patch.setattr(kernels, "fetch", lambda *given, **named: next(calls)(*given, **named))
            decode(engine)
        assert torch.equal(decode(engine), right)


@pytest.mark.parametrize(
    ("experts", "expert_bytes", "pcie_rate", "count"),
    [(256, 2e6, 25e9, 3), (256, 2e6, 6e9, 1), (8, 100e6, 12e9, 0), (1, 2e6, 25e9, 0)],
)
def test_it_takes_what_arrives_within_a_layer(experts, expert_bytes, pcie_rate, count):
    """At 600 GB/s, a layer of the first kind takes 0.2 ms."""
    spec = MoESpec(experts, min(4, experts), expert_bytes, 0, 0)
    footprint = SimpleNamespace(moe_specs=[spec] * LAYERS, weights=LAYERS * 42e6)
    assert prefetch_counts(footprint, 600e9, pcie_rate) == [min(count, spec.top_k)] * LAYERS
