"""A ring of host buffers, which threads fill from the file ahead of need."""

import mmap
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import takewhile
from pathlib import Path

import numpy as np

from headrace.offload.drives import Drives
from headrace.offload.pinning import anonymous_memory
from headrace.offload.reads import Read
from headrace.sizes import MIB

BUFFERS = 32
READERS = 16  # one thread reads the page cache at a tenth of a fast link's rate
LARGE_READ = 8 * MIB  # at 14 GB/s, this leaves Python half a millisecond for each

Fence = Callable[[], None] | None
"""Returns once a buffer has been copied out."""


class Staging:
    """One thread announces reads, and another takes and releases them in the same order."""

    def __init__(self, drives: Drives, buffer_bytes: int) -> None:
        self.buffer_bytes = buffer_bytes
        self.memory = anonymous_memory(BUFFERS * buffer_bytes)
        self._drives = drives
        self._readers = ThreadPoolExecutor(READERS, "headrace-reader")
        self._announced: deque[Read] = deque()
        self._started: deque[tuple[Read, np.ndarray, Future[None]]] = deque()
        self._free: deque[tuple[np.ndarray, Fence]] = deque((b, None) for b in np.split(self.memory, BUFFERS))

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
        """The oldest buffer may be filled again, after the fence."""
        _, buffer, filled = self._started.popleft()
        filled.exception()  # waits, for a read that was dropped
        self._free.append((buffer, fence))

    def give_up_half(self) -> np.ndarray:
        """Returns the memory of half the buffers. No read may be announced."""
        for _, fence in self._free:
            if fence:
                fence()
        kept, given = np.split(self.memory, 2)
        self._free = deque((buffer, None) for buffer in np.split(kept, BUFFERS // 2))
        return given

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)

    def _fill(self, read: Read, buffer: np.ndarray, fence: Fence) -> None:
        if fence:
            fence()
        source = self._drives.read if read.from_disk else self._drives.read_cached
        source(read.shard, read.offset, read.nbytes, buffer.data)


def measure_drive(path: Path, seconds: float = 0.5) -> float:
    """Bytes a second at which a long prompt reads this file. With no `O_DIRECT`, cached pages flatter it."""
    with closing(Drives([path])) as drives, closing(Staging(drives, LARGE_READ)) as staging:
        size = drives.files[0].size
        reads = [Read(path, at, min(LARGE_READ, size - at), True) for at in range(0, size, LARGE_READ)]
        staging.memory[:: mmap.PAGESIZE] = 0  # faults are not the drive's doing
        staging.announce(reads)
        start = time.monotonic()
        for read in takewhile(lambda _: time.monotonic() < start + seconds, reads):
            staging.take(read)
            staging.release()
        staging.close()  # reads under way have had their share of the time, so they finish and count
        return sum(drives.bytes_read.values()) / (time.monotonic() - start)
