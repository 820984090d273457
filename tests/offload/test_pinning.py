"""Drivers that refuse to pin, or pin elsewhere, change no logit.

A CPU goes through the motions of pinning if it is given a limit. A fake driver then decides.
"""

import ctypes
import logging
import mmap
import os
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from support.logits import tolerance
from support.placement import (
    DETERMINISTIC,
    EXPERTS,
    LAYERS,
    STORED_BYTES,
    Forward,
    load_with,
    plan_for,
    random_ids,
)

import headrace
from headrace.config import OffloadConfig
from headrace.formats.gguf import GgufFile
from headrace.offload import host_experts, pinning, transfer
from headrace.offload.pinning import Pinner
from headrace.offload.staging import BUFFERS
from headrace.offload.transfer import CudaTransferQueue, TransferQueue
from headrace.planner.execution import TransferMode
from headrace.platforms.cuda import Driver, PinError
from headrace.runner.batch import BatchEntry
from headrace.runner.logits import Logits
from headrace.sizes import GIB, MIB

LENGTHS = 1, 1, 3, 20, 100, 1, 345, 1  # fetched by the device, sent by the host, and prefetched
ALL_BYTES, LAYER_BYTES = LAYERS * EXPERTS * STORED_BYTES, EXPERTS * STORED_BYTES
UNLIMITED = replace(DETERMINISTIC, pin_limit=64 * GIB)


def conversation(engine, lengths=LENGTHS):
    with engine.session() as session:
        return torch.stack([session.prefill(random_ids(length, seed)) for seed, length in enumerate(lengths)])


@pytest.fixture(scope="module")
def resident(heavy_gguf):
    logits = {}

    def on(device):
        if device not in logits:
            with load_with(heavy_gguf, device, 9) as engine:
                logits[device] = conversation(engine)
        return logits[device]

    return on


@pytest.fixture
def driver(device, monkeypatch):
    """Grants what its `allows` does. On a GPU, the real driver does the rest."""

    class FakeDriver:
        pinned, real = {}, Driver() if device == "cuda" else None

        def allows(self, memory):
            return True

        def register(self, memory):
            if not self.allows(memory):
                raise PinError("the driver answers CUDA_ERROR_NOT_SUPPORTED")
            self.pinned[memory.ctypes.data] = memory.nbytes
            return self.real.register(memory) if self.real else self.elsewhere(memory)

        def unregister(self, memory):
            del self.pinned[memory.ctypes.data]
            if self.real:
                self.real.unregister(memory)

        def elsewhere(self, memory):
            return memory.ctypes.data

    def with_driver(*arguments):
        pinner = Pinner(*arguments)
        pinner._driver = fake
        return pinner

    fake = FakeDriver()
    monkeypatch.setattr(transfer, "Pinner", with_driver)
    monkeypatch.setattr(pinning, "RESERVE_BYTES", MIB)
    monkeypatch.setattr(host_experts, "THREADS", 1)  # so that the first layer gets what little there is
    for kind in (TransferQueue, CudaTransferQueue):
        monkeypatch.setattr(kind, "BUFFER_BYTES", 16 * 4096)  # all of them hold six experts
    return fake


@pytest.fixture
def capped(driver):
    """The system grants the buffers, and one layer."""
    cap = MIB + BUFFERS * TransferQueue.BUFFER_BYTES + LAYER_BYTES + 4 * mmap.PAGESIZE
    driver.allows = lambda memory: sum(driver.pinned.values()) + memory.nbytes <= cap
    return driver


def test_a_file_that_cannot_be_pinned_is_copied_in_regions(
    heavy_gguf, device, driver, resident, monkeypatch, caplog
):
    right = resident(device)
    monkeypatch.setattr(host_experts, "LARGEST_REGION", 5 * STORED_BYTES // 3)
    driver.allows = lambda memory: memory.flags.writeable and memory.nbytes <= 2 * MIB
    with caplog.at_level(logging.INFO), load_with(heavy_gguf, device, 0.5, offload=UNLIMITED) as engine:
        runner = engine.runner
        assert runner.streamer.transfers.ram.pinning[:3] == (0, ALL_BYTES, 0)
        assert engine.runner.streamer.fetch and not runner.workers.stager
        assert torch.equal(conversation(engine), right)
    assert (
        "pinned in a copy, because the file cannot be pinned (the driver answers CUDA_ERROR_NOT"
        in caplog.text
    )


def cached_bytes(tensor):
    """Of its pages, by the system's own account."""
    start = tensor.offset // mmap.PAGESIZE * mmap.PAGESIZE
    pages, flags = tensor.shard.bytes[start:], np.zeros(-(-tensor.nbytes // mmap.PAGESIZE), np.uint8)
    words = map(ctypes.c_uint64, (pages.ctypes.data, tensor.nbytes, flags.ctypes.data))
    assert ctypes.CDLL(None).mincore(*words) == 0
    return int((flags & 1).sum()) * mmap.PAGESIZE


def test_copied_experts_leave_the_page_cache(heavy_gguf, device, driver, tmp_path):
    path = shutil.copy(heavy_gguf, tmp_path / "model.gguf")
    with GgufFile(path) as file:
        tensor = file.tensors["blk.1.ffn_up_exps.weight"]
        os.fsync(tensor.shard.descriptor)
        os.posix_fadvise(tensor.shard.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_bytes(tensor):
            pytest.skip("this file system cannot give up its pages")
        assert path.read_bytes() and cached_bytes(tensor) >= tensor.nbytes
    driver.allows = lambda memory: memory.flags.writeable
    with load_with(path, device, 0.5, offload=replace(UNLIMITED, cpu_share=0.5, threads=1)) as engine:
        conversation(engine)
        tensors = [tensor for name, tensor in engine.file.tensors.items() if "_exps" in name]
        assert sum(map(cached_bytes, tensors)) < ALL_BYTES / 4  # large pages at its ends may stay


def test_kernels_use_the_address_that_the_driver_gives(heavy_gguf, driver, resident, device):
    """As under WSL2. The host's address is poisoned, so only a kernel that uses the other can be right."""
    if device == "cuda":
        pytest.skip("the address is the real driver's")
    right, aliases = resident(device), {}

    def elsewhere(memory):
        aliases[memory.ctypes.data] = memory, memory.copy()
        return aliases[memory.ctypes.data][1].ctypes.data

    driver.elsewhere = elsewhere
    with load_with(heavy_gguf, device, 0.5, offload=replace(UNLIMITED, pin="copy")) as engine:
        for memory, _ in aliases.values():
            memory[:] = 0xFF
        assert torch.equal(conversation(engine, LENGTHS[:4]), right[:4])
        assert engine.tiers.uses.fetched > 0


@pytest.mark.parametrize("cpu_share", [0, 0.5])
def test_experts_beyond_a_cap_are_staged(heavy_gguf, device, capped, resident, cpu_share, caplog):
    right, offload = resident(device), replace(UNLIMITED, cpu_share=cpu_share, threads=1)
    with caplog.at_level(logging.INFO), load_with(heavy_gguf, device, 0.5, offload=offload) as engine:
        runner = engine.runner
        assert runner.workers.stager.layers == {1, 2}
        assert plan_for(engine, 100).transfer is TransferMode.DEVICE_ON_DEMAND
        ours = conversation(engine)
        assert (engine.tiers.uses.on_cpu > 0) == bool(cpu_share) and engine.tiers.bytes_read == 0
        assert runner.workers.stager.measure([0] * LAYERS) > 0
    if cpu_share:
        assert ((ours - right).norm(dim=1) / right.norm(dim=1)).median() < tolerance(device)
    else:
        assert torch.equal(ours, right)
    assert "not pinned, because the driver answers" in caplog.text
    assert device == "cpu" or not capped.pinned


@pytest.mark.parametrize("length", [40, 400])
def test_a_staged_step_interleaved_with_a_prefill_disturbs_nothing(heavy_gguf, device, capped, length):
    """They share the staging buffers."""
    ids = random_ids(length)
    with load_with(heavy_gguf, device, 0.5, offload=replace(UNLIMITED, threads=1)) as engine:
        right, short = engine.logits(ids, length - 1), [engine.logits([token]) for token in range(4)]
        for done in (out := Forward(engine, BatchEntry(engine.kv_cache.open(), ids))):
            assert torch.equal(engine.logits([done]), short[done])
        assert torch.equal(out.values, right)
        with closing(Forward(engine, BatchEntry(engine.kv_cache.open(), ids))) as cancelled:
            next(cancelled), next(cancelled)
        assert torch.equal(engine.logits([0]), short[0])


def test_experts_that_were_never_staged_do_not_stay_in_the_cache(heavy_gguf, device, capped):
    with load_with(heavy_gguf, device, 0.5, offload=replace(UNLIMITED, threads=1)) as engine:
        workers, ids = engine.runner.workers, random_ids(35)
        right, queue = engine.logits(ids), workers.stager.queue
        engine.runner.arena.cache.clear()
        workers.pool.close()
        workers.stager.queue = queue._replace(timeout=0.01)
        with pytest.raises(headrace.HeadraceError, match="the CPU took too long"):
            engine.logits(ids)
        engine.threads, workers.stager.queue = 1, queue
        assert torch.equal(engine.logits(ids), right)


def test_with_nothing_pinned_the_host_sends_all(heavy_gguf, device, resident, caplog):
    right = resident(device)
    with load_with(heavy_gguf, device, 0.5, offload=OffloadConfig(pin_limit=0, cpu_share=0.5)) as engine:
        assert torch.equal(conversation(engine), right)
        assert not engine.runner.streamer.fetch
    assert "even the staging buffers are not pinned" in caplog.text
    assert "the CPU computes no experts" in caplog.text


def test_the_cpu_experts_buffers_shrink_to_a_limit(heavy_gguf, device, driver):
    offload = OffloadConfig(
        pin_limit=MIB + BUFFERS * TransferQueue.BUFFER_BYTES + MIB // 8, cpu_share=0.5, threads=1
    )
    with load_with(heavy_gguf, device, 0.5, offload=offload) as engine:
        assert 20 <= engine.runner.workers.experts.tokens < 100
        engine.logits(random_ids(100))
        assert engine.tiers.uses.on_cpu == 0
        engine.logits(random_ids(20, seed=1))
        assert engine.tiers.uses.on_cpu > 0


def test_experts_leave_a_reserve_for_buffers_that_are_pinned_later(heavy_gguf, device, capped):
    with load_with(heavy_gguf, device, 0.5, offload=replace(UNLIMITED, threads=1)):
        assert capped.allows(np.empty(MIB, np.uint8))


def test_a_transfer_buffer_is_given_even_if_it_cannot_be_pinned(monkeypatch):
    empty = torch.empty

    def refusing(*shape, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*shape, **options)

    monkeypatch.setattr(torch, "empty", refusing)
    assert Logits.empty(2, 100, pinned=True).values.shape == (2, 100)
