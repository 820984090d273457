"""Streams a response as server-sent events, with keep-alives, for every API."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Send

from headrace.engine.async_engine import UnavailableError
from headrace.engine.request import Event
from headrace.server.errors import error_details
from headrace.server.json_io import Json

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0
UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}

_Body = TypeVar("_Body")


def sse_frame(event: Json) -> bytes:
    heading = f"event: {event['type']}\n".encode() if "type" in event else b""
    return heading + b"data: " + pydantic_core.to_json(event) + b"\n\n"


@dataclass
class ResponseWriter(ABC, Generic[_Body]):
    """Turns the engine's events for one request into an API's response."""

    terminator: ClassVar[bytes] = b""  # follows a stream's last event

    engine: "Engine"
    body: _Body
    prompt: Sequence[int]

    @abstractmethod
    async def respond(self, events: AsyncIterable[Event]) -> Response: ...

    @abstractmethod
    def keep_alive(self) -> Json:
        """Returns an event that adds nothing. An SSE comment would not do: Codex times out through those."""

    def error_event(self, error: Exception) -> Json:
        return {"error": error_details(error)}

    def frame(self, event: Json) -> bytes:
        return sse_frame(event)

    def stream(self, events: AsyncIterable[Json]) -> Response:
        return _EventStream(self._frames(events), lambda: self.frame(self.keep_alive()))

    async def _frames(self, events: AsyncIterable[Json]) -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield self.frame(event)
        except Exception as error:  # the status has been sent, so a failure becomes the last event
            if not isinstance(error, HTTPException | UnavailableError | ClientDisconnect):
                _log.exception("A response could not be formatted")
            yield self.frame(self.error_event(error))
        if self.terminator:
            yield self.terminator


class _EventStream(StreamingResponse):
    def __init__(self, frames: AsyncIterator[bytes], keep_alive: Callable[[], bytes]) -> None:
        super().__init__(frames, media_type="text/event-stream", headers=UNBUFFERED)
        self._keep_alive = keep_alive

    async def stream_response(self, send: Send) -> None:
        last_sent = time.monotonic()

        async def timed_send(message: Message) -> None:
            nonlocal last_sent
            last_sent = time.monotonic()
            await send(message)

        async def send_keep_alives() -> None:
            while True:
                await asyncio.sleep(last_sent + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= last_sent + KEEP_ALIVE_SECONDS:
                    frame = self._keep_alive()
                    await timed_send({"type": "http.response.body", "body": frame, "more_body": True})

        task = asyncio.create_task(send_keep_alives())
        try:
            await super().stream_response(timed_send)
        finally:
            task.cancel()
