"""How often guesses of each kind have lately been right. A guess counts whether or not a step checked it."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

MEMORY = 64  # guesses
PRIOR_WEIGHT = 2


class AcceptanceRates:
    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._made, self._right = [0.0] * len(priors), [0.0] * len(priors)

    def __getitem__(self, kind: int) -> float:
        return (self._right[kind] + PRIOR_WEIGHT * self._priors[kind]) / (self._made[kind] + PRIOR_WEIGHT)

    def note(self, kind: int, right: bool) -> None:
        self._made = [count - count / MEMORY for count in self._made]
        self._right = [count - count / MEMORY for count in self._right]
        self._made[kind] += 1
        self._right[kind] += right

    def promise(self, chance: float = 1.0, price: float = 0.0) -> float:
        """The tokens to be expected from a guess whose kind is not yet known.

        Those before it are right by this `chance`, and it will be checked only if it is worth the `price`.
        """
        weights = [count + PRIOR_WEIGHT for count in self._made]
        gains = (weight * max(0, chance * self[kind] - price) for kind, weight in enumerate(weights))
        return sum(gains) / sum(weights)


# MERGED: What a guess costs here and now, by the clock, and so which guesses are worth checking.
# MERGED: With every expert on the card, a guess adds little to a step. With few, it costs nearly a step of its own.
FEWEST_TIMES, MOST_TIMES = 2, 5  # of plain steps, which the others are compared with
PLAIN_EVERY = 64  # steps, at least
FIRST_SHARE = 0.4  # of a plain step, that a guess is taken to cost until one has been timed
HOPE = 0.999  # each refusal cheapens a guess a little, so that a bad time is not the last word


class DraftPolicy:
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
