"""Which cells and carries belong to which sequence.

Ownership follows Python's: what nothing refers to any more is free.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

from torch import Tensor

from headrace.errors import ContextError
from headrace.kv_cache.recurrent_state import RecurrentState, RecurrentStatePool
from headrace.layers.weights import State
from headrace.planner.memory import SHORT_PASS

CELLS_AT_ONCE = 512  # bounds the temporary that a move needs outside the arena

# The most tokens that go into a ring in place. The first pass of a prompt that takes several has more, so
# it leaves the old ring for a cancel to return to.
IN_PLACE = SHORT_PASS // 2


class Sequence:
    """Tokens, and their state: a contiguous range of cells, and the carries kept along the way."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.kv_start = 0
        self.reserved = 0  # cells, with those that a pass under way will fill
        self.capacity = 0  # it can have at least this many without anything being moved
        self.recurrent_states = {
            0: RecurrentState()
        }  # by the count of tokens taken in: the latest, and the snapshots
        self.checkpoints = {0}
        # Guesses that the last step read but did not commit, each with the carry after it. Their cells are
        # not reserved, so they last only until the pool next changes.
        self.pending_drafts: list[tuple[int, RecurrentState]] = []

    @property
    def in_pass(self) -> bool:
        return self.reserved > len(self.tokens)


class KVCacheManager:
    def __init__(self, context: int, arrays: Mapping[State, Tensor]) -> None:
        self.context = context
        self.states = list(arrays)
        self._kv = {state: array for state, array in arrays.items() if state.per == "token"}
        self.state_pool = RecurrentStatePool(
            {state: array for state, array in arrays.items() if state.per == "sequence"}
        )
        self._sequences: WeakSet[Sequence] = WeakSet()

    @property
    def free(self) -> int:
        return self.context - sum(sequence.reserved for sequence in self._sequences)

    def open(self) -> Sequence:
        sequence = Sequence()
        self._sequences.add(sequence)
        return sequence

    def kv_views(self, sequence: Sequence) -> dict[State, Tensor]:
        """Views [tokens, ...], which hold until the next `reserve`."""
        own = slice(sequence.kv_start, sequence.kv_start + len(sequence.tokens))
        return {state: array[own] for state, array in self._kv.items()}

    def output_states(
        self, sequence: Sequence, lengths: set[int], num_drafts: int = 0
    ) -> dict[int, RecurrentState]:
        """What a pass writes to, as the sequence reaches each of these lengths, and before each guess."""
        if num_drafts > self.state_pool.slack:
            lengths = lengths | set(range(max(lengths) - num_drafts, max(lengths)))
        start, source = len(sequence.tokens), sequence.recurrent_states[len(sequence.tokens)]
        (stop, *others), spare = sorted(lengths), min(IN_PLACE, self.state_pool.slack)
        if not others and stop - start <= spare and start not in sequence.checkpoints:
            source.min_length = self.state_pool.min_length(source, stop)
            return {stop: source}
        return {length: RecurrentState(self.state_pool.min_length(source, length)) for length in lengths}

    def commit(
        self,
        sequence: Sequence,
        tokens: list[int],
        recurrent_states: Mapping[int, RecurrentState],
        checkpoints: set[int],
        num_drafts: int = 0,
    ) -> None:
        """The last tokens may be `num_drafts`, which wait to be accepted."""
        sure, stop = len(tokens) - num_drafts, len(sequence.tokens) + len(tokens)
        first, *later = (
            recurrent_states.get(length, recurrent_states[stop])
            for length in range(stop - num_drafts, stop + 1)
        )
        sequence.tokens += tokens[:sure]
        sequence.checkpoints |= checkpoints
        self._keep(sequence, {**sequence.recurrent_states, **recurrent_states, stop - num_drafts: first})
        sequence.pending_drafts = list(zip(tokens[sure:], later, strict=True))

    def accept(self, sequence: Sequence, token: int) -> bool:
        """Commit the token if it is the next guess. If not, all the guesses are gone."""
        pending_drafts, sequence.pending_drafts = sequence.pending_drafts, []
        if not pending_drafts or pending_drafts[0][0] != token:
            return False
        self.commit(sequence, [token], {len(sequence.tokens) + 1: pending_drafts[0][1]}, set())
        sequence.pending_drafts = pending_drafts[1:]
        return True

    def keep_checkpoints(self, sequence: Sequence, checkpoints: set[int]) -> None:
        """Keep snapshots at these lengths alone. Each must have its carry already."""
        sequence.checkpoints = checkpoints
        self._keep(sequence, sequence.recurrent_states)

    def rewind(self, sequence: Sequence, length: int) -> int:
        """Go back to `length` tokens or, if no carry reaches there, to the last snapshot before."""
        recurrent_states = sequence.recurrent_states.items()
        reachable = {
            min(position, length): carry for position, carry in recurrent_states if carry.min_length <= length
        }
        length = max(reachable)
        del sequence.tokens[length:]
        sequence.checkpoints = {position for position in sequence.checkpoints if position <= length}
        self._keep(sequence, {length: reachable[length], **sequence.recurrent_states})
        return length

    @contextmanager
    def rollback_on_error(self, sequence: Sequence) -> Iterator[None]:
        """If the body fails, undo the passes that it did commit."""
        length, recurrent_states = len(sequence.tokens), sequence.recurrent_states
        try:
            yield
        except BaseException:
            sequence.recurrent_states = recurrent_states
            self.rewind(sequence, length)
            raise

    def check_capacity(self, lengths: Mapping[Sequence, int]) -> None:
        """Raise unless the sequences can all grow to these lengths, beside the others."""
        others = sum(sequence.reserved for sequence in self._sequences if sequence not in lengths)
        if sum(lengths.values()) > self.context - others:
            raise ContextError(sum(lengths.values()), self.context - others)

    def reserve(self, lengths: Mapping[Sequence, int]) -> None:
        """Make room for the sequences to grow, moving others if they are in the way."""
        if not all(sequence.reserved and length <= sequence.capacity for sequence, length in lengths.items()):
            self._arrange(lengths)
        for sequence, length in lengths.items():
            sequence.reserved, sequence.pending_drafts = length, []

    def _arrange(self, lengths: Mapping[Sequence, int]) -> None:
        self.check_capacity(lengths)
        for sequence in self._sequences:
            sequence.pending_drafts = []
        sizes = {sequence: sequence.reserved for sequence in self._sequences if sequence.reserved} | dict(
            lengths
        )
        placed = sorted((s for s in sizes if s.reserved), key=lambda sequence: sequence.kv_start)
        newcomers = [sequence for sequence in lengths if not sequence.reserved]
        starts = {sequence: sequence.kv_start for sequence in placed}
        for sequence in newcomers:
            starts[sequence] = self._widest_gap(starts, sizes, sizes[sequence])
        if self._overlap(starts, sizes):
            starts = self._spread([*placed, *newcomers], sizes)
        self._move(
            {sequence: starts[sequence] for sequence in placed if starts[sequence] != sequence.kv_start}
        )
        stop = self.context
        for sequence in sorted(filter(sizes.get, starts), key=starts.__getitem__, reverse=True):
            sequence.kv_start, sequence.capacity = starts[sequence], stop - starts[sequence]
            stop = sequence.kv_start

    def _keep(self, sequence: Sequence, recurrent_states: Mapping[int, RecurrentState]) -> None:
        sequence.reserved, sequence.pending_drafts = len(sequence.tokens), []
        sequence.recurrent_states = {
            position: recurrent_states[position] for position in {*sequence.checkpoints, sequence.reserved}
        }

    def _gaps(self, starts: Mapping[Sequence, int], sizes: Mapping[Sequence, int]) -> list[tuple[int, int]]:
        """The start and stop of each stretch of free cells. An overlap stops before it starts."""
        ordered = sorted(starts, key=starts.__getitem__)
        ends = [0, *(starts[sequence] + sizes[sequence] for sequence in ordered)]
        return list(zip(ends, [*(starts[sequence] for sequence in ordered), self.context], strict=True))

    def _overlap(self, starts: Mapping[Sequence, int], sizes: Mapping[Sequence, int]) -> bool:
        return any(stop < start for start, stop in self._gaps(starts, sizes))

    def _widest_gap(self, starts: Mapping[Sequence, int], sizes: Mapping[Sequence, int], size: int) -> int:
        """A start in the widest gap that leaves the sequence before it as much room to grow."""
        start, stop = max(self._gaps(starts, sizes), key=lambda gap: gap[1] - gap[0])
        return start + max(0, stop - start - size) // 2 if start else 0

    def _spread(self, ordered: list[Sequence], sizes: Mapping[Sequence, int]) -> dict[Sequence, int]:
        """Starts that give each sequence an equal share of the free cells to grow into."""
        share = (self.context - sum(sizes.values())) // len(ordered)
        starts, cell = {}, 0
        for sequence in ordered:
            starts[sequence] = cell
            cell += sizes[sequence] + share
        return starts

    def _move(self, starts: Mapping[Sequence, int]) -> None:
        """`starts` is in order of address and keeps that order, so no move overwrites another's cells."""
        if any(sequence.in_pass for sequence in starts):
            raise RuntimeError("there is no room until the pass under way has ended")
        down = [sequence for sequence, start in starts.items() if start < sequence.kv_start]
        up = [sequence for sequence, start in starts.items() if start > sequence.kv_start]
        for sequence in [*down, *reversed(up)]:
            steps = range(0, sequence.reserved, CELLS_AT_ONCE)
            for at in steps if sequence in down else reversed(steps):
                count = min(CELLS_AT_ONCE, sequence.reserved - at)
                for cells in self._kv.values():
                    cells[starts[sequence] + at :][:count] = cells[sequence.kv_start + at :][:count].clone()
            sequence.kv_start = starts[sequence]
