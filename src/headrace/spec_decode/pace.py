"""What a guess costs here and now, by the clock, and so which guesses are worth checking.

With every expert on the card, a guess adds little to a step. With few, it costs nearly a step of its own.
"""

from collections import deque
from statistics import median_low

FEWEST_TIMES, MOST_TIMES = 2, 5  # of plain steps, which the others are compared with
PLAIN_EVERY = 64  # steps, at least
FIRST_SHARE = 0.4  # of a plain step, that a guess is taken to cost until one has been timed
HOPE = 0.999  # each refusal cheapens a guess a little, so that a bad time is not the last word


class Pace:
    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=MOST_TIMES)
        self._sequences = self._since_plain = 0
        self._guess_seconds = 0.0
        self._tokens = self._seconds = 0.0  # expected of the step that is being put together

    def begin(self, sequences: int, changed: bool) -> bool:
        """A step, for sequences that may have `changed`. False if it must be a plain one."""
        if changed or sequences != self._sequences:
            self._plain.clear()
        self._sequences = sequences
        if len(self._plain) < FEWEST_TIMES or self._since_plain >= PLAIN_EVERY:
            return False
        self._tokens, self._seconds = sequences, median_low(self._plain)
        self._guess_seconds = self._guess_seconds or FIRST_SHARE * self._seconds / sequences
        return True

    @property
    def price(self) -> float:
        """Of one more guess, in tokens."""
        return self.worth(self._guess_seconds)

    def worth(self, seconds: float) -> float:
        return seconds * self._tokens / self._seconds

    def buys(self, chance: float) -> bool:
        """Adds a guess to the step, if that raises its rate."""
        if chance <= self.price:
            self._guess_seconds *= HOPE
            return False
        self._tokens, self._seconds = self._tokens + chance, self._seconds + self._guess_seconds
        return True

    def end(self, guesses: int, seconds: float) -> None:
        self._since_plain = self._since_plain + 1 if guesses else 0
        if guesses:
            plain = median_low(self._plain)
            each = min(max(0, seconds - plain) / guesses, plain)
            self._guess_seconds += (each - self._guess_seconds) / 4
        else:
            self._plain.append(seconds)
