"""Pinned RAM for the residual of a long pass, when the card cannot hold it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress

import numpy as np
import torch
from torch import Tensor

from headrace.offload.link import Marker
from headrace.offload.pinning import Pinner
from headrace.planner.passes import SEATS
from headrace.platforms.cuda import PinError


class Parking:
    """Each seat on the card has a stream of its own, so one piece can come while another goes."""

    def __init__(self, nbytes: int, device: torch.device, pinner: Pinner) -> None:
        self._device, memory = device, np.zeros(nbytes, np.uint8)
        self._memory = torch.from_numpy(memory)
        self._streams: list[torch.cuda.Stream] = []
        if nbytes and device.type == "cuda":
            self._streams = [torch.cuda.Stream(device) for _ in range(SEATS)]
            with suppress(PinError):  # copies are then only slower
                pinner.pin(memory)

    def rows(self, count: int, seats: Tensor) -> Tensor:
        """So many, like those of `seats` [SEATS, tokens, ...]."""
        return self._memory[: count * seats[0, 0].nbytes].view(seats.dtype).view(count, *seats.shape[2:])

    def mark(self) -> Marker:
        return torch.cuda.current_stream(self._device).record_event() if self._streams else None

    def wait(self, marker: Marker) -> None:
        if marker:
            torch.cuda.current_stream(self._device).wait_event(marker)

    def copy(self, seat: int, source: Tensor, target: Tensor, after: Marker) -> Marker:
        with self._on_stream(seat):
            self.wait(after)
            target.copy_(source, non_blocking=True)
            return self.mark()

    def settle(self) -> None:
        for stream in self._streams:
            stream.synchronize()

    def _on_stream(self, seat: int) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._streams[seat]) if self._streams else nullcontext()


class Shuttle:
    """Pieces take the seats in turn, sweep after sweep. One that leaves makes room for the next in line."""

    def __init__(self, parking: Parking, seats: Tensor, pieces: Sequence[slice]) -> None:
        assert len(pieces) > SEATS
        self._parking, self._seats, self._rows = parking, seats, parking.rows(pieces[-1].stop, seats)
        self._pieces, self._turn = [self._rows[piece] for piece in pieces], 0
        self._seated: list[Marker] = [None] * SEATS
        self._parked: dict[int, Marker] = {}  # by piece

    def sweep(self) -> Iterator[Tensor]:
        """Each piece on the card, to be changed in place. The first time, it holds anything."""
        parking, pieces = self._parking, self._pieces
        for index, piece in enumerate(pieces):
            seat, following = self._turn % SEATS, (index + SEATS) % len(pieces)
            parking.wait(self._seated[seat])
            yield (x := self._seats[seat, : len(piece)])
            self._seated[seat] = self._parked[index] = parking.copy(seat, x, piece, parking.mark())
            if following in self._parked:
                place = self._seats[seat, : len(pieces[following])]
                self._seated[seat] = parking.copy(seat, pieces[following], place, self._parked[following])
            self._turn += 1

    def select(self, rows: Tensor, out: Tensor) -> None:
        self._parking.settle()
        out.copy_(self._rows[rows])
