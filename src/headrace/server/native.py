"""llama-server's own routes."""

import asyncio
from typing import cast

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine import request as engine_request
from headrace.engine.scheduler import Scheduler
from headrace.server.exchange import Exchange
from headrace.server.guard import OPEN_PATHS
from headrace.server.native_replies import CompletionReply
from headrace.server.native_requests import CompletionBody, DetokenizeBody, TokenizeBody
from headrace.server.wire import Json, json_response, post, read_body
from headrace.text.tokenizer import Tokenizer


def routes(scheduler: Scheduler) -> list[Route]:
    async def health(_: Request) -> Response:
        scheduler.check_ready()
        return json_response({"status": "ok"})

    async def tokenize(http: Request) -> Response:
        tokenizer = scheduler.engine.tokenizer
        body = await read_body(http, TokenizeBody)
        ids = await asyncio.to_thread(_encode, tokenizer, body.content, body.add_special, body.parse_special)
        tokenizer.check(ids)
        return json_response(
            {"tokens": [_with_piece(tokenizer, id) for id in ids] if body.with_pieces else ids}
        )

    async def detokenize(http: Request) -> Response:
        tokenizer = scheduler.engine.tokenizer
        body = await read_body(http, DetokenizeBody)
        return json_response({"content": tokenizer.decode(body.tokens, special=True)})

    async def completion(http: Request) -> Response:
        engine = scheduler.engine
        body = await read_body(http, CompletionBody)
        request, events = await request_of(body, engine.tokenizer), Exchange(scheduler, http, body)
        await events.submit(request)
        return await CompletionReply(engine, body, request).respond(events)

    return [
        *(Route(path, health) for path in OPEN_PATHS),
        post("/tokenize", tokenize),
        post("/detokenize", detokenize),
        post("/completion", completion),
        post("/completions", completion),
    ]


async def request_of(body: CompletionBody, tokenizer: Tokenizer) -> engine_request.Request:
    """Text or a grammar can take seconds, and gets a thread. Ids are ready sooner than one would wake."""
    if body.grammar or body.json_schema is not None or str in set(map(type, body.prompt)):
        return await asyncio.to_thread(lambda: body.request(_encode(tokenizer, body.prompt)))
    return body.request(cast(list[int], body.prompt))


def _encode(
    tokenizer: Tokenizer, parts: list[int | str], add_special: bool = True, parse_special: bool = True
) -> list[int]:
    """Ids pass as they are. Only text that comes first is given a BOS."""
    ids: list[int] = []
    for place, part in enumerate(parts):
        first = add_special and place == 0
        ids += tokenizer.encode(part, first, parse_special) if isinstance(part, str) else [part]
    return ids


def _with_piece(tokenizer: Tokenizer, token: int) -> Json:
    piece = tokenizer.piece(token)
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
