"""The memory of the KV arrays: one for each layer's keys, one for its values, and so on. No pass may be
running while entries move."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.layers.scratch import Scratch
from headrace.layers.weights import State
from headrace.offload.arena import Arena
from headrace.offload.pinning import Pinner, anonymous_memory
from headrace.planner.kv_memory import KV_PAGE, kv_arrays
from headrace.planner.memory import SHORT_PASS
from headrace.planner.workspace import WorkspacePlan
from headrace.platforms.cuda import PinError
from headrace.sizes import MIB

_log = logging.getLogger(__name__)

MOVE_BYTES = 16 * MIB  # bounds the temporary that a move allocates outside the arena
GROWTH_STEPS = 8  # the arrays grow by up to an eighth at a time


class Move(NamedTuple):
    """Of so many KV entries, from one index to another."""

    source: int
    target: int
    entries: int


class Span(NamedTuple):
    """A pass's KV indices in one sequence: it reads from `start`, and writes from `new` up to `stop`."""

    start: int
    new: int
    stop: int


class KVStorage:
    """Arrays [rows, ...] that stay where they are, with a row for each token of the context."""

    def __init__(self, context: int, arrays: Mapping[State, Tensor]) -> None:
        self.context = self.rows = context
        self.idle_limit = context  # idle conversations leave the device once more entries are in use
        self._arrays = dict(arrays)

    def views(self, rows: slice) -> dict[State, Tensor]:
        """Valid until entries move."""
        return {state: array[rows] for state, array in self._arrays.items()}

    def rearrange(self, rows: int, moves: Sequence[Move]) -> None:
        """Resizes the arrays, and keeps only the entries of `moves`, which must not change their order."""
        _copy_in_order([pair for array in self._arrays.values() for pair in _pairs(array, array, moves)])

    def prepare(self, workspace: WorkspacePlan, *, decode: bool, interleaved: bool) -> bool:
        """Makes way for a pass's workspace. Returns whether its layers need `staged`."""
        return False

    @contextmanager
    def staged(self, layer: int, spans: Sequence[Span]) -> Iterator[None]:
        """Within it, the layer finds its entries on the device."""
        yield


class ElasticStorage(KVStorage):
    """Arrays that are as long as they need to be, and lend the rest of their memory to the expert cache.

    Those that do not fit beside a pass's workspace are offloaded to RAM. A decode step's kernels read them
    there, and a prefill brings one layer's at a time into a staging buffer. CUDA graphs follow the arrays by
    their anchors.
    """

    def __init__(self, arena: Arena, states: Sequence[State], pinner: Pinner) -> None:
        plan, self._states = arena.plan, kv_arrays(states)
        super().__init__(plan.context, {})
        self.idle_limit = plan.idle_tokens
        self._arena, self._spec, self._pinner = arena, plan.footprint.kv, pinner
        self._memory = arena.memory[plan.arena_bytes - plan.kv_room :]
        self._host = {  # which takes no RAM until it is used
            state: anonymous_memory(plan.context * state.nbytes) for state in self._states[plan.resident_kv :]
        }
        self._pinned: dict[State, int | None] = {}  # its address for kernels, or None if it was refused
        # Rows of two, so that every address is aligned alike. The last is that of `_memory`.
        self._addresses = torch.zeros(len(self._states) + 1, 2, dtype=torch.int64, device=self._memory.device)
        self._resident, self._staging = len(self._states), False
        self._lent, self._borrowed = 0, 0  # bytes: to these arrays, and to the latest pass's workspace
        self._lay_out(elastic_rows(0, 0, plan.context), [])

    @property
    def offloaded(self) -> list[State]:
        return self._states[self._resident :]

    def views(self, rows: slice) -> dict[State, Tensor]:
        self._wait_for_offloaded()
        return super().views(rows)

    def rearrange(self, rows: int, moves: Sequence[Move]) -> None:
        self._lay_out(rows, moves)

    def prepare(self, workspace: WorkspacePlan, *, decode: bool, interleaved: bool) -> bool:
        if not interleaved:
            borrowed = workspace.nbytes if workspace.tokens > SHORT_PASS else 0
            self._make_way(borrowed, staging=not decode or None in self._pinned.values())
            if decode and not self._staging and None in self._pinned.values():  # as has just turned out
                self._make_way(borrowed, staging=True)
        return self._resident < len(self._states) and (not decode or None in self._pinned.values())

    @contextmanager
    def staged(self, layer: int, spans: Sequence[Span]) -> Iterator[None]:
        states = [self._states[index] for index in self._spec.layers[layer] if index >= self._resident]
        scratch = Scratch(self._memory[self._spec.nbytes(self.rows, slice(self._resident)) :])
        places = self._arena.places
        before = {state: (places.arrays[state], places.anchors[state]) for state in states}
        try:
            for state in states:
                buffer = scratch.alloc(state.dtype, self.rows, *state.shape)
                places.arrays[state], places.anchors[state] = buffer, (self._addresses[-1], self._memory)
                for start, _, stop in spans:  # the new entries too, which an earlier layer may have written
                    buffer[start:stop].copy_(self._arrays[state][start:stop], non_blocking=True)
            yield
            for state in states:
                for start, new, stop in spans:
                    # A compressed entry is written over its whole block, which may have begun earlier.
                    written = slice(max(start, new - KV_PAGE), stop)
                    self._arrays[state][written].copy_(places.arrays[state][written], non_blocking=True)
        finally:
            for state, bound in before.items():
                places.arrays[state], places.anchors[state] = bound

    def _make_way(self, borrowed: int, *, staging: bool) -> None:
        if (borrowed, staging) != (self._borrowed, self._staging):
            self._borrowed, self._staging = borrowed, staging
            if self._fitting(self.rows) != self._resident:
                self._lay_out(self.rows, [Move(0, 0, self.rows)])
            else:
                self._borrow()

    def _fitting(self, rows: int) -> int:
        count = self._spec.resident(rows, len(self._memory) - self._borrowed, staged=self._staging)
        assert count is not None, "the plan has room for any pass"
        return count

    def _lay_out(self, rows: int, moves: Sequence[Move]) -> None:
        """Puts the arrays that fit side by side, and the others in RAM."""
        self._wait_for_offloaded()
        resident, scratch = self._fitting(rows), Scratch(self._memory)
        arrays = {state: scratch.alloc(state.dtype, rows, *state.shape) for state in self._states[:resident]}
        arrays |= {state: self._in_ram(state)[:rows] for state in self._states[resident:]}

        def pairs(states: Sequence[State]) -> list[tuple[Tensor, Tensor]]:
            return [pair for own in states if moves for pair in _pairs(self._arrays[own], arrays[own], moves)]

        for source, target in pairs(self._states[resident : self._resident]):
            target.copy_(source)
        _copy_in_order(pairs(self._states[: min(resident, self._resident)]))
        _copy_in_order(pairs(self._states[max(resident, self._resident) :]))
        for source, target in pairs(self._states[self._resident : resident]):
            target.copy_(source)
        self.rows, self._resident, self._arrays = rows, resident, arrays
        self._borrow()
        self._bind()

    def _in_ram(self, state: State) -> Tensor:
        memory = self._host[state]
        if state not in self._pinned:
            try:
                self._pinned[state] = self._pinner.pin(memory)
            except PinError as error:
                if None not in self._pinned.values():
                    _log.warning(
                        "KV entries in RAM are not pinned, because %s; long contexts are slower", error
                    )
                self._pinned[state] = None
        return torch.from_numpy(memory).view(state.dtype).view(self.context, *state.shape)

    def _borrow(self) -> None:
        nbytes = self._spec.nbytes(self.rows, slice(self._resident))
        if self._staging and self.offloaded:
            nbytes += self._spec.staging_bytes(self.rows)
        if nbytes != self._lent:  # the cache may have to wait for the device
            start, self._lent = self._arena.address(self._memory), nbytes
            self._arena.cache.lend(range(start, start + nbytes))

    def _bind(self) -> None:
        """Tells the layers, and the graphs, where the arrays are."""
        places, addresses = self._arena.places, []
        for index, (state, array) in enumerate(self._arrays.items()):
            addresses.append(array.data_ptr() if index < self._resident else self._pinned[state] or 0)
            if array.device != self._memory.device:  # a launch takes only the device's tensors
                array = Scratch(self._memory).alloc(state.dtype, *array.shape)
            places.arrays[state] = array
            places.anchors[state] = self._addresses[index], array.view(-1).view(torch.uint8)
        self._addresses[:, 0] = torch.tensor([*addresses, self._memory.data_ptr()])

    def _wait_for_offloaded(self) -> None:
        """A cancelled pass may still be writing to RAM."""
        if self.offloaded and self._memory.is_cuda:
            torch.cuda.current_stream(self._memory.device).synchronize()


def elastic_rows(needed: int, rows: int, context: int) -> int:
    """The size that arrays of `rows`, or new ones if that is 0, should have to hold so many entries.

    A change moves every entry, so long arrays take larger steps, and shrink only by several.
    """
    step = max(1, needed // (GROWTH_STEPS * KV_PAGE)) * KV_PAGE
    fitting = min(context, max(1, -(-needed // step)) * step)
    return rows if rows and min(needed, context) <= rows <= fitting + 2 * step else fitting


def open_storage(arena: Arena, states: Sequence[State], pinner: Pinner) -> KVStorage:
    if arena.plan.elastic:
        return ElasticStorage(arena, states, pinner)
    arrays = {state: arena.places.arrays[state] for state in states if state.per == "token"}
    return KVStorage(arena.plan.context, arrays)


def _pairs(old: Tensor, new: Tensor, moves: Sequence[Move]) -> Iterator[tuple[Tensor, Tensor]]:
    """The bytes that each move reads and writes."""
    for move in moves:
        source, target = old[move.source :][: move.entries], new[move.target :][: move.entries]
        if move.entries and source.data_ptr() != target.data_ptr():
            yield source.view(-1).view(torch.uint8), target.view(-1).view(torch.uint8)


def _copy_in_order(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Sources and targets are both in the order of their addresses, and none is overwritten unread."""
    down = [pair for pair in pairs if pair[1].data_ptr() < pair[0].data_ptr()]
    up = [pair for pair in pairs if pair[1].data_ptr() > pair[0].data_ptr()]
    for source, target in (*down, *reversed(up)):
        distance = target.data_ptr() - source.data_ptr()
        step = max(MOVE_BYTES, abs(distance))
        parts = list(zip(source.split(step), target.split(step), strict=True))
        for old, new in parts if distance < 0 else reversed(parts):
            new.copy_(old if abs(distance) >= len(old) else old.clone())
