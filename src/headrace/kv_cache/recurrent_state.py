"""Where carries live: a few in slots on the card, and the rest on the host until a pass needs them."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.layers.scratch import Scratch, aligned
from headrace.layers.weights import State


@dataclass(eq=False)
class RecurrentState:
    """All that the blocks keep for one sequence besides its cells."""

    min_length: int = 0  # the shortest length of the sequence that it still serves
    state_index: int | None = None
    host_arrays: Mapping[State, Tensor] = field(default_factory=dict)  # never written to, so copies share it


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros. The first touch of a page is slow, so NumPy asks for huge ones, and all threads touch them."""
    pages = np.empty(max(1, math.prod(shape)) * dtype.itemsize, np.uint8)
    return torch.from_numpy(pages).zero_().view(dtype)[: math.prod(shape)].view(shape)


class RecurrentStatePool:
    def __init__(self, arrays: Mapping[State, Tensor]) -> None:
        self._arrays = arrays
        self.count = min(map(len, arrays.values()), default=0)
        self._owners: WeakValueDictionary[int, RecurrentState] = (
            WeakValueDictionary()
        )  # least recently used first
        self._busy: Counter[int] = Counter()
        self.slack = min((state.slack for state in arrays), default=math.inf)
        self._held_whole = min((state.shape[0] if state.slack else 0 for state in arrays), default=math.inf)

    def min_length(self, source: RecurrentState, length: int) -> int:
        """How far back a carry can go, once it has grown from `source` to `length` tokens."""
        return (
            source.min_length
            if length <= self._held_whole
            else max(source.min_length, int(length - self.slack))
        )

    def copy(self, carry: RecurrentState) -> RecurrentState:
        """One that is on the host."""
        if carry.state_index is None:
            return RecurrentState(carry.min_length, host_arrays=carry.host_arrays)
        room = Scratch(host_zeros((sum(aligned(state.nbytes) for state in self._arrays),), torch.uint8))
        arrays = {
            state: room.alloc(state.dtype, *state.shape).copy_(array[carry.state_index])
            for state, array in self._arrays.items()
        }
        return RecurrentState(carry.min_length, host_arrays=arrays)

    def offload(self, carry: RecurrentState) -> None:
        """Move it to the host. No pass may be using it."""
        if carry.state_index is not None:
            carry.host_arrays = self.copy(carry).host_arrays
            self._owners.pop(carry.state_index, None)
            carry.state_index = None

    @contextmanager
    def on_device(self, recurrent_states: Collection[RecurrentState]) -> Iterator[None]:
        """Give each one a slot, which it keeps until the end."""
        slots: list[int] = []
        try:
            for carry in sorted(recurrent_states, key=lambda carry: carry.state_index is None):
                slots.append(self._seat(carry))
                self._busy[slots[-1]] += 1
            yield
        finally:
            self._busy.subtract(slots)

    def _seat(self, carry: RecurrentState) -> int:
        if carry.state_index is None:
            state_index = self._vacate() if self._arrays else 0
            for state, values in carry.host_arrays.items():
                self._arrays[state][state_index] = values
            carry.state_index, carry.host_arrays = state_index, {}
        self._owners.pop(carry.state_index, None)
        self._owners[carry.state_index] = carry
        return carry.state_index

    def _vacate(self) -> int:
        count, owners = self.count, dict(self._owners)
        state_index = next(
            (
                state_index
                for state_index in [*(set(range(count)) - set(owners)), *owners]
                if not self._busy[state_index]
            ),
            None,
        )
        if state_index is None:
            raise HeadraceError(
                f"a pass needs more than the {count} slots that there are for recurrent state"
            )
        if owner := owners.get(state_index):
            self.offload(owner)
        return state_index
