"""From logits to a token, in llama.cpp's order: penalties, top-k, top-p, min-p, temperature, a draw."""

import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.runner.logits import Logits

_RANDOM_SEEDS = (-1, 2**32 - 1)
_COLDEST = 1e-200  # a temperature that any difference of logits can be divided by
_TINY = math.ulp(0)  # in place of a draw of 0, which would land on a token without mass
_NONE = np.empty(0, np.int64)

# Wide enough for any use, and narrow enough that a penalised logit stays finite.
_RANGES = {
    "temperature": (-1e6, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
}


@dataclass(frozen=True)
class SamplingParams:
    """llama.cpp's settings, with its defaults."""

    temperature: float = 0.8  # 0 or less: always the likeliest token
    top_k: int = 40  # 0 or less: no limit
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # how far back the three penalties look; -1: all the way
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None  # None or -1: a fresh one

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not (isinstance(value, int | float | np.number) and low <= value <= high):
                raise HeadraceError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
        for name in ("top_k", "repeat_last_n", "seed"):
            value = getattr(self, name)
            if not (isinstance(value, int | np.integer) or (name == "seed" and value is None)):
                raise HeadraceError(f"{name} must be a whole number, not {value!r}")
        if self.repeat_last_n < -1:
            raise HeadraceError(f"repeat_last_n must be -1 or more, not {self.repeat_last_n}")


class Sampler:
    """One sequence's source of tokens. With the same seed and logits it draws what llama.cpp draws."""

    def __init__(self, sampling: SamplingParams, banned: Collection[int] = ()) -> None:
        self._sampling = sampling
        self._banned = np.fromiter(banned, np.int64)
        self._kept = 1 if sampling.temperature <= 0 else sampling.top_k
        penalties = sampling.repeat_penalty, sampling.frequency_penalty, sampling.presence_penalty
        self._penalises = sampling.repeat_last_n != 0 and penalties != (1, 0, 0)
        seed = sampling.seed
        self._random_bytes: Callable[[int], bytes] = os.urandom  # seeding takes half a millisecond
        if seed is not None and seed not in _RANDOM_SEEDS:
            self._random_bytes = np.random.RandomState(seed % 2**32).bytes  # seeded as C++'s mt19937 is

    @property
    def logits_needed(self) -> float:
        """How many of the highest logits it may need. A penalty may raise any token."""
        return self._kept + len(self._banned) if self._kept > 0 and not self._penalises else math.inf

    def sample(self, logits: "Logits", history: Sequence[int], allowed: np.ndarray | None = None) -> int:
        """The next token, from one row of logits. `history` includes the prompt.

        With `allowed`, ascending, the settings apply as if those ids were the whole vocabulary.
        """
        seen, counts = self._penalised(history)
        if logits.ids is None:
            ids = self._contenders(logits, seen) if allowed is None else allowed
            scores = logits.values.numpy()[ids]
        else:
            ids, scores = logits.ids.numpy(), logits.values.numpy().copy()
        if len(self._banned):
            scores[_find(self._banned, ids)[1]] = -np.inf
        if len(seen):
            found, places = _find(seen, ids)
            scores[places] = self._penalise(scores[places], counts[found])
        return int(ids[self._draw(scores)])

    def _contenders(self, logits: "Logits", seen: np.ndarray) -> np.ndarray:
        """Ascending ids, among which are all that can pass top-k. A penalty may raise a token, too."""
        ids = logits.shortlist(self._kept + len(self._banned) + len(seen) if self._kept > 0 else len(logits))
        return np.union1d(ids, seen) if len(seen) and len(ids) < len(logits) else ids

    def _draw(self, scores: np.ndarray) -> int:
        if self._sampling.temperature <= 0:
            return int(scores.argmax())

        s = self._sampling
        ids = top_k_indices(scores, s.top_k) if s.top_k > 0 else _plausible(scores, s.top_p)
        shortfalls = scores[ids]
        shortfalls -= shortfalls[0] if s.top_k > 0 else shortfalls.max()
        exact = shortfalls.astype(np.float64)
        if s.top_p < 1:
            mass = np.exp(exact).cumsum()
            total = mass[-1] if s.top_k > 0 else _weights(scores).sum()
            exact = exact[: mass.searchsorted(s.top_p * total) + 1]
        if s.min_p > 0:
            exact[exact < math.log(s.min_p)] = -np.inf
        mass = np.exp(exact / max(s.temperature, _COLDEST)).cumsum()
        draw = int.from_bytes(self._random_bytes(8), "little") / 2**64
        return int(ids[mass.searchsorted(draw * mass[-1] or _TINY)])

    def _penalised(self, history: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the penalties apply to, and how often each was seen."""
        s = self._sampling
        if not self._penalises:
            return _NONE, _NONE
        recent = history if s.repeat_last_n < 0 else history[-s.repeat_last_n :]
        return np.unique(np.array(recent, dtype=np.int64), return_counts=True)

    def _penalise(self, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        s = self._sampling
        scaled = np.where(scores > 0, scores / s.repeat_penalty, scores * s.repeat_penalty)
        return np.asarray(scaled - counts * s.frequency_penalty - s.presence_penalty)


def top_k_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """The places of the `count` highest scores, highest first; of equals, the earliest."""
    if len(scores) <= 4 * count:
        return (-scores).argsort(kind="stable")[:count]
    places = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return places[np.argsort(-scores[places], kind="stable")[:count]]


def _find(tokens: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the tokens that are among the ascending `ids`, and their places there."""
    places = ids.searchsorted(tokens)
    found = ids.take(places, mode="clip") == tokens
    return found, places[found]


def _weights(scores: np.ndarray) -> np.ndarray:
    """Probabilities in float64, scaled so that the largest is 1."""
    weights: np.ndarray = np.exp((scores - scores.max()).astype(np.float64))
    return weights


def _plausible(scores: np.ndarray, top_p: float) -> np.ndarray:
    """The places of all that top-p might keep: the highest first, unless it keeps everything."""
    if top_p == 1:
        return np.arange(len(scores))
    weights = _weights(scores)
    # Tokens under this weight cannot together fill what top-p leaves out, so they need no sorting.
    places = np.flatnonzero(weights >= min(1.0, (1 - top_p) * weights.sum() / len(scores)))
    return places[np.argsort(-scores[places])]
