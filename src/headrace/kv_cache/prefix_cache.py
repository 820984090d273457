"""Caches conversations between their turns: on the GPU while there is room, then in RAM, then on disk."""

import logging
from collections.abc import Collection
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from headrace.errors import ContextError
from headrace.kv_cache.disk_cache import DiskCache
from headrace.kv_cache.entry import CacheEntry, Imported, common_prefix_length
from headrace.kv_cache.host_state import SLOT_FILE_STATES, HostState, restore_sequence, to_host_state
from headrace.kv_cache.manager import KVCacheManager, Sequence

_log = logging.getLogger(__name__)

MAX_GPU_ENTRIES = 8  # each adds a few microseconds to every pass
DISK_READ_SPEEDUP = 16  # a file is read whole, which takes as long as prefilling 1/16 of its tokens


class TierUsage(NamedTuple):
    conversations: int
    tokens: int
    nbytes: int


class PrefixMatch(NamedTuple):
    sequence: Sequence  # with the prompt's longest cached prefix
    diverged_at: int | None  # where the prompt differs from the nearest conversation, if not all is reused
    branch: int  # the same place, or 0 for a conversation's later turn


class _Match(NamedTuple):
    entry: CacheEntry
    shared: int  # the length of the common prefix
    saving: int  # tokens of prefill that it saves, less the cost of reading it from disk

    @property
    def continues(self) -> bool:
        """Whether the prompt is a later turn of the entry's conversation."""
        return self.shared >= self.entry.stable_length


class PrefixCache:
    """Each tier is in LRU order. Only `insert` may be called while a pass is running."""

    def __init__(self, manager: KVCacheManager, slots: int, ram_bytes: float, disk: DiskCache | None) -> None:
        self._manager, self._slots, self._ram_bytes, self._disk = manager, slots, ram_bytes, disk
        self._gpu: dict[CacheEntry, Sequence] = {}
        self._ram: dict[CacheEntry, HostState] = {}
        self._files = disk.files if disk else {}
        self._transient: set[CacheEntry] = set()  # on the GPU until the next request, and never saved
        self._imported: WeakKeyDictionary[Sequence, Imported | None] = WeakKeyDictionary()
        self._just_imported: dict[int | None, CacheEntry] = {}  # by slot, until its next request
        self._token_bytes, self._state_bytes = (
            sum(state.nbytes for state in manager.states if state.per == per) for per in ("token", "sequence")
        )

    def usage(self) -> list[TierUsage]:
        """Of the GPU, RAM and disk. Thread-safe."""
        return [
            TierUsage(len(tier), sum(len(entry.tokens) for entry in tier), sum(map(self._nbytes, tier)))
            for tier in (list(self._gpu), list(self._ram), list(self._files))
        ]

    def insert(self, sequence: Sequence, stable_length: int, persistent: bool = True) -> CacheEntry:
        """Takes ownership of a sequence. Unless it is `persistent`, only the next request can reuse it."""
        entry = self._describe(sequence, stable_length)
        if sequence.tokens:
            self._gpu[entry] = sequence
            if not persistent:
                self._transient.add(entry)
        return entry

    def cached_length(self, prompt: list[int], slot: int | None = None) -> int:
        """About how many tokens `match_prefix` would reuse. Thread-safe."""
        entries = [*list(self._gpu), *list(self._ram), *list(self._files)]
        return max([0, *(match.saving for match in self._matches(prompt, entries, slot))])

    def best_slot(self, prompt: list[int], slots: list[int]) -> int:
        """The first of `slots`, unless another has imported state that covers more of the prompt."""
        if len(slots) == 1 or not any(entry.imported for entry in (*self._gpu, *self._ram)):
            return slots[0]
        return max(slots, key=lambda slot: self.cached_length(prompt, slot))

    def adopt(self, state: HostState, imported: Imported | None) -> CacheEntry:
        """Inserts state that was computed elsewhere. It is `imported` unless its origin is verified."""
        if not self.make_room(len(state.tokens)):
            raise ContextError(len(state.tokens), self._manager.free)
        sequence = restore_sequence(self._manager, state)
        self._imported[sequence] = imported
        entry = self.insert(sequence, len(state.tokens))
        if imported:
            self._just_imported[imported.slot] = entry
        return entry

    def copy(self, entry: CacheEntry | None) -> HostState | None:
        """The entry's state, for a slot file. None if it is no longer cached."""
        if entry in self._gpu:
            return to_host_state(self._manager, self._gpu[entry], SLOT_FILE_STATES)
        if entry in self._ram:
            return self._ram[entry]
        return self._disk.read(entry) if self._disk and entry else None

    def drop(self, entry: CacheEntry | None) -> int:
        """Removes the entry from the GPU or RAM. Returns its length, or 0 if it was in neither."""
        if entry in self._gpu:
            self._evict(entry, save=False)
        elif not (entry and self._ram.pop(entry, None)):
            return 0
        return len(entry.tokens)

    def drop_lost(self) -> None:
        """Forgets the GPU tier, whose state is gone."""
        self._gpu.clear()
        self._transient.clear()

    def match_prefix(
        self, prompt: list[int], reuse: bool, running: Collection[Sequence], slot: int | None = None
    ) -> PrefixMatch:
        """`slot` is the request's, or None for a hand-off."""
        if self._disk:
            self._disk.index()
        active = {self._describe(sequence, len(prompt)): sequence for sequence in running if reuse}
        entries = [*reversed(self._gpu), *active, *reversed(self._ram), *self._files]  # the first wins a tie
        matches = self._matches(prompt, entries if reuse else [], slot)
        matches.sort(key=lambda m: (m.saving, not m.entry.imported, m.continues), reverse=True)
        self._just_imported.pop(slot, None)
        useful = [match for match in matches if match.saving > 0]
        for entry in self._transient - {match.entry for match in useful[:1]}:
            self._evict(entry)
        resumed = (self._resume(match, active.get(match.entry), len(prompt)) for match in useful)
        sequence = next(filter(None, resumed), None) or self._manager.open()
        self._offload_idle(len(prompt) - len(sequence.tokens))
        self._enforce_limits()

        nearest = max(matches, key=lambda match: (match.shared, match.continues), default=None)
        if nearest is None:
            return PrefixMatch(sequence, None, 0)
        missed = len(sequence.tokens) < min(len(nearest.entry.tokens), len(prompt) - 1)
        branch = 0 if nearest.continues else nearest.shared
        return PrefixMatch(sequence, nearest.shared if missed else None, branch)

    def make_room(self, tokens: int, protected: CacheEntry | None = None) -> bool:
        """Evicts from the GPU until `tokens` KV entries are free. False if evicting all is not enough."""
        while self._manager.free < tokens:
            oldest = next((entry for entry in self._gpu if entry is not protected), None)
            if oldest is None:
                return False
            self._evict(oldest)
            self._enforce_limits(protected)
        return True

    def tidy(self) -> None:
        """Brings each tier within its limit while idle, so that no request waits for that."""
        self._enforce_limits()

    def save(self) -> None:
        """Writes the cache to disk at shutdown, newest first, since a supervisor may not wait for all."""
        if self._disk:
            entries = {entry for entry in (*self._ram, *self._gpu) if not entry.imported} - self._transient
            for entry in sorted(entries, key=lambda entry: -entry.last_used):
                try:
                    state = self._ram.get(entry) or to_host_state(self._manager, self._gpu[entry])
                    self._disk.write(entry, state)
                except Exception as error:  # after the GPU has failed, those in RAM can still be saved
                    _log.warning("A conversation was not saved: %s", error)
            self._disk.wait()

    def _matches(self, prompt: list[int], entries: list[CacheEntry], slot: int | None) -> list[_Match]:
        """The prompt's last token never matches: it must be recomputed, because logits are not cached."""
        tokens, matches = np.array(prompt[:-1] if entries else [], np.int32), []
        for entry in entries:
            shared = common_prefix_length(entry.tokens, tokens)
            read_cost = len(entry.tokens) // DISK_READ_SPEEDUP if entry in self._files else 0
            if self._may_use(entry, shared, slot):
                matches.append(_Match(entry, shared, entry.reusable(shared) - read_cost))
        return matches

    def _may_use(self, entry: CacheEntry, shared: int, slot: int | None) -> bool:
        """Imported state serves its slot's next request, and later ones that repeat or extend it.

        A prompt that shares only a prefix does not get it, or every conversation would soon be imported.
        """
        if not (imported := entry.imported):
            return True
        return imported.slot == slot and (
            entry is self._just_imported.get(slot) or shared >= min(imported.length, entry.stable_length)
        )

    def _resume(self, match: _Match, source: Sequence | HostState | None, capacity: int) -> Sequence | None:
        """A later turn takes the entry over, and another prompt gets a copy. None if its file is bad."""
        entry = match.entry
        if entry in self._gpu:
            source = self._gpu[entry] = self._gpu.pop(entry)
            if match.continues or entry in self._transient or not self.make_room(capacity, entry):
                return self._evict(entry, save=not match.continues, keep=match.shared)
        elif entry in self._ram:
            source = self._ram.pop(entry)
            if not match.continues:
                self._ram[entry] = source
        elif self._disk and entry in self._files:
            source = self._disk.read(entry)
        if source is None:
            return None
        self.make_room(capacity)
        self._offload_idle(capacity, entry)
        sequence = restore_sequence(self._manager, source, match.shared, capacity)
        self._imported[sequence] = entry.imported
        return sequence

    def _offload_idle(self, tokens: int, protected: CacheEntry | None = None) -> None:
        """Before `tokens` more are used, leaves the GPU to the experts, as far as RAM has room to spare."""
        manager = self._manager
        for entry in [entry for entry in self._gpu if entry is not protected]:
            crowded = manager.context - manager.free + tokens > manager.store.sizes.idle_limit
            if crowded and sum(map(self._nbytes, (*self._ram, entry))) <= self._ram_bytes:
                self._evict(entry)

    def _evict(self, entry: CacheEntry, save: bool = True, keep: int = 0) -> Sequence:
        """Removes the entry from the GPU tier, and returns its sequence, rewound to `keep` tokens."""
        storable = (self._disk and not entry.imported) or self._nbytes(entry) <= self._ram_bytes
        if save and storable and entry not in self._transient:
            self._ram[entry] = to_host_state(self._manager, self._gpu[entry])
        self._transient.discard(entry)
        sequence = self._gpu.pop(entry)
        self._manager.rewind(sequence, keep)
        return sequence

    def _enforce_limits(self, protected: CacheEntry | None = None) -> None:
        """GPU entries have most of their recurrent states in RAM, so the older ones count against it."""
        while True:
            older = [entry for entry in list(self._gpu)[: -self._slots] if entry is not protected]
            states = sum(len(entry.min_lengths) for entry in older)
            full = sum(map(self._nbytes, self._ram)) + states * self._state_bytes > self._ram_bytes
            if full and self._ram:
                oldest = next(iter(self._ram))
                if self._disk and not oldest.imported:
                    self._disk.write(oldest, self._ram[oldest])
                del self._ram[oldest]
            elif older and (full or len(self._gpu) > MAX_GPU_ENTRIES):
                self._evict(older[0])
            else:
                return

    def _nbytes(self, entry: CacheEntry) -> int:
        return len(entry.tokens) * self._token_bytes + len(entry.min_lengths) * self._state_bytes

    def _describe(self, sequence: Sequence, stable_length: int) -> CacheEntry:
        min_lengths = {at: state.min_length for at, state in sequence.recurrent_states.items() if at}
        tokens, imported = np.array(sequence.tokens, np.int32), self._imported.get(sequence)
        return CacheEntry(tokens, min_lengths, min(stable_length, len(tokens)), imported=imported)
