"""Which cells and carries belong to which sequence.

Ownership follows Python's: what nothing refers to any more is free.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from weakref import WeakSet

from torch import Tensor

from headrace.errors import ContextError
from headrace.kv_cache.recurrent_state import Carry, CarrySlots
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
        self.first_cell = 0
        self.reserved = 0  # cells, with those that a pass under way will fill
        self.room = 0  # it can have at least this many without anything being moved
        self.carries = {0: Carry()}  # by the count of tokens taken in: the latest, and the snapshots
        self.snapshots = {0}
        # Guesses that the last step read but did not commit, each with the carry after it. Their cells are
        # not reserved, so they last only until the pool next changes.
        self.ahead: list[tuple[int, Carry]] = []

    @property
    def in_pass(self) -> bool:
        return self.reserved > len(self.tokens)


class StatePool:
    def __init__(self, context: int, arrays: Mapping[State, Tensor]) -> None:
        self.context = context
        self.states = list(arrays)
        self._cells = {state: array for state, array in arrays.items() if state.per == "token"}
        self.slots = CarrySlots({state: array for state, array in arrays.items() if state.per == "sequence"})
        self._sequences: WeakSet[Sequence] = WeakSet()

    @property
    def free(self) -> int:
        return self.context - sum(sequence.reserved for sequence in self._sequences)

    def open(self) -> Sequence:
        sequence = Sequence()
        self._sequences.add(sequence)
        return sequence

    def cells(self, sequence: Sequence) -> dict[State, Tensor]:
        """Views [tokens, ...], which hold until the next `reserve`."""
        own = slice(sequence.first_cell, sequence.first_cell + len(sequence.tokens))
        return {state: array[own] for state, array in self._cells.items()}

    def carries_for(self, sequence: Sequence, lengths: set[int], guesses: int = 0) -> dict[int, Carry]:
        """What a pass writes to, as the sequence reaches each of these lengths, and before each guess."""
        if guesses > self.slots.slack:
            lengths = lengths | set(range(max(lengths) - guesses, max(lengths)))
        start, source = len(sequence.tokens), sequence.carries[len(sequence.tokens)]
        (stop, *others), spare = sorted(lengths), min(IN_PLACE, self.slots.slack)
        if not others and stop - start <= spare and start not in sequence.snapshots:
            source.earliest = self.slots.earliest(source, stop)
            return {stop: source}
        return {length: Carry(self.slots.earliest(source, length)) for length in lengths}

    def commit(
        self,
        sequence: Sequence,
        tokens: list[int],
        carries: Mapping[int, Carry],
        snapshots: set[int],
        guesses: int = 0,
    ) -> None:
        """The last tokens may be `guesses`, which wait to be accepted."""
        sure, stop = len(tokens) - guesses, len(sequence.tokens) + len(tokens)
        first, *later = (carries.get(length, carries[stop]) for length in range(stop - guesses, stop + 1))
        sequence.tokens += tokens[:sure]
        sequence.snapshots |= snapshots
        self._keep(sequence, {**sequence.carries, **carries, stop - guesses: first})
        sequence.ahead = list(zip(tokens[sure:], later, strict=True))

    def accept(self, sequence: Sequence, token: int) -> bool:
        """Commit the token if it is the next guess. If not, all the guesses are gone."""
        ahead, sequence.ahead = sequence.ahead, []
        if not ahead or ahead[0][0] != token:
            return False
        self.commit(sequence, [token], {len(sequence.tokens) + 1: ahead[0][1]}, set())
        sequence.ahead = ahead[1:]
        return True

    def thin(self, sequence: Sequence, snapshots: set[int]) -> None:
        """Keep snapshots at these lengths alone. Each must have its carry already."""
        sequence.snapshots = snapshots
        self._keep(sequence, sequence.carries)

    def rewind(self, sequence: Sequence, length: int) -> int:
        """Go back to `length` tokens or, if no carry reaches there, to the last snapshot before."""
        carries = sequence.carries.items()
        reachable = {min(position, length): carry for position, carry in carries if carry.earliest <= length}
        length = max(reachable)
        del sequence.tokens[length:]
        sequence.snapshots = {position for position in sequence.snapshots if position <= length}
        self._keep(sequence, {length: reachable[length], **sequence.carries})
        return length

    @contextmanager
    def all_or_nothing(self, sequence: Sequence) -> Iterator[None]:
        """If the body fails, undo the passes that it did commit."""
        length, carries = len(sequence.tokens), sequence.carries
        try:
            yield
        except BaseException:
            sequence.carries = carries
            self.rewind(sequence, length)
            raise

    def check_room(self, lengths: Mapping[Sequence, int]) -> None:
        """Raise unless the sequences can all grow to these lengths, beside the others."""
        others = sum(sequence.reserved for sequence in self._sequences if sequence not in lengths)
        if sum(lengths.values()) > self.context - others:
            raise ContextError(sum(lengths.values()), self.context - others)

    def reserve(self, lengths: Mapping[Sequence, int]) -> None:
        """Make room for the sequences to grow, moving others if they are in the way."""
        if not all(sequence.reserved and length <= sequence.room for sequence, length in lengths.items()):
            self._arrange(lengths)
        for sequence, length in lengths.items():
            sequence.reserved, sequence.ahead = length, []

    def _arrange(self, lengths: Mapping[Sequence, int]) -> None:
        self.check_room(lengths)
        for sequence in self._sequences:
            sequence.ahead = []
        sizes = {sequence: sequence.reserved for sequence in self._sequences if sequence.reserved} | dict(
            lengths
        )
        placed = sorted((s for s in sizes if s.reserved), key=lambda sequence: sequence.first_cell)
        newcomers = [sequence for sequence in lengths if not sequence.reserved]
        starts = {sequence: sequence.first_cell for sequence in placed}
        for sequence in newcomers:
            starts[sequence] = self._widest_gap(starts, sizes, sizes[sequence])
        if self._overlap(starts, sizes):
            starts = self._spread([*placed, *newcomers], sizes)
        self._move(
            {sequence: starts[sequence] for sequence in placed if starts[sequence] != sequence.first_cell}
        )
        stop = self.context
        for sequence in sorted(filter(sizes.get, starts), key=starts.__getitem__, reverse=True):
            sequence.first_cell, sequence.room = starts[sequence], stop - starts[sequence]
            stop = sequence.first_cell

    def _keep(self, sequence: Sequence, carries: Mapping[int, Carry]) -> None:
        sequence.reserved, sequence.ahead = len(sequence.tokens), []
        sequence.carries = {
            position: carries[position] for position in {*sequence.snapshots, sequence.reserved}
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
        down = [sequence for sequence, start in starts.items() if start < sequence.first_cell]
        up = [sequence for sequence, start in starts.items() if start > sequence.first_cell]
        for sequence in [*down, *reversed(up)]:
            steps = range(0, sequence.reserved, CELLS_AT_ONCE)
            for at in steps if sequence in down else reversed(steps):
                count = min(CELLS_AT_ONCE, sequence.reserved - at)
                for cells in self._cells.values():
                    cells[starts[sequence] + at :][:count] = cells[sequence.first_cell + at :][:count].clone()
            sequence.first_cell = starts[sequence]
