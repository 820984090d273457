"""Follows a reply into and out of its reasoning, which has a budget and no stop strings."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from headrace.text.detokenizer import StopStrings, partial_match_length

Phase = Literal["markup", "reasoning", "answer"]  # markup: where reasoning may yet open


@dataclass(frozen=True)
class ReasoningMarkers:
    """How one reply's reasoning begins and ends. The texts include control tokens' spellings."""

    opening: str
    closing: str  # also what is written for the model when its budget is spent
    phase: Phase = "markup"  # in which the prompt leaves the reply
    call_triggers: tuple[str, ...] = ()  # end the reasoning too, and are part of the answer
    header_end: str = ""  # if every message has a header, as gpt-oss's do. `opening` then ends with it


class ReasoningTracker:
    """Splits a reply's text where its answer begins, however the text is cut into pieces."""

    def __init__(self, markers: ReasoningMarkers) -> None:
        self._markers, self.phase = markers, markers.phase
        self._endings = (markers.closing, *markers.call_triggers)
        self._held = ""

    def push(self, text: str) -> tuple[str, str]:
        """Returns the text that is now known to come before the answer, and then the answer's."""
        text, done = self._held + text, 0
        while self.phase != "answer":
            phase = self.phase
            done += (self._read_markup if phase == "markup" else self._read_reasoning)(text[done:])
            if self.phase == phase:
                self._held = text[done:]
                return text[:done], ""
        self._held = ""
        return text[:done], text[done:]

    def flush(self) -> str:
        """Returns the start of a marker that was held back, at the end of the reply."""
        held, self._held = self._held, ""
        return held

    def _read_markup(self, text: str) -> int:
        """Returns how many characters are certainly not the answer's."""
        markers = self._markers
        if markers.header_end:
            header, found, _ = text.partition(markers.header_end)
            if not found:
                return 0
            self.phase = "reasoning" if (header + found).endswith(markers.opening) else "answer"
            return len(header + found)
        rest = text.lstrip("\n")
        padding = len(text) - len(rest)
        for marker in (markers.opening, markers.closing):  # a model may close what it has not opened
            if marker and rest.startswith(marker):
                if marker == markers.closing:
                    return padding + len(marker) + self._read_markup(rest[len(marker) :])
                self.phase = "reasoning"
                return padding + len(marker)
        if rest and not (markers.opening.startswith(rest) or markers.closing.startswith(rest)):
            self.phase = "answer"
        return padding

    def _read_reasoning(self, text: str) -> int:
        if found := [ending for ending in self._endings if ending in text]:
            ending = min(found, key=text.find)
            closed = ending == self._markers.closing
            self.phase = "markup" if closed else "answer"
            return text.find(ending) + closed * len(ending)
        return len(text) - partial_match_length(text, self._endings)


class AnswerStops(StopStrings):
    """Looks for stop strings only in the answer, so that the reasoning cannot end a reply before it."""

    def __init__(self, stops: Iterable[str], tracker: ReasoningTracker) -> None:
        super().__init__(stops)
        self._tracker = tracker

    def push(self, text: str) -> str:
        before, answer = self._tracker.push(text)
        return before + super().push(answer)

    def flush(self) -> str:
        return self._tracker.flush() + super().flush()
