"""The engine's events, in the shapes of llama-server's /completion."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from starlette.responses import Response

from headrace.engine.request import Event, Finished, PrefillProgress, Request, Token
from headrace.server.json_io import Json, json_response
from headrace.server.protocol import CompletionBody
from headrace.server.sse import Streamed

if TYPE_CHECKING:
    from headrace.engine.engine import Engine


_Result = TypeVar("_Result")

_LOGPROBS_ON_LOOP = 1000  # a few milliseconds of wording
_STOP_TYPES = {"stop_token": "eos", "stop_string": "word", "max_tokens": "limit", "context": "limit"}


class CompletionReply(Streamed):
    def __init__(self, engine: "Engine", body: CompletionBody, request: Request) -> None:
        self._tokenizer = engine.tokenizer
        self._model = engine.file.path.name
        self._body = body
        self._prompt = request.prompt
        self._prompt_text: str | None = None
        self._tokens: list[Token] = []
        self._spelled: dict[int, Json] = {}  # shared by the entries for one id
        self._slot = -1

    async def respond(self, events: AsyncIterable[Event]) -> Response:
        if self._body.stream:
            return self.stream(self._pieces(events))
        async for event in events:
            self._note(event)
        assert isinstance(event, Finished)
        end = event
        return await self._worded(len(self._tokens), lambda: json_response(self._final(end, self._tokens)))

    def keep_alive(self) -> Json:
        return self._piece([])

    async def _pieces(self, events: AsyncIterable[Event]) -> AsyncIterator[Json]:
        async for event in events:
            self._note(event)
            match event:
                case PrefillProgress() if self._body.return_progress:
                    yield self._piece([]) | {"prompt_progress": progress(event)}
                case Token():
                    yield await self._worded(1, partial(self._piece, [event]))
                case Finished():
                    yield self._final(event, [])

    async def _worded(self, tokens: int, word: Callable[[], _Result]) -> _Result:
        return await asyncio.to_thread(word) if tokens * self._body.n_probs > _LOGPROBS_ON_LOOP else word()

    def _note(self, event: Event) -> None:
        if isinstance(event, Token):
            self._tokens.append(event)
        elif isinstance(event, PrefillProgress):
            self._slot = event.slot
        # Spelling out a long prompt takes milliseconds, so it is done as soon as the card has work in hand.
        idle = isinstance(event, PrefillProgress) and event.done == event.cached
        if self._prompt_text is None and not idle:
            self._prompt_text = self._tokenizer.decode(self._prompt, special=True)

    def _piece(self, unsent: list[Token]) -> Json:
        piece = {
            "index": 0,
            "content": "".join(token.text for token in unsent),
            "tokens": [token.id for token in unsent if self._body.stream or self._body.return_tokens],
            "id_slot": self._slot,
            "stop": False,
            "tokens_predicted": len(self._tokens),
            "tokens_evaluated": len(self._prompt),
        }
        if unsent and self._body.n_probs:
            piece["completion_probabilities"] = list(map(self._probabilities, unsent))
        return piece

    def _final(self, end: Finished, unsent: list[Token]) -> Json:
        reply = self._piece(unsent) | {
            "stop": True,
            "model": self._model,
            "generation_settings": self._body.model_dump(exclude={"prompt", "response_fields"}),
            "prompt": self._prompt_text,
            "has_new_line": any("\n" in token.text for token in self._tokens),
            "truncated": end.reason == "context",
            "stop_type": _STOP_TYPES[end.reason],
            "stopping_word": end.stop_string or "",
            "tokens_cached": end.held,
            "timings": timings(end),
        }
        return _select(reply, self._body.response_fields) if self._body.response_fields else reply

    def _probabilities(self, token: Token) -> Json:
        def entry(id: int, logprob: float | None) -> Json:
            if id not in self._spelled:
                piece = self._tokenizer.piece(id, special=False)
                self._spelled[id] = {"id": id, "token": piece.decode(errors="replace"), "bytes": list(piece)}
            return self._spelled[id] | {"logprob": logprob}

        return entry(token.id, token.logprob) | {"top_logprobs": [entry(*pair) for pair in token.likeliest]}


def progress(reading: PrefillProgress) -> Json:
    return {
        "total": reading.total,
        "cache": reading.cached,
        "processed": reading.done,
        "time_ms": int(reading.seconds * 1e3),
    }


def timings(end: Finished) -> Json:
    def rates(name: str, count: int, steps: int, seconds: float) -> Json:
        return {
            f"{name}_n": count,
            f"{name}_ms": 1e3 * seconds,
            f"{name}_per_token_ms": 1e3 * seconds / steps if steps > 0 else 0.0,
            f"{name}_per_second": steps / seconds if seconds > 0 else 0.0,
        }

    return {
        "cache_n": end.cached,
        **rates("prompt", end.prefilled, end.prefilled, end.prefill_seconds),
        **rates("predicted", end.generated, end.generated - 1, end.decode_seconds),
        **({"draft_n": end.drafted, "draft_n_accepted": end.accepted} if end.drafted else {}),
    }


def _select(reply: Json, paths: list[str]) -> Json:
    """The fields at `paths`, such as `timings/prompt_n`. One that does not exist is left out."""
    selected = {}
    for path in paths:
        value: object = reply
        for key in path.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        if value is not None:
            selected[path] = value
    return selected
