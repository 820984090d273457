"""The way from RAM and disk into the arena. On a CPU, it is a thread that copies while another computes."""

import ctypes
import logging
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.config import Transport
from headrace.offload.drives import Drives, sleep_until
from headrace.offload.host_experts import Held, HostExperts
from headrace.offload.pageable import PageableSender
from headrace.offload.pinning import Pinner
from headrace.offload.reads import Copy, Read, Upload, reads_for
from headrace.offload.staging import Fence, Staging
from headrace.platforms.cores import LANE_SHARE, usable_cores
from headrace.platforms.cuda import PinError
from headrace.progress import Progress
from headrace.sizes import MIB

log = logging.getLogger(__name__)

Marker = torch.cuda.Event | None
"""A point in a stream of work. A CPU has none, as its work is done by the time a call returns."""

Arrival = Future[Marker]


class Note(NamedTuple):
    """A few host bytes that travel with copies, such as their addresses."""

    values: np.ndarray  # contiguous, and of the target's type
    target: Tensor


class Link:
    """Sends arrive in the order in which they were made. One that fails spoils all after it, until `begin`.

    While the model loads, files are read through the page cache, and nothing is paced.
    A CPU goes through the motions of pinning only if the transport has a say on it, which is for tests.
    """

    BUFFER_BYTES = 2 * MIB

    def __init__(
        self, arena: Tensor, drives: Drives, transport: Transport, on_thread: Callable[[], None] | None = None
    ) -> None:
        self.drives = drives
        self.limit = transport.link_limit  # bytes a second, when a slower link is emulated
        self.reachable = False  # whether kernels can fetch all that RAM holds, if need be through `staging`
        self.staging = Staging(drives, self.BUFFER_BYTES)
        self.staging_address = 0  # for kernels, if it is pinned
        self.pinner = Pinner(arena.device, transport.pin_limit)
        self._pins = arena.is_cuda or transport.pin == "copy" or transport.pin_limit is not None
        pinner = self.pinner if self._pins else None
        self.ram = HostExperts(drives, pinner, transport.pin == "copy", on_thread)
        self._pageable: PageableSender | None = None  # if some experts turn out not to be pinned
        self._arena, self._threads = arena, transport.threads or usable_cores(LANE_SHARE)
        self._thread = ThreadPoolExecutor(1, "headrace-link", on_thread)
        self._loading = True
        self._ram_from: dict[str, int] = {}  # a tensor's bytes before this one are on disk
        self._latest: Arrival | None = None
        self._waited = 0.0
        if self._pins:
            self._pin_buffers()

    def hold(self, tensors: Sequence[Held]) -> None:
        """Begin to fill RAM."""
        self._ram_from = {held.tensor.name: held.start for held in tensors}
        self.ram.start(tensors)

    def finish_pinning(self, progress: Progress) -> None:
        self.ram.finish(progress)
        self.pinner.release_reserve()
        if self.ram.pinning.unpinned:
            self.wait(self.latest())
            self._pageable = PageableSender(self.staging.give_up_half(), self._threads)
        self.reachable = self._pins and bool(self.staging_address or not self.ram.pinning.unpinned)

    def finish_loading(self) -> None:
        self.ram.evict_copied()
        self._loading = False

    def begin(self) -> None:
        """With no pass under way, leave a failure behind."""
        if self._latest and self._latest.exception():
            self._latest = None

    def mark(self) -> Marker:
        """The point that the computation will reach once all launched so far is done."""
        return None

    def send(self, copies: Sequence[Copy], notes: Sequence[Note] = (), after: Sequence[Marker] = ()) -> None:
        """Start copying, once the computation has passed the markers. Reading starts sooner."""
        pinned, unpinned, reads = self._sources(copies)
        seconds = sum(copy.nbytes for copy in copies) / self.limit if self.limit and not self._loading else 0
        job = pinned, unpinned, reads, notes, after, seconds, self._latest
        if unpinned or reads or (self._latest and not self._latest.done()):
            self.staging.announce(reads)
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
        self.staging.close()
        if self._pageable:
            self._pageable.close()
        self.ram.close()
        self.drives.close()

    def _pin_buffers(self) -> None:
        """Before the experts, which take whatever the system grants."""
        self.pinner.hold_reserve()
        self.staging.memory[:: mmap.PAGESIZE] = 0  # pages that the driver faults in may be small ones
        try:
            self.staging_address = self.pinner.pin(self.staging.memory)
        except PinError as error:
            log.warning("even the staging buffers are not pinned, because %s; transfers are slow", error)

    def _sources(self, copies: Sequence[Copy]) -> tuple[list[Upload], list[Upload], list[Read]]:
        """What is pinned, what is in RAM but not pinned, and the reads for the rest."""
        pinned, unpinned = list[Upload](), list[Upload]()
        cached, on_disk = list[Copy](), list[Copy]()
        for tensor, start, nbytes, target in copies:
            cut = min(max(self._ram_from.get(tensor.name, 0) - start, 0), nbytes)
            if cut:
                (cached if self._loading else on_disk).append(Copy(tensor, start, cut, target))
            regions = self.ram.regions.get(tensor.name, ())
            if cut < nbytes and not regions:
                cached.append(Copy(tensor, start + cut, nbytes - cut, target + cut))
            for region in regions:
                first, last = max(start, region.start), min(start + nbytes, region.stop)
                if first < last:
                    upload = Upload(region.host + first - region.start, last - first, target + first - start)
                    (pinned if region.device else unpinned).append(upload)
        size = self.BUFFER_BYTES
        reads = reads_for(cached, size, from_disk=False) + reads_for(on_disk, size, from_disk=True)
        return pinned, unpinned, reads

    def _deliver(
        self,
        pinned: list[Upload],
        unpinned: list[Upload],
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
            for source, nbytes, target in pinned:
                self._upload(source, arena + target, nbytes)
            if self._pageable and unpinned:
                self._pageable.send(unpinned, self._upload_to_arena, self._fence)
            for read in reads:
                buffer = self.staging.take(read)
                for at, nbytes, target in read.parts:
                    self._upload(buffer + at, arena + target, nbytes)
                self.staging.release(self._fence())
        if reads:
            self.drives.check()
        return self._sent()

    def _upload_to_arena(self, upload: Upload) -> None:
        self._upload(upload.source, self._arena.data_ptr() + upload.target, upload.nbytes)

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
