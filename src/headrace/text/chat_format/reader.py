"""Reading text that arrives in pieces, as if it were all there.

A `Parsing` is a generator that yields when it needs more text. None goes back, so time is linear.
"""

import re
from collections.abc import Callable, Generator, Sequence
from functools import cache
from typing import TypeVar

from headrace.text.chat_format.syntax import words

T = TypeVar("T")
Parsing = Generator[None, None, T]


class MalformedError(Exception):
    """The text is not what its format promises."""


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self.ended = False

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def taken(self) -> str:
        """All that was read since this was last asked."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def peek(self, *options: str) -> Parsing[str | None]:
        """The option that comes next, left unread."""
        while True:
            ahead = self._text[self._at : self._at + max(map(len, options), default=0)]
            if found := next(filter(ahead.startswith, options), None):
                return found
            if self.ended or not any(option.startswith(ahead) for option in options):
                return None
            yield

    def accept(self, *options: str) -> Parsing[str | None]:
        found = yield from self.peek(*options)
        return found and self._take(self._at + len(found))

    def expect(self, literal: str) -> Parsing[None]:
        """With any white space, or none, before each of its words."""
        for word in words(literal):
            yield from self.spaces()
            if not (yield from self.accept(word)):
                raise MalformedError

    def character(self) -> Parsing[str]:
        while self._at == len(self._text):
            if self.ended:
                raise MalformedError
            yield
        return self._take(self._at + 1)

    def run(self, characters: str) -> Parsing[str]:
        """As many as come of a regular expression's class."""
        pattern, pieces = re.compile(characters + "*"), []
        while match := pattern.match(self._text, self._at):
            pieces.append(self._take(match.end()))
            if self.ended or self._at < len(self._text):
                break
            yield
        return "".join(pieces)

    def spaces(self) -> Parsing[str]:
        return self.run(r"\s")

    def pass_on(self, markers: Sequence[str], sink: Callable[[str], None]) -> Parsing[str | None]:
        """Gives `sink` the text before the next marker, which is left unread. None if the text ends first."""
        whole, begun = _patterns(tuple(markers))
        while not (match := whole.search(self._text, self._at)):
            held = None if self.ended else begun.search(self._text, self._at)
            sink(self._take(held.start() if held else len(self._text)))
            if self.ended:
                return None
            yield
        sink(self._take(match.start()))
        return match[0]

    def through(self, marker: str) -> Parsing[str]:
        """The text before `marker`, which is read too."""
        pieces: list[str] = []
        yield from self.pass_on([marker], pieces.append)
        yield from self.expect(marker)
        return "".join(pieces)

    def _take(self, end: int) -> str:
        text, self._at = self._text[self._at : end], end
        self._taken.append(text)
        return text


@cache
def _patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For a whole marker, and for the start of one at the end of the text."""
    whole = [re.escape(marker) for marker in markers]
    begun = [re.escape(marker[:cut]) + r"\Z" for marker in markers for cut in range(1, len(marker))]
    return re.compile("|".join(whole) or "(?!)"), re.compile("|".join(begun) or "(?!)")
