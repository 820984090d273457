"""Primitives for parsing streamed text with generators.

A `Parsing[T]` yields when it needs more text, and returns a T. None backtracks, so time is linear.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

from headrace.text.chat_format.syntax import words

T = TypeVar("T")
Parsing = Generator[None, None, T]


class MalformedError(Exception):
    """The text does not follow its format."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._consumed: list[str] = []
        self.ended = False

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take_consumed(self) -> str:
        """Returns the text consumed since the last call."""
        consumed, self._consumed = self._consumed, []
        return "".join(consumed)

    def peek(self, *options: str) -> Parsing[str | None]:
        """The option that comes next, if any, without consuming it."""
        while True:
            ahead = self._text[self._at : self._at + max(map(len, options), default=0)]
            if found := next(filter(ahead.startswith, options), None):
                return found
            if self.ended or not any(option.startswith(ahead) for option in options):
                return None
            yield

    def accept(self, *options: str) -> Parsing[str | None]:
        found = yield from self.peek(*options)
        return found and self._consume(self._at + len(found))

    def expect(self, literal: str) -> Parsing[None]:
        """Consumes `literal`, with any whitespace or none before each of its words."""
        for word in words(literal):
            yield from self.spaces()
            if not (yield from self.accept(word)):
                raise MalformedError

    def character(self) -> Parsing[str]:
        while self._at == len(self._text):
            if self.ended:
                raise MalformedError
            yield
        return self._consume(self._at + 1)

    def read_while(self, characters: str) -> Parsing[str]:
        """Consumes the longest run of a regular expression's character class."""
        pattern, pieces = re.compile(characters + "*"), []
        while match := pattern.match(self._text, self._at):
            pieces.append(self._consume(match.end()))
            if self.ended or self._at < len(self._text):
                break
            yield
        return "".join(pieces)

    def spaces(self) -> Parsing[str]:
        return self.read_while(r"\s")

    def stream_until(self, markers: Sequence[str], sink: Callable[[str], None]) -> Parsing[str | None]:
        """Sends `sink` the text before the next marker, and returns that unconsumed, or None at the end."""
        whole, partial = _patterns(tuple(markers))
        while not (match := whole.search(self._text, self._at)):
            held = None if self.ended else partial.search(self._text, self._at)
            sink(self._consume(held.start() if held else len(self._text)))
            if self.ended:
                return None
            yield
        sink(self._consume(match.start()))
        return match[0]

    def read_until(self, marker: str) -> Parsing[str]:
        """Returns the text before `marker`, and consumes both."""
        pieces: list[str] = []
        yield from self.stream_until([marker], pieces.append)
        yield from self.expect(marker)
        return "".join(pieces)

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._consumed.append(text)
        return text


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Patterns for a whole marker, and for a partial one at the end of the text."""
    whole = [re.escape(marker) for marker in markers]
    partial = [re.escape(marker[:cut]) + r"\Z" for marker in markers for cut in range(1, len(marker))]
    return re.compile("|".join(whole) or "(?!)"), re.compile("|".join(partial) or "(?!)")
