"""Pinned buffers, through which experts travel from disk or from pageable RAM to the device."""

import mmap
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.formats.gguf import StoredTensor
from headrace.kernels.cpu.staging import copy_all
from headrace.kernels.cpu.thread_pool import ThreadPool
from headrace.offload.disk import Drives
from headrace.offload.pinning import anonymous_memory
from headrace.platforms.files import BLOCK
from headrace.sizes import MIB

BUFFERS, PAGEABLE_BUFFERS = 32, 4
READERS = 16  # one thread reads the page cache at a tenth of PCIe 5's rate
LARGE_READ = 8 * MIB  # at 14 GB/s, this leaves Python half a millisecond for each

Fence = Callable[[], None] | None
"""Returns once a buffer has been copied out."""


class Copy(NamedTuple):
    tensor: StoredTensor
    start: int  # bytes into the tensor
    nbytes: int
    target: int  # address in the arena


class Upload(NamedTuple):
    source: int  # address on the host
    nbytes: int
    target: int  # address in the arena


class Move(NamedTuple):
    source: int  # address in the arena
    nbytes: int
    target: int  # likewise


@dataclass(eq=False)
class Read:
    shard: Path
    offset: int  # at a block
    nbytes: int
    from_disk: bool  # or else from the page cache
    parts: list[tuple[int, int, int]] = field(default_factory=list)  # bytes into the read, size, target


def reads_for(copies: Iterable[Copy], largest: int, *, from_disk: bool) -> list[Read]:
    """Makes reads that are large, few and aligned: neighbors share one, and a long copy takes several."""
    reads: list[Read] = []
    for shard, offset, nbytes, target in sorted(
        (tensor.shard.path, tensor.offset + start, nbytes, target) for tensor, start, nbytes, target in copies
    ):
        while nbytes:
            read = reads[-1] if reads and reads[-1].shard is shard else None
            if not read or not read.offset <= offset < read.offset + min(read.nbytes + BLOCK, largest):
                reads.append(read := Read(shard, offset // BLOCK * BLOCK, 0, from_disk))
            at = offset - read.offset
            size = min(nbytes, largest - at)
            read.parts.append((at, size, target))
            read.nbytes = max(read.nbytes, at + size)
            offset, nbytes, target = offset + size, nbytes - size, target + size
    return reads


class StagingBuffers:
    """Threads fill them from the file ahead of need.

    One thread announces reads, and another takes and releases them in the same order.
    """

    def __init__(self, drives: Drives, buffer_bytes: int) -> None:
        self.memory = anonymous_memory(BUFFERS * buffer_bytes)
        self._drives = drives
        self._readers = ThreadPoolExecutor(READERS, "headrace-reader")
        self._announced: deque[Read] = deque()
        self._started: deque[tuple[Read, np.ndarray, Future[None]]] = deque()
        self._free = _unused(self.memory, BUFFERS)

    def announce(self, reads: Iterable[Read]) -> None:
        self._announced.extend(reads)

    def take(self, read: Read) -> int:
        """The address of its bytes, once they are in. Earlier reads were of failed sends, and are dropped."""
        while self._started and self._started[0][0] is not read:
            self.release()
        while not self._started and self._announced[0] is not read:
            self._announced.popleft()
        while self._free and self._announced:
            (buffer, fence), later = self._free.popleft(), self._announced.popleft()
            self._started.append((later, buffer, self._readers.submit(self._fill, later, buffer, fence)))
        _, buffer, filled = self._started[0]
        filled.result()
        return buffer.ctypes.data

    def release(self, fence: Fence = None) -> None:
        """Lets the oldest buffer be filled again, after the fence."""
        _, buffer, filled = self._started.popleft()
        filled.exception()  # waits, for a read that was dropped
        self._free.append((buffer, fence))

    def give_up_half(self) -> np.ndarray:
        """Returns the memory of half the buffers. No read may be announced."""
        for fence in filter(None, (fence for _, fence in self._free)):
            fence()
        kept, given = np.split(self.memory, 2)
        self._free = _unused(kept, BUFFERS // 2)
        return given

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)

    def _fill(self, read: Read, buffer: np.ndarray, fence: Fence) -> None:
        if fence:
            fence()
        source = self._drives.read if read.from_disk else self._drives.read_cached
        source(read.shard, read.offset, read.nbytes, buffer.data)


class PageableSender:
    """Sends RAM that is not pinned, which the driver would do at an eighth of PCIe 5's rate.

    Native threads fill a few large buffers in turn. Python's threads would mostly wait for its lock.
    """

    def __init__(self, memory: np.ndarray, threads: int) -> None:
        self._buffers, self._pool, self._copy_all = (
            _unused(memory, PAGEABLE_BUFFERS),
            ThreadPool(threads),
            copy_all().call,
        )
        self.close = self._pool.close

    def send(
        self, uploads: Iterable[Upload], upload: Callable[[int, int, int], None], fence: Callable[[], Fence]
    ) -> None:
        """Calls `upload` with the same bytes in pinned memory, and `fence` after each buffer's."""
        with self._pool.awake():
            for parts in _packed(uploads, len(self._buffers[0][0])):
                buffer, emptied = self._buffers[0]
                if emptied:
                    emptied()
                copies = np.array(parts, np.int64)
                copies[:, 2] = places = buffer.ctypes.data + copies[:, 1].cumsum() - copies[:, 1]
                self._copy_all(self._pool.address, copies.ctypes.data, len(copies))
                for part, place in zip(parts, places.tolist(), strict=True):
                    upload(place, part.nbytes, part.target)
                self._buffers[0] = buffer, fence()
                self._buffers.rotate(-1)


def measure_drive(path: Path, seconds: float = 0.5) -> float:
    """Bytes a second at which a prefill reads this file. With no `O_DIRECT`, cached pages flatter it."""
    with closing(Drives([path])) as drives, closing(StagingBuffers(drives, LARGE_READ)) as staging:
        size = drives.files[0].size
        reads = [Read(path, at, min(LARGE_READ, size - at), True) for at in range(0, size, LARGE_READ)]
        staging.memory[:: mmap.PAGESIZE] = 0  # page faults are not the drive's doing
        staging.announce(reads)
        start = time.monotonic()
        for read in takewhile(lambda _: time.monotonic() < start + seconds, reads):
            staging.take(read)
            staging.release()
        staging.close()  # reads under way have had their share of the time, so they finish and count
        return sum(drives.bytes_read.values()) / (time.monotonic() - start)


def _unused(memory: np.ndarray, count: int) -> deque[tuple[np.ndarray, Fence]]:
    return deque((buffer, None) for buffer in np.split(memory, count))


def _packed(uploads: Iterable[Upload], size: int) -> Iterator[list[Upload]]:
    """The same bytes, in lists of `size` bytes but for the last."""
    parts, room = list[Upload](), size
    for source, nbytes, target in uploads:
        while nbytes:
            parts.append(Upload(source, taken := min(nbytes, room), target))
            source, nbytes, target, room = source + taken, nbytes - taken, target + taken, room - taken
            if not room:
                yield parts
                parts, room = [], size
    if parts:
        yield parts
