"""Carries one request to the engine's thread and its events back, for as long as the client stays."""

import asyncio
from collections.abc import AsyncIterator

import fastapi
from starlette.requests import ClientDisconnect

from headrace.engine.request import Event, Finished, Request
from headrace.engine.scheduler import Scheduler, UnavailableError


class Exchange:
    """Constructing submits, so a refusal is raised before any of the reply is sent."""

    def __init__(self, scheduler: Scheduler, request: Request, http: fastapi.Request) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self._scheduler = scheduler
        self._job = scheduler.submit(request, self._deliver)
        self._watcher = asyncio.create_task(self._watch(http))

    async def __aiter__(self) -> AsyncIterator[Event]:
        """Ends after `Finished`, or raises."""
        event = None
        while not isinstance(event, Finished):
            event = await self._events.get()
            if isinstance(event, UnavailableError | ClientDisconnect):
                raise event
            if isinstance(event, Exception):  # the request was accepted, so the fault is not the client's
                raise fastapi.HTTPException(500, str(event))
            yield event

    def _deliver(self, event: Event | Exception) -> None:
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def _watch(self, http: fastapi.Request) -> None:
        """The body has been read, so the next message comes when the client leaves or the reply ends."""
        try:
            await http.receive()
        finally:
            self._scheduler.cancel(self._job)
            self._events.put_nowait(ClientDisconnect())
