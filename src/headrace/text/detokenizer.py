"""Turns a stream of tokens into text, and ends it at a stop string or a line that is indented too little."""

import codecs
from collections.abc import Callable, Iterable, Sequence


def partial_match_length(text: str, strings: Sequence[str]) -> int:
    """The length of the longest end of `text` with which one of `strings` begins."""
    length = len(text)
    while length and not any(string.startswith(text[-length:]) for string in strings):
        length -= 1
    return length


class StopStrings:
    """Passes text through up to the first stop string, holding back any suffix that may start one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        if not self._stops:
            return text
        text = self._held + text
        if matches := [stop for stop in self._stops if stop in text]:
            self.found = min(matches, key=text.find)
            self._held = ""
            return text[: text.find(self.found)]
        cut = len(text) - partial_match_length(text, self._stops)
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Returns the text that was held back, at the end of the stream."""
        held, self._held = self._held, ""
        return held


class MinIndent:
    """Passes text through up to the first line, after the first, with fewer leading blanks than `width`."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._missing = 0  # blanks that this line has yet to begin with
        self.found = False

    def push(self, text: str) -> str:
        for index, character in enumerate(text):
            if self._missing and character not in " \t":
                self.found = True
                return text[:index]
            self._missing = self._width if character == "\n" else max(0, self._missing - 1)
        return text


class Detokenizer:
    """Decodes one token at a time, holding back the bytes of an incomplete UTF-8 character."""

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def mid_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def push(self, token: int) -> str:
        return self._decoder.decode(self._piece(token))

    def flush(self) -> str:
        """Returns U+FFFD if the last character is incomplete."""
        return self._decoder.decode(b"", final=True)
