"""A server's connection to one worker. A thread keeps it alive, and makes it anew after a failure."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch
from torch import Tensor

from headrace.config import Address
from headrace.distributed import link
from headrace.distributed.link import Link
from headrace.distributed.protocol import SMALL_BYTES, Identity, Kind, from_json, to_json
from headrace.errors import WorkerError
from headrace.planner.split_costs import Device, Network

log = logging.getLogger(__name__)

PING_SECONDS = 1.0  # between two, or between two attempts to connect
START_SECONDS = 20.0  # that a server waits for a worker at first, so that they can be started together
TRIALS = 9  # round trips that are timed

Call = Callable[..., Sequence[Tensor]]  # takes a `Kind` and its arrays


class Connection:
    """`restore` is given each new link, to bring the worker back to where it was."""

    def __init__(self, address: Address, identity: Identity) -> None:
        self.name, self._address, self._identity = str(address), address, identity
        self.restore: Callable[[Call], None] | None = None
        self.link: Link | None = None
        self.answered_at = -math.inf
        self.losses = 0  # of the link, since the first was made
        self._problem, self._refused = "has not answered", False
        self._device: Device | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._maintain, name="headrace-connection", daemon=True)
        self._thread.start()

    def device(self) -> Device:
        """Waits for the first link, and returns what the worker has to offer."""
        deadline = time.monotonic() + START_SECONDS
        while not (self._device and self.link):
            if self._refused or time.monotonic() > deadline:
                raise self.error()
            time.sleep(0.02)
        return self._device

    def error(self) -> WorkerError:
        """Why there is no link."""
        return WorkerError(f"the worker {self.name} {self._problem}")

    def call(self, kind: Kind, *arrays: Tensor, limit: int = SMALL_BYTES) -> Sequence[Tensor]:
        with self.request(kind, *arrays) as reply:
            return reply(limit)

    @contextmanager
    def request(self, kind: Kind, *arrays: Tensor) -> Iterator[Callable[[int], Sequence[Tensor]]]:
        """Sends it, and yields a function that waits for a reply of up to so many bytes.

        It must be called. Whatever interrupts an exchange ends the link.
        """
        with self._lock, self._using_link() as own:
            own.send(kind, *arrays)
            yield lambda limit: _reply(own, limit)

    def close(self) -> None:
        self._closed.set()
        self.restore = None
        with self._lock:
            if own := self.link:
                with suppress(WorkerError):
                    _call(own, Kind.GOODBYE)
                self.link, self._problem = None, "is no longer in use"
                own.close()
        self._thread.join(PING_SECONDS)  # longer only if it waits for a stopped worker

    @contextmanager
    def _using_link(self) -> Iterator[Link]:
        if not (own := self.link):
            raise self.error()
        try:
            yield own
            self.answered_at = time.monotonic()
        except BaseException as error:
            self._problem = str(error) if isinstance(error, WorkerError) else "was interrupted"
            self.link, self.losses = None, self.losses + 1
            own.close()
            log.warning("%s", self.error())
            if isinstance(error, WorkerError):
                raise self.error() from None
            raise

    def _maintain(self) -> None:
        while not self._closed.is_set():
            if not self.link:
                self._connect()
            elif self._lock.acquire(blocking=False):
                with suppress(WorkerError), self._using_link() as own:
                    _call(own, Kind.PING)
                self._lock.release()
            self._closed.wait(PING_SECONDS)

    def _connect(self) -> None:
        own = None
        try:
            own = link.connect(self._address)
            self._device = self._greet(own)
            if restore := self.restore:
                restore(lambda kind, *arrays: _call(own, kind, *arrays))
                log.info("The worker %s is back", self.name)
        except Exception as error:  # of any kind, or this thread would never try again
            if self.restore and own and str(error) != self._problem:
                log.warning("the worker %s %s", self.name, error)
            self._problem, self._refused = str(error), own is not None
        else:
            with self._lock:
                if not self._closed.is_set():
                    self.link = own
                    return
        if own:
            own.close()

    def _greet(self, own: Link) -> Device:
        identity, *device = _call(own, Kind.HELLO, to_json(self._identity))
        self._identity.check(from_json(Identity, identity))

        def seconds(nbytes: int) -> float:
            start = time.perf_counter()
            _call(own, Kind.PING, torch.zeros(1, nbytes, dtype=torch.uint8))
            return time.perf_counter() - start

        round_trip = sorted(seconds(0) for _ in range(TRIALS))[TRIALS // 2]
        network = Network(round_trip, SMALL_BYTES / min(seconds(SMALL_BYTES) for _ in range(2)))
        return replace(from_json(Device, device[0]), name=self.name, network=network)


def _call(own: Link, kind: Kind, *arrays: Tensor) -> Sequence[Tensor]:
    own.send(kind, *arrays)
    return _reply(own, SMALL_BYTES)


def _reply(own: Link, limit: int) -> Sequence[Tensor]:
    while (message := own.receive(max(limit, SMALL_BYTES))).kind == Kind.BUSY:
        pass
    if message.kind != Kind.DONE:
        raise WorkerError(f"has failed: {from_json(str, message.arrays[0]) if message.arrays else ''}")
    return message.arrays
