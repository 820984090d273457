"""Closes a reply's reasoning once it has spent its tokens."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from headrace.text.reasoning import ReasoningTracker


class ReasoningBudget:
    """As in llama.cpp, the markers are not counted, and a later block of reasoning starts anew."""

    def __init__(self, tokens: int, closing: Sequence[int], tracker: ReasoningTracker) -> None:
        self._tokens, self._closing, self._tracker = tokens, closing, tracker
        self._spent = 0
        self._unwritten: deque[int] = deque()  # of `closing`

    def next_token(self, mid_character: bool, allowed: np.ndarray | None) -> int | None:
        """Counts one token. Returns its id if it is forced, which it never is against a grammar."""
        if self._tracker.phase != "reasoning":
            self._spent = 0
            self._unwritten.clear()
            return None
        if self._spent >= self._tokens and not self._unwritten and not mid_character:
            self._unwritten.extend(self._closing)
        self._spent += 1
        if self._unwritten and (allowed is None or self._unwritten[0] in allowed):
            return self._unwritten.popleft()
        self._unwritten.clear()
        return None
