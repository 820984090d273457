import os
import shutil
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support.logits import error, tolerance
from support.placement import (
    EXPERTS,
    LAYERS,
    STORED_BYTES,
    TOP_K,
    Forward,
    cached_experts,
    let_the_device_fetch,
    load_with,
    random_ids,
    watch_transfers,
)

from headrace.errors import ModelError
from headrace.formats.types import Type
from headrace.kernels.backend import open_backend
from headrace.kernels.quant import QUANT_FORMATS
from headrace.offload.transfer import Readback
from headrace.runner.batch import BatchEntry

RESIDENT, STREAMED = 9, 0.5
EVERY_EXPERT = {(layer, expert) for layer in range(LAYERS) for expert in range(EXPERTS)}


def conversation(engine, lengths=(400, 1, 1, 5, 40, 1)):
    with engine.session() as session:
        return torch.stack([session.prefill(random_ids(length, seed)) for seed, length in enumerate(lengths)])


@pytest.mark.parametrize(("share", "products"), [(0.4, "fp16"), (0.8, "fp16"), (0.8, "int8")])
def test_every_placement_gives_the_same_bits(heavy_gguf, device, share, products, monkeypatch):
    monkeypatch.setitem(QUANT_FORMATS, Type.Q8_0, replace(QUANT_FORMATS[Type.Q8_0], dequantize_from=176))
    device = open_backend(device, products)
    lengths = (1900, 1, 1, 5, 350, 40, 1)  # dequantized once or in the GEMM; prefetched or on demand
    with load_with(heavy_gguf, device, RESIDENT, 2304) as engine:
        right = conversation(engine, lengths)
        assert engine.bytes_moved == 0
    with load_with(heavy_gguf, device, share, 2304) as engine:
        assert engine.plan.longest_pass >= max(lengths)
        for _ in range(2):  # the second time, the cache holds other experts
            assert torch.equal(conversation(engine, lengths), right)
        assert engine.bytes_moved > 0


def test_the_smallest_budget_prefills_a_full_context_in_several_passes(heavy_gguf, device):
    ids = random_ids(512)
    with load_with(heavy_gguf, device, RESIDENT) as engine:
        right = engine.logits(ids, first=200)
    with load_with(heavy_gguf, device, 0) as engine:
        assert engine.plan.passes(512) > 1
        assert not cached_experts(engine)
        ours = engine.logits(ids, first=200)
    # Other kernels round otherwise, and that can tip a router's near-tie at a few positions.
    assert ((ours - right).norm(dim=1) / right.norm(dim=1)).quantile(0.95) < tolerance(device)


@pytest.mark.parametrize("name", ["qwen3", "llama3"])
def test_a_dense_model_streams(tiny, name, device):
    with load_with(tiny.gguf(name), device, 99) as engine:
        right = conversation(engine, (20, 1, 1))
    with load_with(tiny.gguf(name), device, 0) as engine:
        assert torch.equal(conversation(engine, (20, 1, 1)), right)
        assert engine.bytes_moved > 0


def test_a_long_prompt_moves_each_offloaded_expert_once(heavy_gguf, device):
    with load_with(heavy_gguf, device, STREAMED) as engine:
        before, sent = cached_experts(engine), watch_transfers(engine)
        engine.session().prefill(random_ids(500))
        kept = before & cached_experts(engine)
        assert set(sent.values()) == {1}
        assert set(sent) == EVERY_EXPERT - kept
        assert engine.bytes_moved == len(sent) * STORED_BYTES
        assert len(before) / 4 < len(kept) < len(before)  # the pass borrowed some of the cache, not all


def test_borrowed_cache_is_given_back(heavy_gguf, device):
    with load_with(heavy_gguf, device, STREAMED) as engine, engine.session() as session:
        count = len(cached_experts(engine))
        session.prefill(random_ids(400))
        for token in random_ids(60):
            session.prefill([token])
        assert len(cached_experts(engine)) == count


def test_the_device_fetches_just_what_the_host_would_send(heavy_gguf, device):
    """A CPU does not fetch for itself unless it is told to, since a file cut short would crash it."""
    seen = []
    for device_fetch in (False, True):
        with load_with(heavy_gguf, device, STREAMED) as engine:
            runner = engine.runner
            runner.arena.cache.clear()
            let_the_device_fetch(engine, device_fetch)
            sent = watch_transfers(engine)
            seen.append((conversation(engine, (1, 1, 3, 1, 1)), cached_experts(engine), engine.bytes_moved))
            assert bool(sent) != device_fetch
            seen.append((conversation(engine, (40, 1, 400, 1, 20)), None, None))
    for (by_host, *cache), (by_device, *same_cache) in zip(seen[:2], seen[2:], strict=True):
        assert torch.equal(by_host, by_device)
        assert cache == same_cache


@pytest.mark.parametrize("length", [40, 400])
def test_an_interleaved_step_that_fetches_for_itself_disturbs_no_prefill(heavy_gguf, device, length):
    ids = random_ids(length)
    with load_with(heavy_gguf, device, STREAMED) as engine:
        right, short = engine.logits(ids, length - 1), [engine.logits([token]) for token in range(4)]
        let_the_device_fetch(engine)
        for done in (out := Forward(engine, BatchEntry(engine.kv_cache.open(), ids))):
            assert torch.equal(engine.logits([done]), short[done])
        assert torch.equal(out.values, right)
        assert all(torch.equal(engine.logits([token]), short[token]) for token in range(4))


def test_an_interrupt_while_the_cache_table_comes_back_loses_nothing(heavy_gguf, device, monkeypatch):
    prompts = [random_ids(40), *([token] for token in range(12))]
    with load_with(heavy_gguf, device, STREAMED) as engine:
        right = [engine.logits(ids) for ids in prompts]
        let_the_device_fetch(engine)
        engine.logits([20, 21, 22])
        let_the_device_fetch(engine, False)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Readback, "result", Mock(side_effect=KeyboardInterrupt))
            engine.logits(prompts[0])
        assert all(map(torch.equal, map(engine.logits, prompts), right))


def test_the_cache_table_stays_on_the_device_between_steps(heavy_gguf, device, monkeypatch):
    with load_with(heavy_gguf, device, STREAMED) as engine, engine.session() as session:
        let_the_device_fetch(engine)
        session.prefill([1])
        readback = engine.runner.arena.cache._readback
        monkeypatch.setattr(readback, "start", start := Mock(wraps=readback.start))
        for token in range(4):
            session.prefill([token])
        assert not start.called
        assert cached_experts(engine) and start.call_count == 1


def test_a_token_moves_only_its_misses_and_then_none(heavy_gguf, device):
    with load_with(heavy_gguf, device, STREAMED) as engine:
        let_the_device_fetch(engine, False)
        before, sent = cached_experts(engine), watch_transfers(engine)
        engine.logits([7])
        moved = engine.bytes_moved
        assert 0 < len(sent) <= LAYERS * TOP_K
        assert not set(sent) & before
        engine.logits([7])
        assert engine.bytes_moved == moved


def test_triton_kernels_run_a_streamed_model(tiny, triton_backend):
    ids = tiny.prompt("qwen3moe")[:20]
    with load_with(tiny.gguf("qwen3moe"), triton_backend, 0.3) as engine, engine.session() as session:
        ours = torch.stack([session.prefill(ids[:19]), session.prefill(ids[19:])])
        assert engine.bytes_moved > 0
    assert error(ours, tiny.logits("qwen3moe", ids)[18:]) < tolerance("cuda")


def test_a_failed_copy_fails_the_pass_and_invalidates_the_cache(heavy_gguf, device):
    with load_with(heavy_gguf, device, STREAMED) as engine:
        right, transfers = conversation(engine), engine.runner.streamer.transfers
        send = transfers.send
        let_the_device_fetch(engine, False)

        def broken(copies, updates=(), after=()):
            raise ModelError("the disk is gone")

        transfers.send = broken
        with pytest.raises(ModelError, match="the disk is gone"):
            engine.logits(random_ids(9))
        transfers.send = send
        assert torch.equal(conversation(engine), right)


def test_a_file_cut_short_fails_clearly(heavy_gguf, tmp_path, device):
    copy = shutil.copy(heavy_gguf, tmp_path)
    with load_with(copy, device, STREAMED, ram=0) as engine:
        conversation(engine)
        os.truncate(copy, heavy_gguf.stat().st_size // 2)
        with pytest.raises(ModelError, match="changed while in use"):
            conversation(engine)
