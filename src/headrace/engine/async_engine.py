"""Lets many threads use one engine: theirs submit requests, and the engine's own gives each a slot."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.engine.job import Deliver, Job
from headrace.engine.output import Writer
from headrace.engine.request import Request
from headrace.errors import HeadraceError
from headrace.limits import WAITING_REQUESTS
from headrace.sizes import GIB, MIB, format_size

if TYPE_CHECKING:
    from headrace.engine.engine import Engine
    from headrace.engine.scheduler import Slots

_log = logging.getLogger(__name__)

_STOPPING = "the server is stopping"
IDLE_SECONDS = 0.1  # without a request, before the cache is tidied
WATCH_SECONDS = 1.0  # between two checks of the model's files, while there is no request
LEAST_RAM = 512 * MIB
MOST_RAM = 8 * GIB  # by default, as in llama-server

_Result = TypeVar("_Result")


class UnavailableError(HeadraceError):
    """Nothing is wrong with the request, but it cannot be answered now."""


@dataclass(frozen=True)
class CacheLimits:
    """For conversations that have left the card."""

    ram: float | None = None  # None: half of what the weights leave, up to MOST_RAM
    folder: Path | None = None
    disk: float = 32 * GIB

    def ram_within(self, spare: int) -> float:
        """`spare` is what the weights have left of the RAM that was free."""
        if self.ram is None:
            return min(MOST_RAM, max(spare // 2, min(spare, LEAST_RAM)))
        if spare < self.ram < math.inf:
            _log.warning("--cache-ram is cut to the %s that the weights leave; see --ram", format_size(spare))
            return spare
        return self.ram


class Scheduler:
    def __init__(self, limits: CacheLimits | None = None, queue_limit: int = WAITING_REQUESTS) -> None:
        self._limits, self._queue_limit = limits or CacheLimits(), queue_limit
        self._loaded: tuple[Engine, Slots] | None = None
        self._waiting: deque[Job] = deque()
        self._errands: dict[Future[Any], tuple[Callable[[Slots], object], int | None]] = {}
        self._stopped = False
        self._changed = threading.Condition()

    @property
    def engine(self) -> "Engine":
        """Other threads may use its tokenizer, template and sizes, and nothing else."""
        return self.check_ready()[0]

    @property
    def slots(self) -> "Slots":
        return self.check_ready()[1]

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def check_ready(self) -> tuple["Engine", "Slots"]:
        if self._stopped:
            raise UnavailableError(_STOPPING)
        if self._loaded is None:
            raise UnavailableError("Loading model")  # llama-server's words, which clients look for
        return self._loaded

    def check_health(self) -> None:
        """Raises unless a request could be answered."""
        if fault := self.slots.health.fault:
            raise UnavailableError(fault)

    def run(self, load: Callable[[], "Engine"]) -> None:
        """Makes the calling thread the engine's. After `stop` it saves the cache and returns.

        A failed load raises. So does an interrupt, which may leave a state half written and so saves nothing.
        """
        try:
            with load() as engine:
                slots = _open_slots(engine, self._limits)
                self._loaded = engine, slots
                _log.info("Ready")
                while not self._stopped:
                    self._turn(slots)
                slots.close()
        finally:
            self.stop()

    def submit(self, request: Request, deliver: Deliver) -> Job:
        """Raises for a request that could never be answered, or when the queue is full.

        A new grammar is compiled here, which may take seconds.
        """
        engine = self.engine
        if request.slot is not None and not 0 <= request.slot < engine.slots:
            raise HeadraceError(f"there is no slot {request.slot}, only 0 to {engine.slots - 1} (-np)")
        job = Job(request, Writer(engine, request), deliver)
        with self._changed:
            self.check_ready()
            if len(self._waiting) >= self._queue_limit:
                raise UnavailableError(f"{self._queue_limit} requests are waiting already; try again later")
            self._waiting.append(job)
            self._changed.notify()
        return job

    def schedule(self, errand: Callable[["Slots"], _Result], slot: int | None = None) -> Future[_Result]:
        """The engine's thread runs it between two passes, when `slot` is idle, unless it is cancelled."""
        result: Future[_Result] = Future()
        with self._changed:
            self.check_ready()
            self._errands[result] = errand, slot
            self._changed.notify()
        result.add_done_callback(self._forget)
        return result

    def call(self, errand: Callable[["Slots"], _Result], slot: int | None = None) -> _Result:
        """Schedules it, and waits."""
        return self.schedule(errand, slot).result()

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
            for job in filter(None, [*(self._loaded[1].jobs if self._loaded else ()), *self._waiting]):
                job.send(UnavailableError(_STOPPING))
                self.cancel(job)
            while self._errands:
                if (result := self._errands.popitem()[0]).set_running_or_notify_cancel():
                    result.set_exception(UnavailableError(_STOPPING))
            self._changed.notify()

    def _turn(self, slots: "Slots") -> None:
        self._run_errands(slots)
        with self._changed:
            for job in list(self._waiting):
                if all(slots.jobs) or not slots.has_room(job):
                    break
                if slots.seat(job):
                    self._waiting.remove(job)
        if any(slots.jobs):
            if displaced := slots.advance():
                with self._changed:
                    self._waiting.extendleft(displaced)
        elif not self._called(IDLE_SECONDS):
            self._idle(slots)

    def _idle(self, slots: "Slots") -> None:
        try:
            while slots.cache.tidy() and not self._called(0):
                pass
        except Exception as error:  # as when the host has no memory for a copy. A request may still fit
            _log.warning("The prefix cache was not tidied: %s", error)
            slots.health.failed(error)
        while not self._called(WATCH_SECONDS):
            slots.health.check_files()

    def _forget(self, result: Future[Any]) -> None:
        with self._changed:
            self._errands.pop(result, None)

    def _run_errands(self, slots: "Slots") -> None:
        with self._changed:
            due = [key for key, (_, slot) in self._errands.items() if slot is None or not slots.jobs[slot]]
            errands = {result: self._errands.pop(result)[0] for result in due}
        for result, errand in errands.items():
            if not result.set_running_or_notify_cancel():
                continue
            try:
                result.set_result(errand(slots))
            except Exception as error:
                slots.health.failed(error)
                result.set_exception(error)

    def _called(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(
                lambda: bool(self._waiting or self._errands or self._stopped), timeout
            )


def _open_slots(engine: "Engine", limits: CacheLimits) -> "Slots":
    # Imported here because they import torch, and the port is to open before that.
    from headrace.engine.scheduler import Slots
    from headrace.kv_cache.disk_cache import Archive, identity
    from headrace.kv_cache.prefix_cache import PrefixCache

    pool, archive = engine._walker.pool, None
    if limits.folder:
        model = identity(engine.file, pool.states, engine.experts_used)
        archive = Archive(limits.folder, limits.disk, model, pool.states)
    ram = limits.ram_within(engine.spare_ram)
    return Slots(engine, PrefixCache(pool, engine.slots, ram, archive))
