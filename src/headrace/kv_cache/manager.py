"""Allocates KV entries and recurrent states to sequences.

Sequences are held by weak reference, so one that is garbage collected frees its memory.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

from torch import Tensor

from headrace.errors import ContextError
from headrace.kv_cache.recurrent_state import RecurrentState, RecurrentStatePool
from headrace.layers.weights import State
from headrace.planner.memory import SHORT_PASS

MOVE_CHUNK = 512  # KV entries; bounds the temporary that a move allocates outside the arena

# The most tokens that a pass writes to a sliding-window cache in place. The first pass of a prefill that
# takes several has more, so it leaves the old window intact for a rollback.
MAX_IN_PLACE = SHORT_PASS // 2


class Sequence:
    """Tokens, a contiguous range of KV entries, and recurrent states at the end and at each checkpoint."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.kv_start = 0
        self.reserved = 0  # KV entries, including those that a running pass will fill
        self.capacity = 0  # it can grow to at least this length without any sequence being moved
        self.recurrent_states = {0: RecurrentState()}  # by sequence length
        self.checkpoints = {0}
        # The last step's uncommitted draft tokens, each with the state after it. Their KV entries are not
        # reserved, so they are valid only until the next allocation.
        self.pending_drafts: list[tuple[int, RecurrentState]] = []


_BySequence = Mapping[Sequence, int]


class KVCacheManager:
    """Shares `context` KV entries among sequences, and moves sequences to keep each contiguous."""

    def __init__(self, context: int, arrays: Mapping[State, Tensor]) -> None:
        self.context, self.states = context, list(arrays)
        self._kv = {state: array for state, array in arrays.items() if state.per == "token"}
        self.state_pool = RecurrentStatePool({s: array for s, array in arrays.items() if s.per == "sequence"})
        self._sequences: WeakSet[Sequence] = WeakSet()

    @property
    def free(self) -> int:
        return self.context - sum(sequence.reserved for sequence in self._sequences)

    def open(self) -> Sequence:
        sequence = Sequence()
        self._sequences.add(sequence)
        return sequence

    def kv_views(self, sequence: Sequence) -> dict[State, Tensor]:
        """Views [tokens, ...] of the sequence's KV entries, valid until the next `reserve`."""
        rows = slice(sequence.kv_start, sequence.kv_start + len(sequence.tokens))
        return {state: array[rows] for state, array in self._kv.items()}

    def output_states(
        self, sequence: Sequence, lengths: set[int], num_drafts: int = 0
    ) -> dict[int, RecurrentState]:
        """The states that a pass writes: at each length, and before each draft that cannot be rewound."""
        pool = self.state_pool
        if num_drafts > pool.slack:
            lengths = lengths | set(range(max(lengths) - num_drafts, max(lengths)))
        start, stop = len(sequence.tokens), max(lengths)
        source, fits_in_place = sequence.recurrent_states[start], min(MAX_IN_PLACE, pool.slack)
        if len(lengths) == 1 and stop - start <= fits_in_place and start not in sequence.checkpoints:
            source.min_length = pool.min_length(source, stop)
            return {stop: source}
        return {length: RecurrentState(pool.min_length(source, length)) for length in lengths}

    def commit(
        self,
        sequence: Sequence,
        tokens: list[int],
        states: Mapping[int, RecurrentState],
        checkpoints: set[int],
        num_drafts: int = 0,
    ) -> None:
        """Appends a finished pass's tokens. The last `num_drafts` stay pending until `accept`."""
        committed, stop = len(tokens) - num_drafts, len(sequence.tokens) + len(tokens)
        first, *later = (states.get(length, states[stop]) for length in range(stop - num_drafts, stop + 1))
        sequence.tokens += tokens[:committed]
        sequence.checkpoints |= checkpoints
        _trim(sequence, {**sequence.recurrent_states, **states, stop - num_drafts: first})
        sequence.pending_drafts = list(zip(tokens[committed:], later, strict=True))

    def accept(self, sequence: Sequence, token: int) -> bool:
        """Commits `token` if it is the next pending draft token. Otherwise discards all drafts."""
        drafts, sequence.pending_drafts = sequence.pending_drafts, []
        if not drafts or drafts[0][0] != token:
            return False
        self.commit(sequence, [token], {len(sequence.tokens) + 1: drafts[0][1]}, set())
        sequence.pending_drafts = drafts[1:]
        return True

    def keep_checkpoints(self, sequence: Sequence, checkpoints: set[int]) -> None:
        """Frees all other checkpoints. The sequence must have a state at each of these lengths."""
        sequence.checkpoints = checkpoints
        _trim(sequence, sequence.recurrent_states)

    def rewind(self, sequence: Sequence, length: int) -> int:
        """Truncates to `length` or, if no state can be rewound there, to the checkpoint before it."""
        states = sequence.recurrent_states
        reachable = {min(at, length): state for at, state in states.items() if state.min_length <= length}
        length = max(reachable)
        del sequence.tokens[length:]
        sequence.checkpoints = {position for position in sequence.checkpoints if position <= length}
        _trim(sequence, {length: reachable[length], **states})
        return length

    @contextmanager
    def rollback_on_error(self, sequence: Sequence) -> Iterator[None]:
        """If the body raises, undoes the passes that it committed."""
        length, states = len(sequence.tokens), sequence.recurrent_states
        try:
            yield
        except BaseException:
            sequence.recurrent_states = states
            self.rewind(sequence, length)
            raise

    def check_capacity(self, lengths: _BySequence) -> None:
        """Raises unless the sequences can all grow to these lengths beside the others."""
        others = sum(sequence.reserved for sequence in self._sequences if sequence not in lengths)
        if sum(lengths.values()) > self.context - others:
            raise ContextError(sum(lengths.values()), self.context - others)

    def reserve(self, lengths: _BySequence) -> None:
        """Allocates KV entries up to these lengths, moving sequences that are in the way."""
        if not all(sequence.reserved and length <= sequence.capacity for sequence, length in lengths.items()):
            self._rearrange(lengths)
        for sequence, length in lengths.items():
            sequence.reserved, sequence.pending_drafts = length, []

    def _rearrange(self, lengths: _BySequence) -> None:
        self.check_capacity(lengths)
        for sequence in self._sequences:
            sequence.pending_drafts = []
        sizes = {s: s.reserved for s in self._sequences if s.reserved} | dict(lengths)
        placed = sorted((s for s in sizes if s.reserved), key=lambda sequence: sequence.kv_start)
        new = [sequence for sequence in lengths if not sequence.reserved]
        starts = {sequence: sequence.kv_start for sequence in placed}
        for sequence in new:  # in the middle of the widest gap, so that the one before it can grow as much
            start, stop = max(self._gaps(starts, sizes), key=lambda gap: gap[1] - gap[0])
            starts[sequence] = start + max(0, stop - start - sizes[sequence]) // 2 if start else 0
        if any(stop < start for start, stop in self._gaps(starts, sizes)):
            starts = self._spread([*placed, *new], sizes)
        self._move({s: starts[s] for s in placed if starts[s] != s.kv_start})
        stop = self.context
        for sequence in sorted(filter(sizes.get, starts), key=starts.__getitem__, reverse=True):
            sequence.kv_start, sequence.capacity = starts[sequence], stop - starts[sequence]
            stop = sequence.kv_start

    def _gaps(self, starts: _BySequence, sizes: _BySequence) -> list[tuple[int, int]]:
        """The start and stop of each free range. Where sequences overlap, stop < start."""
        ordered = sorted(starts, key=starts.__getitem__)
        ends = [0, *(starts[sequence] + sizes[sequence] for sequence in ordered)]
        return list(zip(ends, [*(starts[sequence] for sequence in ordered), self.context], strict=True))

    def _spread(self, ordered: list[Sequence], sizes: _BySequence) -> dict[Sequence, int]:
        """Starts that give each sequence an equal share of the free entries to grow into."""
        share = (self.context - sum(sizes.values())) // len(ordered)
        starts, kv_index = {}, 0
        for sequence in ordered:
            starts[sequence] = kv_index
            kv_index += sizes[sequence] + share
        return starts

    def _move(self, starts: _BySequence) -> None:
        """Copies KV entries. `starts` is in address order and preserves it, so no move overwrites another."""
        if any(sequence.reserved > len(sequence.tokens) for sequence in starts):
            raise RuntimeError("a sequence cannot be moved during its forward pass")
        down = [sequence for sequence, start in starts.items() if start < sequence.kv_start]
        up = [sequence for sequence, start in starts.items() if start > sequence.kv_start]
        for sequence in [*down, *reversed(up)]:
            offsets = range(0, sequence.reserved, MOVE_CHUNK)
            for at in offsets if sequence in down else reversed(offsets):
                count = min(MOVE_CHUNK, sequence.reserved - at)
                for array in self._kv.values():
                    array[starts[sequence] + at :][:count] = array[sequence.kv_start + at :][:count].clone()
            sequence.kv_start = starts[sequence]


def _trim(sequence: Sequence, states: Mapping[int, RecurrentState]) -> None:
    """Frees the KV entries past the last token, and all states but the latest and the checkpoints."""
    sequence.reserved, sequence.pending_drafts = len(sequence.tokens), []
    sequence.recurrent_states = {at: states[at] for at in {*sequence.checkpoints, sequence.reserved}}
