"""Runs an MTP head or a draft model, a token at a time, for as long as that is worth its time."""

import time
from bisect import bisect
from collections import deque
from collections.abc import Generator
from contextlib import closing
from statistics import median
from typing import Protocol

from headrace.kv_cache.manager import Sequence
from headrace.spec_decode.draft_state import DraftState
from headrace.spec_decode.policy import AcceptanceRates, Draft, DraftPolicy

BUCKET_EDGES = (0.3, 0.6, 0.8, 0.95)  # of the probability that the drafter gives its token
PRIORS = (0.2, 0.45, 0.7, 0.85, 0.95)
TIMED_CALLS = 7
TRIAL_SHARE = 0.005  # of the time, for finding out whether a drafter that does not pay has improved
TRIAL_WINDOW = 24  # such trials, which are far apart, over which its acceptance rates decay


class Drafter(Protocol):
    def drafts(
        self, state: DraftState, sequence: Sequence, token: int, /
    ) -> Generator[tuple[int, float], None, None]:
        """The likeliest tokens to follow the sequence and then `token`, each with its probability.

        No pass may run until the generator is closed.
        """

    def close(self) -> None:
        """Frees what it holds beside the target model's memory."""


class MeteredDrafter:
    """Learns a drafter's time, and how often it is right at each confidence. Its own word is not trusted."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter, self._rates = drafter, AcceptanceRates(PRIORS)
        # Some of the first calls compile kernels, so they begin outnumbered.
        self._seconds = deque([0.0] * (TIMED_CALLS // 2), TIMED_CALLS)
        self._credit = 0.0  # seconds, for trials

    def add_step(self, seconds: float) -> None:
        self._credit += TRIAL_SHARE * seconds

    def extend(
        self,
        draft: Draft,
        state: DraftState,
        sequence: Sequence,
        last: int,
        policy: DraftPolicy,
        rival: float,
    ) -> None:
        """Drafts what follows `last`. Another draft is at hand, whose gain is `rival`."""
        self._score(state, sequence.tokens, last)
        typical = median(self._seconds)
        buckets, call = self._rates.distribution(), policy.tokens_in(typical)
        mean = sum(share * rate for share, rate in buckets)
        with closing(self._drafter.drafts(state, sequence, last)) as tokens:
            while not draft.is_full:
                best = max(rival, draft.gain)
                hoped = sum(share * max(best, draft.outlook(rate, mean, call)) for share, rate in buckets)
                if not (pays := hoped - call > best):
                    if self._credit <= typical:
                        return
                    self._rates.forget(1 / TRIAL_WINDOW)
                start, found = time.perf_counter(), next(tokens, None)
                seconds = time.perf_counter() - start
                self._credit = 0 if pays else self._credit - seconds  # a draft model may have had to catch up
                if not found:
                    return
                self._seconds.append(seconds)
                token, bucket = found[0], bisect(BUCKET_EDGES, found[1])
                draft.append(token, self._rates[bucket])
                state.unscored.append((len(sequence.tokens) + len(draft.tokens), token, bucket))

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
