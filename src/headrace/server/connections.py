"""Runs uvicorn with limits on the number of connections, and on how long each may wait for its client.

uvicorn has neither, and asyncio's own accept loop logs thousands of tracebacks a second once the process
runs out of file descriptors.
"""

import asyncio
import logging
import math
import resource
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import h11
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from headrace import limits
from headrace.errors import HeadraceError

_log = logging.getLogger(__name__)

CROWDED_SECONDS = 0.5  # a client's timeout while a new connection is waiting for room
POLL_SECONDS = 0.25
WARNING_SECONDS = 60.0  # between two warnings

_SETTINGS: dict[str, Any] = {
    # httptools is faster, but accepts headers of any size, and drops the body of an HTTP/2 upgrade request.
    "http": "h11",
    "ws": "none",
    "lifespan": "off",
    "log_config": None,
    "log_level": "error",
    "timeout_graceful_shutdown": 2,
    **dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False),
}


class BoundedServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, max_connections: int) -> None:
        super().__init__(uvicorn.Config(app, **_SETTINGS))
        # The other half of the descriptors is for the model, the cache's files and a decode server.
        self._limit = min(max_connections, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self._backlog = 4 * max_connections
        self._waits: dict[H11Protocol, tuple[object, float]] = {}  # the last progress of each, and its time
        self._warned = -math.inf

    @contextmanager
    def listening(self, host: str, port: int) -> Iterator[str]:
        """Serves on a thread, and yields the URL. Port 0 picks a free one.

        As in llama-server, a `host` that ends in `.sock` is the path of a Unix socket.
        """
        bound = _unix(host, self._backlog) if host.endswith(".sock") else _tcp(host, port, self._backlog)
        with bound as (listener, url):
            listener.setblocking(False)
            thread = threading.Thread(target=self.run, args=([listener],), name="http", daemon=True)
            thread.start()
            try:
                yield url
            finally:
                self.should_exit = True
                thread.join()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        (listener,) = sockets or []
        self._tasks = [asyncio.create_task(work) for work in (self._accept(listener), self._drop_stalled())]

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        await super().shutdown(sockets)

    def progress(self, connection: H11Protocol) -> object:
        """None unless the server waits for the client. Else a value whose change restarts the timeout."""
        unsent = connection.transport.get_write_buffer_size()
        if unsent or connection.conn.their_state in (h11.IDLE, h11.SEND_BODY):
            return connection.cycle, unsent
        return None

    def timeout(self, connection: H11Protocol, crowded: bool) -> float:
        return CROWDED_SECONDS if crowded else limits.CLIENT_SECONDS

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
        if stalled := self._stalled(crowded=True):
            stalled[0].transport.abort()
        await asyncio.sleep(0 if stalled else POLL_SECONDS)

    async def _drop_stalled(self) -> None:
        while True:
            for connection in self._stalled(crowded=False):
                connection.transport.abort()
            await asyncio.sleep(POLL_SECONDS)

    def _stalled(self, crowded: bool) -> list[H11Protocol]:
        """Returns the connections whose client has timed out, the longest wait first."""
        now, before, self._waits = time.monotonic(), self._waits, {}
        for connection in cast(set[H11Protocol], self.server_state.connections):
            if progress := self.progress(connection):
                earlier = before.get(connection)
                self._waits[connection] = earlier if earlier and earlier[0] == progress else (progress, now)
        stalled = [
            one for one, (_, since) in self._waits.items() if now - since >= self.timeout(one, crowded)
        ]
        return sorted(stalled, key=lambda connection: self._waits[connection][1])


@contextmanager
def _tcp(host: str, port: int, backlog: int) -> Iterator[tuple[socket.socket, str]]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=backlog)
    except (OSError, OverflowError, TypeError) as error:
        raise HeadraceError(f"cannot listen on {host} port {port}: {error}") from error
    with listener:
        # Connections inherit this. Without it a body waits 40 ms for its headers to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = listener.getsockname()[1]
        yield listener, f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _unix(path: str, backlog: int) -> Iterator[tuple[socket.socket, str]]:
    try:
        listener = socket.create_server(path, family=socket.AF_UNIX, backlog=backlog)
    except OSError as error:
        raise HeadraceError(f"cannot listen on {path}: {error}") from error
    with listener:
        try:
            yield listener, f"unix:{path}"
        finally:
            Path(path).unlink(missing_ok=True)
