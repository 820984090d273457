"""Accepts connections, and bounds how many there are and how long each may wait for its client.

uvicorn bounds neither, and asyncio's own accept loop logs thousands of tracebacks a second once the process
has no descriptor left.
"""

import asyncio
import logging
import math
import resource
import socket
import time
from typing import cast

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from headrace import limits

_log = logging.getLogger(__name__)

CROWDED_SECONDS = 0.5  # for a client to do its part, while a new connection is waiting for room
POLL_SECONDS = 0.25
WARNING_SECONDS = 60.0  # between two warnings


class BoundedServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        # The other half is for the model, the cache's files and a decode server.
        self._limit = min(limits.CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self._waits: dict[H11Protocol, tuple[object, float]] = {}  # what each waits for, and since when
        self._warned = -math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        (listener,) = sockets or []
        listener.setblocking(False)
        self._tasks = [asyncio.create_task(work) for work in (self._accept(listener), self._watch())]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await super().shutdown(sockets)

    async def _accept(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
                while len(self.server_state.connections) >= self._limit:
                    await self._make_room(f"{self._limit} are open")
                await loop.connect_accepted_socket(
                    lambda: H11Protocol(self.config, self.server_state, {}), connection
                )
            except OSError as error:
                await self._make_room(error.strerror)

    async def _make_room(self, reason: str | None) -> None:
        if time.monotonic() - self._warned >= WARNING_SECONDS:
            self._warned = time.monotonic()
            _log.warning("New connections have to wait, and idle ones are being closed: %s", reason)
        if stalled := self._stalled(CROWDED_SECONDS):
            stalled[0].transport.abort()
        await asyncio.sleep(0 if stalled else POLL_SECONDS)

    async def _watch(self) -> None:
        while True:
            for connection in self._stalled(limits.CLIENT_SECONDS):
                connection.transport.abort()
            await asyncio.sleep(POLL_SECONDS)

    def _stalled(self, seconds: float) -> list[H11Protocol]:
        """The connections that have waited so long for their client, the longest first."""
        now, before, self._waits = time.monotonic(), self._waits, {}
        for connection in cast(set[H11Protocol], self.server_state.connections):
            if wait := _wait(connection):
                earlier = before.get(connection)
                self._waits[connection] = earlier if earlier and earlier[0] == wait else (wait, now)
        stalled = [connection for connection, (_, since) in self._waits.items() if now - since >= seconds]
        return sorted(stalled, key=lambda connection: self._waits[connection][1])


def _wait(connection: H11Protocol) -> object:
    """None if it is the server's turn. Otherwise a value that changes when the client has done its part."""
    unsent = connection.transport.get_write_buffer_size()
    if unsent or connection.conn.their_state in (h11.IDLE, h11.SEND_BODY):
        return connection.cycle, unsent
    return None
