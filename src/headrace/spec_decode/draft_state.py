"""One request's speculative decoding state, which the server can import without torch."""

import math
from dataclasses import dataclass, field

from headrace.spec_decode.ngram import NgramProposer


@dataclass(eq=False)
class DraftState:
    max_length: float = math.inf  # that the sequence can reach
    drafted: int = 0  # draft tokens that were verified
    accepted: int = 0
    verify_steps: int = 0  # decode steps that had any draft tokens
    is_new: bool = True  # it has had no decode step
    ngram: NgramProposer | None = None
    unscored: list[tuple[int, int, int]] = field(default_factory=list)  # drafted: position, token, bucket

    @staticmethod
    def for_request(prompt_length: int, max_tokens: int | None) -> "DraftState":
        """The last output token is never fed back, so the sequence stops one short of it."""
        return DraftState(math.inf if max_tokens is None else prompt_length + max_tokens - 1)
