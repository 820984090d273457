"""Finding stop strings in text that arrives in pieces."""

import codecs
from collections.abc import Callable, Iterable


class StopStrings:
    """Passes text on up to the first stop string, holding back what may yet become one."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        """The text that is now known to come before any stop string."""
        text = self._held + text
        if matches := [stop for stop in self._stops if stop in text]:
            self.found = min(matches, key=text.find)
            self._held = ""
            return text[: text.find(self.found)]
        cut = 0
        while cut < len(text) and not any(stop.startswith(text[cut:]) for stop in self._stops):
            cut += 1
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """What was held back, once no more will come."""
        held, self._held = self._held, ""
        return held


class Detokenizer:
    """Decodes a token at a time, and never splits a character."""

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, token: int) -> str:
        return self._decoder.decode(self._piece(token))

    def flush(self) -> str:
        """U+FFFD if the last character was left unfinished."""
        return self._decoder.decode(b"", final=True)
