"""Conversations between their turns: on the card while there is room, then in RAM, then on disk."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from headrace.errors import ContextError
from headrace.kv_cache.disk_cache import DiskCache
from headrace.kv_cache.entry import CacheEntry, Imported, TierUsage, common_prefix_length
from headrace.kv_cache.host_state import SLOT_FILE_STATES, HostState, restore_sequence, to_host_state
from headrace.kv_cache.manager import KVCacheManager, Sequence

_log = logging.getLogger(__name__)

MOST_ON_CARD = 8  # each costs every pass a few microseconds
DISK_TOLL = 16  # a file is read whole, which pays if that spares reading this part of its tokens


@dataclass(frozen=True)
class _Match:
    outline: CacheEntry
    shared: int
    worth: int

    @property
    def continues(self) -> bool:
        return self.shared >= self.outline.settled


class PrefixCache:
    """Each tier is in order of use. Only `keep` may be called while a pass is under way."""

    def __init__(self, pool: KVCacheManager, slots: int, ram_bytes: float, archive: DiskCache | None) -> None:
        self._pool, self._slots, self._ram_bytes, self._archive = pool, slots, ram_bytes, archive
        self._card: dict[CacheEntry, Sequence] = {}
        self._ram: dict[CacheEntry, HostState] = {}
        self._disk = archive.files if archive else {}
        self._fleeting: set[CacheEntry] = set()  # on the card until the next request, and never saved
        self._imported: WeakKeyDictionary[Sequence, Imported | None] = WeakKeyDictionary()
        self._just_imported: dict[int | None, CacheEntry] = {}  # by slot, until its next request
        self._cell_bytes, self._carry_bytes = (
            sum(state.nbytes for state in pool.states if state.per == per) for per in ("token", "sequence")
        )

    def usage(self) -> list[TierUsage]:
        """On the card, in RAM and on disk. Any thread may ask."""
        return [
            TierUsage(len(tier), sum(len(outline.tokens) for outline in tier), sum(map(self._nbytes, tier)))
            for tier in (list(self._card), list(self._ram), list(self._disk))
        ]

    def insert(self, sequence: Sequence, settled: int, lasting: bool = True) -> CacheEntry:
        outline = self._outline(sequence, settled)
        if sequence.tokens:
            self._card[outline] = sequence
            if not lasting:
                self._fleeting.add(outline)
        return outline

    def cached_length(self, prompt: list[int], slot: int | None = None) -> int:
        """About how much of it `take` would find. Any thread may ask."""
        outlines = [*list(self._card), *list(self._ram), *list(self._disk)]
        return max([0, *(match.worth for match in self._matches(prompt, outlines, slot))])

    def best_slot(self, prompt: list[int], slots: list[int]) -> int:
        """The first, unless another has imported state that spares more of the prompt."""
        if len(slots) == 1 or not any(outline.imported for outline in (*self._card, *self._ram)):
            return slots[0]
        return max(slots, key=lambda slot: self.cached_length(prompt, slot))

    def adopt(self, frozen: HostState, imported: Imported | None) -> CacheEntry:
        """Keeps a conversation that was read elsewhere. It is `imported` unless its origin is proved."""
        if not self.make_room(len(frozen.tokens)):
            raise ContextError(len(frozen.tokens), self._pool.free)
        sequence = restore_sequence(self._pool, frozen)
        self._imported[sequence] = imported
        outline = self.insert(sequence, len(frozen.tokens))
        if imported:
            self._just_imported[imported.slot] = outline
        return outline

    def copy(self, outline: CacheEntry | None) -> HostState | None:
        """For a slot file. None if the conversation is gone."""
        if outline in self._card:
            return to_host_state(self._pool, self._card[outline], SLOT_FILE_STATES)
        if outline in self._ram:
            return self._ram[outline]
        return self._archive.read(outline) if self._archive and outline else None

    def drop(self, outline: CacheEntry | None) -> int:
        """From the card or RAM. Returns how many tokens it had."""
        if outline in self._card:
            self._pool.rewind(self._leave_card(outline, save=False), 0)
        elif not (outline and self._ram.pop(outline, None)):
            return 0
        return len(outline.tokens)

    def match_prefix(
        self, prompt: list[int], reuse: bool, running: Collection[Sequence], slot: int | None = None
    ) -> tuple[Sequence, int]:
        """A sequence with as much of the prompt as is known, and where that left another conversation.

        `slot` is the request's, or None for a hand-over.
        """
        if self._archive:
            self._archive.index()
        busy = {self._outline(sequence, len(prompt)): sequence for sequence in running if reuse}
        outlines = [*reversed(self._card), *busy, *reversed(self._ram), *self._disk]  # of equals, the first
        matches = self._matches(prompt, outlines if reuse else [], slot)
        matches.sort(
            key=lambda match: (match.worth, not match.outline.imported, match.continues), reverse=True
        )
        self._just_imported.pop(slot, None)
        useful = [match for match in matches if match.worth > 0]
        for outline in self._fleeting - {match.outline for match in useful[:1]}:
            self._evict(outline)
        resumed = (self._resume(match, busy.get(match.outline), len(prompt)) for match in useful)
        sequence = next(filter(None, resumed), None) or self._pool.open()
        self._trim()

        nearest = max(matches, key=lambda match: (match.shared, match.continues), default=None)
        if nearest and len(sequence.tokens) < min(len(nearest.outline.tokens), len(prompt) - 1):
            _log.info(
                "Cache miss at token %d of %d, after which the nearest conversation differs; reading from %d",
                *(nearest.shared, len(prompt), len(sequence.tokens)),
            )
        return sequence, nearest.shared if nearest and not nearest.continues else 0

    def make_room(self, cells: int, sparing: CacheEntry | None = None) -> bool:
        """Moves conversations off the card until so many cells are free, if that is enough."""
        while self._pool.free < cells:
            oldest = next((outline for outline in self._card if outline is not sparing), None)
            if oldest is None:
                return False
            self._evict(oldest)
            self._trim(sparing)
        return True

    def tidy(self) -> bool:
        """Does one small thing that a later request would wait for. False if none is left."""
        self._trim()
        for sequence in self._card.values():
            for position, carry in sequence.recurrent_states.items():
                if position < len(sequence.tokens) and carry.state_index is not None:
                    self._pool.state_pool.offload(carry)
                    return True
        return False

    def save(self) -> None:
        """The latest first, since a supervisor may not wait for all."""
        if self._archive:
            lasting = {outline for outline in (*self._ram, *self._card) if not outline.imported}
            for outline in sorted(lasting - self._fleeting, key=lambda outline: -outline.used):
                try:
                    self._archive.write(outline, self._ram.get(outline) or self._frozen(outline))
                except Exception as error:  # after the GPU has failed, those in RAM can still be saved
                    _log.warning("A conversation was not saved: %s", error)
            self._archive.wait()

    def _matches(self, prompt: list[int], outlines: list[CacheEntry], slot: int | None) -> list[_Match]:
        """The last token is read again even if it is held, because its logits were not kept."""
        tokens, matches = np.array(prompt[:-1] if outlines else [], np.int32), []
        for outline in outlines:
            shared = common_prefix_length(outline.tokens, tokens)
            toll = len(outline.tokens) // DISK_TOLL if outline in self._disk else 0
            if self._may_use(outline, shared, slot):
                matches.append(_Match(outline, shared, outline.reusable(shared) - toll))
        return matches

    def _may_use(self, outline: CacheEntry, shared: int, slot: int | None) -> bool:
        """Imported state serves its slot's next request, and later ones that repeat it or go on from it.

        A prompt that only begins alike does not get it, or every conversation would soon count as imported.
        """
        if not (imported := outline.imported):
            return True
        return imported.slot == slot and (
            outline is self._just_imported.get(slot) or shared >= min(imported.length, outline.settled)
        )

    def _resume(self, match: _Match, source: Sequence | HostState | None, room: int) -> Sequence | None:
        """A prompt that only begins alike gets a copy, and the conversation stays. None: a file was bad."""
        outline = match.outline
        if outline in self._card:
            source = self._card[outline] = self._card.pop(outline)
            if match.continues or outline in self._fleeting or not self.make_room(room, outline):
                return self._take_over(match)
        elif outline in self._ram:
            source = self._ram.pop(outline)
            if not match.continues:
                self._ram[outline] = source
        elif self._archive and outline in self._disk:
            source = self._archive.read(outline)
        if source is None:
            return None
        self.make_room(room)
        sequence = restore_sequence(self._pool, source, match.shared, room)
        self._imported[sequence] = outline.imported
        return sequence

    def _take_over(self, match: _Match) -> Sequence:
        sequence = self._leave_card(match.outline, save=not match.continues)
        self._pool.rewind(sequence, match.shared)
        return sequence

    def _evict(self, outline: CacheEntry) -> None:
        self._pool.rewind(self._leave_card(outline, save=True), 0)

    def _leave_card(self, outline: CacheEntry, save: bool) -> Sequence:
        has_a_place = (self._archive and not outline.imported) or self._nbytes(outline) <= self._ram_bytes
        if save and has_a_place and outline not in self._fleeting:
            self._ram[outline] = self._frozen(outline)
        self._fleeting.discard(outline)
        return self._card.pop(outline)

    def _trim(self, sparing: CacheEntry | None = None) -> None:
        """The carries of conversations on the card are mostly in RAM too, so the older ones count."""
        while True:
            older = [outline for outline in list(self._card)[: -self._slots] if outline is not sparing]
            recurrent_states = sum(len(outline.reaches) for outline in older)
            full = sum(map(self._nbytes, self._ram)) + recurrent_states * self._carry_bytes > self._ram_bytes
            if full and self._ram:
                oldest = next(iter(self._ram))
                if self._archive and not oldest.imported:
                    self._archive.write(oldest, self._ram[oldest])
                del self._ram[oldest]
            elif older and (full or len(self._card) > MOST_ON_CARD):
                self._evict(older[0])
            else:
                return

    def _frozen(self, outline: CacheEntry) -> HostState:
        return to_host_state(self._pool, self._card[outline])

    def _nbytes(self, outline: CacheEntry) -> int:
        return len(outline.tokens) * self._cell_bytes + len(outline.reaches) * self._carry_bytes

    def _outline(self, sequence: Sequence, settled: int) -> CacheEntry:
        reaches = {
            position: carry.min_length for position, carry in sequence.recurrent_states.items() if position
        }
        tokens, imported = np.array(sequence.tokens, np.int32), self._imported.get(sequence)
        return CacheEntry(tokens, reaches, min(settled, len(tokens)), imported=imported)
