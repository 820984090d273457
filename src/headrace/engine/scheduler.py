"""Lets many threads use one engine: theirs submit requests, and the engine's own answers them in order."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from headrace.engine.request import Event, Finished, Reading, Request, answer
from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.engine.engine import Engine
    from headrace.engine.session import Session

_log = logging.getLogger(__name__)

_STOPPING = "the server is stopping"

Deliver = Callable[[Event | Exception], None]
"""Takes a request's events on the engine's thread, so it must neither block nor raise. The last is
`Finished` or an exception, unless the request is cancelled."""


class UnavailableError(HeadraceError):
    """Nothing is wrong with the request, but it cannot be answered now."""


class _Cancelled(Exception):
    """Unwinds the engine from between two layers."""


@dataclass(eq=False)
class Job:
    request: Request
    deliver: Deliver
    cancelled: bool = False


@dataclass
class Totals:
    """Of the requests that have finished."""

    cached: int = 0
    read: int = 0
    written: int = 0
    read_seconds: float = 0.0
    write_seconds: float = 0.0

    def add(self, end: Finished) -> None:
        for name, total in list(vars(self).items()):
            setattr(self, name, total + getattr(end, name))


class Scheduler:
    def __init__(self, queue_limit: int = 64) -> None:
        self.totals = Totals()
        self._queue_limit = queue_limit
        self._engine: Engine | None = None
        self._waiting: deque[Job] = deque()
        self._running: Job | None = None
        self._stopped = False
        self._changed = threading.Condition()

    @property
    def engine(self) -> "Engine":
        """Other threads may use its tokenizer, template and sizes, and nothing else."""
        self.check_ready()
        assert self._engine is not None
        return self._engine

    @property
    def busy(self) -> bool:
        return self._running is not None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def check_ready(self) -> None:
        if self._stopped:
            raise UnavailableError(_STOPPING)
        if self._engine is None:
            raise UnavailableError("Loading model")  # llama-server's words, which clients look for

    def run(self, load: Callable[[], "Engine"]) -> None:
        """Makes the calling thread the engine's, until `stop` or an interrupt. A failed load raises."""
        try:
            with load() as engine, engine.session() as session:
                self._engine = engine
                _log.info("Ready")
                while job := self._next_job():
                    self._answer(session, job)
        finally:
            self.stop()

    def submit(self, request: Request, deliver: Deliver) -> Job:
        """Raises at once for a request that could never be answered, or when the queue is full."""
        request.check(self.engine)
        job = Job(request, deliver)
        with self._changed:
            self.check_ready()
            if len(self._waiting) >= self._queue_limit:
                raise UnavailableError(f"{self._queue_limit} requests are waiting already; try again later")
            self._waiting.append(job)
            self._changed.notify()
        return job

    def cancel(self, job: Job) -> None:
        """Takes effect after the layer or token in hand. Harmless once the job has ended."""
        with self._changed:
            job.cancelled = True
            if job in self._waiting:
                self._waiting.remove(job)

    def stop(self) -> None:
        """Fails every unfinished request, and makes `run` return."""
        with self._changed:
            self._stopped = True
            for job in filter(None, [self._running, *self._waiting]):
                if not job.cancelled:
                    job.deliver(UnavailableError(_STOPPING))
                    self.cancel(job)
            self._changed.notify()

    def _next_job(self) -> Job | None:
        with self._changed:
            self._running = None
            self._changed.wait_for(lambda: self._waiting or self._stopped)
            if not self._stopped:
                self._running = self._waiting.popleft()
            return self._running

    def _answer(self, session: "Session", job: Job) -> None:
        start = time.perf_counter()

        def send(event: Event) -> None:
            if job.cancelled:
                raise _Cancelled
            job.deliver(event)

        def progress(stage: str, done: int, total: int) -> None:
            read = (opening.total - opening.cached) * done // max(total, 1)
            send(replace(opening, done=opening.cached + read, seconds=time.perf_counter() - start))

        try:
            for event in answer(session, job.request, progress):
                if isinstance(event, Reading):
                    opening = event
                elif isinstance(event, Finished):
                    self.totals.add(event)
                send(event)
        except _Cancelled:
            _log.info("A request was cancelled")
        except Exception as error:
            _log.error("A request failed: %s", error, exc_info=not isinstance(error, HeadraceError))
            if not job.cancelled:
                job.deliver(error)
