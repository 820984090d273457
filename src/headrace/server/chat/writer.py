"""Parses generated tokens into text, reasoning and tool calls, which each API's subclass then formats."""

import json
import re
import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.responses import Response

from headrace.engine.request import Event, Finished, PrefillProgress, Token
from headrace.server.chat.conversation import custom_tool_input, public_call_id
from headrace.server.chat.protocol import ApiBody
from headrace.server.json_io import Json, json_response
from headrace.server.protocol import prompt_progress
from headrace.server.sse import ResponseWriter
from headrace.text.chat_format.parser import ReplyParser
from headrace.text.parts import Part, PartialCall, Reasoning, Text, ToolCall, json_text

_Body = TypeVar("_Body", bound=ApiBody)

_ABANDONED = "the model wrote a malformed tool call, which must not be run; send the request again"
_INPUT_KEY = '{"input": "'
_STRING_BODY = re.compile(r'(?:[^"\\]|\\.)*+')


def random_id() -> str:
    return secrets.token_hex(12)


def is_truncated(end: Finished) -> bool:
    return end.reason in ("max_tokens", "context")


class _CallStream:
    """What a client is sent of one call: the arguments' JSON, or for a custom tool the text of its input."""

    def __init__(self, custom: bool) -> None:
        self._custom = custom
        self._in_input: bool | None = None  # None before the first piece
        self._sent = 0

    def more(self, piece: str) -> str:
        text = self._input_in(piece) if self._custom else piece
        self._sent += len(text)
        return text

    def rest(self, call: ToolCall) -> str:
        return (custom_tool_input(call) if self._custom else json_text(call.arguments))[self._sent :]

    def _input_in(self, piece: str) -> str:
        if self._in_input is None:
            self._in_input, piece = piece.startswith(_INPUT_KEY), piece.removeprefix(_INPUT_KEY)
        if not (self._in_input and (body := _STRING_BODY.match(piece))):
            return ""
        self._in_input = body[0] == piece
        return str(json.loads(f'"{body[0]}"'))


@dataclass
class PartWriter(ResponseWriter[_Body]):
    """The `on_` methods yield stream events and build up `result`. Without a stream, events are dropped."""

    parser: ReplyParser | None = None  # None: all is text
    parallel_calls: bool = True  # if not, calls after the first are dropped
    _id: str = field(default_factory=random_id)
    _created: int = field(default_factory=lambda: int(time.time()))
    _has_calls: bool = False
    _call: _CallStream | None = None  # the one that has begun and not ended
    _abandoned: bool = False  # a call has begun to stream, and then was cut off or proved malformed
    _reasoning_tokens: int = 0
    _pending: list[Token] = field(default_factory=list)  # the tokens since the last part

    @abstractmethod
    def on_start(self) -> Iterable[Json]: ...

    @abstractmethod
    def on_part(self, part: Text | Reasoning) -> Iterable[Json]: ...

    def on_call_start(self, name: str, id: str) -> Iterable[Json]:
        return ()

    def on_call_delta(self, text: str) -> Iterable[Json]:
        """More of the arguments' JSON, or of a custom tool's input."""
        return ()

    def on_call_end(self, call: ToolCall | None) -> Iterable[Json]:
        """`call` is None, in a stream only, if it was cut off or malformed. Its JSON then stays unclosed."""
        return ()

    def is_custom(self, name: str) -> bool:
        """Whether the tool takes free text."""
        return False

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
                yield from self._on_parts(
                    self.parser.flush(event.reason != "stop_token") if self.parser else []
                )
                # Some clients complete unclosed JSON and run the call. Only a failure stops them all.
                if self._abandoned and not is_truncated(event):
                    raise HTTPException(500, _ABANDONED)
                yield from self.on_finish(event)

    def _on_parts(self, parts: Iterable[Part]) -> Iterator[Json]:
        for part in parts:
            if isinstance(part, Text | Reasoning):
                self._abandoned |= self._call is not None
                yield from self._end_call(None)
                self._reasoning_tokens += len(self._pending) * isinstance(part, Reasoning)
                yield from self.on_part(part)
            elif self._takes_calls and (self.body.stream or isinstance(part, ToolCall)):
                yield from self._on_call(part)
            self._pending = []

    @property
    def _takes_calls(self) -> bool:
        """A call may depend on the one before, so none follows one that was abandoned."""
        return not self._abandoned and (self.parallel_calls or not self._has_calls)

    def _on_call(self, part: ToolCall | PartialCall) -> Iterator[Json]:
        if self._call is None:
            self._call = _CallStream(self.is_custom(part.name))
            yield from self.on_call_start(part.name, public_call_id(ToolCall(part.name, {}, part.id)))
        if text := self._call.rest(part) if isinstance(part, ToolCall) else self._call.more(part.text):
            yield from self.on_call_delta(text)
        if isinstance(part, ToolCall):
            self._has_calls = True
            yield from self._end_call(part)

    def _end_call(self, call: ToolCall | None) -> Iterator[Json]:
        if self._call:
            self._call = None
            yield from self.on_call_end(call)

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
