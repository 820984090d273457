"""Primitives for parsing streamed text with generators.

A `Parsing[T]` yields when it needs more text, and returns a T. No result depends on where the text was split.
"""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from headrace.text.chat_format.syntax import is_marker, words

MAX_REPEATS = 3  # of a marker. A model may loop, and looking past any number would take quadratic time

T = TypeVar("T")
Parsing = Generator[None, None, T]


class MalformedError(Exception):
    """The text does not follow its format, and has no one plain reading."""


class Stops:
    """Strings to search for. There may be thousands."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(set(filter(None, strings)))
        self._longest = max(map(len, self._sorted), default=0)
        self.pattern = re.compile("|".join(map(re.escape, self._sorted)) or "(?!)")

    def partial_start(self, text: str, start: int) -> int:
        """Where the end of `text` may begin one of the strings, or else its length."""
        for at in range(max(start, len(text) - self._longest + 1), len(text)):
            following = bisect_right(self._sorted, tail := text[at:])
            if following < len(self._sorted) and self._sorted[following].startswith(tail):
                return at
        return len(text)


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._consumed: list[str] = []
        self.ended = False
        self.truncated = False  # it ended before the model did

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def take_consumed(self) -> str:
        """Returns the text consumed since the last call, which can then no longer be rewound."""
        consumed, self._consumed = self._consumed, []
        return "".join(consumed)

    @property
    def position(self) -> int:
        return len(self._consumed)

    def text_since(self, position: int) -> str:
        return "".join(self._consumed[position:])

    def rewind(self, position: int) -> None:
        text = self.text_since(position)
        del self._consumed[position:]
        if len(text) <= self._at:
            self._at -= len(text)
        else:
            self._text, self._at = text + self._text[self._at :], 0

    def look_ahead(self, parsing: Parsing[T]) -> Parsing[T]:
        """The result of `parsing`, with nothing consumed."""
        start = self.position
        try:
            return (yield from parsing)
        finally:
            self.rewind(start)

    def at_end(self) -> Parsing[bool]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self._at == len(self._text)

    def peek(self, *options: str) -> Parsing[str]:
        """The longest option that comes next, without consuming it, or ""."""
        longest = max(map(len, options), default=0)
        while True:
            ahead = self._text[self._at : self._at + longest]
            if self.ended or not any(option.startswith(ahead) and option != ahead for option in options):
                return max(filter(ahead.startswith, options), key=len, default="")
            yield

    def accept(self, *options: str) -> Parsing[str]:
        found = yield from self.peek(*options)
        return self._consume(self._at + len(found))

    def accept_word(self, *options: str) -> Parsing[str]:
        """Consumes an option and the whitespace before it, or nothing."""
        start = self.position
        yield from self.spaces()
        if not (found := (yield from self.accept(*options))):
            self.rewind(start)
        return found

    def peek_word(self, *options: str) -> Parsing[str]:
        return self.look_ahead(self.accept_word(*options))

    def skip(self, literal: str) -> Parsing[tuple[str, ...]]:
        """Consumes what there is of `literal`, whose markers may be doubled. Returns the words found."""
        found = []
        for word in words(literal):
            if (yield from self.accept_word(word)):
                found.append(word)
                for _ in range(MAX_REPEATS if is_marker(word) else 0):
                    if not (yield from self.accept_word(word)):
                        break
        return tuple(found)

    def character(self) -> Parsing[str]:
        if (yield from self.at_end()):
            raise MalformedError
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

    def stream_until(self, stops: Stops, sink: Callable[[str], None]) -> Parsing[bool]:
        """Sends `sink` the text before the next stop, and returns whether there is one."""
        while True:
            held = len(self._text) if self.ended else stops.partial_start(self._text, self._at)
            match = stops.pattern.search(self._text, self._at)
            if match and match.start() <= held:
                sink(self._consume(match.start()))
                return True
            sink(self._consume(held))
            if self.ended:
                return False
            yield

    def _consume(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        if text:
            self._consumed.append(text)
        return text
