"""/completion: continues a prompt, with no chat template."""

import asyncio
import math
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from headrace.engine.async_engine import AsyncEngine
from headrace.engine.request import Event, Finished, PrefillProgress, Request, Token
from headrace.server.admission import in_thread
from headrace.server.choices import Choice, respond_together, submit_choices
from headrace.server.generation import Generation
from headrace.server.json_io import Json, json_response, parsed_body, post
from headrace.server.options import ServerOptions
from headrace.server.protocol import (
    CompletionBody,
    PromptsBody,
    RawBody,
    as_probabilities,
    prompt_progress,
    timings,
)
from headrace.server.sse import ResponseWriter
from headrace.text.tokenizer import Tokenizer
from headrace.vision.tokens import text_tokens

_Body = TypeVar("_Body", bound=RawBody)
_Result = TypeVar("_Result")

_INLINE_LOGPROBS = 1000  # formatted on the event loop, in a few milliseconds
_STOP_TYPES = {"stop_token": "eos", "stop_string": "word", "max_tokens": "limit", "context": "limit"}


def routes(async_engine: AsyncEngine) -> list[Route]:
    handler = partial(complete, async_engine, PromptsBody, CompletionWriter)
    return [post("/completion", handler), post("/completions", handler)]


async def complete(
    async_engine: AsyncEngine,
    body_type: type[_Body],
    writer: type[ResponseWriter[_Body]],
    http: HttpRequest,
) -> Response:
    engine, options = async_engine.engine, ServerOptions.of(http)

    def make_requests() -> list[Request]:
        return body.requests(body.encode(engine, async_engine.context), engine.tokenizer)

    async with parsed_body(http, body_type) as body:
        body.set_defaults(options.model_name(engine), options.defaults(engine))
        requests = make_requests() if body.is_quick else await in_thread(make_requests)
        new_generation, replies = partial(Generation, async_engine, http, body), []
        for request in requests:
            replies += await submit_choices(new_generation(), request, body.n, new_generation)
    writers = [writer(engine, body, request.prompt) for request in requests for _ in range(body.n)]
    return await respond_together(writers, replies)


def generation_settings(body: CompletionBody, tokenizer: Tokenizer) -> Json:
    """As llama-server shows them: `ignore_eos` is a bias too, and one that bans a token is null."""
    biases = dict(body.logit_bias) | dict.fromkeys(
        sorted(tokenizer.stop_tokens if body.ignore_eos else ()), -math.inf
    )
    listed = [{"bias": None if bias == -math.inf else bias, "token": token} for token, bias in biases.items()]
    shared = CompletionBody.model_fields.keys() - {"logit_bias", "response_fields"}
    return body.model_dump(include=shared) | {"logit_bias": listed}


@dataclass
class CompletionWriter(ResponseWriter[RawBody], Choice):
    _prompt_text: str | None = None
    _tokens: list[Token] = field(default_factory=list)
    _token_fields: dict[int, Json] = field(default_factory=dict)  # shared by the log-probabilities of one id
    _slot: int = -1
    _end: Finished = field(init=False)

    async def respond(self, events: AsyncIterable[Event]) -> Response:
        if self.body.stream:
            return self.stream(self._chunks(events))
        async for event in events:
            self._record(event)
        return await self._format(len(self._tokens), lambda: json_response(self._final(self._tokens)))

    def group_result(self) -> list[Json]:
        return [writer._final(writer._tokens) for writer in self.group]

    def keep_alive(self) -> Json:
        return self._chunk([])

    async def _chunks(self, events: AsyncIterable[Event]) -> AsyncIterator[Json]:
        async for event in events:
            self._record(event)
            match event:
                case _ if not self.body.stream:
                    pass
                case PrefillProgress() if self.body.return_progress:
                    yield self._chunk([]) | prompt_progress(event)
                case Token():
                    yield await self._format(1, partial(self._chunk, [event]))
                case Finished():
                    yield self._final([])

    async def _format(self, tokens: int, work: Callable[[], _Result]) -> _Result:
        return await asyncio.to_thread(work) if tokens * self.body.n_probs > _INLINE_LOGPROBS else work()

    def _record(self, event: Event) -> None:
        if isinstance(event, Token):
            self._tokens.append(event)
        elif isinstance(event, PrefillProgress):
            self._slot = event.slot
        else:
            self._end = event
        # Detokenizing a long prompt takes milliseconds, so it is done as soon as the GPU is busy.
        gpu_idle = isinstance(event, PrefillProgress) and event.done == event.cached
        if self._prompt_text is None and not gpu_idle:
            self._prompt_text = self.engine.tokenizer.decode(text_tokens(self.prompt), special=True)

    def _chunk(self, tokens: list[Token]) -> Json:
        chunk = {
            "index": self.index,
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

    def _final(self, tokens: list[Token]) -> Json:
        end = self._end
        final = self._chunk(tokens) | {
            "stop": True,
            "model": self.body.model,
            "generation_settings": generation_settings(self.body, self.engine.tokenizer),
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

        whole = entry(token.id, token.logprob) | {"top_logprobs": [entry(*top) for top in token.top_logprobs]}
        return as_probabilities(whole) if self.body.post_sampling_probs else whole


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
