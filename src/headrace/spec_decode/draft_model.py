"""Drafts with a separate, smaller model, whose KV cache follows the target model's sequences."""

import weakref
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from headrace.config import MAX_DRAFT_TOKENS
from headrace.kernels.operands import TOP_LOGITS
from headrace.kv_cache.entry import common_prefix_length
from headrace.kv_cache.host_state import restore_sequence
from headrace.kv_cache.manager import KVCacheManager, Sequence
from headrace.runner.allocation import Allocation
from headrace.runner.batch import BatchEntry
from headrace.runner.logits import Logits
from headrace.runner.model_runner import ModelRunner
from headrace.spec_decode.draft_state import DraftState

CATCH_UP_TOKENS = 8192  # the most that it prefills in one step, while the other requests wait
MAX_FOLLOWERS = 8  # their recurrent states may take RAM


@dataclass(eq=False)
class _Follower:
    """The draft model's state for one of the target's sequences. It outlives that, to be reused."""

    sequence: Sequence
    target: weakref.ref[Sequence]
    request: DraftState
    agreed: int = 0  # so many of its tokens are known to be that request's


class ModelDrafter:
    """It learns of prompts, rewinds and rejected drafts by comparing tokens, when it is asked for a draft."""

    def __init__(self, runner: ModelRunner, kv_cache: KVCacheManager, target_vocabulary: int) -> None:
        self.runner, self._kv_cache = runner, kv_cache
        self._shared_vocabulary = min(target_vocabulary, runner.model.vocabulary_size)
        self._followers: list[_Follower] = []  # the least recently used first

    def drafts(
        self, state: DraftState, target: Sequence, token: int
    ) -> Generator[tuple[int, float], None, None]:
        follower = self._follow(state, target)
        own, length = follower.sequence, len(target.tokens)
        stop = min(length, len(own.tokens) + CATCH_UP_TOKENS)
        # Its checkpoints are where the target's are, since that is where later prompts branch off.
        for checkpoint in sorted(at for at in target.checkpoints if len(own.tokens) < at <= stop):
            self._extend(own, target.tokens[len(own.tokens) : checkpoint], checkpoint=True)
        follower.agreed, new = stop, target.tokens[len(own.tokens) : stop]
        if stop < length:
            self._extend(own, new, checkpoint=False)
            return
        while logits := self._extend(own, [*new, token], self._kv_cache.state_pool.slack < MAX_DRAFT_TOKENS):
            values = logits.values[0]
            best, new = int(values.argmax()), []
            token = best if logits.ids is None else int(logits.ids[0, best])
            if token >= self._shared_vocabulary:
                return
            yield token, 1 / float(np.exp(values - values[best]).sum())

    def close(self) -> None:
        self.runner.close()

    def _follow(self, state: DraftState, target: Sequence) -> _Follower:
        """The target's follower, rewound to what the two share."""
        follower = next((each for each in self._followers if each.target() is target), None)
        if not (follower and follower.request is state):
            follower = self._best_match(state, target, follower)
        self._followers = [*(each for each in self._followers if each is not follower), follower]
        del self._followers[:-MAX_FOLLOWERS]
        own, start = follower.sequence, min(follower.agreed, len(target.tokens))
        shared = start + common_prefix_length(own.tokens[start:], target.tokens[start : len(own.tokens)])
        follower.agreed = self._kv_cache.rewind(own, shared)
        self._kv_cache.keep_checkpoints(own, own.checkpoints & (target.checkpoints | {0, follower.agreed}))
        return follower

    def _best_match(self, state: DraftState, target: Sequence, current: _Follower | None) -> _Follower:
        """Takes over the follower that shares the most tokens or, if that is another's, copies it."""
        tokens = np.array(target.tokens)
        shared = {each: common_prefix_length(each.sequence.tokens, tokens) for each in self._followers}
        best = max(shared, key=lambda each: (shared[each], each is current), default=None)
        if best and (best is current or (not best.target() and 2 * shared[best] > len(best.sequence.tokens))):
            sequence = best.sequence
        elif best and shared[best] and self._make_room(shared[best], best.sequence):
            sequence = restore_sequence(self._kv_cache, best.sequence, shared[best])
        else:
            sequence = self._kv_cache.open()
        self._followers = [
            own for own in self._followers if own is not current and own.sequence is not sequence
        ]
        return _Follower(sequence, weakref.ref(target), state)

    def _make_room(self, count: int, keep: Sequence) -> bool:
        """Drops other followers, first those whose targets are gone, until so many KV entries are free."""
        for follower in sorted(self._followers, key=lambda each: bool(each.target())):
            if self._kv_cache.free < count and follower.sequence is not keep:
                self._kv_cache.rewind(follower.sequence, 0)
                self._followers.remove(follower)
        return self._kv_cache.free >= count

    def _extend(self, sequence: Sequence, tokens: list[int], checkpoint: bool) -> Logits | None:
        """The logits after the last of the tokens. None if there are none, or the context is full."""
        runner, logits = self.runner, None
        size, vocabulary = runner.memory_plan.longest_pass, runner.model.vocabulary_size
        if not self._make_room(len(tokens), sequence):
            return None
        kept = {len(sequence.tokens) + len(tokens)} if checkpoint else set()
        for start in range(0, len(tokens), size):
            known = [token if token < vocabulary else 0 for token in tokens[start : start + size]]
            entries = [BatchEntry(sequence, known, checkpoints=kept)]
            allocation = Allocation(self._kv_cache, entries)
            try:
                logits = runner.forward(entries, top_k_only=vocabulary >= TOP_LOGITS).result()
                allocation.commit()
            finally:
                allocation.release()
            sequence.tokens[-len(known) :] = tokens[start : start + size]
        return logits
