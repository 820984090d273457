"""One reply's guessing."""

import math
from dataclasses import dataclass, field

from headrace.spec_decode.ngram import NgramProposer


@dataclass(eq=False)
class DraftState:
    end: float = math.inf  # the sequence will not be read beyond this length
    drafted: int = 0  # guesses that were checked
    accepted: int = 0
    verify_steps: int = 0  # steps that had any
    fresh: bool = True  # it has had no step
    lookup: NgramProposer | None = None
    unscored: list[tuple[int, int, int]] = field(default_factory=list)  # the head's: position, token and kind

    @staticmethod
    def for_request(prompt: int, max_tokens: int | None) -> "DraftState":
        """A reply's last token is not read."""
        return DraftState(math.inf if max_tokens is None else prompt + max_tokens - 1)
