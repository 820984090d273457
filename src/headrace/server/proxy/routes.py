"""The routes that a front answers through the decoder."""

from collections.abc import AsyncIterator

import pydantic_core
from pydantic import BaseModel
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from headrace.engine.async_engine import AsyncEngine, UnavailableError
from headrace.handoff.prefiller import Turn
from headrace.server import dialects, errors
from headrace.server.json_io import post, read_body
from headrace.server.proxy.dispatcher import Front
from headrace.server.proxy.generation import DecodedExchange
from headrace.server.proxy.relay import EVENT_END, Relay

# For these the decoder tells its tokens beforehand, so the request goes to it as it came.
RELAYED = ("/completion", "/completions", "/v1/completions", "/chat/completions", "/v1/chat/completions")


class _AnyBody(BaseModel, extra="allow"):
    cache_prompt: bool = True


class FrontRoutes:
    front: Front  # set before the scheduler is ready

    def __init__(self, async_engine: AsyncEngine) -> None:
        self._async_engine = async_engine
        self.routes = [
            *(post(path, self._relayed) for path in RELAYED),
            *dialects.routes(async_engine, lambda *rest: DecodedExchange(self.front, *rest)),
        ]

    async def _relayed(self, http: Request) -> Response:
        self._async_engine.check_ready()
        route, body = http.scope["path"], (await read_body(http, _AnyBody)).model_dump()
        prompt = await self.front.prompt_of(body, "chat" in route)
        fits = len(prompt) < self.front.handover.peer.description.context  # or the decoder will refuse it
        relay = Relay(self.front, http, route, body, Turn(prompt if fits else [], body["cache_prompt"]))
        head = await relay.head()
        kind = head.headers.get("content-type", "")
        if kind.startswith("text/event-stream"):
            return StreamingResponse(_streamed(relay), head.status_code, {"X-Accel-Buffering": "no"}, kind)
        return Response(b"".join([frame async for frame in relay]), head.status_code, media_type=kind)


async def _streamed(relay: Relay) -> AsyncIterator[bytes]:
    try:
        async for frame in relay:
            yield frame
    except (UnavailableError, ClientDisconnect) as error:  # the status has been sent
        yield b"data: " + pydantic_core.to_json({"error": errors.describe(error)}) + EVENT_END
