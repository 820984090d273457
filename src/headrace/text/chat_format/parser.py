"""Streaming parsers that split a reply into reasoning, text and tool calls, without the markup."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby

from headrace.text.chat_format.calls import read_call, read_json
from headrace.text.chat_format.reader import MalformedError, Parsing, Reader
from headrace.text.chat_format.schemas import Schema
from headrace.text.chat_format.syntax import CallSyntax, ReasoningTags, words
from headrace.text.parts import Part, Reasoning, Text, ToolCall

TextKind = type[Text] | type[Reasoning]

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
_HEADS = (START, CHANNEL, MESSAGE)
_ENDS = (END, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class ReplyParser(ABC):
    """Parses one reply. The result does not depend on how its text is split among calls of `push`."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self._tools = tools
        self._reader = Reader()
        self._parts: list[Part] = []
        self._newlines = 0  # held back, since before a marker they are padding
        self._parsing = self._read()

    def push(self, text: str) -> list[Part]:
        """Returns the new parts. `text` includes control tokens, but not the stop token."""
        self._reader.feed(text)
        next(self._parsing, None)
        parts, self._parts = self._parts, []
        return _joined(parts)

    def flush(self) -> list[Part]:
        """Returns what was held back, at the end of the reply."""
        self._reader.ended = True
        return self.push("")

    @abstractmethod
    def _read(self) -> Parsing[None]:
        """Parses the whole reply."""

    def _read_text(self, kind: TextKind, markers: Sequence[str]) -> Parsing[str | None]:
        """Emits the text up to the next marker, which it returns unconsumed."""
        marker = yield from self._reader.stream_until(markers, lambda text: self._emit(kind, text))
        self._reader.take_consumed()
        if marker is None and self._newlines:
            self._parts.append(kind("\n" * self._newlines))
        return marker

    def _emit(self, kind: TextKind, text: str) -> None:
        if body := text.rstrip("\n"):
            self._parts.append(kind("\n" * self._newlines + body))
            self._newlines = 0
        self._newlines += len(text) - len(body)

    def _emit_call(self, call: ToolCall) -> None:
        self._parts.append(call)
        self._drop_markup()

    def _drop_markup(self) -> None:
        self._reader.take_consumed()
        self._newlines = 0


def _joined(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is Text or kind is Reasoning:
            joined.append(kind("".join(part.text for part in run if isinstance(part, Text | Reasoning))))
        else:
            joined += run
    return joined


class MarkerParser(ReplyParser):
    """The usual reply: reasoning between two tags, then text with tool calls in it."""

    def __init__(
        self, think_tags: ReasoningTags, calls: CallSyntax | None, prompt: str, tools: Mapping[str, Schema]
    ) -> None:
        super().__init__(tools)
        self._think_tags = think_tags
        self._calls = calls if tools else None
        self._triggers = self._calls.triggers if self._calls else ()
        self._ignored = calls.ignored if calls else ()
        self._opened = think_tags.is_open(prompt)

    def _read(self) -> Parsing[None]:
        yield from self._reader.read_while(r"\n")
        if (yield from self._skip(self._think_tags.opening)) or self._opened:
            yield from self._read_reasoning()
        yield from self._skip(self._think_tags.closing)
        yield from self._read_answer()

    def _read_reasoning(self) -> Parsing[None]:
        """A tool call ends reasoning too, because models forget the closing tag."""
        markers = (self._think_tags.closing, *self._triggers)
        while (yield from self._read_text(Reasoning, markers)) in self._triggers:
            if (yield from self._read_calls(Reasoning)):
                break

    def _read_answer(self) -> Parsing[None]:
        while True:
            if self._calls and (yield from self._reader.peek(*self._calls.bare_starts)):
                yield from self._read_calls(Text)
            if not (yield from self._read_text(Text, self._triggers + self._ignored)):
                return
            if not (yield from self._skip(*self._ignored)):
                yield from self._read_calls(Text)

    def _read_calls(self, kind: TextKind) -> Parsing[bool]:
        """Whether there was a call, complete or truncated. A mere mention of the marker stays `kind`."""
        reader, calls, found = self._reader, self._calls, False
        assert calls
        reader.take_consumed()
        try:
            if calls.opening:
                yield from reader.accept(*calls.triggers)
                yield from reader.expect(calls.opening.removeprefix(calls.triggers[0]))
            while True:
                call = yield from read_call(reader, calls.call, self._tools)
                if (
                    calls.bare_starts and call.name not in self._tools
                ):  # only its name tells it from an answer
                    raise MalformedError
                self._emit_call(call)
                found = True
                yield from reader.spaces()
                if (yield from reader.accept(*words(calls.separator))):
                    yield from reader.spaces()
                if not (yield from reader.peek(*calls.starts)):
                    break
            for word in words(calls.closing):
                yield from reader.accept(word)
                yield from reader.spaces()
        except MalformedError:
            found |= reader.ended
            self._emit(Text if found else kind, reader.take_consumed())
        return found

    def _skip(self, *markers: str) -> Parsing[bool]:
        """Consumes one of `markers` and the newlines after it, if it comes next."""
        if not (yield from self._reader.accept(*markers)):
            return False
        yield from self._reader.read_while(r"\n")
        self._drop_markup()
        return True


class HarmonyParser(ReplyParser):
    """gpt-oss's reply: messages whose headers name a channel and, for a tool call, a recipient."""

    def __init__(self, prompt: str, tools: Mapping[str, Schema]) -> None:
        super().__init__(tools)
        self._open_header = open_header(prompt)

    def _read(self) -> Parsing[None]:
        reader, header = self._reader, self._open_header
        if not header and (yield from reader.peek(" to=", "to=")):
            header = yield from self._read_header()
        while (yield from self._read_body(header)):
            self._drop_markup()
            header = "" if (yield from reader.accept(*_ENDS)) else (yield from self._read_header())

    def _read_header(self) -> Parsing[str]:
        pieces: list[str] = []
        yield from self._reader.stream_until((MESSAGE, *_ENDS), pieces.append)
        header = "".join(pieces)
        if (yield from self._reader.accept(MESSAGE)):
            return header
        if _RECIPIENT.search(header):
            self._emit(Text, header)
        return ""

    def _read_body(self, header: str) -> Parsing[str | None]:
        kind = _kind(header)
        if self._tools and (recipient := _RECIPIENT.search(header)):
            try:
                self._emit_call(ToolCall(recipient[1], (yield from read_json(self._reader))))
                yield from self._reader.spaces()
            except MalformedError:
                self._emit(kind, self._reader.take_consumed())
        return (yield from self._read_text(kind, _HEADS + _ENDS))


def open_header(prompt: str) -> str:
    """The header of the unfinished message at the end of `prompt`, or "" if there is none."""
    last = prompt.rpartition(START)[2]
    return last.partition(MESSAGE)[0] if MESSAGE in last and END not in last else ""


def _kind(header: str) -> TextKind:
    return Reasoning if CHANNEL + "analysis" in header and not _RECIPIENT.search(header) else Text
