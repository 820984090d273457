"""llama-server's own routes."""

from collections import Counter
from functools import partial
from typing import TYPE_CHECKING, cast

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace import limits
from headrace.engine import request as engine_request
from headrace.engine.async_engine import AsyncEngine
from headrace.server.admission import in_thread
from headrace.server.generation import Exchange
from headrace.server.json_io import Json, json_response, post, preparing
from headrace.server.llama_cpp.completion import CompletionReply
from headrace.server.protocol import CompletionBody, DetokenizeBody, TokenizeBody
from headrace.server.tokenization import check_context, counted, token_limit
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


def routes(async_engine: AsyncEngine) -> list[Route]:
    async def tokenize(http: Request) -> Response:
        engine = async_engine.engine
        async with preparing(http, TokenizeBody) as body:
            return await in_thread(lambda: _tokenize(engine, body))

    async def detokenize(http: Request) -> Response:
        engine = async_engine.engine
        async with preparing(http, DetokenizeBody) as body:
            return await in_thread(lambda: _detokenize(engine, body))

    async def completion(http: Request) -> Response:
        engine = async_engine.engine
        async with preparing(http, CompletionBody) as body:
            events = Exchange(async_engine, http, body)
            request = await request_of(body, engine.tokenizer, events.context(body.has_grammar))
            await events.submit(request)
        return await CompletionReply(engine, body, request).respond(events)

    return [
        post("/tokenize", tokenize),
        post("/detokenize", detokenize),
        post("/completion", completion),
        post("/completions", completion),
    ]


async def request_of(body: CompletionBody, tokenizer: Tokenizer, context: int) -> engine_request.Request:
    """Text or a grammar can take seconds, and gets a thread. Ids are ready sooner than one would wake."""

    def request() -> engine_request.Request:
        check_context(tokenizer, body.prompt, context)
        return body.request(_encode(tokenizer, body.prompt))

    if body.has_grammar or str in set(map(type, body.prompt)):
        return await in_thread(request)
    return body.request(cast(list[int], body.prompt))


def _tokenize(engine: "Engine", body: TokenizeBody) -> Response:
    tokenizer = engine.tokenizer
    encode = partial(_encode, tokenizer, body.content, body.add_special, body.parse_special)
    ids = counted(engine, "content", body.content, encode, body.parse_special)
    tokenizer.check(ids)
    if not body.with_pieces:
        return json_response({"tokens": ids})
    _check_text(tokenizer, "content", ids)
    entries = {id: _with_piece(tokenizer, id) for id in set(ids)}
    return json_response({"tokens": [entries[id] for id in ids]})


def _detokenize(engine: "Engine", body: DetokenizeBody) -> Response:
    limits.check("tokens", len(body.tokens), token_limit(engine), "tokens")
    _check_text(engine.tokenizer, "tokens", body.tokens)
    return json_response({"content": engine.tokenizer.decode(body.tokens, special=True)})


def _check_text(tokenizer: Tokenizer, field: str, ids: list[int]) -> None:
    size = sum(len(tokenizer.piece(id)) * count for id, count in Counter(ids).items())
    limits.check(field, size, limits.TEXT_CHARACTERS, "bytes of text")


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
