"""Passes one request to a child and its response back, keeping a stream alive while the model loads."""

import asyncio
import itertools
from contextlib import AbstractAsyncContextManager, aclosing, suppress

import httpx
import pydantic_core
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from headrace.errors import HeadraceError
from headrace.server import sse
from headrace.server.auth import credentials_digest
from headrace.server.errors import error_response
from headrace.server.router.child import Child
from headrace.server.router.pool import Pool

EXIT_SECONDS = 5.0  # for a child that has dropped a connection to exit, so that the cause is known
# Codex times out after five minutes of comments, but OpenAI's `stream()` rejects an event before the first.
RESPONSES_COMMENTS = 24

EVENT_STREAM = {"content-type": "text/event-stream", **sse.UNBUFFERED}
_HOP_BY_HOP = ("connection", "transfer-encoding")


class Relay(Response):
    """Entering `model` gives the child. `stream` says whether the client asked for server-sent events."""

    def __init__(
        self, pool: Pool, model: AbstractAsyncContextManager[Child], http: Request, body: bytes, stream: bool
    ) -> None:
        super().__init__()
        self._pool, self._model, self._http, self._body, self._stream = pool, model, http, body, stream
        self._path: str = http.scope["path"]
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        # After the body, the only message is the disconnection. Cancelling closes the child's connection.
        relay, disconnect = asyncio.create_task(self._relay()), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([relay, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            disconnect.cancel()
            relay.cancel()
            with suppress(asyncio.CancelledError):
                await relay

    async def _relay(self) -> None:
        self._keep_alive = asyncio.create_task(self._send_keep_alives())
        try:
            async with self._model as child:
                await self._forward(child)
        except (HTTPException, HeadraceError) as error:
            response = error_response(self._path, error)
            await self._start(response.status_code, dict(response.headers), bytes(response.body))
        finally:
            self._keep_alive.cancel()
        await self._send({"type": "http.response.body"})

    async def _forward(self, child: Child) -> None:
        scope = self._http.scope
        target = scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b"")
        # The child keeps clients' stored responses apart by this, and never sees their keys.
        client = {"X-Api-Key": credentials_digest(self._http)}
        request = child.client.build_request(
            self._http.method, "/", content=self._body, headers=client, extensions={"target": target}
        )
        try:
            async with aclosing(await child.client.send(request, stream=True)) as response:
                headers = {name: value for name, value in response.headers.items() if name not in _HOP_BY_HOP}
                if not headers.get("content-type", "").startswith("text/event-stream"):
                    return await self._start(response.status_code, headers, await response.aread())
                await self._start(response.status_code, headers)
                async for chunk in response.aiter_raw():
                    await self._write(chunk)
        except httpx.TransportError as error:
            with suppress(TimeoutError):
                await asyncio.wait_for(child.exited.wait(), EXIT_SECONDS)
            raise self._pool.failure(child) from error

    async def _start(self, status: int, headers: dict[str, str], whole_body: bytes = b"") -> None:
        """Sends the status if that is still possible. If not, a whole body is an error, sent as an event."""
        self._keep_alive.cancel()
        if self._started:
            await self._write(whole_body and self._error_event(whole_body))
        else:
            await self._send_status(status, headers)
            await self._write(whole_body)

    async def _send_status(self, status: int, headers: dict[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        self._started = True

    async def _write(self, data: bytes) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _send_keep_alives(self) -> None:
        """Any other response waits in silence, as it does for a long prefill, and so keeps its status."""
        for count in itertools.count() if self._stream else ():
            await asyncio.sleep(sse.KEEP_ALIVE_SECONDS)
            if not self._started:
                await self._send_status(200, EVENT_STREAM)
            if self._path == "/v1/messages":
                await self._write(sse.sse_frame({"type": "ping"}))
            elif self._path.endswith("/responses") and count >= RESPONSES_COMMENTS:
                await self._write(sse.sse_frame({"type": "keepalive"}))
            else:
                await self._write(b":\n\n")

    def _error_event(self, body: bytes) -> bytes:
        event = pydantic_core.from_json(body)
        if self._path.endswith("/responses"):
            code = "server_error" if event["error"]["code"] >= 500 else "invalid_prompt"  # Codex retries one
            failed = {"object": "response", "status": "failed", "output": []}
            error = {"code": code, "message": event["error"]["message"]}
            event = {"type": "response.failed", "response": failed | {"error": error}}
        return sse.sse_frame(event)
