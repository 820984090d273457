"""Lets many threads use one engine: theirs submit requests, and the engine's own steps the scheduler."""

import logging
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from headrace.engine.output import OutputProcessor, RequestState, check_prompt
from headrace.engine.pooling import file_pooling
from headrace.engine.request import Deliver, Event, Finished, Request
from headrace.errors import HeadraceError
from headrace.limits import WAITING_REQUESTS
from headrace.sizes import GIB, MIB, format_size

if TYPE_CHECKING:
    from headrace.engine.engine import Engine
    from headrace.engine.scheduler import Scheduler
    from headrace.formats.metadata import Metadata
    from headrace.kv_cache.prefix_cache import PrefixCache

_log = logging.getLogger(__name__)

_STOPPING = "the server is stopping"
IDLE_SECONDS = 0.1  # without a request, before the prefix cache is tidied
WATCH_SECONDS = 1.0  # between two checks of the model's files, while there is no request
MIN_CACHE_RAM, MAX_CACHE_RAM = 512 * MIB, 8 * GIB  # by default; the latter as in llama-server

_Result = TypeVar("_Result")


class UnavailableError(HeadraceError):
    """Nothing is wrong with the request, but it cannot be answered now."""


@dataclass(frozen=True)
class CacheLimits:
    """For conversations that have left the GPU."""

    ram: float | None = None  # None: half of what the weights leave
    folder: Path | None = None
    disk: float = 32 * GIB

    def ram_within(self, spare: int) -> float:
        """`spare` is what the weights have left of the RAM that was free."""
        if self.ram is None:
            return min(MAX_CACHE_RAM, max(spare // 2, min(spare, MIN_CACHE_RAM)))
        if spare < self.ram < math.inf:
            _log.warning("--cache-ram is cut to the %s that the weights leave; see --ram", format_size(spare))
            return spare
        return self.ram


class AsyncEngine:
    def __init__(self, limits: CacheLimits | None = None, queue_limit: int = WAITING_REQUESTS) -> None:
        self._limits, self._queue_limit = limits or CacheLimits(), queue_limit
        self._loaded: tuple[Engine, Scheduler] | None = None
        self._inbox: list[RequestState] = []
        self._unfinished: set[RequestState] = set()
        self._calls: dict[Future[Any], tuple[Callable[[Scheduler], object], int | None]] = {}
        self._stopped, self._changed = False, threading.Condition()

    @property
    def engine(self) -> "Engine":
        """Other threads may use its tokenizer, template and sizes, and nothing else."""
        return self.check_ready()[0]

    @property
    def scheduler(self) -> "Scheduler":
        return self.check_ready()[1]

    @cached_property
    def context(self) -> int:
        """The most tokens that one request may have. Any more of the KV cache is for other requests."""
        return min(self.engine.context, longest_context(self.engine.file.metadata) or self.engine.context)

    @property
    def waiting(self) -> int:
        """Requests that wait for a slot."""
        with self._changed:
            return sum(not (state.sequence or state.output.request.pooling) for state in self._unfinished)

    def check_ready(self) -> tuple["Engine", "Scheduler"]:
        if self._stopped:
            raise UnavailableError(_STOPPING)
        if self._loaded is None:
            raise UnavailableError("Loading model")  # llama-server's words, which clients look for
        return self._loaded

    def check_health(self) -> None:
        """Raises unless a request could be answered."""
        if fault := self.scheduler.health.fault:
            raise UnavailableError(fault)

    def run(self, load: Callable[[], "Engine"]) -> None:
        """Makes the calling thread the engine's. After `stop` it saves the prefix cache and returns.

        A failed load raises. So does an interrupt, which may leave a state half written and so saves nothing.
        """
        try:
            with load() as engine, engine.using_threads(), ExitStack() as stack:
                scheduler = engine.serving(_open_cache(engine, self._limits))
                stack.callback(scheduler.cancel_passes)  # none may outlive the engine
                self._loaded = engine, scheduler
                _log.info("Ready")
                while not self._stopped:
                    self._take_work(scheduler)
                    if scheduler.busy:
                        scheduler.step()
                    elif not self._woken(IDLE_SECONDS):
                        self._idle(engine, scheduler)
                scheduler.close()
        finally:
            self.stop()

    def submit(self, request: Request, deliver: Deliver) -> RequestState:
        """Raises for a request that could never be answered, or when the queue is full.

        A new grammar is compiled here, which may take seconds.
        """
        engine = self.engine
        if request.slot is not None and not 0 <= request.slot < engine.slots:
            raise HeadraceError(f"there is no slot {request.slot}, only 0 to {engine.slots - 1} (-np)")
        # A reranker's output head may be gone.
        if not request.pooling and file_pooling(engine.file.metadata) == "rank":
            raise HeadraceError(f"{engine.file.path.name} is a reranker, and cannot generate; use /v1/rerank")
        check_prompt(request, engine.tokenizer, self.context)

        def on_event(event: Event | Exception) -> None:
            if isinstance(event, Finished | Exception):
                self.cancel(state)
            deliver(event)

        output = OutputProcessor(request, list(request.prompt), engine.tokenizer, self.context)
        state = RequestState(output, on_event)
        with self._changed:
            self.check_ready()
            if self.waiting >= self._queue_limit:
                raise UnavailableError(f"{self._queue_limit} requests are waiting already; try again later")
            self._inbox.append(state)
            self._unfinished.add(state)
            self._changed.notify()
        return state

    def submit_together(self, requests: Iterable[tuple[Request, Deliver]]) -> list[RequestState]:
        """The scheduler gets them all before its next step, so that they can share a pass."""
        with self._changed:
            return [self.submit(request, deliver) for request, deliver in requests]

    def schedule(self, call: Callable[["Scheduler"], _Result], slot: int | None = None) -> Future[_Result]:
        """Unless cancelled, the engine's thread makes the call between passes, once `slot` is idle."""
        result: Future[_Result] = Future()
        with self._changed:
            self.check_ready()
            self._calls[result] = call, slot
            self._changed.notify()
        result.add_done_callback(self._forget)
        return result

    def cancel(self, state: RequestState) -> None:
        """Takes effect after the layer or token in hand. Harmless once the request has ended."""
        with self._changed:
            state.cancelled, state.deliver = True, lambda event: None  # which referred to the state
            self._unfinished.discard(state)

    def stop(self) -> None:
        """Fails every unfinished request, and makes `run` return."""
        with self._changed:
            self._stopped = True
            for state in list(self._unfinished):
                state.send(UnavailableError(_STOPPING))
            while self._calls:
                if (result := self._calls.popitem()[0]).set_running_or_notify_cancel():
                    result.set_exception(UnavailableError(_STOPPING))
            self._changed.notify()

    def _take_work(self, scheduler: "Scheduler") -> None:
        """Hands over new requests, and makes the calls that are due."""
        with self._changed:
            due = [key for key, (_, slot) in self._calls.items() if slot is None or not scheduler.slots[slot]]
            calls = {} if scheduler.in_pass else {result: self._calls.pop(result)[0] for result in due}
            while self._inbox:
                scheduler.add(self._inbox.pop(0))
        for result, call in calls.items():
            if result.set_running_or_notify_cancel():
                try:
                    scheduler.recover()
                    result.set_result(call(scheduler))
                except Exception as error:
                    scheduler.health.failed(error)
                    result.set_exception(error)

    def _idle(self, engine: "Engine", scheduler: "Scheduler") -> None:
        try:
            scheduler.recover()
            scheduler.cache.tidy()
        except Exception as error:  # as when the host has no memory for a copy. A request may still fit
            _log.warning("The prefix cache was not tidied: %s", error)
            scheduler.health.failed(error)
        try:
            while not self._woken(0) and engine.warm_up_further():
                pass
        except HeadraceError as error:  # as when the model's file has changed
            scheduler.health.failed(error)
        while not self._woken(WATCH_SECONDS):
            scheduler.health.check_files()

    def _forget(self, result: Future[Any]) -> None:
        with self._changed:
            self._calls.pop(result, None)

    def _woken(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._inbox or self._calls or self._stopped), timeout)


def longest_context(metadata: "Metadata") -> int:
    """The context that the model was trained on, or as far as RoPE scaling stretches it. 0 if unknown."""
    prefix = metadata.text("general.architecture", "")
    trained = metadata.integer(f"{prefix}.context_length", 0)
    if metadata.text(f"{prefix}.rope.scaling.type", "linear") == "none":
        return trained
    original = metadata.integer(f"{prefix}.rope.scaling.original_context_length", trained)
    factor = metadata.real(f"{prefix}.rope.scaling.factor", metadata.real(f"{prefix}.rope.scale_linear", 1.0))
    return max(trained, int(original * factor))


def _open_cache(engine: "Engine", limits: CacheLimits) -> "PrefixCache":
    # Imported here because they import torch, and the port is to open before that.
    from headrace.kv_cache.disk_cache import DiskCache, model_fingerprint
    from headrace.kv_cache.prefix_cache import PrefixCache

    states, disk = engine.kv_cache.states, None
    if limits.folder:
        fingerprint = partial(model_fingerprint, engine.file, experts_used=engine.experts_used)
        disk = DiskCache(limits.folder, limits.disk, fingerprint, states)
    return PrefixCache(engine.kv_cache, engine.slots, limits.ram_within(engine.spare_ram), disk)
