"""llama-server's own routes."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from typing import cast

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from headrace.engine.scheduler import Scheduler, UnavailableError
from headrace.server import envelope
from headrace.server.exchange import Exchange
from headrace.server.native_replies import CompletionReply
from headrace.server.native_requests import CompletionBody, DetokenizeBody, TokenizeBody
from headrace.server.wire import Json, json_response, read_body, server_sent_event
from headrace.text.tokenizer import Tokenizer


def routes(scheduler: Scheduler) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    @router.get("/v1/health")
    async def health() -> Response:
        scheduler.check_ready()
        return json_response({"status": "ok"})

    @router.post("/tokenize")
    async def tokenize(http: Request) -> Response:
        tokenizer = scheduler.engine.tokenizer
        body = await read_body(http, TokenizeBody)
        ids = await _encode(tokenizer, body.content, body.add_special, body.parse_special)
        tokenizer.check(ids)
        return json_response(
            {"tokens": [_with_piece(tokenizer, id) for id in ids] if body.with_pieces else ids}
        )

    @router.post("/detokenize")
    async def detokenize(http: Request) -> Response:
        tokenizer = scheduler.engine.tokenizer
        body = await read_body(http, DetokenizeBody)
        return json_response({"content": tokenizer.decode(body.tokens, special=True)})

    @router.post("/completion")
    @router.post("/completions")
    async def completion(http: Request) -> Response:
        engine = scheduler.engine
        body = await read_body(http, CompletionBody)
        prompt = await _encode(engine.tokenizer, body.prompt)
        if body.grammar or body.json_schema is not None:
            # Other clients must not wait while a grammar compiles. Submitting then finds it compiled.
            request = await asyncio.to_thread(body.request, prompt)
            await asyncio.to_thread(request.check, engine)
        else:
            request = body.request(prompt)
        reply, events = CompletionReply(engine, body, request), Exchange(scheduler, request, http)
        if body.stream:
            return StreamingResponse(_stream(reply.pieces(events)), media_type="text/event-stream")
        return json_response(await reply.whole(events))

    return router


async def _encode(
    tokenizer: Tokenizer, parts: list[int | str], add_special: bool = True, parse_special: bool = True
) -> list[int]:
    """Ids pass as they are. Only text that comes first is given a BOS."""
    if str not in map(type, parts):
        return cast(list[int], parts)

    def encode() -> list[int]:
        ids: list[int] = []
        for place, part in enumerate(parts):
            first = add_special and place == 0
            ids += tokenizer.encode(part, first, parse_special) if isinstance(part, str) else [part]
        return ids

    return await asyncio.to_thread(encode)  # long text takes seconds, and other clients must not wait


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    piece = tokenizer.piece(token)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}


async def _stream(pieces: AsyncIterable[Json]) -> AsyncIterator[bytes]:
    """The status has been sent, so a failure becomes the last event."""
    try:
        async for piece in pieces:
            yield server_sent_event(piece)
    except (HTTPException, UnavailableError, ClientDisconnect) as error:
        yield server_sent_event({"error": envelope.describe(error)})
