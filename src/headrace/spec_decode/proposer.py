"""Which guesses a step checks. They never decide a token: they only spare a step if the sampler agrees."""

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
from headrace.spec_decode.ngram import PRIORS, NgramProposer
from headrace.spec_decode.policy import AcceptanceRates, DraftPolicy

CONFIDENCES = (0.3, 0.6, 0.8, 0.95)  # of the head, which divide its guesses into kinds
HEAD_PRIORS = (0.2, 0.45, 0.7, 0.85, 0.95)
LONGEST_REST = 32  # steps, after which a head that has not been paying is tried again


class Proposer:
    """What it learns of the machine and the text serves all replies."""

    def __init__(self, runner: ModelRunner) -> None:
        self._wishes = runner.model.loader.options.speculation
        self.max_step_tokens = runner.memory_plan.footprint.draft_tokens
        self.mtp = MtpProposer(runner, runner.model.mtp_head) if runner.model.mtp_head else None
        self._pace, self._lookup_odds, self._head_odds = (
            DraftPolicy(),
            AcceptanceRates(PRIORS),
            AcceptanceRates(HEAD_PRIORS),
        )
        self._head_seconds, self._rest = math.inf, LONGEST_REST
        self._guesses, self._started = 0, 0.0

    def propose(self, step: Mapping[DraftState, BatchEntry]) -> list[BatchEntry]:
        """The entries of a plain step, with guesses. Call `end_step` once the pass has ended."""
        entries, room = list(step.values()), self.max_step_tokens - len(step)
        settled = all(
            entry.positions.stop <= entry.sequence.capacity for entry in entries
        )  # nothing will move
        if room > 0 and self._pace.begin(len(step), any(draft.fresh for draft in step)) and settled:
            for place, (draft, entry) in enumerate(step.items()):
                sequence, share = entry.sequence, -(-room // (len(step) - place))
                cells = min(draft.end, sequence.capacity) - entry.positions.stop
                if guesses := self._draft_tokens(
                    draft, entry, int(max(0, min(share, self._wishes.depth, cells)))
                ):
                    tokens = entry.tokens + guesses
                    entries[place] = replace(
                        entry, tokens=tokens, outputs=len(tokens), num_drafts=len(guesses)
                    )
                    draft.verify_steps, draft.drafted = draft.verify_steps + 1, draft.drafted + len(guesses)
                    room -= len(guesses)
        for draft in step:
            draft.fresh = False
        self._guesses, self._started = self.max_step_tokens - len(step) - room, time.perf_counter()
        return entries

    def end_step(self) -> None:
        self._pace.end(self._guesses, time.perf_counter() - self._started)

    def _draft_tokens(self, draft: DraftState, entry: BatchEntry, most: int) -> list[int]:
        guesses, chance = [], 1.0
        for token, odds in islice(self._offers(draft, entry.sequence, entry.tokens[0]), most):
            if not self._pace.buys(chance := chance * odds):
                break
            guesses.append(token)
        return guesses

    def _offers(self, draft: DraftState, sequence: Sequence, last: int) -> Iterator[tuple[int, float]]:
        """From the source whose first guess is likelier to be right."""
        self._score_head(draft, sequence.tokens, last)
        if self._wishes.lookup:
            draft.lookup = draft.lookup or NgramProposer(self._lookup_odds)
            draft.lookup.follow(sequence.tokens, last)
            first = next(draft.lookup.offers(), None)
            if first and (not self.mtp or first[1] >= self._head_odds.promise()):
                return draft.lookup.offers()
        return self._ask_head(draft, sequence, last)

    def _ask_head(self, draft: DraftState, sequence: Sequence, token: int) -> Iterator[tuple[int, float]]:
        position, chance = len(sequence.tokens), 1.0
        self._rest += 1
        while self.mtp and (self._rest > LONGEST_REST or self._head_pays(chance)):
            start = time.perf_counter()
            token, confidence = self.mtp(token, position, sequence.kv_start)
            self._head_seconds = min(time.perf_counter() - start, 1.1 * self._head_seconds)
            position, kind, self._rest = position + 1, bisect(CONFIDENCES, confidence), 0
            draft.unscored.append((position, token, kind))
            chance *= self._head_odds[kind]
            yield token, self._head_odds[kind]

    def _head_pays(self, chance: float) -> bool:
        return self._head_odds.promise(chance, self._pace.price) > self._pace.worth(self._head_seconds)

    def _score_head(self, draft: DraftState, tokens: list[int], last: int) -> None:
        for position, guess, kind in draft.unscored:
            if position > len(tokens):
                break
            self._head_odds.note(
                kind, right := guess == (tokens[position] if position < len(tokens) else last)
            )
            if not right:
                break
        draft.unscored.clear()
