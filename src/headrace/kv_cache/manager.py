"""Allocates KV entries and recurrent states to sequences.

Sequences are held by weak reference, so one that is garbage collected frees its memory.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

from headrace.errors import ContextError
from headrace.kv_cache.recurrent_state import RecurrentState, RecurrentStatePool
from headrace.kv_cache.storage import Move, elastic_rows
from headrace.kv_cache.store import StateStore
from headrace.planner.memory import SHORT_PASS
from headrace.vision.tokens import position_delta

ROOM_TO_GROW = 512  # KV entries for each sequence, when the arrays are resized

# The most tokens that a pass writes to a sliding-window cache in place. The first pass of a prefill that
# takes several has more, so it leaves the old window intact for a rollback.
MAX_IN_PLACE = SHORT_PASS // 2


class Sequence:
    """Tokens, a contiguous range of KV entries, and recurrent states at the end and at each checkpoint."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.position_delta = 0  # of the next token's RoPE position from its index, after images
        self.kv_start = 0
        self.reserved = 0  # KV entries, including those that a running pass will fill
        self.capacity = 0  # it can grow to at least this length without any sequence being moved
        self.recurrent_states = {0: RecurrentState()}  # by sequence length
        self.checkpoints = {0}
        # The last step's uncommitted draft tokens, each with the state after it. Their KV entries are not
        # reserved, so they are valid only until the next allocation.
        self.pending_drafts: list[tuple[int, RecurrentState]] = []

    @property
    def kv_rows(self) -> slice:
        """Where its tokens' KV entries are, until the next `reserve`."""
        return slice(self.kv_start, self.kv_start + len(self.tokens))


_BySequence = Mapping[Sequence, int]


class KVCacheManager:
    """Shares `context` KV entries among sequences, and moves sequences to keep each contiguous."""

    def __init__(self, store: StateStore) -> None:
        self.store, self.context, self.states = store, store.sizes.context, list(store.states)
        self.state_pool, self._losses = RecurrentStatePool(store), 0
        self._rows = elastic_rows(0, 0, self.context) if store.sizes.elastic else self.context
        store.rearrange(self._rows, [])
        self._sequences: WeakSet[Sequence] = WeakSet()
        self._freed = False  # entries, since the size of the arrays was last reviewed

    @property
    def free(self) -> int:
        return self.context - sum(sequence.reserved for sequence in self._sequences)

    def open(self) -> Sequence:
        sequence = Sequence()
        self._sequences.add(sequence)
        return sequence

    def recover(self) -> Exception | None:
        """If the store has lost its contents, empties every sequence and returns why. Between passes."""
        if not (lost := self.store.recover()):
            return None
        self._losses += 1
        for sequence in self._sequences:
            sequence.recurrent_states = {0: RecurrentState()}
            self.rewind(sequence, 0)
        self.store.rearrange(self._rows, [])
        return lost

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
        sequence.position_delta += position_delta(tokens[:committed])
        sequence.checkpoints |= checkpoints
        _trim(sequence, {**sequence.recurrent_states, **states, stop - num_drafts: first})
        sequence.pending_drafts = list(zip(tokens[committed:], later, strict=True))
        for position in sequence.checkpoints:
            if (checkpoint := sequence.recurrent_states[position]) is not first:
                self.state_pool.back_up(checkpoint)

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
        if sequence.position_delta:
            sequence.position_delta -= position_delta(sequence.tokens[length:])
        del sequence.tokens[length:]
        self._freed = True
        sequence.checkpoints = {position for position in sequence.checkpoints if position <= length}
        _trim(sequence, {length: reachable[length], **states})
        return length

    @contextmanager
    def rollback_on_error(self, sequence: Sequence) -> Iterator[None]:
        """If the body raises, undoes the passes that it committed."""
        length, states, losses = len(sequence.tokens), sequence.recurrent_states, self._losses
        try:
            yield
        except BaseException:
            if losses != self._losses:
                length, states = 0, {0: RecurrentState()}
            sequence.recurrent_states = states
            self.rewind(sequence, length)
            raise

    def check_capacity(self, lengths: _BySequence) -> None:
        """Raises unless the sequences can all grow to these lengths beside the others."""
        others = sum(sequence.reserved for sequence in self._sequences if sequence not in lengths)
        if sum(lengths.values()) > self.context - others:
            raise ContextError(sum(lengths.values()), self.context - others)

    def reserve(self, lengths: _BySequence) -> None:
        """Allocates KV entries up to these lengths. Sequences may move, and the arrays grow or shrink."""
        fit = all(sequence.reserved and length <= sequence.capacity for sequence, length in lengths.items())
        if not fit or (self._freed and self._rows_for(self._sizes(lengths)) != self._rows):
            self._rearrange(lengths)
        for sequence, length in lengths.items():
            sequence.reserved, sequence.pending_drafts = length, []

    def _sizes(self, lengths: _BySequence) -> dict[Sequence, int]:
        return {own: own.reserved for own in self._sequences if own.reserved} | dict(lengths)

    def _rows_for(self, sizes: _BySequence) -> int:
        if any(sequence.reserved > len(sequence.tokens) for sequence in sizes):  # a pass is under way
            return self._rows
        self._freed, needed = False, sum(sizes.values()) + ROOM_TO_GROW * len(sizes)
        return elastic_rows(needed, self._rows, self.context) if self.store.sizes.elastic else self._rows

    def _rearrange(self, lengths: _BySequence) -> None:
        self.check_capacity(lengths)
        for sequence in self._sequences:
            sequence.pending_drafts = []
        rows = self._rows_for(sizes := self._sizes(lengths))
        placed = sorted((s for s in sizes if s.reserved), key=lambda sequence: sequence.kv_start)
        new = [sequence for sequence in lengths if not sequence.reserved]
        starts = {sequence: sequence.kv_start for sequence in placed}
        for sequence in new:  # in the middle of the widest gap, so that the one before it can grow as much
            start, stop = max(_gaps(starts, sizes, rows), key=lambda gap: gap[1] - gap[0])
            starts[sequence] = start + max(0, stop - start - sizes[sequence]) // 2 if start else 0
        if rows != self._rows or any(stop < start for start, stop in _gaps(starts, sizes, rows)):
            starts = _spread([*placed, *new], sizes, rows)
            if any(own.reserved > len(own.tokens) and starts[own] != own.kv_start for own in placed):
                raise RuntimeError("a sequence cannot be moved during its forward pass")
            self.store.rearrange(rows, [Move(own.kv_start, starts[own], own.reserved) for own in placed])
            self._rows = rows
        stop = rows
        for sequence in sorted(filter(sizes.get, starts), key=starts.__getitem__, reverse=True):
            sequence.kv_start, sequence.capacity = starts[sequence], stop - starts[sequence]
            stop = sequence.kv_start


def _gaps(starts: _BySequence, sizes: _BySequence, rows: int) -> list[tuple[int, int]]:
    """The start and stop of each free range. Where sequences overlap, stop < start."""
    ordered = sorted(starts, key=starts.__getitem__)
    ends = [0, *(starts[sequence] + sizes[sequence] for sequence in ordered)]
    return list(zip(ends, [*(starts[sequence] for sequence in ordered), rows], strict=True))


def _spread(ordered: list[Sequence], sizes: _BySequence, rows: int) -> dict[Sequence, int]:
    """Starts that give each sequence an equal share of the free entries to grow into."""
    share = (rows - sum(sizes.values())) // max(1, len(ordered))
    starts, kv_index = {}, 0
    for sequence in ordered:
        starts[sequence] = kv_index
        kv_index += sizes[sequence] + share
    return starts


def _trim(sequence: Sequence, states: Mapping[int, RecurrentState]) -> None:
    """Frees the KV entries past the last token, and all states but the latest and the checkpoints."""
    sequence.reserved, sequence.pending_drafts = len(sequence.tokens), []
    sequence.recurrent_states = {at: states[at] for at in {*sequence.checkpoints, sequence.reserved}}
