"""Chooses the draft length from measured acceptance rates and step times.

With every expert on the GPU, a draft token adds little to a step. With few, it costs nearly a whole step.
"""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

RATE_WINDOW = 64  # draft tokens, over which the counts decay
PRIOR_WEIGHT = 2
MIN_BASELINES, MAX_BASELINES = 2, 5  # times of steps without drafts, which the others are compared with
BASELINE_INTERVAL = 64  # the most steps between two of those
INITIAL_COST = 0.4  # of a draft token as a share of a baseline step, until one has been timed
COST_DECAY = 0.999  # for each draft that is turned down, so that one slow step cannot end drafting for good


class AcceptanceRates:
    """Recent acceptance rates, by bucket. A draft token counts whether or not a step verified it."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._total, self._correct = [0.0] * len(priors), [0.0] * len(priors)

    def __getitem__(self, bucket: int) -> float:
        correct = self._correct[bucket] + PRIOR_WEIGHT * self._priors[bucket]
        return correct / (self._total[bucket] + PRIOR_WEIGHT)

    def record(self, bucket: int, correct: bool) -> None:
        self._total = [count - count / RATE_WINDOW for count in self._total]
        self._correct = [count - count / RATE_WINDOW for count in self._correct]
        self._total[bucket] += 1
        self._correct[bucket] += correct

    def expected_gain(self, probability: float = 1.0, cost: float = 0.0) -> float:
        """The expected net gain, in tokens, from a draft token whose bucket is not yet known.

        The drafts before it are accepted with `probability`, and it is verified only if it exceeds `cost`.
        """
        weights = [count + PRIOR_WEIGHT for count in self._total]
        gains = (weight * max(0, probability * self[bucket] - cost) for bucket, weight in enumerate(weights))
        return sum(gains) / sum(weights)


class DraftPolicy:
    """Adds draft tokens to a decode step for as long as they raise its expected tokens per second."""

    def __init__(self) -> None:
        self._baselines: deque[float] = deque(maxlen=MAX_BASELINES)
        self._sequences = self._since_baseline = 0
        self._draft_seconds = 0.0
        self._tokens = self._seconds = 0.0  # expected of the step that is being built

    def begin_step(self, sequences: int, batch_changed: bool) -> bool:
        """False if the step must have no drafts, so that it can be timed as a baseline."""
        if batch_changed or sequences != self._sequences:
            self._baselines.clear()
        self._sequences = sequences
        if len(self._baselines) < MIN_BASELINES or self._since_baseline >= BASELINE_INTERVAL:
            return False
        self._tokens, self._seconds = sequences, median_low(self._baselines)
        self._draft_seconds = self._draft_seconds or INITIAL_COST * self._seconds / sequences
        return True

    @property
    def draft_cost(self) -> float:
        """The cost of verifying one more draft token, in tokens."""
        return self.tokens_in(self._draft_seconds)

    def tokens_in(self, seconds: float) -> float:
        return seconds * self._tokens / self._seconds

    def try_add(self, probability: float) -> bool:
        """Adds a draft token that is accepted with `probability`, if that exceeds its cost."""
        if probability <= self.draft_cost:
            self._draft_seconds *= COST_DECAY
            return False
        self._tokens, self._seconds = self._tokens + probability, self._seconds + self._draft_seconds
        return True

    def end_step(self, num_drafts: int, seconds: float) -> None:
        self._since_baseline = self._since_baseline + 1 if num_drafts else 0
        if num_drafts:
            baseline = median_low(self._baselines)
            each = min(max(0, seconds - baseline) / num_drafts, baseline)
            self._draft_seconds += (each - self._draft_seconds) / 4
        else:
            self._baselines.append(seconds)
