"""Parses generated tokens into text, reasoning and tool calls, which each API's subclass then formats."""

import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.responses import Response

from headrace.engine.request import Event, Finished, PrefillProgress, Token
from headrace.server.chat.protocol import ApiBody
from headrace.server.json_io import Json, json_response
from headrace.server.protocol import prompt_progress
from headrace.server.sse import ResponseWriter
from headrace.text.chat_format.parser import ReplyParser
from headrace.text.parts import Part, Reasoning, Text, ToolCall

_Body = TypeVar("_Body", bound=ApiBody)


def random_id() -> str:
    return secrets.token_hex(12)


def is_truncated(end: Finished) -> bool:
    return end.reason in ("max_tokens", "context")


@dataclass
class PartWriter(ResponseWriter[_Body]):
    """The `on_` methods yield stream events and build up `result`. Without a stream, events are dropped."""

    parser: ReplyParser | None = None  # None: all is text
    parallel_calls: bool = True  # if not, calls after the first are dropped
    _id: str = field(default_factory=random_id)
    _created: int = field(default_factory=lambda: int(time.time()))
    _has_calls: bool = False
    _reasoning_tokens: int = 0
    _pending: list[Token] = field(default_factory=list)  # the tokens since the last part

    @abstractmethod
    def on_start(self) -> Iterable[Json]: ...

    @abstractmethod
    def on_part(self, part: Part) -> Iterable[Json]: ...

    @abstractmethod
    def on_finish(self, end: Finished) -> Iterable[Json]: ...

    @abstractmethod
    def result(self) -> Json: ...

    async def respond(self, events: AsyncIterable[Event]) -> Response:
        if self.body.stream:
            return self.stream(self._chunks(events))
        async for _ in self._chunks(events):
            pass
        return json_response(self.result())

    async def _chunks(self, events: AsyncIterable[Event]) -> AsyncIterator[Json]:
        for chunk in self.on_start():
            yield chunk
        async for event in events:
            for chunk in self._on_event(event):
                yield chunk

    def _on_event(self, event: Event) -> Iterator[Json]:
        match event:
            case PrefillProgress() if self.body.return_progress:
                yield self.keep_alive() | prompt_progress(event)
            case Token(id, text):
                if id not in self.engine.tokenizer.stop_tokens:
                    self._pending.append(event)
                if text:
                    yield from self._on_parts(self.parser.push(text) if self.parser else [Text(text)])
            case Finished():
                yield from self._on_parts(self.parser.flush() if self.parser else [])
                yield from self.on_finish(event)

    def _on_parts(self, parts: Iterable[Part]) -> Iterator[Json]:
        for part in parts:
            if isinstance(part, ToolCall):
                if self._has_calls and not self.parallel_calls:
                    continue
                self._has_calls = True
            elif isinstance(part, Reasoning):
                self._reasoning_tokens += len(self._pending)
            yield from self.on_part(part)
            self._pending = []

    def _pending_logprobs(self) -> list[Json]:
        """Returns the log-probabilities of the current part's tokens, if they were asked for."""
        count = self.body.num_top_logprobs
        if count is None:
            return []

        def entry(id: int, logprob: float | None) -> Json:
            piece = self.engine.tokenizer.piece(id)
            return {"token": piece.decode(errors="replace"), "bytes": list(piece), "logprob": logprob}

        return [
            entry(one.id, one.logprob) | {"top_logprobs": [entry(*top) for top in one.top_logprobs[:count]]}
            for one in self._pending
        ]
