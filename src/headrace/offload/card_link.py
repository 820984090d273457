"""The link to a card: copies on a second stream, while the first computes."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from headrace.config import Transport
from headrace.offload.drives import Drives
from headrace.offload.host_experts import HostExperts
from headrace.offload.link import Arrival, Link, Marker
from headrace.offload.pinning import Pinner
from headrace.offload.staging import LARGE_READ, Fence
from headrace.platforms.cuda import Driver


class CardLink(Link):
    BUFFER_BYTES = LARGE_READ

    def __init__(self, arena: Tensor, drives: Drives, transport: Transport) -> None:
        self._stream, self._pacing = torch.cuda.Stream(arena.device), torch.cuda.Stream(arena.device)
        super().__init__(arena, drives, transport, partial(enter_context, self._stream))
        self._driver = Driver()
        self._stalls: list[tuple[torch.cuda.Event, torch.cuda.Event]] | None = None
        self._unpin_all = weakref.finalize(self, _unpin_all, arena.device, self.ram, self.pinner)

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


def enter_context(stream: torch.cuda.Stream) -> None:
    """The driver needs the card's context to be the thread's own, which any call of the runtime sees to."""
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
