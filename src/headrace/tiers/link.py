"""The way from RAM and disk into the arena. On a CPU, it is a thread that copies while another computes."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.formats.gguf import StoredTensor
from headrace.progress import Progress
from headrace.sizes import MIB
from headrace.tiers.drives import Drives, sleep_until
from headrace.tiers.reads import Copy, Read, reads_for
from headrace.tiers.staging import Fence, Staging

Marker = torch.cuda.Event | None
"""A point in a stream of work. A CPU has none, as its work is done by the time a call returns."""

Arrival = Future[Marker]


class Note(NamedTuple):
    """A few host bytes that travel with copies, such as their addresses."""

    values: np.ndarray  # contiguous, and of the target's type
    target: Tensor


class Link:
    """Sends arrive in the order in which they were made. One that fails spoils all after it, until `begin`.

    While the model loads, everything comes through the page cache, and nothing is paced.
    """

    BUFFER_BYTES = 2 * MIB

    def __init__(
        self, arena: Tensor, drives: Drives, limit: int | None, on_thread: Callable[[], None] | None = None
    ) -> None:
        self.drives = drives
        self.limit = limit  # bytes a second, when a slower link is emulated
        self.reachable = False  # whether kernels can read for themselves all that RAM holds
        self._arena = arena
        self._staging = Staging(drives, self.BUFFER_BYTES)
        self._thread = ThreadPoolExecutor(1, "headrace-link", on_thread)
        self._loading = True
        self._ram_from: dict[str, int] = {}  # a tensor's bytes before this one are on disk
        self._pinned: dict[str, int] = {}  # the addresses of tensors whose bytes in RAM the card can reach
        self._latest: Arrival | None = None
        self._waited = 0.0

    def hold(self, tensors: Sequence[tuple[StoredTensor, int]]) -> None:
        """Let RAM hold each tensor from the given byte on. On a CPU, the page cache does it."""
        self._ram_from = {tensor.name: start for tensor, start in tensors}

    def finish_loading(self, progress: Progress) -> None:
        self._loading = False

    def begin(self) -> None:
        """With no pass under way, leave a failure behind, and take back any file that has been mended."""
        if self._latest and self._latest.exception():
            self._latest = None
        if [file for file in self.drives.files if file.take_back()]:
            self._renew()

    def mark(self) -> Marker:
        """The point that the computation will reach once all launched so far is done."""
        return None

    def send(self, copies: Sequence[Copy], notes: Sequence[Note] = (), after: Sequence[Marker] = ()) -> None:
        """Start copying, once the computation has passed the markers. Reading starts sooner."""
        pinned, reads = self._sources(copies)
        seconds = sum(copy.nbytes for copy in copies) / self.limit if self.limit and not self._loading else 0
        job = pinned, reads, notes, after, seconds, self._latest
        if reads or (self._latest and not self._latest.done()):
            self._staging.announce(reads)
            self._latest = self._thread.submit(self._deliver, *job)
        else:  # there is nothing to wait for, and waking the thread would take longer
            arrival = Arrival()
            try:
                arrival.set_result(self._deliver(*job))
            except BaseException as error:  # part of it may be under way, and must be waited for
                arrival.set_exception(error)
                raise
            finally:
                self._latest = arrival

    def latest(self) -> Arrival | None:
        """The arrival of all that has been sent, unless the computation already waits for it."""
        return self._latest

    def wait(self, arrival: Arrival | None) -> None:
        """Hold back the computation until then. Raises if a copy failed."""
        if arrival:
            self._await(arrival)
            if arrival is self._latest:
                self._latest = None

    def stood_still(self, seconds: float) -> None:
        self._waited += seconds

    def waited(self) -> float:
        """Seconds that the computation has stood still for copies since the last call. Ignore the first."""
        seconds, self._waited = self._waited, 0.0
        return seconds

    def close(self) -> None:
        self._thread.shutdown()
        self._staging.close()
        self.drives.close()

    def _sources(self, copies: Sequence[Copy]) -> tuple[list[Copy], list[Read]]:
        """What needs no reading, and the reads for the rest."""
        pinned: list[Copy] = []
        cached: list[Copy] = []
        on_disk: list[Copy] = []
        for tensor, start, nbytes, target in copies:
            cut = 0 if self._loading else min(max(self._ram_from.get(tensor.name, 0) - start, 0), nbytes)
            if cut:
                on_disk.append(Copy(tensor, start, cut, target))
            if cut < nbytes:
                in_ram = pinned if tensor.name in self._pinned else cached
                in_ram.append(Copy(tensor, start + cut, nbytes - cut, target + cut))
        size = self.BUFFER_BYTES
        return pinned, reads_for(cached, size, from_disk=False) + reads_for(on_disk, size, from_disk=True)

    def _deliver(
        self,
        pinned: list[Copy],
        reads: list[Read],
        notes: Sequence[Note],
        after: Sequence[Marker],
        seconds: float,
        earlier: Arrival | None,
    ) -> Marker:
        if earlier:
            earlier.result()
        if pinned:
            self.drives.check()
        arena = self._arena.data_ptr()
        with self._crossing(after, seconds):
            for values, place in notes:
                self._upload(values.ctypes.data, place.data_ptr(), values.nbytes)
            for tensor, start, nbytes, target in pinned:
                self._upload(self._pinned[tensor.name] + start, arena + target, nbytes)
            for read in reads:
                buffer = self._staging.take(read)
                for at, nbytes, target in read.parts:
                    self._upload(buffer + at, arena + target, nbytes)
                self._staging.release(self._fence())
        if reads:
            self.drives.check()
        return self._sent()

    # What follows is all that a card does otherwise.

    @contextmanager
    def _crossing(self, after: Sequence[Marker], seconds: float) -> Iterator[None]:
        """The uploads within begin after the markers, and take at least so long."""
        due = time.monotonic() + seconds
        yield
        sleep_until(due)

    def _upload(self, source: int, target: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def _fence(self) -> Fence:
        return None

    def _sent(self) -> Marker:
        return None

    def _await(self, arrival: Arrival) -> None:
        start = time.perf_counter()
        arrival.result()
        self.stood_still(time.perf_counter() - start)

    def _renew(self) -> None:
        """A file has been written anew."""
