"""What the parsers of all formats share: text goes in, and parts come out without their padding."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby

from headrace.text.chat_format.calls import read_call, read_json
from headrace.text.chat_format.reader import MalformedError, Parsing, Reader
from headrace.text.chat_format.schemas import Schema
from headrace.text.chat_format.syntax import Calls, Thinking, words
from headrace.text.parts import Part, Reasoning, Text, ToolCall

Prose = type[Text] | type[Reasoning]


class ReplyParser(ABC):
    """For one reply. However its text is cut into pieces, the parts add up to the same."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self._tools = tools
        self._reader = Reader()
        self._parts: list[Part] = []
        self._newlines = 0  # held back, since before a marker they are padding
        self._reading = self._read()

    def push(self, text: str) -> list[Part]:
        """`text` has its control tokens spelled out, and lacks the token that stopped the reply."""
        self._reader.feed(text)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return _joined(parts)

    def flush(self) -> list[Part]:
        """What was held back, once no more will come."""
        self._reader.ended = True
        return self.push("")

    @abstractmethod
    def _read(self) -> Parsing[None]:
        """The whole reply."""

    def _read_prose(self, kind: Prose, markers: Sequence[str]) -> Parsing[str | None]:
        """Up to the next marker, which is left unread."""
        marker = yield from self._reader.pass_on(markers, lambda text: self._say(kind, text))
        self._reader.taken()
        if marker is None and self._newlines:
            self._parts.append(kind("\n" * self._newlines))
        return marker

    def _say(self, kind: Prose, text: str) -> None:
        if body := text.rstrip("\n"):
            self._parts.append(kind("\n" * self._newlines + body))
            self._newlines = 0
        self._newlines += len(text) - len(body)

    def _call(self, call: ToolCall) -> None:
        self._parts.append(call)
        self._drop_markup()

    def _drop_markup(self) -> None:
        self._reader.taken()
        self._newlines = 0


def _joined(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is Text or kind is Reasoning:
            joined.append(kind("".join(part.text for part in run if not isinstance(part, ToolCall))))
        else:
            joined += run
    return joined


# MERGED: The usual reply: reasoning between two markers, then text with calls in it.
class MarkedParser(ReplyParser):
    def __init__(
        self, thinking: Thinking, calls: Calls | None, prompt: str, tools: Mapping[str, Schema]
    ) -> None:
        super().__init__(tools)
        self._thinking = thinking
        self._calls = calls if tools else None
        self._triggers = self._calls.triggers if self._calls else ()
        self._dividers = calls.dividers if calls else ()
        self._opened = thinking.is_open(prompt)

    def _read(self) -> Parsing[None]:
        yield from self._reader.run(r"\n")
        if (yield from self._skip(self._thinking.opening)) or self._opened:
            yield from self._read_reasoning()
        yield from self._skip(self._thinking.closing)
        yield from self._read_answer()

    def _read_reasoning(self) -> Parsing[None]:
        """A call ends it too: models forget to close it."""
        markers = (self._thinking.closing, *self._triggers)
        while (yield from self._read_prose(Reasoning, markers)) in self._triggers:
            if (yield from self._read_calls(Reasoning)):
                break

    def _read_answer(self) -> Parsing[None]:
        while True:
            if self._calls and (yield from self._reader.peek(*self._calls.bare)):
                yield from self._read_calls(Text)
            if not (yield from self._read_prose(Text, self._triggers + self._dividers)):
                return
            if not (yield from self._skip(*self._dividers)):
                yield from self._read_calls(Text)

    def _read_calls(self, kind: Prose) -> Parsing[bool]:
        """Whether there was one, whole or cut off. A mere mention of the marker stays in its `kind`."""
        reader, calls, found = self._reader, self._calls, False
        assert calls
        reader.taken()
        try:
            if calls.opening:
                yield from reader.accept(*calls.triggers)
                yield from reader.expect(calls.opening.removeprefix(calls.triggers[0]))
            while True:
                call = yield from read_call(reader, calls.call, self._tools)
                if calls.bare and call.name not in self._tools:  # only its name tells it from an answer
                    raise MalformedError
                self._call(call)
                found = True
                yield from reader.spaces()
                if (yield from reader.accept(*words(calls.between))):
                    yield from reader.spaces()
                if not (yield from reader.peek(*calls.starts)):
                    break
            for word in words(calls.closing):
                yield from reader.accept(word)
                yield from reader.spaces()
        except MalformedError:
            found |= reader.ended
            self._say(Text if found else kind, reader.taken())
        return found

    def _skip(self, *markers: str) -> Parsing[bool]:
        """One of `markers` and its padding, if it comes next."""
        if not (yield from self._reader.accept(*markers)):
            return False
        yield from self._reader.run(r"\n")
        self._drop_markup()
        return True


# MERGED: gpt-oss's reply: messages whose headers name a channel, and for a call a recipient.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"

_HEADS = (START, CHANNEL, MESSAGE)
_ENDS = (END, "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")


class HarmonyParser(ReplyParser):
    def __init__(self, prompt: str, tools: Mapping[str, Schema]) -> None:
        super().__init__(tools)
        self._begun = open_header(prompt)

    def _read(self) -> Parsing[None]:
        reader, header = self._reader, self._begun
        if not header and (yield from reader.peek(" to=", "to=")):
            header = yield from self._read_header()
        while (yield from self._read_body(header)):
            self._drop_markup()
            header = "" if (yield from reader.accept(*_ENDS)) else (yield from self._read_header())

    def _read_header(self) -> Parsing[str]:
        pieces: list[str] = []
        yield from self._reader.pass_on((MESSAGE, *_ENDS), pieces.append)
        header = "".join(pieces)
        if (yield from self._reader.accept(MESSAGE)):
            return header
        if _RECIPIENT.search(header):
            self._say(Text, header)
        return ""

    def _read_body(self, header: str) -> Parsing[str | None]:
        kind = _kind(header)
        if self._tools and (recipient := _RECIPIENT.search(header)):
            try:
                self._call(ToolCall(recipient[1], (yield from read_json(self._reader))))
                yield from self._reader.spaces()
            except MalformedError:
                self._say(kind, self._reader.taken())
        return (yield from self._read_prose(kind, _HEADS + _ENDS))


def open_header(prompt: str) -> str:
    """That of the message in which `prompt` ends, if it ends in one."""
    last = prompt.rpartition(START)[2]
    return last.partition(MESSAGE)[0] if MESSAGE in last and END not in last else ""


def _kind(header: str) -> Prose:
    return Reasoning if CHANNEL + "analysis" in header and not _RECIPIENT.search(header) else Text
