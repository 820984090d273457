"""The usual reply: reasoning between two markers, then text with calls in it."""

from collections.abc import Mapping

from headrace.text.parts import Reasoning, Text
from headrace.text.replies.calls import read_call
from headrace.text.replies.parser import Parser, Prose
from headrace.text.replies.reader import MalformedError, PrefillProgress
from headrace.text.replies.schemas import Schema
from headrace.text.replies.syntax import Calls, Thinking, words


class MarkedParser(Parser):
    def __init__(
        self, thinking: Thinking, calls: Calls | None, prompt: str, tools: Mapping[str, Schema]
    ) -> None:
        super().__init__(tools)
        self._thinking = thinking
        self._calls = calls if tools else None
        self._triggers = self._calls.triggers if self._calls else ()
        self._dividers = calls.dividers if calls else ()
        self._opened = thinking.is_open(prompt)

    def _read(self) -> PrefillProgress[None]:
        yield from self._reader.run(r"\n")
        if (yield from self._skip(self._thinking.opening)) or self._opened:
            yield from self._read_reasoning()
        yield from self._skip(self._thinking.closing)
        yield from self._read_answer()

    def _read_reasoning(self) -> PrefillProgress[None]:
        """A call ends it too: models forget to close it."""
        markers = (self._thinking.closing, *self._triggers)
        while (yield from self._read_prose(Reasoning, markers)) in self._triggers:
            if (yield from self._read_calls(Reasoning)):
                break

    def _read_answer(self) -> PrefillProgress[None]:
        while True:
            if self._calls and (yield from self._reader.peek(*self._calls.bare)):
                yield from self._read_calls(Text)
            if not (yield from self._read_prose(Text, self._triggers + self._dividers)):
                return
            if not (yield from self._skip(*self._dividers)):
                yield from self._read_calls(Text)

    def _read_calls(self, kind: Prose) -> PrefillProgress[bool]:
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

    def _skip(self, *markers: str) -> PrefillProgress[bool]:
        """One of `markers` and its padding, if it comes next."""
        if not (yield from self._reader.accept(*markers)):
            return False
        yield from self._reader.run(r"\n")
        self._drop_markup()
        return True
