"""RAM as a cache between the device and the disk. Without a GPU a fake one runs, which copies late."""

import ctypes
import errno
import itertools
import os
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.fake_gpu import FakeGpu
from support.placement import (
    DETERMINISTIC,
    LAYERS,
    STORED_BYTES,
    Forward,
    cached_experts,
    load_with,
    random_ids,
    watch_transfers,
)

from headrace.errors import ModelError
from headrace.kernels.backend import open_backend
from headrace.offload import host_experts
from headrace.offload.pinning import RESERVE_BYTES
from headrace.offload.staging import BUFFERS
from headrace.offload.transfer import CudaTransferQueue
from headrace.platforms.files import BLOCK
from headrace.runner.batch import BatchEntry

IN_RAM, CONTEXT = 10, 384  # experts of each layer; tokens enough to prefetch
TOKENS = range(20, 32)


@pytest.fixture
def backend(monkeypatch):
    monkeypatch.setattr(
        "headrace.offload.budgets.ram_for_experts", lambda *_, **__: LAYERS * IN_RAM * STORED_BYTES
    )
    return open_backend("cuda") if torch.cuda.is_available() else FakeGpu(monkeypatch).backend


@pytest.fixture
def engine(heavy_gguf, backend):
    with load_with(heavy_gguf, backend, 0.5, CONTEXT) as engine:
        yield engine


def in_ram(engine):
    layers = enumerate(engine.runner.arena.cache.layers)
    return {(layer, int(expert)) for layer, own in layers for expert in np.flatnonzero(own.ram.present)}


def steps(engine, tokens=TOKENS):
    return torch.cat([engine.logits([token]) for token in tokens])


def assert_ram_holds_the_files_bytes(engine):
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    ram = engine.runner.streamer.transfers.ram
    for layer, expert in in_ram(engine):
        layout = engine.runner.arena.cache.layers[layer].layout
        for tensor, nbytes, _ in layout.parts:
            held = ctypes.string_at(int(ram.host_addresses(tensor, layout.count)[expert]), nbytes)
            assert held == tensor.bytes[expert * nbytes :][:nbytes].tobytes()


@pytest.mark.parametrize("pinned", [1, 0.5], ids=["pinned", "half pinned"])
def test_experts_change_places_and_no_bit(heavy_gguf, backend, pinned, monkeypatch):
    def conversation():
        with engine.session() as session:
            lengths = [*[1] * 12, 30, 3, *[1] * 12]
            return torch.stack([session.prefill(random_ids(n, seed)) for seed, n in enumerate(lengths)])

    with load_with(heavy_gguf, backend, 9, CONTEXT) as engine:
        right = conversation()
    monkeypatch.setattr(host_experts, "LARGEST_REGION", STORED_BYTES)  # of three parts of experts
    buffers = RESERVE_BYTES + BUFFERS * CudaTransferQueue.BUFFER_BYTES
    offload = replace(DETERMINISTIC, pin_limit=buffers + int(pinned * LAYERS * IN_RAM * STORED_BYTES))
    with load_with(heavy_gguf, backend, 0.5, CONTEXT, offload=offload) as engine:
        assert bool(engine.runner.streamer.transfers.ram.pinning.unpinned) == (pinned < 1)
        before = in_ram(engine)
        assert torch.equal(conversation(), right)
        assert len(in_ram(engine) - before) > LAYERS
        assert_ram_holds_the_files_bytes(engine)


def test_a_token_reads_only_what_neither_holds(engine):
    sent = watch_transfers(engine)
    for token in TOKENS:
        held, read = in_ram(engine), engine.tiers.bytes_read
        sent.clear()
        engine.logits([token])
        lacking = len(set(sent) - held)
        assert 0 <= engine.tiers.bytes_read - read - lacking * STORED_BYTES <= lacking * 3 * BLOCK
    assert engine.tiers.bytes_read


def test_what_is_in_use_leaves_the_disk_alone_and_is_held_once(engine):
    """These tokens use more experts than the device holds, and fewer than it and RAM together."""
    steps(engine, [*TOKENS[:7]] * 2)
    read, fetched = engine.tiers.bytes_read, engine.tiers.uses.fetched
    steps(engine, TOKENS[:7])
    assert engine.tiers.bytes_read == read and engine.tiers.uses.fetched > fetched
    assert len(in_ram(engine) & cached_experts(engine)) <= LAYERS


def test_a_long_prompt_evicts_nothing_that_decode_uses(engine):
    right = steps(engine, [*TOKENS[:3]] * 2)[3:]
    prefill = Forward(engine, BatchEntry(engine.kv_cache.open(), random_ids(CONTEXT - 8)))
    for done in prefill:
        assert torch.equal(engine.logits([TOKENS[done - 1]])[0], right[done - 1])
    read = engine.tiers.bytes_read
    assert torch.equal(steps(engine, TOKENS[:3]), right)
    assert engine.tiers.bytes_read == read


@pytest.mark.parametrize("good_reads", [4, 40])
def test_a_failed_or_cancelled_pass_leaves_no_expert_half_written(engine, good_reads):
    right, preadv, reads = steps(engine, TOKENS[:4]), os.preadv, itertools.count()

    def failing(*arguments):
        if next(reads) >= good_reads:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(*arguments)

    with closing(Forward(engine, BatchEntry(engine.kv_cache.open(), random_ids(40)))) as cancelled:
        next(cancelled)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match="Input/output error"):
        patch.setattr(os, "preadv", failing)
        engine.logits(random_ids(40, seed=1))
    assert_ram_holds_the_files_bytes(engine)
    assert torch.equal(steps(engine, TOKENS[:4]), right)
