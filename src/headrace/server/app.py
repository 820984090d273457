"""Runs the HTTP server beside the engine."""

import logging
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from headrace import limits
from headrace.engine.async_engine import AsyncEngine
from headrace.errors import HeadraceError
from headrace.server import dialects, errors, page
from headrace.server.auth import UNLOCKED, AccessPolicy
from headrace.server.connections import BoundedServer
from headrace.server.llama_cpp import status
from headrace.server.llama_cpp import tokenize as native
from headrace.server.waiting import cancelled_on_disconnect

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_log = logging.getLogger(__name__)

_SETTINGS: dict[str, Any] = {
    # httptools is quicker, but takes headers of any size, and drops the body of an offer to speak HTTP/2.
    "http": "h11",
    "ws": "none",
    "lifespan": "off",
    "log_config": None,
    "log_level": "error",
    "timeout_graceful_shutdown": 2,
    **dict.fromkeys(("access_log", "proxy_headers", "server_header", "date_header"), False),
}


def serve(
    async_engine: AsyncEngine,
    load: Callable[[], "Engine"],
    host: str,
    port: int,
    guard: AccessPolicy = UNLOCKED,
    extra_routes: Sequence[Route] = (),
) -> None:
    """Serves until the scheduler is stopped. The port opens first, and answers 503 until `load` returns.

    The engine keeps the calling thread, so Ctrl-C and a failed load surface here as they would anywhere.
    """
    with listening(async_engine, host, port, guard, extra_routes) as url:
        _log.info("Listening on %s", url)
        async_engine.run(load)


@contextmanager
def listening(
    async_engine: AsyncEngine,
    host: str,
    port: int,
    guard: AccessPolicy = UNLOCKED,
    extra_routes: Sequence[Route] = (),
) -> Iterator[str]:
    """Answers HTTP on a thread of its own, and gives the URL. Port 0 is any free one.

    The routes in `extra_routes` take the place of any usual ones at their paths.
    """
    server = BoundedServer(uvicorn.Config(_app(async_engine, guard, extra_routes), **_SETTINGS))
    with _listen(host, port) as listener:
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
        thread.start()
        try:
            yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        finally:
            server.should_exit = True
            thread.join()


def _app(async_engine: AsyncEngine, guard: AccessPolicy, extra_routes: Sequence[Route]) -> ASGIApp:
    usual = [route for part in (status, native, dialects) for route in part.routes(async_engine)]
    app = guard.around(
        Starlette(routes=[*extra_routes, *usual, *page.routes()], exception_handlers=errors.HANDLERS)
    )
    return CORSMiddleware(
        cancelled_on_disconnect(app), guard.origins, allow_methods=["*"], allow_headers=["*"]
    )


def _listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=4 * limits.CONNECTIONS,
        )
    except (OSError, OverflowError, TypeError) as error:
        raise HeadraceError(f"cannot listen on {host} port {port}: {error}") from error
    # Connections inherit this. Without it a reply's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
