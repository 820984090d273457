"""Bounds on what requests wait for, and an end to the wait when the client leaves."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from headrace.engine.async_engine import UnavailableError
from headrace.limits import WAITING_REQUESTS

_Result = TypeVar("_Result")


class Limiter:
    """Lets `count` tasks in at once. A bounded number wait, in order, and the rest are refused."""

    def __init__(self, count: int) -> None:
        self._vacancies, self._waiting = asyncio.Semaphore(count), 0

    async def __aenter__(self) -> None:
        if self._waiting >= WAITING_REQUESTS:
            raise UnavailableError(f"{WAITING_REQUESTS} requests are waiting already; try again later")
        self._waiting += 1
        try:
            await self._vacancies.acquire()
        finally:
            self._waiting -= 1

    async def __aexit__(self, *_: object) -> None:
        self._vacancies.release()


async def result_of(work: Future[_Result], hurry: Callable[[], None] = lambda: None) -> _Result:
    """Awaits another thread's work. Cancelling drops it or, once begun, calls `hurry` and awaits its end.

    So work that nobody wants any more still counts in the caller's `Limiter`.
    """
    ending = asyncio.wrap_future(work)
    try:
        return await asyncio.shield(ending)
    except asyncio.CancelledError:
        if not work.cancel():
            hurry()
            await asyncio.gather(ending, return_exceptions=True)
        raise


def cancelled_on_disconnect(app: ASGIApp) -> ASGIApp:
    """Cancels a handler whose client leaves between the end of the request and the start of the reply.

    With it goes whatever it has queued for a thread or for the engine.
    """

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
            stop_watching()
            await send(message)

        def stop_watching() -> None:
            if watcher:
                watcher.cancel()

        try:
            async with asyncio.timeout(None) as deadline:
                await app(scope, receive_then_watch, send_unwatched)
        except TimeoutError:
            if not deadline.expired():
                raise
        finally:
            stop_watching()

    return watched
