"""Runs an MTP head or a draft model, a token at a time, for as long as that is worth its time."""

import time
from bisect import bisect
from collections import deque
from collections.abc import Generator
from contextlib import closing
from statistics import median
from typing import NamedTuple, Protocol

from headrace.kv_cache.manager import Sequence
from headrace.spec_decode.draft_state import DraftState
from headrace.spec_decode.policy import AcceptanceRates, DraftPolicy

BUCKET_EDGES = (0.3, 0.6, 0.8, 0.95)  # of the probability that the drafter gives its token
PRIORS = (0.2, 0.45, 0.7, 0.85, 0.95)
TIMED_CALLS = 7
TRIAL_SHARE = 0.005  # of the time, for finding out whether a drafter that does not pay has improved
TRIAL_WINDOW = 24  # such trials, which are far apart, over which its acceptance rates decay


class Drafter(Protocol):
    def drafts(self, sequence: Sequence, token: int) -> Generator[tuple[int, float], None, None]:
        """The likeliest tokens to follow the sequence and then `token`, each with its probability.

        No pass may run until the generator is closed.
        """


class Draft(NamedTuple):
    tokens: list[int]
    rates: list[float]  # each token's chance of acceptance, if those before it are accepted


class MeteredDrafter:
    """Learns a drafter's time, and how often it is right at each confidence. Its own word is not trusted."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self._rates = drafter, AcceptanceRates(PRIORS)
        # Some of the first calls compile kernels, so they begin outnumbered.
        self._seconds = deque([0.0] * (TIMED_CALLS // 2), TIMED_CALLS)
        self._idle_seconds = 0.0

    def add_step(self, seconds: float) -> None:
        self._idle_seconds += seconds

    def draft(
        self, state: DraftState, sequence: Sequence, last: int, limit: int, policy: DraftPolicy, rival: float
    ) -> Draft:
        """Up to `limit` tokens after `last`. Another draft is at hand, whose net gain is `rival`."""
        self._score(state, sequence.tokens, last)
        draft = Draft([], [])
        with closing(self._drafter.drafts(sequence, last)) as tokens:
            while len(draft.tokens) < limit and (self._pays(draft, limit, policy, rival) or self._trial()):
                start = time.perf_counter()
                token, confidence = next(tokens)
                self._seconds.append(time.perf_counter() - start)
                self._idle_seconds, bucket = 0.0, bisect(BUCKET_EDGES, confidence)
                draft.tokens.append(token)
                draft.rates.append(self._rates[bucket])
                state.unscored.append((len(sequence.tokens) + len(draft.tokens), token, bucket))
        return draft

    def _pays(self, draft: Draft, limit: int, policy: DraftPolicy, rival: float) -> bool:
        """Whether one more call is expected to gain, counting the calls that may follow it."""
        price, known = policy.tokens_in(median(self._seconds)), len(draft.rates)
        buckets, best = self._rates.distribution(), max(rival, *policy.gains(draft.rates))
        later = [sum(share * rate for share, rate in buckets)] * (limit - known - 1)
        expected = 0.0
        for share, rate in buckets:
            gains = policy.gains([*draft.rates, rate, *later])[known + 1 :]
            expected += share * max(best, *(gain - calls * price for calls, gain in enumerate(gains)))
        return expected - price > best

    def _trial(self) -> bool:
        """Whether to call it anyway. If so, what is known of it is old, and loses weight."""
        if due := self._idle_seconds * TRIAL_SHARE > median(self._seconds):
            self._rates.forget(1 / TRIAL_WINDOW)
        return due

    def _score(self, state: DraftState, tokens: list[int], last: int) -> None:
        """Records whether the last draft matched the output, up to its first token that did not."""
        for position, token, bucket in state.unscored:
            if position > len(tokens):
                break
            correct = token == (tokens[position] if position < len(tokens) else last)
            self._rates.record(bucket, correct)
            if not correct:
                break
        state.unscored.clear()
