"""How often guesses of each kind have lately been right. A guess counts whether or not a step checked it."""

from collections.abc import Sequence

MEMORY = 64  # guesses
PRIOR_WEIGHT = 2


class Odds:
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
