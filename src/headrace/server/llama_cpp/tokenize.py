"""/tokenize and /detokenize."""

from collections import Counter
from functools import partial
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, StrictInt
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from headrace import limits
from headrace.engine.async_engine import AsyncEngine
from headrace.server.admission import in_thread
from headrace.server.json_io import Items, Json, json_response, parsed_body, post
from headrace.server.protocol import PromptParts, as_list
from headrace.server.tokenization import encode_parts, encode_within, token_limit
from headrace.text.tokenizer import Tokenizer


class TokenizeBody(BaseModel):
    content: Annotated[PromptParts, BeforeValidator(as_list)] = []
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False

    def result(self, tokenizer: Tokenizer, limit: int) -> Json:
        encode = partial(encode_parts, tokenizer, self.content, self.add_special, self.parse_special)
        ids = encode_within(limit, "content", tokenizer, self.content, encode, self.parse_special)
        tokenizer.check(ids)
        if not self.with_pieces:
            return {"tokens": ids}
        _check_text_size(tokenizer, "content", ids)
        entries = {id: {"id": id, "piece": _text_or_bytes(tokenizer.piece(id))} for id in set(ids)}
        return {"tokens": [entries[id] for id in ids]}


class DetokenizeBody(BaseModel):
    tokens: Items[StrictInt] = []

    def result(self, tokenizer: Tokenizer, limit: int) -> Json:
        limits.check("tokens", len(self.tokens), limit, "tokens")
        _check_text_size(tokenizer, "tokens", self.tokens)
        return {"content": tokenizer.decode(self.tokens, special=True)}


def routes(async_engine: AsyncEngine) -> list[Route]:
    def route(path: str, body_type: type[TokenizeBody] | type[DetokenizeBody]) -> Route:
        async def convert(http: Request) -> Response:
            engine = async_engine.engine
            async with parsed_body(http, body_type) as body:
                limit = token_limit(engine.context)
                return await in_thread(lambda: json_response(body.result(engine.tokenizer, limit)))

        return post(path, convert)

    return [route("/tokenize", TokenizeBody), route("/detokenize", DetokenizeBody)]


def _check_text_size(tokenizer: Tokenizer, field: str, ids: list[int]) -> None:
    size = sum(len(tokenizer.piece(id)) * count for id, count in Counter(ids).items())
    limits.check(field, size, limits.TEXT_CHARACTERS, "bytes of text")


def _text_or_bytes(piece: bytes) -> str | list[int]:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
