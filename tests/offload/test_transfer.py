"""The transfer queue, with its staging buffers and drives, on a file of noise."""

import errno
import gc
import heapq
import os
import shutil
import threading
import weakref
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.fake_gpu import FakeGpu
from support.placement import load_with

from headrace.config import OffloadConfig
from headrace.errors import ModelError
from headrace.formats.gguf import Shard, StoredTensor
from headrace.formats.types import Type
from headrace.offload import disk, host_experts
from headrace.offload.disk import Drive, Drives
from headrace.offload.host_experts import HeldTensor, runs_of
from headrace.offload.pinning import RESERVE_BYTES
from headrace.offload.staging import BUFFERS, Copy, measure_drive, reads_for
from headrace.offload.transfer import CudaTransferQueue, TableUpdate, TransferQueue
from headrace.platforms.files import BLOCK
from headrace.progress import silent
from headrace.sizes import MIB

OFFSET, SIZE = 1056, 3 * MIB + 777  # neither end is at a block, and the tensor ends the file
NOISE = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)

on_fake_gpu = pytest.mark.parametrize("device", ["fake"], indirect=True)


@pytest.fixture
def gpu(monkeypatch):
    return FakeGpu(monkeypatch)


@pytest.fixture(params=["cpu", "cuda" if torch.cuda.is_available() else "fake"])
def device(request):
    return (
        request.getfixturevalue("gpu").backend.device
        if request.param == "fake"
        else torch.device(request.param)
    )


@pytest.fixture
def tensor(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "noise.gguf"
    path.write_bytes(bytes(OFFSET) + NOISE.tobytes())
    os.utime(path, (0, 0))  # so that even a coarse clock shows a change
    return StoredTensor("noise", Type.I8, (SIZE,), Shard(path, -1, np.memmap(path, mode="r")), OFFSET, SIZE)


@pytest.fixture
def mirror(tensor, tmp_path):
    (tmp_path / "mirror").mkdir()
    return shutil.copy(tensor.shard.path, tmp_path / "mirror" / "noise.gguf")


@pytest.fixture
def open_queue(tensor, device, monkeypatch):
    """Its staging buffers are so small that each is used several times."""
    kind = TransferQueue if device.type == "cpu" else CudaTransferQueue
    monkeypatch.setattr(kind, "BUFFER_BYTES", 8 * BLOCK)
    with ExitStack() as queues:

        def opened(ram_from=SIZE, folders=(), limit=None, **pinning):
            config = OffloadConfig(link_limit=limit, **pinning)
            arena = torch.zeros(SIZE, dtype=torch.uint8, device=device)
            queue = queues.enter_context(closing(kind(arena, Drives([tensor.shard.path], folders), config)))
            queue.hold([HeldTensor(tensor, SIZE, ram_from)])  # each byte is an expert
            queue.finish_pinning(silent)
            queue.finish_loading()
            return queue

        yield opened


def send_all(queue, tensor):
    """The whole tensor, in several sends."""
    queue.reset()
    queue._memory.zero_()
    for start in range(0, SIZE, MIB):
        queue.send([Copy(tensor, start, min(MIB, SIZE - start), start)], after=[queue.mark()])
    queue.wait(queue.latest)
    return queue._memory.cpu().numpy()


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(OFFSET + SIZE - 1)
        file.write(bytes([NOISE[-1] ^ 1]))


@pytest.mark.parametrize("ram_from", [0, MIB + 96, SIZE])
@pytest.mark.parametrize("way", ["default", "copy", "limited"])
def test_any_copies_arrive_from_ram_and_disk(open_queue, tensor, device, ram_from, way, monkeypatch):
    monkeypatch.setattr(host_experts, "LARGEST_REGION", MIB // 2)
    limit = RESERVE_BYTES * (device.type == "cuda") + BUFFERS * 8 * BLOCK + MIB
    pinning = {"default": {}, "copy": {"pin": "copy"}, "limited": {"pin_limit": limit}}[way]
    queue, random = open_queue(ram_from, **pinning), np.random.default_rng(ram_from)
    order = random.permutation(300)
    edges = [0, *np.sort(random.choice(np.arange(1, SIZE), len(order) - 1, replace=False)).tolist(), SIZE]
    right, copies = np.zeros(SIZE, np.uint8), []
    for start, stop in ((edges[index], edges[index + 1]) for index in order):
        copies.append(Copy(tensor, start, stop - start, SIZE - stop))
        right[SIZE - stop : SIZE - start] = NOISE[start:stop]
    for some in (copies[:1], copies[1:20], copies[20:]):
        queue.send(some, after=[queue.mark()])
    queue.wait(queue.latest)
    assert np.array_equal(queue._memory.cpu(), right)
    assert ram_from <= sum(queue.drives.bytes_read.values()) <= ram_from * 1.1
    assert queue.pins == (queue._memory.is_cuda or way != "default")
    held = SIZE - ram_from
    if way == "limited" and held:
        assert queue.ram.pinning[:3] == (0, MIB, held - MIB)
    elif way == "copy":
        assert queue.ram.pinning[:3] == (0, held, 0)


def test_neighbors_share_a_read_and_a_long_copy_is_cut_at_blocks(tensor):
    copies = [Copy(tensor, start, 1000, 0) for start in (1000, 0, 2000)] + [Copy(tensor, MIB, MIB, 0)]
    reads = [(read.offset, read.nbytes) for read in reads_for(copies, MIB, from_disk=True)]
    assert reads == [(0, OFFSET + 3000), (MIB, MIB), (2 * MIB, OFFSET)]


def test_later_sends_are_read_while_an_earlier_one_is_held_up(open_queue, tensor, monkeypatch):
    queue, preadv, announced, overtaken = open_queue(), os.preadv, threading.Event(), threading.Event()

    def holding(descriptor, buffers, offset):
        if offset == 2 * MIB:
            overtaken.set()
        assert (overtaken if offset == MIB else announced).wait(30)
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", holding)
    for start in (0, MIB, 2 * MIB):
        queue.send([Copy(tensor, start, 100, start)])
    announced.set()
    queue.wait(queue.latest)
    assert np.array_equal(queue._memory[MIB : MIB + 100].cpu(), NOISE[MIB : MIB + 100])


@pytest.mark.parametrize("fault", ["Input/output error", "gave nothing"])
@pytest.mark.parametrize("good_reads", [0, BUFFERS + 3])
def test_a_bad_read_spoils_all_later_sends_until_the_next_pass(open_queue, tensor, fault, good_reads):
    queue, preadv = open_queue(), os.preadv

    def faulty(descriptor, buffers, offset):
        if offset != good_reads * queue.BUFFER_BYTES:
            return preadv(descriptor, buffers, offset)
        if fault == "gave nothing":
            return 0
        raise OSError(errno.EIO, fault)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match=f"noise.gguf.*{fault}"):
        patch.setattr(os, "preadv", faulty)
        send_all(queue, tensor)
    with pytest.raises(ModelError, match=fault):  # as for a step interleaved with the failed pass
        queue.send([])
    assert np.array_equal(send_all(queue, tensor), NOISE)


def test_a_short_read_is_continued(open_queue, tensor, monkeypatch):
    queue, preadv = open_queue(), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: preadv(file, [buffers[0][:BLOCK]], at))
    assert np.array_equal(send_all(queue, tensor), NOISE)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: os.truncate(path, MIB + 5), "changed while in use"),
        (lambda path: path.write_bytes(bytes(OFFSET + SIZE)), "changed while in use"),
        (lambda path: path.unlink(), "removed while in use"),
    ],
)
def test_a_harmed_file_is_refused_and_only_a_removed_one_can_be_put_back(
    open_queue, tensor, mirror, harm, message
):
    queue = open_queue(2 * MIB)
    harm(tensor.shard.path)
    for _ in range(2):
        with pytest.raises(ModelError, match=message):
            send_all(queue, tensor)
    shutil.copy(mirror, tensor.shard.path)
    if message.startswith("removed"):
        assert np.array_equal(send_all(queue, tensor), NOISE)
    else:
        with pytest.raises(ModelError, match="load the model again"):
            send_all(queue, tensor)


@pytest.mark.parametrize("ram_from", [0, SIZE])
def test_a_change_of_one_bit_is_never_read(open_queue, tensor, ram_from):
    queue = open_queue(ram_from)
    for _ in range(2):
        flip_a_bit(tensor.shard.path)
        with pytest.raises(ModelError, match="changed while in use"):
            send_all(queue, tensor)


def test_a_few_rows_are_looked_up_safely_and_many_alike(tensor):
    table, rows = replace(tensor, shape=(100, 999), nbytes=99900), NOISE[:99900].reshape(100, -1)
    with closing(Drives([tensor.shard.path])) as some:
        for ids in (np.array([99, 0, 99]), np.arange(100)[::-1]):
            some.rows(table, ids, out := np.zeros_like(rows[ids]))
            assert np.array_equal(out, rows[ids])
        os.truncate(tensor.shard.path, 0)
        with pytest.raises(ModelError, match="changed while in use"):
            some.rows(table, np.array([5]), out[:1])


def test_mirrors_share_the_reads(open_queue, tensor, mirror):
    queue = open_queue(folders=[mirror.parent, tensor.shard.path.parent, mirror.parent / "../mirror"])
    for drive in queue.drives._drives:
        drive._limit = 50 * MIB  # or one could finish everything before the other is needed
    assert np.array_equal(send_all(queue, tensor), NOISE)
    own, mirrored = queue.drives.bytes_read.values()
    assert min(own, mirrored) > 0


def test_a_mirror_is_compared_once_and_refused_if_one_bit_differs(tensor, mirror, monkeypatch):
    monkeypatch.setattr(disk, "CHUNK_BYTES", MIB)
    reports, before = [], mirror.stat()
    for _ in range(2):
        Drives([tensor.shard.path], [mirror.parent], progress=lambda *report: reports.append(report)).close()
    assert reports == [("Comparing a mirror", done, 4) for done in (1, 2, 3, 4)]
    while mirror.stat().st_ctime_ns == before.st_ctime_ns:
        flip_a_bit(mirror)
    os.utime(mirror, ns=(before.st_atime_ns, before.st_mtime_ns))
    for harm, message in (
        (os.stat, "differs"),
        (lambda p: os.truncate(p, 5), "differs"),
        (os.unlink, "has no"),
    ):
        harm(mirror)
        with pytest.raises(ModelError, match=f"the mirror .* {message}"):
            Drives([tensor.shard.path], [mirror.parent])


@pytest.mark.parametrize("rates", [(1000, 1000), (7000, 3500, 1500), (7000, 100)])
def test_drives_add_their_rates(rates, monkeypatch):
    """On a fake clock, with 16 reads in flight. A drive's own limit stands in for its speed."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(disk, "time", clock)
    some, under_way, size = [Drive(None, {}, rate * MIB) for rate in rates], [], 8 * MIB
    for _ in range(2000):
        drive = min(some, key=lambda drive: drive.seconds_for(size))
        heapq.heappush(under_way, (drive.begin(size), some.index(drive)))
        if len(under_way) == 16:
            clock.now, index = heapq.heappop(under_way)
            some[index].end(size)
    assert [drive.bytes_read / MIB / clock.now for drive in some] == pytest.approx(rates, abs=sum(rates) / 50)


def test_a_link_limit_holds_back_the_transfer_thread_and_not_the_sender(open_queue, tensor, monkeypatch):
    queue, pauses = open_queue(limit=1000 * MIB), []
    paced = queue._paced

    def spy(after, seconds):
        pauses.append((seconds, threading.current_thread() is threading.main_thread()))
        return paced(after, seconds)

    monkeypatch.setattr(queue, "_paced", spy)
    assert np.array_equal(send_all(queue, tensor), NOISE)
    assert pauses == [(0.001, False)] * 3 + [(777 / (1000 * MIB), False)]


def test_tensors_that_share_a_page_are_pinned_as_one(tensor):
    a, b, c, d = (StoredTensor(n, Type.I8, (MIB,), tensor.shard, OFFSET + n * MIB, MIB) for n in range(4))
    runs = runs_of([HeldTensor(d, 2, 1), HeldTensor(c, 2, 2), HeldTensor(b, 2, 0), HeldTensor(a, 2, 0)])
    assert [(run.start, run.stop, [held.tensor for held in run.tensors]) for run in runs] == [
        (0, OFFSET + 2 * MIB, [a, b]),
        (7 * MIB // 2, OFFSET + 4 * MIB, [d]),
    ]


def test_a_drives_rate_is_its_bytes_over_the_time(tensor, monkeypatch):
    clock = SimpleNamespace(monotonic=iter([10, 10.1, 12]).__next__)
    monkeypatch.setattr("headrace.offload.staging.time", clock)
    assert measure_drive(tensor.shard.path) == (OFFSET + SIZE) / 2


@on_fake_gpu
@pytest.mark.parametrize("ram_from", [0, SIZE], ids=["pinned", "disk"])
def test_a_copy_waits_for_its_marker_and_the_computation_for_the_copy(open_queue, tensor, gpu, ram_from):
    queue, seen = open_queue(ram_from), []
    gpu.compute.stalled, memory = True, queue._memory.numpy()
    gpu.compute.enqueue(lambda: seen.append(memory[:100].copy()))
    queue.send([Copy(tensor, 0, 100, 0)], after=[queue.mark()])
    arrival = queue.latest
    queue.wait(arrival)
    gpu.compute.enqueue(lambda: seen.append(memory[:100].copy()))
    assert not seen and not memory.any()  # the host has waited for neither stream
    arrival.result().synchronize()  # as if the copy engine were the faster
    gpu.compute.synchronize()
    assert np.array_equal(seen, [np.zeros(100), NOISE[:100]])


@on_fake_gpu
def test_a_table_update_is_read_when_it_is_sent(open_queue):
    queue, values = open_queue(), np.arange(4)
    queue.send([], [TableUpdate(values, table := torch.zeros(4, dtype=torch.int64))])
    values[:] = -1
    queue.wait(queue.latest)
    assert table.tolist() == [0, 1, 2, 3]


@on_fake_gpu
def test_no_part_of_a_failed_send_lands_after_the_failure_is_raised(open_queue, tensor, gpu, monkeypatch):
    queue, preadv = open_queue(), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: 0 if at else preadv(file, buffers, at))
    queue.send([Copy(tensor, 0, 2 * queue.BUFFER_BYTES, 0)])
    with pytest.raises(ModelError, match="gave nothing"):
        queue.wait(queue.latest)
    assert gpu.idle and np.array_equal(queue._memory[:100], NOISE[:100])


@on_fake_gpu
def test_a_link_limit_holds_back_the_arrival_on_the_gpu(open_queue, tensor, gpu):
    queue = open_queue(0, limit=MIB)
    queue.send([Copy(tensor, 0, 2 * MIB, 0)])
    assert gpu.driver.slept == 0
    queue.wait(queue.latest)
    assert gpu.driver.slept == 2


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_an_engines_memory_is_unpinned_once_the_gpu_is_idle_and_without_a_collection(gpu, heavy_gguf, closed):
    engine = load_with(heavy_gguf, gpu.backend, 0.5, 64)
    gpu.graphs.clear()  # fake ones hold their operands
    gc.disable()
    try:
        engine.logits([7])
        arena, transfers = weakref.ref(engine.runner.arena.memory), engine.runner.streamer.transfers
        transfers.send([Copy(engine.file.tensors["blk.0.ffn_up_exps.weight"], 0, 100, 0)])
        assert gpu.driver.pinned and not gpu.idle
        if closed:
            engine.close()
        del engine, transfers
        assert not gpu.driver.pinned and arena() is None
    finally:
        gc.enable()
