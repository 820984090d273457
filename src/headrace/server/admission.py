"""Bounds the memory and the threads that many requests take together."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from headrace import limits
from headrace.sizes import format_size

_SMALL_AT_ONCE = 4
_KEY = "headrace.admission"

_Result = TypeVar("_Result")


class Admission:
    """Middleware. Large bodies are prepared one at a time, and small ones do not wait for them."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held: dict[object, int] = {}  # the bytes of each large body, until its request ends
        self._small, self._large = asyncio.Semaphore(_SMALL_AT_ONCE), asyncio.Semaphore(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ticket = object()
        try:
            await self._app({**scope, _KEY: (self, ticket)}, receive, send)
        finally:
            self._held.pop(ticket, None)

    def queue_for(self, size: int) -> asyncio.Semaphore:
        return self._large if size > limits.LARGE_BODY_BYTES else self._small

    async def receive(self, http: Request, ticket: object) -> bytes:
        _check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in http.stream():
            body += chunk
            _check_size(len(body))
            self._hold(ticket, len(body))
        return bytes(body)

    def _hold(self, ticket: object, size: int) -> None:
        if size > limits.LARGE_BODY_BYTES:
            self._held[ticket] = size
            if sum(self._held.values()) > limits.LARGE_BODIES_BYTES:
                limit = format_size(limits.LARGE_BODIES_BYTES)
                raise HTTPException(503, f"the bodies of unfinished requests fill {limit}; try again later")


@asynccontextmanager
async def admitted(http: Request) -> AsyncIterator[bytes]:
    """Gives the body once it is this request's turn, which lasts to the end of the block."""
    admission, ticket = http.scope[_KEY]
    data = await admission.receive(http, ticket)
    async with admission.queue_for(len(data)):
        yield data


async def in_thread(work: Callable[[], _Result]) -> _Result:
    """A thread cannot be cancelled, so a request whose client leaves keeps its turn until `work` ends."""
    thread = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.wait([thread])
        raise


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HTTPException(413, f"the request's body is larger than {format_size(limits.BODY_BYTES)}")
