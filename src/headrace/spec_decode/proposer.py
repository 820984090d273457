"""Adds draft tokens to decode steps. A draft never changes the output: it must equal the sampled token."""

import math
import time
from bisect import bisect
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from headrace.kv_cache.manager import Sequence
from headrace.runner.batch import BatchEntry
from headrace.runner.model_runner import ModelRunner
from headrace.spec_decode.draft_state import DraftState
from headrace.spec_decode.mtp import MtpProposer
from headrace.spec_decode.ngram import NGRAM_PRIORS, NgramProposer
from headrace.spec_decode.policy import AcceptanceRates, DraftPolicy

MTP_BUCKET_EDGES = (0.3, 0.6, 0.8, 0.95)  # of the probability that the head gives its draft token
MTP_PRIORS = (0.2, 0.45, 0.7, 0.85, 0.95)
MTP_RETRY_STEPS = 32  # after which a head that has not been worth its time is tried again


class Proposer:
    """Chooses between n-gram and MTP drafts. All requests share its timings and acceptance rates."""

    def __init__(self, runner: ModelRunner) -> None:
        self._config = runner.model.loader.options.speculation
        self.max_step_tokens = runner.memory_plan.footprint.draft_tokens
        self.mtp = MtpProposer(runner, runner.model.mtp_head) if runner.model.mtp_head else None
        self._policy = DraftPolicy()
        self._ngram_rates, self._mtp_rates = AcceptanceRates(NGRAM_PRIORS), AcceptanceRates(MTP_PRIORS)
        self._mtp_seconds, self._mtp_idle_steps = math.inf, MTP_RETRY_STEPS
        self._num_drafts, self._step_start = 0, 0.0

    def propose(self, step: Mapping[DraftState, BatchEntry]) -> list[BatchEntry]:
        """Returns a decode step's entries with draft tokens appended. Call `end_step` after the pass."""
        entries, budget = list(step.values()), self.max_step_tokens - len(step)
        fits = all(entry.positions.stop <= entry.sequence.capacity for entry in entries)  # nothing will move
        if budget > 0 and self._policy.begin_step(len(step), any(draft.is_new for draft in step)) and fits:
            for index, (draft, entry) in enumerate(step.items()):
                share = -(-budget // (len(step) - index))
                room = min(draft.max_length, entry.sequence.capacity) - entry.positions.stop
                limit = int(max(0, min(share, self._config.max_drafts, room)))
                if drafts := self._draft_tokens(draft, entry, limit):
                    tokens, count = entry.tokens + drafts, len(drafts)
                    entries[index] = replace(entry, tokens=tokens, outputs=len(tokens), num_drafts=count)
                    draft.verify_steps, draft.drafted = draft.verify_steps + 1, draft.drafted + count
                    budget -= count
        for draft in step:
            draft.is_new = False
        self._num_drafts, self._step_start = self.max_step_tokens - len(step) - budget, time.perf_counter()
        return entries

    def end_step(self) -> None:
        self._policy.end_step(self._num_drafts, time.perf_counter() - self._step_start)

    def _draft_tokens(self, draft: DraftState, entry: BatchEntry, limit: int) -> list[int]:
        tokens, probability = [], 1.0
        for token, rate in islice(self._candidates(draft, entry.sequence, entry.tokens[0]), limit):
            if not self._policy.try_add(probability := probability * rate):
                break
            tokens.append(token)
        return tokens

    def _candidates(self, draft: DraftState, sequence: Sequence, last: int) -> Iterator[tuple[int, float]]:
        """Tokens and their acceptance rates, from the proposer whose first is likelier to be accepted."""
        self._score_mtp(draft, sequence.tokens, last)
        if self._config.ngram:
            draft.ngram = draft.ngram or NgramProposer(self._ngram_rates)
            draft.ngram.update(sequence.tokens, last)
            first = next(draft.ngram.drafts(), None)
            if first and (not self.mtp or first[1] >= self._mtp_rates.expected_gain()):
                return draft.ngram.drafts()
        return self._mtp_drafts(draft, sequence, last)

    def _mtp_drafts(self, draft: DraftState, sequence: Sequence, token: int) -> Iterator[tuple[int, float]]:
        position, probability = len(sequence.tokens), 1.0
        self._mtp_idle_steps += 1
        while self.mtp and (self._mtp_idle_steps > MTP_RETRY_STEPS or self._mtp_is_worthwhile(probability)):
            start = time.perf_counter()
            token, confidence = self.mtp(token, position, sequence.kv_start)
            self._mtp_seconds = min(time.perf_counter() - start, 1.1 * self._mtp_seconds)
            position, bucket, self._mtp_idle_steps = position + 1, bisect(MTP_BUCKET_EDGES, confidence), 0
            draft.unscored.append((position, token, bucket))
            probability *= self._mtp_rates[bucket]
            yield token, self._mtp_rates[bucket]

    def _mtp_is_worthwhile(self, probability: float) -> bool:
        gain = self._mtp_rates.expected_gain(probability, self._policy.draft_cost)
        return gain > self._policy.tokens_in(self._mtp_seconds)

    def _score_mtp(self, draft: DraftState, tokens: list[int], last: int) -> None:
        """Records whether the head's last drafts matched the output, up to the first that did not."""
        for position, token, bucket in draft.unscored:
            if position > len(tokens):
                break
            correct = token == (tokens[position] if position < len(tokens) else last)
            self._mtp_rates.record(bucket, correct)
            if not correct:
                break
        draft.unscored.clear()
