"""Messages between a server and a worker, over a gloo process group of the two.

A message is a kind and a few plain arrays. Every wait has a deadline, after which the link is dead for good.
"""

import math
import socket
from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed
from torch import Tensor

from headrace.config import Address
from headrace.errors import WorkerError
from headrace.sizes import MIB, format_size

dist: Any = torch.distributed  # whose stubs lack what a group outside the default one needs

TIMEOUT = 5.0  # seconds of silence after which a worker is lost
PATIENCE = 60.0  # the same for a server, which may be busy with its own layers
FRAME_BYTES = 1 * MIB  # each has its own deadline
MAX_ARRAYS = 8
DTYPES = (torch.uint8, torch.int32, torch.int64, torch.float16, torch.float32)
HEADER_BYTES = 8 * (2 + 3 * MAX_ARRAYS)  # the kind, the count of arrays, and each one's dtype and shape

_SERVER, _WORKER = 0, 1  # ranks
_FIRST, _FURTHER = 0, 1  # tags, of a message's frames
_TICKETS = "tickets"


class Message(NamedTuple):
    kind: int
    arrays: Sequence[Tensor] = ()  # [rows, columns], on the host


class Link:
    """One thread at a time may send, and one receive. Failures are `WorkerError`s."""

    def __init__(self, store: Any, ticket: int, rank: int, host: str) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout, options._threads = timedelta(seconds=TIMEOUT * (1 if rank == _WORKER else 2)), 1
        self._group = dist.ProcessGroupGloo(dist.PrefixStore(str(ticket), store), rank, 2, options)
        self._peer, self._timeout = 1 - rank, timedelta(seconds=PATIENCE if rank == _WORKER else TIMEOUT)
        self.messages = self.nbytes = 0  # sent, and of arrays in both directions
        self._first = torch.empty(FRAME_BYTES, dtype=torch.uint8)
        # Gloo sends nothing until the receiver has asked, so asking early saves a trip.
        self._arrival = self._group.recv([self._first], self._peer, _FIRST)

    def send(self, kind: int, *arrays: Tensor) -> None:
        header = [kind, len(arrays), *(n for own in arrays for n in (DTYPES.index(own.dtype), *own.shape))]
        data = torch.empty(HEADER_BYTES + sum(_padded(own.nbytes) for own in arrays), dtype=torch.uint8)
        data[:HEADER_BYTES].numpy().view(np.int64)[:] = np.pad(header, (0, HEADER_BYTES // 8 - len(header)))
        for array, place in zip(arrays, _views(data, header), strict=True):
            place.copy_(array)
        try:
            for number, frame in enumerate(data.split(FRAME_BYTES)):
                self._group.send([frame], self._peer, _FURTHER if number else _FIRST).wait(self._timeout)
        except RuntimeError as error:
            raise _lost(error) from None
        self.messages, self.nbytes = self.messages + 1, self.nbytes + sum(own.nbytes for own in arrays)

    def receive(self, limit: int) -> Message:
        """Refuses a message whose arrays take more than `limit` bytes."""
        try:
            self._arrival.wait(self._timeout)
            header = self._first[:HEADER_BYTES].view(torch.int64).tolist()
            data = torch.empty(HEADER_BYTES + _checked_size(header, limit), dtype=torch.uint8)
            first, *further = data.split(FRAME_BYTES)
            first.copy_(self._first[: len(first)])
            for frame in further:
                self._group.recv([frame], self._peer, _FURTHER).wait(self._timeout)
            self._arrival = self._group.recv([self._first], self._peer, _FIRST)
        except RuntimeError as error:
            raise _lost(error) from None
        arrays = _views(data, header)
        self.nbytes += sum(own.nbytes for own in arrays)
        return Message(header[0], arrays)

    def close(self) -> None:
        """The other side's next wait fails at once."""
        vars(self).pop("_arrival", None)
        vars(self).pop("_group", None)


class Listener:
    """A worker's rendezvous. A server takes a ticket there, which names the keys that gloo then exchanges."""

    def __init__(self, address: Address) -> None:
        family = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)[0][0]
        listening = socket.create_server(address, family=family)  # or the store would listen everywhere
        self.address, self._served = Address(*listening.getsockname()[:2]), 0
        self._store = dist.TCPStore(
            _reachable(self.address.host), self.address.port, is_master=True, wait_for_workers=False,
            master_listen_fd=listening.detach(), timeout=timedelta(seconds=TIMEOUT),
        )  # fmt: skip

    def accept(self) -> Link | None:
        """A link to the latest server that has asked since the last call, if any."""
        if (ticket := self._store.add(_TICKETS, 0)) == self._served:
            return None
        self._served, host = ticket, self.address.host
        try:
            if _reachable(host) != host:  # it listens everywhere, and gloo must name one address
                host = self._store.get(f"{ticket}/dialed").decode()
            return Link(self._store, ticket, _WORKER, host)
        except (RuntimeError, UnicodeError) as error:
            raise WorkerError("a server asked for a link, but did not complete it") from error


def connect(address: Address) -> Link:
    """It may wait for as long as the worker's process is stopped."""
    try:
        # The store would retry a refusal, and fill the log. This also finds our address on the way there.
        with closing(socket.create_connection(address, TIMEOUT)) as probe:
            ours, theirs = probe.getsockname()[0], probe.getpeername()[0]
        store = dist.TCPStore(theirs, address.port, timeout=timedelta(seconds=2 * TIMEOUT))
        store.set(f"{(ticket := store.add(_TICKETS, 1))}/dialed", theirs)
        return Link(store, ticket, _SERVER, ours)
    except OSError as error:
        raise WorkerError(f"cannot be reached: {error.strerror or error}") from None
    except RuntimeError:
        raise WorkerError("made no link; it may have another server, or be no `headrace worker`") from None


def _checked_size(header: list[int], limit: int) -> int:
    shapes = _shapes(header) if 0 <= header[1] <= MAX_ARRAYS else [(-1, 0, 0)]
    if any(
        not 0 <= dtype < len(DTYPES) or not 0 <= min(shape) <= max(shape) < 1 << 40
        for dtype, *shape in shapes
    ):
        raise WorkerError("sent a malformed message")
    nbytes = sum(_padded(DTYPES[dtype].itemsize * math.prod(shape)) for dtype, *shape in shapes)
    if nbytes > limit + 8 * MAX_ARRAYS:
        raise WorkerError(f"sent a message of {format_size(nbytes)}, where {format_size(limit)} is the most")
    return nbytes


def _shapes(header: list[int]) -> list[tuple[int, int, int]]:
    return [(header[at], header[at + 1], header[at + 2]) for at in range(2, 2 + 3 * header[1], 3)]


def _views(data: Tensor, header: list[int]) -> list[Tensor]:
    views, start = [], HEADER_BYTES
    for dtype, rows, columns in _shapes(header):
        nbytes = DTYPES[dtype].itemsize * rows * columns
        views.append(data[start : start + nbytes].view(DTYPES[dtype]).view(rows, columns))
        start += _padded(nbytes)
    return views


def _padded(nbytes: int) -> int:
    return -(-nbytes // 8) * 8


def _reachable(host: str) -> str:
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)


def _lost(error: RuntimeError) -> WorkerError:
    return WorkerError("has stopped answering" if "Timed out" in str(error) else "has closed its connection")
