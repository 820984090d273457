"""Samples a token from logits, in llama.cpp's order: bias, penalties, top-k, top-p, min-p, temperature."""

import logging
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from headrace.errors import HeadraceError

if TYPE_CHECKING:
    from headrace.formats.metadata import Metadata
    from headrace.runner.logits import Logits

_log = logging.getLogger(__name__)

RANDOM_SEEDS = (-1, 2**32 - 1)
_MIN_TEMPERATURE = 1e-200  # any difference of logits can be divided by it without overflow
_MIN_DRAW = math.ulp(0)  # in place of a draw of 0, which could select a token of probability 0
_EMPTY = np.empty(0, np.int64)

# Wide enough for any use, and narrow enough that a penalized logit stays finite.
_RANGES = {
    "temperature": (-1e6, 1e6),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repeat_penalty": (1e-6, 1e6),
    "presence_penalty": (-1e6, 1e6),
    "frequency_penalty": (-1e6, 1e6),
}
# Under `general.sampling.`, a GGUF file holds what the model's makers suggest.
_FILE_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repeat_penalty",
    "penalty_last_n": "repeat_last_n",
}


@dataclass(frozen=True)
class SamplingParams:
    """llama.cpp's sampling parameters, with its defaults."""

    temperature: float = 0.8  # 0 or less: greedy
    top_k: int = 40  # 0 or less: no limit
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_last_n: int = 64  # how far back the three penalties look; -1: all the way
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None  # None or -1: random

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

    @classmethod
    def for_model(cls, metadata: "Metadata", **given: Any) -> Self:
        """What is `given`, then what the model's file suggests, then the defaults."""
        params = cls(**given)
        for suffix, name in _FILE_KEYS.items():
            if name not in given and (key := f"general.sampling.{suffix}") in metadata:
                value: Any = metadata.raw(key)
                if isinstance(value, float):  # as llama.cpp reads it: 0.6, not float32's 0.60000002
                    value = round(value, 6)
                try:
                    params = replace(params, **{name: value})
                except HeadraceError as error:
                    _log.warning("%s: %s is ignored, since %s", metadata.path, key, error)
        return params


class Distribution(NamedTuple):
    ids: np.ndarray
    weights: np.ndarray  # float64, in proportion to the probabilities. Some may be 0

    @classmethod
    def only(cls, token: int) -> Self:
        return cls(np.array([token]), np.ones(1))


class Sampler:
    """Samples one sequence's tokens. Given the same seed and logits, they are llama.cpp's.

    `history` includes the prompt. With `allowed`, ascending, the parameters apply as if those ids were the
    whole vocabulary.
    """

    def __init__(self, params: SamplingParams, logit_bias: Mapping[int, float] | None = None) -> None:
        """A bias of minus infinity bans its token."""
        self._params = params
        biases = {token: bias for token, bias in (logit_bias or {}).items() if bias}
        self._biased, self._biases = np.fromiter(biases, np.int64), np.fromiter(biases.values(), np.float32)
        self._top_k = 1 if params.temperature <= 0 else params.top_k
        penalties = params.repeat_penalty, params.frequency_penalty, params.presence_penalty
        self._has_penalty = params.repeat_last_n != 0 and penalties != (1, 0, 0)
        self._needs_whole_row = (
            self._top_k <= 0 or max(biases.values(), default=0) > 0 or self._rewards_repeats
        )
        seed = params.seed
        self._random_bytes: Callable[[int], bytes] = os.urandom  # seeding takes half a millisecond
        if seed is not None and seed not in RANDOM_SEEDS:
            self._random_bytes = np.random.RandomState(seed % 2**32).bytes  # seeded as C++'s mt19937 is

    def logits_needed(self, history: Sequence[int], num_drafts: int = 0) -> float:
        """How many of the highest logits are enough for the next token, and for that after each draft token.

        If n ids are lowered, k of the top k + n keep their logits and beat all the rest. Any id may be the
        one that is raised above them, so then the whole row is needed.
        """
        if self._needs_whole_row:
            return math.inf
        if not self._has_penalty:
            return self._top_k + len(self._biased)
        window = self._params.repeat_last_n if self._params.repeat_last_n > 0 else len(history) + num_drafts
        # At worst each draft token is a new id, and pushes the oldest token out of the window.
        drafts = min(num_drafts, window)
        lowered = set(history[max(0, len(history) - window + drafts) :])
        lowered.update(self._biased.tolist())
        most = len(lowered) + drafts
        for fewer in reversed(range(drafts)):
            if window - fewer <= len(history):
                lowered.add(history[fewer - window])
            most = max(most, len(lowered) + fewer)
        return self._top_k + most

    def sample(self, logits: "Logits", history: Sequence[int], allowed: np.ndarray | None = None) -> int:
        """The next token, from one row of logits."""
        ids, scores = self._scores(logits, history, allowed)
        if self._params.temperature <= 0:
            return int(ids[scores.argmax()])
        kept, weights = self._truncate(scores)
        return int(ids[self.draw(kept, weights)])

    def distribution(
        self, logits: "Logits", history: Sequence[int], allowed: np.ndarray | None = None
    ) -> Distribution:
        """That from which `sample` would draw."""
        ids, scores = self._scores(logits, history, allowed)
        if self._params.temperature <= 0:
            return Distribution.only(ids[scores.argmax()])
        kept, weights = self._truncate(scores)
        return Distribution(ids[kept[: len(weights)]], weights)

    def draw(self, ids: np.ndarray, weights: np.ndarray) -> int:
        mass = weights.cumsum()
        draw = int.from_bytes(self._random_bytes(8), "little") / 2**64
        return int(ids[mass.searchsorted(draw * mass[-1] or _MIN_DRAW)])

    @property
    def _rewards_repeats(self) -> bool:
        """Whether the penalties can raise a logit. What they subtract is linear in the count of repeats."""
        p = self._params
        counts = 1, p.repeat_last_n if 0 < p.repeat_last_n < sys.maxsize else sys.maxsize
        least = min(count * p.frequency_penalty + p.presence_penalty for count in counts)
        return self._has_penalty and (p.repeat_penalty < 1 or least < 0)

    def _scores(
        self, logits: "Logits", history: Sequence[int], allowed: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Ascending ids that include all that can pass top-k, and their logits after bias and penalties."""
        seen, counts = self._recent_tokens(history)
        if logits.ids is None:
            ids = self._candidates(logits, seen) if allowed is None else allowed
            scores = logits.values[ids]
        else:
            ids, scores = logits.ids, logits.values.copy()
        if len(self._biased):
            found, indices = _find(self._biased, ids)
            scores[indices] += self._biases[found]
        if len(seen):
            found, indices = _find(seen, ids)
            scores[indices] = self._penalize(scores[indices], counts[found])
        return ids, scores

    def _candidates(self, logits: "Logits", seen: np.ndarray) -> np.ndarray:
        changed = len(self._biased) + len(seen)
        ids = logits.shortlist(self._top_k + changed if self._top_k > 0 else len(logits))
        if self._needs_whole_row and len(ids) < len(logits):
            return np.unique(np.concatenate([ids, seen, self._biased]))
        return ids

    def _truncate(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Indices of scores, and the weights of those that pass top-k and top-p, which come first."""
        p = self._params
        kept = top_k_indices(scores, p.top_k) if p.top_k > 0 else _top_p_candidates(scores, p.top_p)
        shifted = scores[kept]
        shifted -= shifted[0] if p.top_k > 0 else shifted.max()
        exact = shifted.astype(np.float64)
        if p.top_p < 1:
            mass = np.exp(exact).cumsum()
            total = mass[-1] if p.top_k > 0 else _exp_scores(scores).sum()
            exact = exact[: mass.searchsorted(p.top_p * total) + 1]
        if p.min_p > 0:
            exact[exact < math.log(p.min_p)] = -np.inf
        return kept, np.exp(exact / max(p.temperature, _MIN_TEMPERATURE))

    def _recent_tokens(self, history: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """The tokens that the penalties apply to, and how often each was seen."""
        p = self._params
        if not self._has_penalty:
            return _EMPTY, _EMPTY
        recent = history if p.repeat_last_n < 0 else history[-p.repeat_last_n :]
        ids = np.array(recent, dtype=np.int64)
        return np.unique(ids[ids >= 0], return_counts=True)  # an image's are negative

    def _penalize(self, scores: np.ndarray, counts: np.ndarray) -> np.ndarray:
        p = self._params
        scaled = np.where(scores > 0, scores / p.repeat_penalty, scores * p.repeat_penalty)
        return np.asarray(scaled - counts * p.frequency_penalty - p.presence_penalty)


def top_k_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """The indices of the `count` highest scores, highest first. Ties go to the lower index."""
    if len(scores) <= 4 * count:
        return (-scores).argsort(kind="stable")[:count]
    indices = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
    return indices[np.argsort(-scores[indices], kind="stable")[:count]]


def _find(tokens: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the tokens that are among the ascending `ids`, and their indices there."""
    indices = ids.searchsorted(tokens)
    found = ids.take(indices, mode="clip") == tokens
    return found, indices[found]


def _exp_scores(scores: np.ndarray) -> np.ndarray:
    """Probabilities in float64, scaled so that the largest is 1."""
    return np.asarray(np.exp((scores - scores.max()).astype(np.float64)))


def _top_p_candidates(scores: np.ndarray, top_p: float) -> np.ndarray:
    """The indices of all scores that top-p might keep, highest first unless it keeps everything."""
    if top_p == 1:
        return np.arange(len(scores))
    weights = _exp_scores(scores)
    # Tokens under this weight cannot together fill what top-p leaves out, so they need no sorting.
    indices = np.flatnonzero(weights >= min(1.0, (1 - top_p) * weights.sum() / len(scores)))
    return indices[np.argsort(-scores[indices])]
