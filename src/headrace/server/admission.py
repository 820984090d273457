"""Admission control: bounds the memory, threads and queues that requests take, and cancels abandoned ones."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace import limits
from headrace.engine.async_engine import UnavailableError
from headrace.sizes import format_size

_CONCURRENT_SMALL_BODIES = 4
_SCOPE_KEY = "headrace.admission"

_Result = TypeVar("_Result")


class Admission:
    """Middleware that budgets request bodies. Large ones go one at a time, and never hold up small ones."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held: dict[object, int] = {}  # the bytes of each large body, until its request ends
        self._small, self._large = asyncio.Semaphore(_CONCURRENT_SMALL_BODIES), asyncio.Semaphore(1)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = object()
        try:
            await self._app({**scope, _SCOPE_KEY: (self, request_id)}, receive, send)
        finally:
            self._held.pop(request_id, None)

    @staticmethod
    @asynccontextmanager
    async def body(http: Request) -> AsyncIterator[bytes]:
        """Reads the body, and yields it once the request is admitted. It keeps its place for the block."""
        admission, request_id = http.scope[_SCOPE_KEY]
        data = await admission._read(http, request_id)
        async with admission._large if len(data) > limits.LARGE_BODY_BYTES else admission._small:
            yield data

    async def _read(self, http: Request, request_id: object) -> bytes:
        _check_size(int(http.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in http.stream():
            body += chunk
            _check_size(len(body))
            if len(body) <= limits.LARGE_BODY_BYTES:
                continue
            self._held[request_id] = len(body)
            if sum(self._held.values()) > limits.LARGE_BODIES_BYTES:
                limit = format_size(limits.LARGE_BODIES_BYTES)
                raise HTTPException(503, f"the bodies of unfinished requests fill {limit}; try again later")
        return bytes(body)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise HTTPException(413, f"the request's body is larger than {format_size(limits.BODY_BYTES)}")


class Limiter:
    """A semaphore with a bounded queue: tasks wait in order, and are refused once the queue is full."""

    def __init__(self, count: int) -> None:
        self._semaphore, self._waiting = asyncio.Semaphore(count), 0

    async def __aenter__(self) -> None:
        if self._waiting >= limits.WAITING_REQUESTS:
            raise UnavailableError(f"{limits.WAITING_REQUESTS} requests are waiting already; try again later")
        self._waiting += 1
        try:
            await self._semaphore.acquire()
        finally:
            self._waiting -= 1

    async def __aexit__(self, *_: object) -> None:
        self._semaphore.release()


async def in_thread(work: Callable[[], _Result]) -> _Result:
    """Runs `work` on a thread. That cannot be cancelled, so a cancelled request stays admitted to its end."""
    thread = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(thread)
    except asyncio.CancelledError:
        await asyncio.wait([thread])
        raise


async def result_of(work: Future[_Result], interrupt: Callable[[], None] = lambda: None) -> _Result:
    """Awaits another thread's work. Cancelling drops it or, once begun, calls `interrupt` and awaits its end.

    So abandoned work still counts in the caller's `Limiter`.
    """
    result = asyncio.wrap_future(work)
    try:
        return await asyncio.shield(result)
    except asyncio.CancelledError:
        if not work.cancel():
            interrupt()
            await asyncio.gather(result, return_exceptions=True)
        raise


def cancel_on_disconnect(app: ASGIApp) -> ASGIApp:
    """Cancels a handler, and all it has queued, if its client leaves before the response starts."""

    async def watched(scope: Scope, receive: Receive, send: Send) -> None:
        watcher: asyncio.Task[None] | None = None

        async def watch() -> None:
            await receive()  # after the body, the only message is the disconnection
            deadline.reschedule(0)

        async def receive_then_watch() -> Message:
            nonlocal watcher
            message = await receive()
            if watcher is None and not message.get("more_body"):
                watcher = asyncio.create_task(watch())
            return message

        async def send_unwatched(message: Message) -> None:
            if watcher:
                watcher.cancel()
            await send(message)

        try:
            async with asyncio.timeout(None) as deadline:
                await app(scope, receive_then_watch, send_unwatched)
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            if watcher:
                watcher.cancel()

    return watched
