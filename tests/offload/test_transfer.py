"""The link, its reader and its drives, on a file of noise."""

import errno
import heapq
import os
import shutil
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from headrace.config import OffloadConfig
from headrace.errors import ModelError
from headrace.formats.gguf import Shard, StoredTensor
from headrace.formats.types import Type
from headrace.offload import disk, host_experts
from headrace.offload import disk as mirrors
from headrace.offload.disk import Drive, Drives
from headrace.offload.host_experts import HeldTensor, runs_of
from headrace.offload.pinning import RESERVE_BYTES
from headrace.offload.staging import BUFFERS, Copy, measure_drive, reads_for
from headrace.offload.transfer import CudaTransferQueue, TransferQueue
from headrace.platforms.files import BLOCK
from headrace.progress import silent
from headrace.sizes import MIB

OFFSET, SIZE = 1056, 3 * MIB + 777  # neither end is at a block, and the tensor ends the file
NOISE = np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)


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
def open_link(tensor, device, monkeypatch):
    """Its buffers are so small that the ring goes round."""
    kind = TransferQueue if device == "cpu" else CudaTransferQueue
    monkeypatch.setattr(kind, "BUFFER_BYTES", 8 * BLOCK)
    with ExitStack() as links:

        def opened(ram_from=SIZE, folders=(), limit=None, **pinning):
            transport = OffloadConfig(link_limit=limit, **pinning)
            arena = torch.zeros(SIZE, dtype=torch.uint8, device=device)
            link = links.enter_context(closing(kind(arena, Drives([tensor.shard.path], folders), transport)))
            link.hold([HeldTensor(tensor, SIZE, ram_from)])  # each byte is an expert
            link.finish_pinning(silent)
            link.finish_loading()
            return link

        yield opened


def bring(link, tensor):
    """The whole tensor, in several sends."""
    link.reset()
    link._memory.zero_()
    for start in range(0, SIZE, MIB):
        link.send([Copy(tensor, start, min(MIB, SIZE - start), start)], after=[link.mark()])
    link.wait(link.latest)
    return link._memory.cpu().numpy()


def flip_a_bit(path):
    with path.open("r+b") as file:
        file.seek(OFFSET + SIZE - 1)
        file.write(bytes([NOISE[-1] ^ 1]))


@pytest.mark.parametrize("ram_from", [0, MIB + 96, SIZE])
@pytest.mark.parametrize("way", ["default", "copy", "limited"])
def test_any_copies_arrive_from_ram_and_disk(open_link, tensor, device, ram_from, way, monkeypatch):
    monkeypatch.setattr(host_experts, "LARGEST_REGION", MIB // 2)
    limit = RESERVE_BYTES * (device == "cuda") + BUFFERS * 8 * BLOCK + MIB
    pinning = {"default": {}, "copy": {"pin": "copy"}, "limited": {"pin_limit": limit}}[way]
    link, random = open_link(ram_from, **pinning), np.random.default_rng(ram_from)
    pieces = random.permutation(300)
    edges = [0, *np.sort(random.choice(np.arange(1, SIZE), len(pieces) - 1, replace=False)).tolist(), SIZE]
    right, copies = np.zeros(SIZE, np.uint8), []
    for start, stop in ((edges[piece], edges[piece + 1]) for piece in pieces):
        copies.append(Copy(tensor, start, stop - start, SIZE - stop))
        right[SIZE - stop : SIZE - start] = NOISE[start:stop]
    for some in (copies[:1], copies[1:20], copies[20:]):
        link.send(some, after=[link.mark()])
    link.wait(link.latest)
    assert np.array_equal(link._memory.cpu(), right)
    assert ram_from <= sum(link.drives.bytes_read.values()) <= ram_from * 1.1
    assert link.pins == (link._memory.is_cuda or way != "default")
    held = SIZE - ram_from
    if way == "limited" and held:
        assert link.ram.pinning[:3] == (0, MIB, held - MIB)
    elif way == "copy":
        assert link.ram.pinning[:3] == (0, held, 0)


def test_neighbours_share_a_read_and_a_long_copy_is_cut_at_blocks(tensor):
    copies = [Copy(tensor, start, 1000, 0) for start in (1000, 0, 2000)] + [Copy(tensor, MIB, MIB, 0)]
    reads = [(read.offset, read.nbytes) for read in reads_for(copies, MIB, from_disk=True)]
    assert reads == [(0, OFFSET + 3000), (MIB, MIB), (2 * MIB, OFFSET)]


def test_later_sends_are_read_while_an_earlier_one_is_held_up(open_link, tensor, monkeypatch):
    link, preadv, announced, overtaken = open_link(), os.preadv, threading.Event(), threading.Event()

    def holding(descriptor, buffers, offset):
        if offset == 2 * MIB:
            overtaken.set()
        assert (overtaken if offset == MIB else announced).wait(30)
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(os, "preadv", holding)
    for start in (0, MIB, 2 * MIB):
        link.send([Copy(tensor, start, 100, start)])
    announced.set()
    link.wait(link.latest)
    assert np.array_equal(link._memory[MIB : MIB + 100].cpu(), NOISE[MIB : MIB + 100])


@pytest.mark.parametrize("fault", ["Input/output error", "gave nothing"])
@pytest.mark.parametrize("good_reads", [0, BUFFERS + 3])
def test_a_bad_read_spoils_all_later_sends_until_the_next_pass(open_link, tensor, fault, good_reads):
    link, preadv = open_link(), os.preadv

    def faulty(descriptor, buffers, offset):
        if offset != good_reads * link.BUFFER_BYTES:
            return preadv(descriptor, buffers, offset)
        if fault == "gave nothing":
            return 0
        raise OSError(errno.EIO, fault)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ModelError, match=f"noise.gguf.*{fault}"):
        patch.setattr(os, "preadv", faulty)
        bring(link, tensor)
    with pytest.raises(ModelError, match=fault):  # as for a short pass inside the failed one
        link.send([])
    assert np.array_equal(bring(link, tensor), NOISE)


def test_a_short_read_is_continued(open_link, tensor, monkeypatch):
    link, preadv = open_link(), os.preadv
    monkeypatch.setattr(os, "preadv", lambda file, buffers, at: preadv(file, [buffers[0][:BLOCK]], at))
    assert np.array_equal(bring(link, tensor), NOISE)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: os.truncate(path, MIB + 5), "changed while in use"),
        (lambda path: path.write_bytes(bytes(OFFSET + SIZE)), "changed while in use"),
        (lambda path: path.unlink(), "removed while in use"),
    ],
)
def test_a_harmed_file_is_refused_and_only_a_removed_one_can_be_put_back(
    open_link, tensor, mirror, harm, message
):
    link = open_link(2 * MIB)
    harm(tensor.shard.path)
    for _ in range(2):
        with pytest.raises(ModelError, match=message):
            bring(link, tensor)
    shutil.copy(mirror, tensor.shard.path)
    if message.startswith("removed"):
        assert np.array_equal(bring(link, tensor), NOISE)
    else:
        with pytest.raises(ModelError, match="load the model again"):
            bring(link, tensor)


@pytest.mark.parametrize("ram_from", [0, SIZE])
def test_a_change_of_one_bit_is_never_read(open_link, tensor, ram_from):
    link = open_link(ram_from)
    for _ in range(2):
        flip_a_bit(tensor.shard.path)
        with pytest.raises(ModelError, match="changed while in use"):
            bring(link, tensor)


def test_a_few_rows_are_looked_up_safely_and_many_alike(tensor):
    table, rows = replace(tensor, shape=(100, 999), nbytes=99900), NOISE[:99900].reshape(100, -1)
    with closing(Drives([tensor.shard.path])) as some:
        for ids in (np.array([99, 0, 99]), np.arange(100)[::-1]):
            some.rows(table, ids, out := np.zeros_like(rows[ids]))
            assert np.array_equal(out, rows[ids])
        os.truncate(tensor.shard.path, 0)
        with pytest.raises(ModelError, match="changed while in use"):
            some.rows(table, np.array([5]), out[:1])


def test_mirrors_share_the_reads(open_link, tensor, mirror):
    link = open_link(folders=[mirror.parent, tensor.shard.path.parent, mirror.parent / "../mirror"])
    for drive in link.drives._drives:
        drive._limit = 50 * MIB  # or one could finish everything before the other is needed
    assert np.array_equal(bring(link, tensor), NOISE)
    own, mirrored = link.drives.bytes_read.values()
    assert min(own, mirrored) > 0


def test_a_mirror_is_compared_once_and_refused_if_one_bit_differs(tensor, mirror, monkeypatch):
    monkeypatch.setattr(mirrors, "CHUNK_BYTES", MIB)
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
    """On a made-up clock, with 16 reads in flight. A drive's own limit stands in for its speed."""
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


def test_a_link_limit_is_kept_by_the_link_and_not_by_the_sender(open_link, tensor, monkeypatch):
    link, pauses = open_link(limit=1000 * MIB), []
    crossing = link._paced

    def spy(after, seconds):
        pauses.append((seconds, threading.current_thread() is threading.main_thread()))
        return crossing(after, seconds)

    monkeypatch.setattr(link, "_paced", spy)
    assert np.array_equal(bring(link, tensor), NOISE)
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
