"""Adds draft tokens to decode steps. A draft never changes the output: it must equal the sampled token."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import islice

from headrace.config import SpeculativeConfig
from headrace.runner.batch import BatchEntry
from headrace.spec_decode.draft_state import DraftState
from headrace.spec_decode.drafter import Drafter, MeteredDrafter
from headrace.spec_decode.ngram import NGRAM_PRIORS, NgramProposer
from headrace.spec_decode.policy import AcceptanceRates, Draft, DraftPolicy, TimedStep


class Proposer:
    """Chooses between n-gram drafts and the `drafter`'s. All requests share its timings and rates."""

    def __init__(self, config: SpeculativeConfig, max_step_tokens: int, drafter: Drafter | None) -> None:
        self._config, self.max_step_tokens, self.drafter = config, max_step_tokens, drafter
        self._metered = MeteredDrafter(drafter) if drafter else None
        self._ngram_rates = AcceptanceRates(NGRAM_PRIORS)
        self._policy_for = cache(DraftPolicy)  # by the number of sequences
        # Of the step under way.
        self._policy, self._num_drafts, self._typical = self._policy_for(1), 0, False
        self._began = self._proposed = 0.0

    def propose(self, step: Mapping[DraftState, BatchEntry]) -> list[BatchEntry]:
        """Returns a decode step's entries with draft tokens appended. Call `end_step` after the pass."""
        entries, budget = list(step.values()), self.max_step_tokens - len(step)
        fits = all(entry.positions.stop <= entry.sequence.capacity for entry in entries)  # nothing will move
        policy, self._began = self._policy_for(len(step)), time.perf_counter()
        self._typical = fits and policy is self._policy and not any(state.is_new for state in step)
        self._policy, self._num_drafts = policy, 0
        policy.begin_step()
        for index, (state, entry) in enumerate(step.items()):
            share = -(-(budget - self._num_drafts) // (len(step) - index))
            room = min(state.max_length, entry.sequence.capacity) - entry.positions.stop
            limit, state.is_new = int(min(share, self._config.max_drafts, room)), False
            if fits and limit > 0 and (drafts := self._draft_tokens(state, entry, limit)):
                tokens, count = entry.tokens + drafts, len(drafts)
                entries[index] = replace(entry, tokens=tokens, outputs=len(tokens), num_drafts=count)
                state.verify_steps, state.drafted = state.verify_steps + 1, state.drafted + count
                self._num_drafts += count
        self._proposed = time.perf_counter()
        return entries

    def end_step(self) -> None:
        step = TimedStep(self._num_drafts, time.perf_counter() - self._proposed)
        self._policy.end_step(step, self._proposed - self._began, typical=self._typical)
        if self._metered:
            self._metered.add_step(step.seconds)

    def close(self) -> None:
        if self.drafter:
            self.drafter.close()

    def _draft_tokens(self, state: DraftState, entry: BatchEntry, limit: int) -> list[int]:
        """The drafter runs only if it is expected to gain more than the n-gram draft, which is free."""
        policy = self._policy
        if policy.is_plain:
            return []
        best = Draft(prices := policy.prices(limit))
        if self._config.ngram:
            state.ngram = state.ngram or NgramProposer(self._ngram_rates)
            state.ngram.update(entry.sequence.tokens, entry.tokens[0])
            for token, rate in islice(state.ngram.drafts(), limit):
                best.append(token, rate)
        if self._metered:
            self._metered.extend(
                own := Draft(prices), state, entry.sequence, entry.tokens[0], policy, best.gain
            )
            best = own if own.gain > best.gain else best
        policy.add(best)
        return best.tokens[: best.length]
