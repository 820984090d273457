"""Turns the engine's events into parts, and leaves their wording to a dialect."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from starlette.responses import Response

from headrace.engine.request import Event, Finished, PrefillProgress, Token
from headrace.server.chat.protocol import Body
from headrace.server.json_io import Json, json_response
from headrace.server.llama_cpp.completion import progress
from headrace.server.sse import Streamed
from headrace.text.chat_format.parser import ReplyParser
from headrace.text.parts import Part, Reasoning, Text, ToolCall

if TYPE_CHECKING:
    from headrace.engine.engine import Engine

_Body = TypeVar("_Body", bound=Body)


class Reply(Streamed, Generic[_Body]):
    """A reply that is not streamed is built by the same calls, and their events are dropped."""

    id_prefix: ClassVar[str]

    def __init__(self, engine: "Engine", body: _Body, prompt: list[int]) -> None:
        self._tokenizer = engine.tokenizer
        self._model = engine.file.path.name
        self._body = body
        self._prompt = prompt
        self._id = fresh_id(self.id_prefix)
        self._created = int(time.time())
        self._called = False
        self._reasoning_tokens = 0
        self._unsent: list[Token] = []  # those since the last part

    def opening(self) -> Iterable[Json]:
        return ()

    @abstractmethod
    def part(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def closing(self, end: Finished) -> Iterable[Json]: ...

    @abstractmethod
    def whole(self) -> Json:
        """After `closing`."""

    async def respond(
        self, events: AsyncIterable[Event], parser: ReplyParser | None = None, parallel: bool = True
    ) -> Response:
        """Without a parser, all is text. Without `parallel`, calls after the first are dropped."""
        worded = self._worded(events, parser, parallel)
        if not self._body.stream:
            async for _ in worded:
                pass
            return json_response(self.whole())
        return self.stream(worded)

    async def _worded(
        self, events: AsyncIterable[Event], parser: ReplyParser | None, parallel: bool
    ) -> AsyncIterator[Json]:
        for worded in self.opening():
            yield worded
        async for event in events:
            for worded in self._word(event, parser, parallel):
                yield worded

    def _word(self, event: Event, parser: ReplyParser | None, parallel: bool) -> Iterator[Json]:
        match event:
            case PrefillProgress() if self._body.return_progress:
                yield self.keep_alive() | {"prompt_progress": progress(event)}
            case Token():
                if event.id not in self._tokenizer.stop_tokens:
                    self._unsent.append(event)
                if event.text:
                    yield from self._say(parser.push(event.text) if parser else [Text(event.text)], parallel)
            case Finished():
                yield from self._say(parser.flush() if parser else [], parallel)
                yield from self.closing(event)

    def _say(self, parts: Iterable[Part], parallel: bool) -> Iterator[Json]:
        for part in parts:
            if isinstance(part, ToolCall):
                if self._called and not parallel:
                    continue
                self._called = True
            elif isinstance(part, Reasoning):
                self._reasoning_tokens += len(self._unsent)
            yield from self.part(part)
            self._unsent = []

    def _logprobs(self) -> list[Json]:
        """Of the tokens that made the part in hand, if they were asked for."""
        count = self._body.alternatives
        if count is None:
            return []

        def entry(id: int, logprob: float | None) -> Json:
            piece = self._tokenizer.piece(id)
            return {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

        return [
            entry(token.id, token.logprob)
            | {"top_logprobs": [entry(*top) for top in token.likeliest[:count]]}
            for token in self._unsent
        ]


def fresh_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def cut_short(end: Finished) -> bool:
    return end.reason in ("max_tokens", "context")


def arguments_text(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)
