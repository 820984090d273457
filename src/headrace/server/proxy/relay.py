"""Carries one request to the decoder and its reply back, for as long as the client stays."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import httpx
import pydantic_core
from starlette.requests import ClientDisconnect, Request

from headrace.engine.async_engine import UnavailableError
from headrace.handoff.prefiller import Turn
from headrace.server.json_io import Json
from headrace.server.proxy.dispatcher import Front

EVENT_END = b"\n\n"
POLL_SECONDS = 0.25  # to notice that the server is stopping


class Relay:
    """The work is a task of its own, so that it is cancelled once and can then clean up in peace."""

    def __init__(self, front: Front, http: Request, route: str, body: Json, turn: Turn) -> None:
        self._front = front
        self._head: asyncio.Future[httpx.Response | Exception] = asyncio.Future()
        self._frames: asyncio.Queue[bytes | Exception | None] = asyncio.Queue()
        work = asyncio.create_task(self._forward(route, body, turn))
        self._watcher = asyncio.create_task(self._watch(http, work))

    async def head(self) -> httpx.Response:
        if isinstance(head := await asyncio.shield(self._head), Exception):
            raise head
        return head

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Whole events, or the one body of a reply that is not streamed."""
        while (frame := await self._frames.get()) is not None:
            if isinstance(frame, Exception):
                raise frame
            yield frame

    async def _forward(self, route: str, body: Json, turn: Turn) -> None:
        try:
            async with self._front.forwarded(route, body, turn) as (reply, seat):
                self._head.set_result(reply)
                last = b""
                async for frame in _frames(reply):
                    last = frame if b'"timings"' in frame else last
                    self._frames.put_nowait(frame)
                with suppress(ValueError, LookupError, TypeError):  # the client may have asked for none
                    self._front.handover.settle(seat, turn, content(last)["timings"])
            self._frames.put_nowait(None)
        except httpx.HTTPError as error:
            self._fail(UnavailableError(self._front.handover.peer.decoder.unreachable(error)))
        except Exception as error:
            self._fail(error)

    async def _watch(self, http: Request, work: "asyncio.Task[None]") -> None:
        """The body has been read, so the next message comes when the client leaves or the reply ends."""
        message = asyncio.ensure_future(http.receive())
        try:
            while not (await asyncio.wait([message], timeout=POLL_SECONDS))[0]:
                self._front.handover.async_engine.check_ready()
            self._fail(ClientDisconnect())
        except UnavailableError as error:
            self._fail(error)
        work.cancel()
        await asyncio.wait([work])

    def _fail(self, error: Exception) -> None:
        if not self._head.done():
            self._head.set_result(error)
        self._frames.put_nowait(error)


def content(frame: bytes) -> Json:
    return dict(pydantic_core.from_json(frame.removeprefix(b"data:")))


async def _frames(reply: httpx.Response) -> AsyncIterator[bytes]:
    rest = b""
    async for chunk in reply.aiter_bytes():
        *whole, rest = (rest + chunk).split(EVENT_END)
        for frame in whole:
            yield frame + EVENT_END
    if rest:
        yield rest
