"""A small ring of pinned buffers, for weights whose own pages are not pinned."""

import mmap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from queue import SimpleQueue

import numpy as np
import torch
from torch import Tensor

from headrace.sizes import MIB
from headrace.tiers.link import Copy, read
from headrace.tiers.pinning import Pins

BUFFERS, BUFFER_BYTES = 32, 4 * MIB
READERS = 12  # one thread reads the page cache at a tenth of a fast link's rate


class Staging:
    def __init__(self, arena: Tensor, stream: torch.cuda.Stream, pins: Pins) -> None:
        self._arena = arena
        self._stream = stream
        memory = np.frombuffer(mmap.mmap(-1, BUFFERS * BUFFER_BYTES), np.uint8)
        pins.pin(memory)  # if even this is refused, copies are slower but still right
        self._free: SimpleQueue[tuple[np.ndarray, torch.cuda.Event]] = SimpleQueue()
        for buffer in memory.reshape(BUFFERS, -1):
            self._free.put((buffer, torch.cuda.Event()))
        self._readers = ThreadPoolExecutor(READERS, "headrace-reader")

    def send(self, copies: Sequence[Copy]) -> None:
        """Returns once every byte has been read, and its copy to the card queued."""
        reads = [
            self._readers.submit(self._stage, copy, at)
            for copy in copies
            for at in range(0, copy.nbytes, BUFFER_BYTES)
        ]
        wait(reads)
        for finished in reads:
            finished.result()

    def close(self) -> None:
        self._readers.shutdown()

    def _stage(self, copy: Copy, at: int) -> None:
        buffer, emptied = self._free.get()
        try:
            emptied.synchronize()
            part = buffer[: copy.nbytes - at]
            read(copy.tensor, copy.start + at, part)
            with torch.cuda.stream(self._stream):
                self._arena[copy.target + at :][: len(part)].copy_(torch.from_numpy(part), non_blocking=True)
            emptied.record(self._stream)
        finally:
            self._free.put((buffer, emptied))
