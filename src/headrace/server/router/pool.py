"""Decides which models are loaded. Requests are admitted in order, and a switch waits for running ones."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import IO

from starlette.exceptions import HTTPException

from headrace import limits
from headrace.engine.async_engine import UnavailableError
from headrace.server.json_io import Json
from headrace.server.router.child import Child
from headrace.server.router.presets import Preset

_log = logging.getLogger(__name__)

HURRIED_STOP_SECONDS = 1.0  # for a child whose prefix cache is about to be deleted
_STOPPING = "the server is stopping"


class Pool:
    """Only the event loop's thread may use it."""

    def __init__(self, presets: Sequence[Preset], capacity: float, responses: IO[bytes]) -> None:
        self.presets = {preset.name: preset for preset in presets}
        self.capacity, self._responses = capacity, responses
        self.running: dict[str, Child] = {}
        self.latest: dict[str, Child] = {}  # running or not
        self.listeners: set[Callable[[], None]] = set()  # told whenever a status may have changed
        self.closed = False
        self._queue: dict[asyncio.Future[Child], str] = {}
        self._loads: set[asyncio.Task[None]] = set()

    def status(self, name: str) -> Json:
        """In llama-server's words."""
        if child := self.running.get(name):  # one that is stopping still has its memory
            return {"value": "loaded" if child.ready else "loading"}
        if name in self._queue.values():
            return {"value": "loading"}
        if (child := self.latest.get(name)) and child.error:
            return {"value": "unloaded", "failed": True, "exit_code": child.exit_code, "error": child.error}
        return {"value": "sleeping" if child and child.sleeping else "unloaded"}

    @asynccontextmanager
    async def use(self, name: str) -> AsyncIterator[Child]:
        """Waits until the model is loaded, and keeps it so for the block."""
        place = self._enqueue(name)
        try:
            child = await asyncio.shield(place)
            await child.settled.wait()
            if child.exited.is_set():
                raise self.failure(child)
            yield child
        finally:
            self._queue.pop(place, None)
            if place.done() and not place.exception():
                place.result().requests -= 1
                place.result().last_finished = time.monotonic()
            self._schedule()

    def failure(self, child: Child) -> Exception:
        """The error for a request that `child` could not answer."""
        name = child.preset.name
        if child.stopping:
            return UnavailableError(_STOPPING if self.closed else f"the model {name!r} was unloaded")
        reason = child.error or "its process closed the connection"
        return HTTPException(500, f"the model {name!r} failed{'' if child.ready else ' to load'}: {reason}")

    def load(self, name: str) -> None:
        """Loads in the background. A failure shows in the log and in the model's status."""

        async def load() -> None:
            with suppress(HTTPException, UnavailableError):
                async with self.use(name):
                    pass

        self._loads.add(task := asyncio.create_task(load()))
        task.add_done_callback(self._loads.discard)

    def unload(self, child: Child) -> None:
        """Takes effect once its requests have finished."""
        child.retiring = True
        self._schedule()

    def replace_presets(self, presets: Sequence[Preset]) -> None:
        """Unloads the models whose presets have changed or gone."""
        self.presets = {preset.name: preset for preset in presets}
        for name, child in list(self.latest.items()):
            if child.preset != self.presets.get(name):
                child.retiring = True
                del self.latest[name]
        self._schedule()

    async def close(self) -> None:
        """Fails all requests, and waits for the children to exit."""
        self.closed, children = True, list(self.running.values())
        for child in children:
            child.stop(HURRIED_STOP_SECONDS if child.preset.cache_is_temporary else child.preset.stop_seconds)
        self._schedule()
        for child in children:
            await child.exited.wait()

    def _enqueue(self, name: str) -> asyncio.Future[Child]:
        loading = sum(child.requests for child in self.running.values() if not child.ready)
        if len(self._queue) + loading >= limits.WAITING_REQUESTS:
            raise UnavailableError(f"{limits.WAITING_REQUESTS} requests are waiting already; try again later")
        place: asyncio.Future[Child] = asyncio.get_running_loop().create_future()
        self._queue[place] = name
        self._schedule()
        return place

    def _schedule(self) -> None:
        for name, child in list(self.running.items()):
            if child.exited.is_set():
                del self.running[name]
                if child.error:
                    _log.warning("%s has failed: %s", name, child.error)
        for child in self._admit():
            if not child.requests:
                self._stop(child)
        for listener in self.listeners:
            listener()

    def _admit(self) -> set[Child]:
        """Admits what it can, and returns the children that are to stop. Those take no later request.

        Who makes way is worked out anew each time, so that a client who leaves costs no switch.
        """
        leaving = {child for child in self.running.values() if child.retiring}
        blocked: set[str] = set()
        for place, name in list(self._queue.items()):
            if place.done():
                continue
            child = self.running.get(name)
            if self.closed or name not in self.presets:
                del self._queue[place]
                place.set_exception(UnavailableError(_STOPPING if self.closed else f"{name!r} was removed"))
            elif child and child not in leaving:
                self._grant(place, child)
            elif not blocked and self._can_start(name):
                self._start(name)
            else:
                blocked.add(name)
                staying = [child for child in self.running.values() if child not in leaving]
                if staying and len(staying) + len(blocked) > self.capacity:
                    leaving.add(min(staying, key=lambda child: (child.requests > 0, child.last_started)))
        return leaving

    def _can_start(self, name: str) -> bool:
        """A model plans for the memory that is free, so no other may be taking or freeing any."""
        steady = all(child.ready and not child.stopping for child in self.running.values())
        return steady and name not in self.running and len(self.running) < self.capacity

    def _start(self, name: str) -> None:
        """Admits all of the model's requests, even those behind another model's, to save switches."""
        _log.info("Loading %s", name)
        child = Child(self.presets[name], self._responses, self._schedule)
        self.running[name] = self.latest[name] = child
        for place in [place for place, wanted in self._queue.items() if wanted == name]:
            self._grant(place, child)

    def _grant(self, place: asyncio.Future[Child], child: Child) -> None:
        del self._queue[place]
        child.requests, child.last_started = child.requests + 1, time.monotonic()
        place.set_result(child)

    def _stop(self, child: Child) -> None:
        if not child.stopping:
            _log.info("Unloading %s%s", child.preset.name, ", which is idle" if child.sleeping else "")
            child.stop(child.preset.stop_seconds)
