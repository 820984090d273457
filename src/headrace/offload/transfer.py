"""Copies between RAM or disk and the arena, beside the computation: on a second CUDA stream, or a thread."""

import ctypes
import logging
import mmap
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.config import OffloadConfig
from headrace.offload.disk import Drives, sleep_until
from headrace.offload.host_experts import ON_DISK, HeldTensor, HostExperts
from headrace.offload.pinning import Pinner, transfer_buffer
from headrace.offload.staging import (
    LARGE_READ,
    Copy,
    Fence,
    Move,
    PageableSender,
    Read,
    StagingBuffers,
    Upload,
    reads_for,
)
from headrace.platforms.cpu import WORKER_SHARE, usable_cores
from headrace.platforms.cuda import Driver, PinError
from headrace.progress import Progress
from headrace.sizes import MIB

log = logging.getLogger(__name__)

Marker = torch.cuda.Event | None
"""A point in a stream. The CPU device has none, as its work is done by the time a call returns."""

Arrival = Future[Marker]


class TableUpdate(NamedTuple):
    """A few host bytes that travel with copies, such as their addresses."""

    values: np.ndarray  # contiguous, and of the target's type
    target: Tensor


class Readback:
    """A small device tensor's copy on the host, which can travel with the logits and so cost no wait."""

    def __init__(self, source: Tensor) -> None:
        self.host = transfer_buffer(*source.shape, dtype=source.dtype, pinned=source.is_cuda)
        self._source, self._values, self._started = source, self.host.numpy(), False
        self._copied = torch.cuda.Event() if source.is_cuda else None

    def start(self) -> None:
        """Copies it as it is after all that has been launched."""
        self.host.copy_(self._source, non_blocking=True)
        if self._copied:
            self._copied.record()
        self._started = True

    def result(self) -> np.ndarray:
        """What the latest `start` has copied, or else the present values."""
        if not self._started:
            self.start()
        if self._copied:
            self._copied.synchronize()
        self._started = False
        return self._values


class _Send(NamedTuple):
    pinned: list[Upload]
    pageable: list[Upload]
    reads: list[Read]
    updates: Sequence[TableUpdate]
    after: Sequence[Marker]
    seconds: float  # that it must take, under an emulated limit


class TransferQueue:
    """Sends arrive in order. One that fails spoils all after it, until `reset`.

    While the model loads, files are read through the page cache, and nothing is paced.
    This class serves the CPU device, which `pins` only if the config has a say on that, for tests.
    """

    BUFFER_BYTES = 2 * MIB

    def __init__(
        self,
        memory: Tensor,
        drives: Drives,
        config: OffloadConfig,
        on_thread: Callable[[], None] | None = None,
    ) -> None:
        self.drives, self.limit = drives, config.link_limit
        self.pins = memory.is_cuda or config.pin == "copy" or config.pin_limit is not None
        self.pinner = Pinner(memory.device, config.pin_limit)
        self.ram = HostExperts(drives, self.pinner, config.pin == "copy", on_thread)
        self.staging = StagingBuffers(drives, self.BUFFER_BYTES)
        self.staging_address = 0  # for kernels, if the buffers are pinned
        self.latest: Arrival | None = None  # of all that has been sent, unless the computation waits for it
        self._memory, self._threads = memory, config.threads or usable_cores(WORKER_SHARE)
        self._thread = ThreadPoolExecutor(1, "headrace-transfer", on_thread)
        self._pageable: PageableSender | None = None  # if some experts turn out not to be pinned
        self._ram_from: dict[str, int] = {}  # a tensor's bytes before this one are on disk
        self._loading, self._stalled = True, 0.0
        if self.pins:
            self._pin_buffers()

    def hold(self, tensors: Sequence[HeldTensor], *, writable: bool = False) -> None:
        """Begins to fill RAM. It must be `writable` for `write_back`."""
        self._ram_from = {held.tensor.name: held.start for held in tensors}
        if self.pins or writable:
            self.ram.start(tensors, writable=writable)

    def finish_pinning(self, progress: Progress) -> None:
        self.ram.finish(progress)
        self.pinner.release_reserve()
        if self.ram.pinning.unpinned:
            self.wait(self.latest)
            self._pageable = PageableSender(self.staging.give_up_half(), self._threads)

    def finish_loading(self) -> None:
        self.ram.evict_copied()
        self._loading = False

    def reset(self) -> None:
        """Leaves a failure behind. No pass may be under way."""
        if self.latest and self.latest.exception():
            self.latest = None

    def mark(self) -> Marker:
        """The point that the computation will reach once all launched so far is done."""
        return None

    def send(
        self, copies: Sequence[Copy], updates: Sequence[TableUpdate] = (), after: Sequence[Marker] = ()
    ) -> None:
        """Starts copying once the computation has passed the markers. Reading starts sooner."""
        send = _Send(*self._by_source(copies), updates, after, self._seconds_for(copies))
        self.staging.announce(send.reads)
        self._submit(partial(self._deliver, send), waits=bool(send.pageable or send.reads))

    def write_back(self, copies: Sequence[Copy], moves: Sequence[Move]) -> None:
        """After all that was sent, makes the copies in reverse, from the arena to RAM; then the moves."""
        pinned, pageable, _ = self._by_source(copies)
        job = partial(self._deliver_back, pinned, pageable, moves, self._seconds_for(copies))
        self._submit(job, waits=bool(pageable))

    def send_now(self, copies: Sequence[Copy]) -> None:
        """Copies after all the computation so far, and before any that follows."""
        self.send(copies, after=[self.mark()])
        self.wait(self.latest)

    def wait(self, arrival: Arrival | None) -> None:
        """Holds back the computation until then. Raises if a copy failed."""
        if arrival:
            self._await(arrival)
            if arrival is self.latest:
                self.latest = None

    def add_stall(self, seconds: float) -> None:
        self._stalled += seconds

    def stalled(self) -> float:
        """Seconds that the computation has waited for experts since the last call. Ignore the first."""
        seconds, self._stalled = self._stalled, 0.0
        return seconds

    def close(self) -> None:
        self._thread.shutdown()
        if self._pageable:
            self._pageable.close()
        self.staging.close()
        self.ram.close()
        self.drives.close()

    def _pin_buffers(self) -> None:
        """They come before the experts, which take whatever the system grants."""
        self.pinner.hold_reserve()
        self.staging.memory[:: mmap.PAGESIZE] = 0  # pages that the driver faults in may be small ones
        try:
            self.staging_address = self.pinner.pin(self.staging.memory)
        except PinError as error:
            log.warning("even the staging buffers are not pinned, because %s; transfers are slow", error)

    def _seconds_for(self, copies: Sequence[Copy]) -> float:
        return sum(copy.nbytes for copy in copies) / self.limit if self.limit and not self._loading else 0

    def _submit(self, job: Callable[[], Marker], *, waits: bool) -> None:
        earlier = self.latest

        def in_turn() -> Marker:
            if earlier:
                earlier.result()
            return job()

        if waits or (earlier and not earlier.done()):
            self.latest = self._thread.submit(in_turn)
            return
        arrival = Arrival()  # there is nothing to wait for, and waking the thread would take longer
        try:
            arrival.set_result(in_turn())
        except BaseException as error:  # part of it may be under way, and must be waited for
            arrival.set_exception(error)
            raise
        finally:
            self.latest = arrival

    def _by_source(self, copies: Sequence[Copy]) -> tuple[list[Upload], list[Upload], list[Read]]:
        """What is pinned, what is in RAM but not pinned, and the reads for the rest."""
        pinned, pageable, cached, on_disk = list[Upload](), list[Upload](), list[Copy](), list[Copy]()
        for copy, start in chain.from_iterable(map(self._locate, copies)):
            if start is None:
                (cached if self._loading else on_disk).append(copy)
                continue
            if not (regions := self.ram.regions.get(copy.tensor.name)):
                cached.append(copy)
            for region in regions or ():
                first, last = max(start, region.start), min(start + copy.nbytes, region.stop)
                if first < last:
                    source, target = region.host + first - region.start, copy.target + first - start
                    (pinned if region.device else pageable).append(Upload(source, last - first, target))
        size = self.BUFFER_BYTES
        reads = reads_for(cached, size, from_disk=False) + reads_for(on_disk, size, from_disk=True)
        return pinned, pageable, reads

    def _locate(self, copy: Copy) -> Iterator[tuple[Copy, int | None]]:
        """Its parts, each with where it starts among the tensor's regions, or None if it is on disk."""
        tensor, start, nbytes, target = copy
        if (places := self.ram.places.get(tensor.name)) is None:
            if cut := min(max(self._ram_from.get(tensor.name, 0) - start, 0), nbytes):
                yield Copy(tensor, start, cut, target), None
            if cut < nbytes:
                yield Copy(tensor, start + cut, nbytes - cut, target + cut), start + cut
            return
        stride = tensor.nbytes // len(places)
        own = places[start // stride : (start + nbytes) // stride].tolist()
        for _, run in groupby(enumerate(own), lambda pair: None if pair[1] == ON_DISK else pair[1] - pair[0]):
            (index, place), *neighbors = run
            part = Copy(
                tensor, start + index * stride, (1 + len(neighbors)) * stride, target + index * stride
            )
            yield part, None if place == ON_DISK else place * stride

    def _deliver(self, send: _Send) -> Marker:
        if send.pinned:
            self.drives.check()
        arena = self._memory.data_ptr()

        def upload(source: int, nbytes: int, target: int) -> None:
            self._copy(source, arena + target, nbytes)

        with self._paced(send.after, send.seconds):
            for values, place in send.updates:
                self._copy(values.ctypes.data, place.data_ptr(), values.nbytes)
            for source, nbytes, target in send.pinned:
                self._copy(source, arena + target, nbytes)
            if self._pageable and send.pageable:
                self._pageable.send(send.pageable, upload, self._fence)
            for read in send.reads:
                buffer = self.staging.take(read)
                for at, nbytes, target in read.parts:
                    upload(buffer + at, nbytes, target)
                self.staging.release(self._fence())
        if send.reads:
            self.drives.check()
        return self._sent()

    def _deliver_back(
        self, pinned: list[Upload], pageable: list[Upload], moves: Sequence[Move], seconds: float
    ) -> Marker:
        arena = self._memory.data_ptr()
        with self._paced((), seconds):
            for host, nbytes, address in pinned + pageable:
                self._download(arena + address, host, nbytes)
            for source, nbytes, target in moves:
                self._move(arena + source, arena + target, nbytes)
        if pageable and (fence := self._fence()):  # CPU threads will read those, outside the stream
            fence()
        return self._sent()

    # A GPU overrides the rest.

    @contextmanager
    def _paced(self, after: Sequence[Marker], seconds: float) -> Iterator[None]:
        """The copies within begin after the markers, and take at least so long."""
        due = time.monotonic() + seconds
        yield
        sleep_until(due)

    def _copy(self, source: int, target: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def _download(self, source: int, target: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def _move(self, source: int, target: int, nbytes: int) -> None:
        ctypes.memmove(target, source, nbytes)

    def _fence(self) -> Fence:
        return None

    def _sent(self) -> Marker:
        return None

    def _await(self, arrival: Arrival) -> None:
        start = time.perf_counter()
        arrival.result()
        self.add_stall(time.perf_counter() - start)


class CudaTransferQueue(TransferQueue):
    BUFFER_BYTES = LARGE_READ

    def __init__(self, memory: Tensor, drives: Drives, config: OffloadConfig) -> None:
        self._stream, self._pacing = torch.cuda.Stream(memory.device), torch.cuda.Stream(memory.device)
        super().__init__(memory, drives, config, partial(enter_context, self._stream))
        self._driver = Driver()
        self._stalls: list[tuple[torch.cuda.Event, torch.cuda.Event]] | None = None  # once someone asks
        # Also if the engine is dropped unclosed: pinned memory must not be freed.
        self._unpin_all = weakref.finalize(self, _unpin_all, memory.device, self.ram, self.pinner)

    def mark(self) -> Marker:
        return _mark(torch.cuda.current_stream(self._memory.device))

    def stalled(self) -> float:
        torch.cuda.synchronize(self._memory.device)
        stalls, self._stalls = self._stalls or [], []
        return super().stalled() + float(sum(before.elapsed_time(after) for before, after in stalls)) / 1000

    def close(self) -> None:
        super().close()
        self._unpin_all()

    @contextmanager
    def _paced(self, after: Sequence[Marker], seconds: float) -> Iterator[None]:
        """A third stream sleeps beside the copies, so a limit holds back no thread of ours."""
        for marker in filter(None, after):
            self._stream.wait_event(marker)
        if seconds:
            self._pacing.wait_stream(self._stream)
            self._driver.sleep(seconds, self._pacing)
        yield
        if seconds:
            self._stream.wait_stream(self._pacing)

    def _copy(self, source: int, target: int, nbytes: int) -> None:
        self._driver.upload(source, target, nbytes, self._stream)

    def _download(self, source: int, target: int, nbytes: int) -> None:
        self._driver.download(source, target, nbytes, self._stream)

    def _move(self, source: int, target: int, nbytes: int) -> None:
        self._driver.move(source, target, nbytes, self._stream)

    def _fence(self) -> Fence:
        copied = torch.cuda.Event(blocking=True)  # or else every reader would spin
        copied.record(self._stream)
        device = self._memory.device  # a fence that held on to the queue would keep the arena alive

        def fence() -> None:
            torch.cuda.set_device(device)
            copied.synchronize()

        return fence

    def _sent(self) -> Marker:
        return _mark(self._stream)

    def _await(self, arrival: Arrival) -> None:
        """The host waits only for the reads, not for the copies."""
        computing = torch.cuda.current_stream(self._memory.device)
        before = None if self._stalls is None else _mark(computing, timed=True)
        if arrival.exception():
            self._stream.synchronize()  # part of a failed send may have been queued
        if marker := arrival.result():
            computing.wait_event(marker)
        if before and self._stalls is not None:
            self._stalls.append((before, _mark(computing, timed=True)))


def enter_context(stream: torch.cuda.Stream) -> None:
    """The driver needs the GPU's context to be the thread's own, which any call of the runtime sees to."""
    torch.cuda.set_device(stream.device)
    stream.query()


def _mark(stream: torch.cuda.Stream, *, timed: bool = False) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=timed)
    event.record(stream)
    return event


def _unpin_all(device: torch.device, ram: HostExperts, pinner: Pinner) -> None:
    ram.close()
    torch.cuda.synchronize(device)
    pinner.close()
