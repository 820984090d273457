"""/completion: continues a prompt, with no chat template."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar, cast

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Event, Finished, PrefillProgress, Request, Token
from headrace.server.admission import in_thread
from headrace.server.generation import Generation
from headrace.server.json_io import Json, json_response, parsed_body, post
from headrace.server.protocol import CompletionBody, prompt_progress, timings
from headrace.server.sse import ResponseWriter
from headrace.server.tokenization import check_context, encode_parts

_Body = TypeVar("_Body", bound=CompletionBody)
_Result = TypeVar("_Result")

_INLINE_LOGPROBS = 1000  # formatted on the event loop, in a few milliseconds
_STOP_TYPES = {"stop_token": "eos", "stop_string": "word", "max_tokens": "limit", "context": "limit"}


def routes(async_engine: AsyncEngine) -> list[Route]:
    handler = partial(complete, async_engine, CompletionBody, CompletionWriter)
    return [post("/completion", handler), post("/completions", handler)]


async def complete(
    async_engine: AsyncEngine, body_type: type[_Body], writer: type[ResponseWriter[_Body]], http: HttpRequest
) -> Response:
    engine = async_engine.engine

    def make_request() -> Request:
        check_context(engine.tokenizer, body.prompt, engine.context)
        return body.request(encode_parts(engine.tokenizer, body.prompt))

    async with parsed_body(http, body_type) as body:
        # Text or a grammar can take seconds, and gets a thread. Ids are ready sooner than one would wake.
        slow = body.has_grammar or str in set(map(type, body.prompt))
        request = await in_thread(make_request) if slow else body.request(cast(list[int], body.prompt))
        generation = Generation(async_engine, http, body)
        await generation.submit(request)
    return await writer(engine, body, request.prompt).respond(generation)


@dataclass
class CompletionWriter(ResponseWriter[CompletionBody]):
    _prompt_text: str | None = None
    _tokens: list[Token] = field(default_factory=list)
    _token_fields: dict[int, Json] = field(default_factory=dict)  # shared by the log-probabilities of one id
    _slot: int = -1

    async def respond(self, events: AsyncIterable[Event]) -> Response:
        if self.body.stream:
            return self.stream(self._chunks(events))
        async for event in events:
            self._record(event)
        assert isinstance(event, Finished)
        end = event
        return await self._format(len(self._tokens), lambda: json_response(self._final(end, self._tokens)))

    def keep_alive(self) -> Json:
        return self._chunk([])

    async def _chunks(self, events: AsyncIterable[Event]) -> AsyncIterator[Json]:
        async for event in events:
            self._record(event)
            match event:
                case PrefillProgress() if self.body.return_progress:
                    yield self._chunk([]) | prompt_progress(event)
                case Token():
                    yield await self._format(1, partial(self._chunk, [event]))
                case Finished():
                    yield self._final(event, [])

    async def _format(self, tokens: int, work: Callable[[], _Result]) -> _Result:
        return await asyncio.to_thread(work) if tokens * self.body.n_probs > _INLINE_LOGPROBS else work()

    def _record(self, event: Event) -> None:
        if isinstance(event, Token):
            self._tokens.append(event)
        elif isinstance(event, PrefillProgress):
            self._slot = event.slot
        # Detokenizing a long prompt takes milliseconds, so it is done as soon as the GPU is busy.
        gpu_idle = isinstance(event, PrefillProgress) and event.done == event.cached
        if self._prompt_text is None and not gpu_idle:
            self._prompt_text = self.engine.tokenizer.decode(self.prompt, special=True)

    def _chunk(self, tokens: list[Token]) -> Json:
        chunk = {
            "index": 0,
            "content": "".join(token.text for token in tokens),
            "tokens": [token.id for token in tokens if self.body.stream or self.body.return_tokens],
            "id_slot": self._slot,
            "stop": False,
            "tokens_predicted": len(self._tokens),
            "tokens_evaluated": len(self.prompt),
        }
        if tokens and self.body.n_probs:
            chunk["completion_probabilities"] = list(map(self._logprobs, tokens))
        return chunk

    def _final(self, end: Finished, tokens: list[Token]) -> Json:
        final = self._chunk(tokens) | {
            "stop": True,
            "model": self.engine.file.path.name,
            "generation_settings": self.body.model_dump(exclude={"prompt", "response_fields"}),
            "prompt": self._prompt_text,
            "has_new_line": any("\n" in token.text for token in self._tokens),
            "truncated": end.reason == "context",
            "stop_type": _STOP_TYPES[end.reason],
            "stopping_word": end.stop_string or "",
            "tokens_cached": end.held,
            "timings": timings(end),
        }
        return _select(final, self.body.response_fields) if self.body.response_fields else final

    def _logprobs(self, token: Token) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            if id not in self._token_fields:
                piece = self.engine.tokenizer.piece(id, special=False)
                text = piece.decode(errors="replace")
                self._token_fields[id] = {"id": id, "token": text, "bytes": list(piece)}
            return self._token_fields[id] | {"logprob": logprob}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top_logprobs]}


def _select(fields: Json, paths: list[str]) -> Json:
    """Returns the fields at `paths`, such as `timings/prompt_n`. One that does not exist is left out."""
    selected = {}
    for path in paths:
        value: object = fields
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
