"""Assembles the routes and middleware, and runs the HTTP server beside the engine."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from headrace import limits
from headrace.engine.async_engine import AsyncEngine
from headrace.server import embeddings, errors, metrics, page
from headrace.server.admission import Admission, cancel_on_disconnect
from headrace.server.anthropic import messages
from headrace.server.auth import NO_KEY, AccessPolicy
from headrace.server.connections import BoundedServer
from headrace.server.llama_cpp import completion, infill, status, tokenize
from headrace.server.openai import chat, completions, models, responses
from headrace.server.openai.response_store import ResponseStore
from headrace.server.options import ServerOptions
from headrace.server.request_log import RequestLog
from headrace.server.router.workspace import attached_to_router

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_log = logging.getLogger(__name__)

_SWITCHES = {"/slots": "slots", "/metrics": "metrics", "/requests": "metrics"}  # --no-NAME turns each off


def serve(
    async_engine: AsyncEngine,
    load: Callable[[], "Engine"],
    host: str,
    port: int,
    access: AccessPolicy = NO_KEY,
    extra_routes: Sequence[Route] = (),
    options: ServerOptions | None = None,
) -> None:
    """Serves until the engine is stopped. The port opens first, and answers 503 until `load` returns.

    The engine keeps the calling thread, so Ctrl-C and a failed load raise here.
    """
    with (
        attached_to_router() as store,
        listening(async_engine, host, port, access, extra_routes, options, store) as url,
    ):
        _log.info("Listening on %s", url)
        async_engine.run(load)


def listening(
    async_engine: AsyncEngine,
    host: str,
    port: int,
    access: AccessPolicy = NO_KEY,
    extra_routes: Sequence[Route] = (),
    options: ServerOptions | None = None,
    store: ResponseStore | None = None,
) -> AbstractContextManager[str]:
    """Serves HTTP on a thread, and yields the URL. `extra_routes` override the usual ones at their paths."""
    options = options or ServerOptions()
    routes = [*extra_routes, *(() if "ui" in options.disabled else page.routes())]
    routes += [Route(path, _refuse_disabled) for path, name in _SWITCHES.items() if name in options.disabled]
    for api in (status, metrics, tokenize, completion, infill, completions, embeddings, models):
        routes += api.routes(async_engine)
    chat_handler = chat.ChatHandler(async_engine)
    routes += (
        chat.routes(chat_handler) + responses.routes(chat_handler, store) + messages.routes(chat_handler)
    )
    router = Starlette(routes=routes, exception_handlers=errors.HANDLERS)
    router.state.options = options
    return BoundedServer(RequestLog(guarded(router, access)), limits.CONNECTIONS).listening(host, port)


def guarded(app: ASGIApp, access: AccessPolicy) -> ASGIApp:
    """Adds CORS, access control and admission control."""
    app = cancel_on_disconnect(access.protect(Admission(app)))
    return CORSMiddleware(app, access.origins, allow_methods=["*"], allow_headers=["*"])


async def _refuse_disabled(http: Request) -> Response:
    raise HTTPException(501, f"this server was started with --no-{_SWITCHES[http.scope['path']]}")
