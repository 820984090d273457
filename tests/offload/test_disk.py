"""Engines whose experts are on the GPU, in RAM and on disk."""

import errno
import logging
import os
import shutil

import numpy as np
import pytest
import torch
from support.placement import (
    EXPERTS,
    LAYERS,
    STORED_BYTES,
    cached_experts,
    let_the_device_fetch,
    load_with,
    random_ids,
)

import headrace
from headrace.config import OffloadConfig
from headrace.errors import ModelError
from headrace.offload.streamer import WeightStreamer
from headrace.platforms.files import BLOCK
from headrace.runner.forward import ForwardPass
from headrace.sizes import GIB

IN_RAM = 8  # experts of each layer
WHOLE_BLOCKS = 1 + 3 * BLOCK / STORED_BYTES  # the read of each matrix may begin early
CONTEXT = 384  # the shortest at which experts are prefetched is 342


def conversation(engine, lengths=(5, 1, 1)):
    with engine.session() as session:
        return torch.stack([session.prefill(random_ids(length, seed)) for seed, length in enumerate(lengths)])


@pytest.fixture
def tiered(heavy_gguf, device, tmp_path, monkeypatch):
    copy = shutil.copy(heavy_gguf, tmp_path / "model.gguf")
    monkeypatch.setattr(
        "headrace.offload.budgets.ram_for_experts", lambda *_, **__: LAYERS * IN_RAM * STORED_BYTES
    )
    with load_with(copy, device, 0.5, CONTEXT) as engine:
        yield engine


def test_a_long_prompt_reads_once_what_neither_gpu_nor_ram_holds(tiered, heavy_gguf, device):
    before, ids = cached_experts(tiered), random_ids(CONTEXT)
    assert tiered.tiers.bytes_read == 0
    ours = tiered.session().prefill(ids)
    kept, tiers = before & cached_experts(tiered), tiered.tiers
    assert max(expert for _, expert in kept) < EXPERTS - IN_RAM
    assert (tiers.card_bytes, tiers.ram_bytes) == (len(kept) * STORED_BYTES, LAYERS * IN_RAM * STORED_BYTES)
    assert tiers.disk_bytes == (LAYERS * (EXPERTS - IN_RAM) - len(kept)) * STORED_BYTES
    assert tiers.disk_bytes <= tiers.bytes_read <= tiers.disk_bytes * WHOLE_BLOCKS
    with load_with(heavy_gguf, device, 9, CONTEXT) as resident:
        assert torch.equal(resident.session().prefill(ids), ours)


@pytest.mark.parametrize("device_fetch", [False, True])
def test_gpu_and_ram_that_hold_all_between_them_never_need_the_disk(
    heavy_gguf, device, monkeypatch, device_fetch
):
    lengths, lacking = (5, *[1] * 30, CONTEXT - 60, 1, 20), 3
    with load_with(heavy_gguf, device, 9, CONTEXT) as resident:
        right = conversation(resident, lengths)
    room = LAYERS * (EXPERTS - lacking) * STORED_BYTES
    monkeypatch.setattr("headrace.offload.budgets.ram_for_experts", lambda *_, **__: room)
    fill = WeightStreamer.finish_loading

    def fill_after_compiling(streamer, *arguments):
        """On a GPU, that leaves any experts in the cache."""
        streamer._cache.layers[0].put(np.array([EXPERTS - 1]), np.array([0]))
        fill(streamer, *arguments)

    monkeypatch.setattr(WeightStreamer, "finish_loading", fill_after_compiling)
    with load_with(heavy_gguf, device, 0.5, CONTEXT) as engine:
        runner = engine.runner
        let_the_device_fetch(engine, device_fetch)
        for _ in range(2):
            assert torch.equal(conversation(engine, lengths), right)
            runner.arena.cache.clear()  # as after a fault
        assert cached_experts(engine) == {
            (layer, expert) for layer in range(LAYERS) for expert in range(lacking)
        }
        assert engine.tiers.uses.fetched > 0 == engine.tiers.bytes_read


def test_a_step_that_reads_the_disk_is_a_piecewise_graph(heavy_gguf, device, monkeypatch):
    with load_with(heavy_gguf, device, 9, CONTEXT) as resident:
        right = conversation(resident, [1] * 20)
    monkeypatch.setattr(
        "headrace.offload.budgets.ram_for_experts", lambda *_, **__: LAYERS * IN_RAM // 2 * STORED_BYTES
    )
    with load_with(heavy_gguf, device, 0.8, CONTEXT) as engine:  # a stream buffer must hold a token's experts
        assert all(map(engine.plan.workspace_for(1).is_one_group, engine.plan.footprint.moe_specs))
        if device == "cuda":  # a CPU has no graphs
            monkeypatch.setattr(ForwardPass, "_run_layers", None)
        assert torch.equal(conversation(engine, [1] * 20), right)
        assert engine.tiers.bytes_read > 0


def test_a_failed_read_leaves_no_expert_half_copied(tiered):
    right, preadv = conversation(tiered), os.preadv

    def garbling(descriptor, buffers, offset):
        count = preadv(descriptor, buffers, offset)
        buffers[0][:count] = bytes(count)
        raise OSError(errno.EIO, "Input/output error")

    for length in (30, CONTEXT):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match="Input/output error"):
            patch.setattr(os, "preadv", garbling)
            conversation(tiered, [length])
        assert torch.equal(conversation(tiered), right)


def test_a_file_emptied_under_its_embeddings_fails_clearly(tiered):
    conversation(tiered)
    os.truncate(tiered.file.path, 0)
    with pytest.raises(ModelError, match=r"model\.gguf was changed while in use"):
        conversation(tiered)


def test_limits_mirrors_and_a_lack_of_o_direct_change_no_logit(
    tiny_gguf, device, tmp_path, monkeypatch, caplog
):
    with load_with(tiny_gguf, device, 0, 64) as engine:
        right = conversation(engine)
        assert not engine.tiers.emulated and not engine.tiers.bytes_read
    plain_open = os.open

    def refusing(path, flags, *rest, **more):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return plain_open(path, flags, *rest, **more)

    shutil.copy(tiny_gguf, tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "open", refusing)
    offload = OffloadConfig(mirrors=(tmp_path,), link_limit=6 * 10**9, disk_limit=500 * 10**6, cpu_share=0)
    with caplog.at_level(logging.WARNING), load_with(tiny_gguf, device, 0, 64, 0, offload) as engine:
        assert torch.equal(conversation(engine), right)
        assert engine.tiers.emulated and engine.tiers.bytes_read and len(engine.tiers.read_by_drive) == 2
    for message in ("has no O_DIRECT", "emulated: those of a link of 6GB/s", "drives of 500MB/s"):
        assert message in caplog.text


def test_the_options_reach_the_engine(tiny_gguf, tmp_path):
    with headrace.load(
        tiny_gguf, device="cpu", context=64, link_limit="6GB/s", disk_limit=" 1 GiB"
    ) as engine:
        assert (engine.tiers.link_limit, engine.tiers.disk_limit) == (6 * 10**9, GIB)
    with pytest.raises(ModelError, match=f"the mirror {tmp_path} has no {tiny_gguf.name}"):
        headrace.load(tiny_gguf, device="cpu", mirrors=str(tmp_path))
