"""A reply as server-sent events, in any dialect."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import ClassVar

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response, StreamingResponse
from starlette.types import Message, Send

from headrace.engine.async_engine import UnavailableError
from headrace.server import errors
from headrace.server.json_io import Json

_log = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 10.0


class Streamed(ABC):
    last_words: ClassVar[bytes] = b""

    @abstractmethod
    def keep_alive(self) -> Json:
        """An event that adds nothing. A comment would not do: Codex times out through those."""

    def failure(self, error: Exception) -> Json:
        return {"error": errors.describe(error)}

    def frame(self, event: Json) -> bytes:
        heading = f"event: {event['type']}\n".encode() if "type" in event else b""
        return heading + b"data: " + pydantic_core.to_json(event) + b"\n\n"

    def stream(self, events: AsyncIterable[Json]) -> Response:
        return _KeptAlive(self._framed(events), lambda: self.frame(self.keep_alive()))

    async def _framed(self, events: AsyncIterable[Json]) -> AsyncIterator[bytes]:
        try:
            async for event in events:
                yield self.frame(event)
        except Exception as error:  # the status has been sent, so a failure becomes the last event
            if not isinstance(error, HTTPException | UnavailableError | ClientDisconnect):
                _log.exception("A reply could not be worded")
            yield self.frame(self.failure(error))
        if self.last_words:
            yield self.last_words


class _KeptAlive(StreamingResponse):
    def __init__(self, frames: AsyncIterator[bytes], filler: Callable[[], bytes]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(frames, media_type="text/event-stream", headers=unbuffered)
        self._filler = filler

    async def stream_response(self, send: Send) -> None:
        last = time.monotonic()

        async def noted(message: Message) -> None:
            nonlocal last
            last = time.monotonic()
            await send(message)

        async def fill_silences() -> None:
            while True:
                await asyncio.sleep(last + KEEP_ALIVE_SECONDS - time.monotonic())
                if time.monotonic() >= last + KEEP_ALIVE_SECONDS:
                    await noted({"type": "http.response.body", "body": self._filler(), "more_body": True})

        filling = asyncio.create_task(fill_silences())
        try:
            await super().stream_response(noted)
        finally:
            filling.cancel()
