"""The link to a card: copies on a second stream, while the first computes."""

import logging
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from headrace.formats.gguf import StoredTensor
from headrace.progress import Progress, silent
from headrace.tiers.driver import Driver
from headrace.tiers.drives import Drives
from headrace.tiers.link import Arrival, Link, Marker
from headrace.tiers.pinning import Pins
from headrace.tiers.staging import LARGE_READ, Fence

log = logging.getLogger(__name__)


class CardLink(Link):
    BUFFER_BYTES = LARGE_READ

    def __init__(self, arena: Tensor, drives: Drives, limit: int | None) -> None:
        self._stream, self._pacing = torch.cuda.Stream(arena.device), torch.cuda.Stream(arena.device)
        enter = partial(_enter_context, self._stream)
        super().__init__(arena, drives, limit, enter)
        self._driver = Driver()
        self._pins = Pins(enter)
        self._held: Sequence[tuple[StoredTensor, int]] = ()
        self._stalls: list[tuple[torch.cuda.Event, torch.cuda.Event]] | None = None
        self._staging.memory[:: mmap.PAGESIZE] = 0  # pages that the driver faults in may be small ones
        if not self._driver.pin(self._staging.memory):
            log.warning("the system will not pin even the staging ring, so copies from it are slow")
        self._unpin_all = weakref.finalize(self, _unpin_all, self._stream, self._pins, self._driver)

    def hold(self, tensors: Sequence[tuple[StoredTensor, int]]) -> None:
        """Other threads pin them, while loading goes on."""
        super().hold(tensors)
        self._held = tensors
        self._pins.start(tensors)

    def finish_loading(self, progress: Progress) -> None:
        self._pinned = self._pins.finish(progress)
        pinned = all(tensor.name in self._pinned or start == tensor.nbytes for tensor, start in self._held)
        self.reachable = pinned and self._driver.shares_addresses(self._arena.device)
        super().finish_loading(progress)

    def mark(self) -> Marker:
        return _mark(torch.cuda.current_stream(self._arena.device))

    def waited(self) -> float:
        torch.cuda.synchronize(self._arena.device)
        stalls, self._stalls = self._stalls or [], []
        return super().waited() + float(sum(before.elapsed_time(after) for before, after in stalls)) / 1000

    def close(self) -> None:
        super().close()
        self._unpin_all()

    @contextmanager
    def _crossing(self, after: Sequence[Marker], seconds: float) -> Iterator[None]:
        """A third stream sleeps beside the copies, so a limit holds back no thread of ours."""
        for marker in filter(None, after):
            self._stream.wait_event(marker)
        if seconds:
            self._pacing.wait_stream(self._stream)
            self._driver.sleep(seconds, self._pacing)
        yield
        if seconds:
            self._stream.wait_stream(self._pacing)

    def _upload(self, source: int, target: int, nbytes: int) -> None:
        self._driver.upload(source, target, nbytes, self._stream)

    def _fence(self) -> Fence:
        copied = torch.cuda.Event(blocking=True)  # or else every reader would spin
        copied.record(self._stream)
        device = self._arena.device  # a fence that held on to the link would keep the arena from being freed

        def fence() -> None:
            torch.cuda.set_device(device)
            copied.synchronize()

        return fence

    def _sent(self) -> Marker:
        return _mark(self._stream)

    def _await(self, arrival: Arrival) -> None:
        """The host waits only for the reads, not for the copies."""
        computing = torch.cuda.current_stream(self._arena.device)
        before = None if self._stalls is None else _mark(computing, timed=True)
        if arrival.exception():
            self._stream.synchronize()  # part of a failed send may have been queued
        if marker := arrival.result():
            computing.wait_event(marker)
        if before and self._stalls is not None:
            self._stalls.append((before, _mark(computing, timed=True)))

    def _renew(self) -> None:
        """The pages that are pinned may be the file's no longer."""
        torch.cuda.synchronize(self._arena.device)
        self._pins.release()
        self.hold(self._held)
        self.finish_loading(silent)


def _enter_context(stream: torch.cuda.Stream) -> None:
    """The driver needs the card's context to be the thread's own, which any call of the runtime sees to."""
    torch.cuda.set_device(stream.device)
    stream.query()


def _mark(stream: torch.cuda.Stream, *, timed: bool = False) -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=timed)
    event.record(stream)
    return event


def _unpin_all(stream: torch.cuda.Stream, pins: Pins, driver: Driver) -> None:
    stream.synchronize()
    pins.release()
    driver.unpin_all()
