"""What the parsers of all formats share: text goes in, and parts come out without their padding."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import groupby

from headrace.text.parts import Part, Reasoning, Text, ToolCall
from headrace.text.replies.reader import PrefillProgress, Reader
from headrace.text.replies.schemas import Schema

Prose = type[Text] | type[Reasoning]


class Parser(ABC):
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
    def _read(self) -> PrefillProgress[None]:
        """The whole reply."""

    def _read_prose(self, kind: Prose, markers: Sequence[str]) -> PrefillProgress[str | None]:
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
