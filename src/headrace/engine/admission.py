"""Decides which requests run, and gives each its slot and its sequence."""

import time
from collections import deque
from collections.abc import Callable, Iterator

from headrace.config import MAX_SLOTS
from headrace.engine import checkpoints
from headrace.engine.health import Health
from headrace.engine.output import RequestState
from headrace.engine.pooling import first_row
from headrace.kv_cache.entry import CacheEntry
from headrace.kv_cache.manager import KVCacheManager, Sequence
from headrace.kv_cache.prefix_cache import PrefixCache

HEADROOM = 256  # KV entries for each request to grow into, so that sequences are seldom moved


class Admission:
    def __init__(self, kv_cache: KVCacheManager, cache: PrefixCache, health: Health, slots: int) -> None:
        self.slots: list[RequestState | None] = [None] * slots
        self.latest: list[CacheEntry | None] = [None] * slots  # the conversation that each slot has left
        self.waiting: deque[RequestState] = deque()
        self.running: dict[RequestState, Sequence] = {}  # the oldest first
        self._kv_cache, self._cache, self._health = kv_cache, cache, health
        self._headroom = min(HEADROOM, kv_cache.context // 32)

    def admit(
        self, before_copying: Callable[[], None]
    ) -> Iterator[tuple[RequestState, Sequence | Exception]]:
        """Yields each request that starts to run, with its sequence, or with the reason why it cannot.

        No pass may be under way. `before_copying` is called before work that may take long.
        """
        for state in list(self.waiting):
            request = state.output.request
            if state.detached and state.sequence:
                yield self._start(state, state.sequence)
            elif self._is_full(state) or not self._has_room(state):
                break
            elif request.pooling:
                state.output.started_at = time.perf_counter()
                state.first_logit = first_row(request.pooling, len(request.prompt))
                yield self._start(state, self._kv_cache.open())
            elif free := [n for n, own in enumerate(self.slots) if not own and request.slot in (None, n)]:
                before_copying()
                yield self._start_in_slot(state, free)
        # If the replies have outgrown the KV cache between them, the latest request is preempted.
        while self.running:
            needed = sum(len(state.output.tokens) - len(own.tokens) for state, own in self.running.items())
            wanted = needed + self._headroom * (len(self.slots) - self.slots.count(None))
            if self._cache.make_room(wanted) or needed <= self._kv_cache.free:
                return
            before_copying()
            self.release(state := next(reversed(self.running)), preempted=True)
            self.waiting.appendleft(state)

    def release(self, state: RequestState, preempted: bool = False) -> None:
        """Frees its slot, and leaves what it has computed in the prefix cache."""
        if state in self.waiting:
            self.waiting.remove(state)
        sequence, request = self.running.pop(state, None), state.output.request
        if not sequence or state.detached:
            return
        if request.pooling:
            self._kv_cache.rewind(sequence, 0)
            state.sequence, state.hidden_states = None, []
            return
        self.slots[state.slot] = state.sequence = state.logits = None
        sequence.pending_drafts = []
        computed = state.output.generated or len(sequence.tokens) > state.output.cached
        if computed and not self._health.check_files():  # its last pass may have read other weights
            self._kv_cache.rewind(sequence, 0)
        else:
            lasting = preempted or request.cache_prompt
            stable = checkpoints.stable_length(request)
            self.latest[state.slot] = self._cache.insert(sequence, stable, lasting)

    def _is_full(self, state: RequestState) -> bool:
        """Prompts to be pooled take no slots. As many run at once as the most slots would allow."""
        return sum(map(pools, self.running)) >= MAX_SLOTS if pools(state) else all(self.slots)

    def _has_room(self, state: RequestState) -> bool:
        outputs = [own.output for own in (state, *self.running)]
        needed = sum(len(own.tokens) + self._headroom * (not own.request.pooling) for own in outputs)
        return not self.running or needed <= self._kv_cache.context

    def _start_in_slot(
        self, state: RequestState, free: list[int]
    ) -> tuple[RequestState, Sequence | Exception]:
        """Takes as much of the prompt as the prefix cache has."""
        output, request, slack = state.output, state.output.request, self._kv_cache.state_pool.slack
        if not output.generated:
            output.started_at = time.perf_counter()
        state.slot = self._cache.best_slot(output.tokens, free)
        reuse = request.cache_prompt or output.generated > 0
        slot = None if request.returns_state else state.slot
        try:
            match = self._cache.match_prefix(output.tokens, reuse, self.running.values(), slot)
        except Exception as error:
            return state, error
        sequence, output.diverged_at, branch = match
        held = len(sequence.tokens)
        state.checkpoint_lengths = checkpoints.to_create(request, held, branch, slack)
        kept = checkpoints.to_keep(request, sequence.checkpoints, slack)
        self._kv_cache.keep_checkpoints(sequence, kept | {held}.intersection(state.checkpoint_lengths))
        self.slots[state.slot] = state
        return self._start(state, sequence)

    def _start(self, state: RequestState, sequence: Sequence) -> tuple[RequestState, Sequence]:
        self.running[state] = state.sequence = sequence
        self.waiting.remove(state)
        return state, sequence


def pools(state: RequestState) -> bool:
    return state.output.request.pooling is not None
