"""Streaming parsers that split a reply into reasoning, text and tool calls, without the markup."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

from headrace.text.chat_format.calls import CallReader
from headrace.text.chat_format.markdown import CodeTracker
from headrace.text.chat_format.reader import MalformedError, Parsing, Reader, Stops
from headrace.text.chat_format.syntax import THINK_TAGS, CallSyntax, JsonCall, ReplySyntax, markers, words
from headrace.text.parts import Part, PartialCall, Reasoning, Text, ToolCall
from headrace.text.reasoning import Phase
from headrace.text.schemas import Schema

TextKind = type[Text] | type[Reasoning]

_WORD_CHARACTER = re.compile(r"\w")


class ReplyParser(ABC):
    """Parses one reply. The result does not depend on how its text is split among calls of `push`."""

    def __init__(self, tools: Mapping[str, Schema]) -> None:
        self._tools = tools
        self._reader = Reader()
        self._parts: list[Part] = []
        self._newlines = 0  # held back, since before a marker they are padding
        self._last = ""  # the last character of text since any markup
        self._code = CodeTracker()  # of that text
        self._parsing = self._read()

    def push(self, text: str) -> list[Part]:
        """Returns the new parts. `text` includes control tokens, but not the stop token."""
        self._reader.feed(text)
        next(self._parsing, None)
        parts, self._parts[:] = _joined(self._parts), []
        return parts

    def flush(self, truncated: bool = False) -> list[Part]:
        """Returns what was held back, at the end of the reply. `truncated`: the model did not end it."""
        self._reader.ended, self._reader.truncated = True, truncated
        return self.push("")

    @abstractmethod
    def _read(self) -> Parsing[None]:
        """Parses the whole reply."""

    def _read_text(self, kind: TextKind, stops: Stops) -> Parsing[bool]:
        """Emits the text up to the next stop, and returns whether there is one."""
        found = yield from self._reader.stream_until(stops, lambda text: self._emit(kind, text))
        self._reader.take_consumed()
        if not found and self._newlines:
            self._parts.append(kind("\n" * self._newlines))
            self._newlines = 0
        return found

    def _emit(self, kind: TextKind, text: str) -> None:
        if body := text.rstrip("\n"):
            self._parts.append(kind("\n" * self._newlines + body))
            self._newlines = 0
        self._newlines += len(text) - len(body)
        self._last = text[-1:] or self._last
        self._code.add(text)

    def _emit_call(self, call: ToolCall) -> None:
        self._parts.append(call)
        self._drop_markup()

    def _drop_markup(self) -> None:
        self._reader.take_consumed()
        self._newlines, self._last, self._code = 0, "", CodeTracker()


def _joined(parts: list[Part]) -> list[Part]:
    joined: list[Part] = []
    for _, group in groupby(parts, type):
        first, *rest = run = list(group)
        if isinstance(first, ToolCall) or not rest:
            joined += run
        else:
            texts = [part.text for part in run if isinstance(part, Text | Reasoning | PartialCall)]
            joined.append(replace(first, text="".join(texts)))
    return joined


class MarkerParser(ReplyParser):
    """The usual reply: reasoning between two tags, then text with tool calls in it.

    `phase` is where `prompt` leaves it. With `json_answer`, bare JSON is no call unless the template's is.
    """

    def __init__(
        self, syntax: ReplySyntax, prompt: str, phase: Phase, tools: Mapping[str, Schema], json_answer: bool
    ) -> None:
        super().__init__(tools)
        self._syntax, self._phase, self._json_answer = syntax, phase, json_answer
        self._tags = syntax.reasoning or THINK_TAGS
        self._continued = phase == "answer" or (phase == "reasoning" and not self._tags.is_open(prompt))
        self._calls = calls = syntax.calls if tools else None
        # Llama's calls have no marker, and Functionary's prompt ends with theirs.
        self._announced = calls is not None and prompt.endswith(calls.lead)
        self._starts = _call_starts(calls, tools) if calls else ()

    def _read(self) -> Parsing[None]:
        closings = self._syntax.answer_closings
        if not self._continued:
            yield from self._skip("\n", self._tags.opening if self._phase == "reasoning" else "")
        if self._phase == "reasoning":
            yield from self._read_reasoning()
        stops, between_parts = Stops([*self._starts, *closings]), self._phase != "answer"
        while True:
            while between_parts:
                between_parts = yield from self._read_between_parts()
            if not (yield from self._read_text(Text, stops)):
                return
            between_parts = (yield from self._skip(*closings)) or (yield from self._read_calls(Text))

    def _read_between_parts(self) -> Parsing[bool]:
        """Parses what cannot come in the middle of text. Returns False where text begins."""
        reader, syntax = self._reader, self._syntax
        yield from self._skip(syntax.header, self._tags.closing, *syntax.answer_closings)
        if (yield from self._skip(self._tags.opening)):
            yield from self._read_reasoning()
            return True
        if (yield from self._skip(*syntax.answer_openings)) or not self._calls:
            return False
        start = yield from reader.peek_word("{", "[", *self._starts)
        return bool(start) and (yield from self._read_calls(Text, first=True))

    def _read_reasoning(self) -> Parsing[None]:
        """A tool call ends reasoning too, because models forget the closing tag."""
        closings = self._tags.closing, *self._tags.other_closings, self._syntax.header
        stops, end = Stops([*closings, *(self._calls.triggers if self._calls else ())]), Stops(closings)
        while (yield from self._read_text(Reasoning, stops)):
            if (yield from self._skip(*closings)):
                return
            if (yield from self._reader.look_ahead(self._is_draft(end))):
                stops = end
            elif (yield from self._read_calls(Reasoning)):
                return

    def _is_draft(self, end: Stops) -> Parsing[bool]:
        """Whether a call comes next that the model only considers: it reasons on, to the tag or the limit."""
        assert self._calls
        if not (yield from self._skip_call()):
            return False
        after: list[str] = []
        closed = (yield from self._reader.stream_until(end, after.append)) or self._reader.truncated
        text = "".join(after).rstrip()
        return closed and bool(text) and not text.endswith((*self._calls.closers, "]", "}"))

    def _skip_rest_of_code(self) -> Parsing[bool]:
        """Consumes the rest of a code block or span, or nothing if the model never closes it."""
        reader, start, delimiter = self._reader, self._reader.position, self._code.delimiter
        if not (delimiter and self._calls):
            return False
        yield from reader.skip(self._calls.closing)
        stops = Stops([delimiter, "" if self._code.in_block else "\n", *self._starts])
        while (yield from reader.stream_until(stops, lambda _: None)) and not (yield from reader.peek("\n")):
            if (yield from reader.accept(delimiter)):
                return True
            before = reader.position
            yield from self._skip_call()  # its arguments may hold the delimiter
            if reader.position == before:
                yield from reader.character()
        if not reader.truncated:
            reader.rewind(start)
        return reader.truncated

    def _skip_call(self) -> Parsing[bool]:
        """Returns whether it was well formed."""
        try:
            yield from self._call_reader(streams=False).read()
        except MalformedError:
            return False
        return True

    def _call_reader(self, streams: bool) -> CallReader:
        assert self._calls
        return CallReader(self._reader, self._calls, self._tools, self._parts.append if streams else None)

    def _read_calls(self, kind: TextKind, first: bool = False) -> Parsing[bool]:
        """Returns whether there was a call, complete or cut off. If not, it emits some text as `kind`."""
        reader, syntax, found = self._reader, self._calls, False
        assert syntax
        call = self._call_reader(streams=kind is Text and not self._code.delimiter)
        call.announced = first and self._announced
        call.first = first and not self._json_answer
        try:
            if _WORD_CHARACTER.match(self._last) and (yield from reader.look_ahead(reader.read_while(r"\w"))):
                raise MalformedError  # a tool's name at the end of another word
            while True:
                parsed = yield from call.read()
                if (yield from self._skip_rest_of_code()):  # the call is only quoted
                    self._emit(kind, reader.take_consumed())
                    return False
                self._emit_call(parsed)
                found = True
                yield from reader.skip(syntax.closing)
                while (yield from reader.accept_word(*syntax.closers)):
                    pass
                yield from reader.spaces()
                closed = markers(reader.take_consumed())
                in_section = call.marked and bool(markers(syntax.opening)) and not closed
                yield from reader.accept(",", ";")
                yield from reader.skip(syntax.separator)
                starts = "{", *self._starts, *self._tools
                if not (in_section or (yield from reader.peek_word(*starts))):
                    reader.rewind(0)
                    return True
                call = self._call_reader(streams=True)
                call.announced, call.marked = True, in_section
        except MalformedError:
            if not (call.marked or call.streamed):
                reader.rewind(0)
            if not (reader.position or found):
                yield from reader.character()
            found |= reader.ended and call.marked
            self._emit(Text if found else kind, reader.take_consumed())
        return found

    def _skip(self, *literals: str) -> Parsing[bool]:
        """Consumes any run of `literals`, with the newlines after each."""
        found = False
        while (yield from self._reader.accept(*literals)):
            yield from self._reader.read_while(r"\n")
            self._drop_markup()
            found = True
        return found


def _call_starts(calls: CallSyntax, tools: Mapping[str, Schema]) -> tuple[str, ...]:
    """What a call in the middle of text may start with, even if its first word is missing."""
    starts = list(words(calls.lead)[:2])
    if len(starts) < 2:
        starts += ["{"] * bool(calls.closers) if isinstance(calls.call[1], JsonCall) else list(tools)
    return (*starts, *calls.openers)
