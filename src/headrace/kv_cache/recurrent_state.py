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
class Carry:
    """All that the blocks keep for one sequence besides its cells."""

    earliest: int = 0  # the shortest length of the sequence that it still serves
    slot: int | None = None
    parked: Mapping[State, Tensor] = field(default_factory=dict)  # never written to, so copies share it


def on_host(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros. The first touch of a page is slow, so NumPy asks for huge ones, and all threads touch them."""
    pages = np.empty(max(1, math.prod(shape)) * dtype.itemsize, np.uint8)
    return torch.from_numpy(pages).zero_().view(dtype)[: math.prod(shape)].view(shape)


class CarrySlots:
    def __init__(self, arrays: Mapping[State, Tensor]) -> None:
        self._arrays = arrays
        self.count = min(map(len, arrays.values()), default=0)
        self._owners: WeakValueDictionary[int, Carry] = WeakValueDictionary()  # least recently used first
        self._busy: Counter[int] = Counter()
        self.slack = min((state.slack for state in arrays), default=math.inf)
        self._held_whole = min((state.shape[0] if state.slack else 0 for state in arrays), default=math.inf)

    def earliest(self, source: Carry, length: int) -> int:
        """How far back a carry can go, once it has grown from `source` to `length` tokens."""
        return (
            source.earliest if length <= self._held_whole else max(source.earliest, int(length - self.slack))
        )

    def copy(self, carry: Carry) -> Carry:
        """One that is on the host."""
        if carry.slot is None:
            return Carry(carry.earliest, parked=carry.parked)
        room = Scratch(on_host((sum(aligned(state.nbytes) for state in self._arrays),), torch.uint8))
        arrays = {
            state: room.take(state.dtype, *state.shape).copy_(array[carry.slot])
            for state, array in self._arrays.items()
        }
        return Carry(carry.earliest, parked=arrays)

    def park(self, carry: Carry) -> None:
        """Move it to the host. No pass may be using it."""
        if carry.slot is not None:
            carry.parked = self.copy(carry).parked
            self._owners.pop(carry.slot, None)
            carry.slot = None

    @contextmanager
    def seated(self, carries: Collection[Carry]) -> Iterator[None]:
        """Give each one a slot, which it keeps until the end."""
        slots: list[int] = []
        try:
            for carry in sorted(carries, key=lambda carry: carry.slot is None):
                slots.append(self._seat(carry))
                self._busy[slots[-1]] += 1
            yield
        finally:
            self._busy.subtract(slots)

    def _seat(self, carry: Carry) -> int:
        if carry.slot is None:
            slot = self._vacate() if self._arrays else 0
            for state, values in carry.parked.items():
                self._arrays[state][slot] = values
            carry.slot, carry.parked = slot, {}
        self._owners.pop(carry.slot, None)
        self._owners[carry.slot] = carry
        return carry.slot

    def _vacate(self) -> int:
        count, owners = self.count, dict(self._owners)
        slot = next(
            (slot for slot in [*(set(range(count)) - set(owners)), *owners] if not self._busy[slot]), None
        )
        if slot is None:
            raise HeadraceError(
                f"a pass needs more than the {count} slots that there are for recurrent state"
            )
        if owner := owners.get(slot):
            self.park(owner)
        return slot
