"""Chooses the draft length from measured acceptance rates and step times.

With every expert on the GPU, a draft token adds little to a step. With few, it costs nearly a whole step.
Times are in plain steps, those without draft tokens, unless they are called seconds.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from headrace.config import MAX_DRAFT_TOKENS

RATE_WINDOW = 64  # draft tokens, over which the counts decay
PRIOR_WEIGHT = 2
FIRST_COST, LATER_COST = 0.5, 0.25  # of draft tokens, until timed; low, since only what is tried gets timed
COST_WINDOW = 32  # comparisons of two steps, over which the costs are averaged
MAX_SURPRISE = 0.8  # in a step's log time; more is a stall, which says nothing about drafts
MIN_INCREMENT = 0.01  # of the log time, from one more draft token
STEP_WINDOW = 16  # steps, over which the throughput and the seconds of a plain step are averaged
MIN_STREAK = 2  # steps with drafts, between two plain ones
PLAIN_TRIAL_SHARE = 0.01  # of the throughput, that those may cost
MAX_TRIAL_INTERVAL = 48  # steps; trials are closer together at first
TRIAL_DISCOUNT = 0.75
CAUTION = 2  # standard errors of its time, by which a step with drafts must beat a plain one


class AcceptanceRates:
    """Recent acceptance rates, by bucket. A draft token counts whether or not a step verified it."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._priors = priors
        self._total, self._correct = [0.0] * len(priors), [0.0] * len(priors)

    def __getitem__(self, bucket: int) -> float:
        correct = self._correct[bucket] + PRIOR_WEIGHT * self._priors[bucket]
        return correct / (self._total[bucket] + PRIOR_WEIGHT)

    def record(self, bucket: int, correct: bool) -> None:
        self.forget(1 / RATE_WINDOW)
        self._total[bucket] += 1
        self._correct[bucket] += correct

    def forget(self, share: float) -> None:
        self._total = [count - count * share for count in self._total]
        self._correct = [count - count * share for count in self._correct]

    def distribution(self) -> list[tuple[float, float]]:
        """For each bucket in use, the chance that the next draft token falls in it, and its rate."""
        counts = {bucket: count for bucket, count in enumerate(self._total) if count > 1 / 2}
        counts = counts or dict.fromkeys(range(len(self._total)), 1.0)
        total = sum(counts.values())
        return [(count / total, self[bucket]) for bucket, count in counts.items()]


class Draft:
    """Draft tokens, of which the first `length` are the best to verify at the given `DraftPolicy.prices`."""

    def __init__(self, prices: Sequence[float]) -> None:
        self.tokens: list[int] = []
        self.length = 0
        self.accepted = self.gain = 0.0  # expected tokens: in all, and net
        self._prices, self._probability, self._expected = prices, 1.0, 0.0  # of all the tokens

    @property
    def is_full(self) -> bool:
        return len(self.tokens) == len(self._prices)

    def append(self, token: int, rate: float) -> None:
        """`rate` is the token's chance of acceptance, if those before it are accepted."""
        self._probability *= rate
        self._expected += self._probability
        gain = self._expected - self._prices[len(self.tokens)]
        self.tokens.append(token)
        if gain > self.gain:
            self.length, self.accepted, self.gain = len(self.tokens), self._expected, gain

    def outlook(self, rate: float, later_rate: float, call: float) -> float:
        """The best gain with one more token at `rate`, and any after it, which cost a `call` each to find."""
        probability, expected, best = self._probability * rate, self._expected, -math.inf
        for price in self._prices[len(self.tokens) :]:
            expected += probability
            best = max(best, expected - price)
            probability, expected = probability * later_rate, expected - call
        return best


class TimedStep(NamedTuple):
    drafts: int
    seconds: float


class StepCosts:
    """How long a step takes with each number of draft tokens.

    Only consecutive steps are compared. A plain step's time drifts too much to be a baseline: it grows with
    the context, and may double after a prefill that has borrowed the expert cache.
    """

    def __init__(self, sequences: int) -> None:
        later = (1 + FIRST_COST / sequences + LATER_COST * drafts for drafts in range(MAX_DRAFT_TOKENS))
        self.times = [1.0, *later]
        self._increments = [math.log(longer / shorter) for shorter, longer in pairwise(self.times)]
        self._comparisons = [0] * MAX_DRAFT_TOKENS  # that each increment has been part of
        self._noise = 0.0  # the mean size of a comparison's surprise

    @property
    def error(self) -> float:
        """Roughly the standard error of a time."""
        return self._noise / math.sqrt(1 + self._comparisons[0])

    def compare(self, *steps: TimedStep) -> None:
        (fewer, shorter), (more, longer) = sorted(steps)
        surprise = math.log(longer / shorter * self.times[fewer] / self.times[more])
        surprise = max(-MAX_SURPRISE, min(surprise, MAX_SURPRISE))
        for index in range(fewer, more):
            self._comparisons[index] = count = min(self._comparisons[index] + 1, COST_WINDOW)
            change = surprise / (more - fewer) / (count + 1)
            self._increments[index] = max(MIN_INCREMENT, self._increments[index] + change)
        self._noise += (abs(surprise) - self._noise) / max(1, self._comparisons[0])
        self.times = [math.exp(log) for log in accumulate(self._increments, initial=0.0)]


class DraftPolicy:
    """For steps of one number of sequences: verifies the draft tokens that are worth more than their time.

    Time is priced in tokens, at the recent throughput. Costs are learned from steps that differ, so now and
    then a step has its draft tokens at a discount, or is made plain: often, if drafts seem to gain little.
    """

    def __init__(self, sequences: int) -> None:
        self._sequences, self._costs = sequences, StepCosts(sequences)
        self._throughput = float(sequences)  # expected tokens in the time of a plain step
        self._plain_seconds = math.inf
        self._previous: TimedStep | None = None
        self._tried = {0}  # numbers of draft tokens; the first step with each may compile kernels
        self._steps = self._streak = 0  # in all, and with drafts in a row
        self._drafts, self._accepted, self._discount = 0, 0.0, 1.0  # of the step that is being built

    def begin_step(self) -> None:
        self._drafts, self._accepted, self._discount = 0, 0.0, 1.0
        self._steps += 1
        gain = self._throughput / self._sequences - 1
        interval = min(MIN_STREAK + math.isqrt(self._steps), MAX_TRIAL_INTERVAL)
        if self._streak >= min(MIN_STREAK + gain / PLAIN_TRIAL_SHARE, interval):
            self._discount = math.inf
        elif self._steps % interval == 0:
            self._discount = TRIAL_DISCOUNT

    @property
    def is_plain(self) -> bool:
        return self._discount == math.inf

    def tokens_in(self, seconds: float) -> float:
        return seconds / self._plain_seconds * self._throughput

    def prices(self, limit: int) -> list[float]:
        """In tokens: what one more draft token would cost the step, what two would, and so on to `limit`."""
        before, *times = self._costs.times[self._drafts : self._drafts + limit + 1]
        doubt = 0 if self._drafts or self._discount < 1 else CAUTION * self._costs.error * times[0]
        extras = (self._discount * (time - before) for time in times)
        return [max(self._throughput * extra, self._sequences * (extra + doubt)) for extra in extras]

    def add(self, draft: Draft) -> None:
        self._drafts += draft.length
        self._accepted += draft.accepted

    def end_step(self, step: TimedStep, drafting_seconds: float, *, typical: bool) -> None:
        """A step is not `typical` if it follows a prefill, or moves KV entries."""
        self._streak = self._streak + 1 if step.drafts else 0
        if not (typical and step.drafts in self._tried):
            self._tried.add(step.drafts)
            self._previous = None
            return
        if self._previous and self._previous.drafts != step.drafts:
            self._costs.compare(self._previous, step)
        self._previous, time = step, self._costs.times[step.drafts]
        plain = step.seconds / time
        before = min(self._plain_seconds, 2 * plain)  # so that a stall is soon forgotten
        self._plain_seconds = before + (plain - before) / STEP_WINDOW
        time += min(drafting_seconds / self._plain_seconds, time)
        surplus = self._sequences + self._accepted - self._throughput * time
        self._throughput = max(self._sequences, self._throughput + surplus / STEP_WINDOW)
