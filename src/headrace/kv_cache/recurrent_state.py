"""Recurrent states. A few are on the device, and the rest stay on the host until a pass needs them."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from headrace.errors import HeadraceError
from headrace.kv_cache.store import StateStore
from headrace.layers.weights import State


@dataclass(eq=False)
class RecurrentState:
    """A sequence's fixed-size state in all layers: SSM and convolution states, and sliding-window caches."""

    min_length: int = 0  # the shortest sequence length that it can be rewound to
    state_index: int | None = None  # its row in the pool, while it is on the device
    host_arrays: Mapping[State, Tensor] = field(default_factory=dict)  # read-only, so copies share them
    backup: Future[dict[State, Tensor]] | None = None  # a copy on the host of its row, until a pass uses that

    @property
    def saved(self) -> dict[State, Tensor] | None:
        """The backup, if it is complete."""
        backup = self.backup
        return backup.result() if backup and backup.done() and not backup.exception() else None


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Like `torch.zeros`, with fewer page faults: NumPy asks for huge pages, and all threads touch them."""
    pages = np.empty(max(1, math.prod(shape)) * dtype.itemsize, np.uint8)
    return torch.from_numpy(pages).zero_().view(dtype)[: math.prod(shape)].view(shape)


class RecurrentStatePool:
    """Gives states the store's `count` rows.

    To make room, it offloads one that has a backup, or else the least recently used.
    """

    def __init__(self, store: StateStore) -> None:
        self._store, self.count = store, store.sizes.state_count
        self._arrays = arrays = {state for state in store.states if state.per == "sequence"}
        self._owners: WeakValueDictionary[int, RecurrentState] = WeakValueDictionary()  # in LRU order
        self._users: Counter[int] = Counter()  # running passes, by state index
        self.slack = min((state.slack for state in arrays), default=math.inf)  # tokens that can be rewound
        # Up to this length, no sliding-window cache has wrapped around.
        self._unwrapped = min((state.shape[0] if state.slack else 0 for state in arrays), default=math.inf)

    def min_length(self, source: RecurrentState, length: int) -> int:
        """The `min_length` of the state that results from extending `source` to `length` tokens."""
        if length <= self._unwrapped:
            return source.min_length
        return max(source.min_length, int(length - self.slack))

    def copy(self, state: RecurrentState) -> RecurrentState:
        """A copy on the host."""
        if state.state_index is None:
            # A stored state may lack an MTP head's arrays.
            lacking = self._arrays - state.host_arrays.keys() if state.host_arrays else ()
            zeros = {spec: host_zeros(spec.shape, spec.dtype) for spec in lacking}
            return RecurrentState(state.min_length, host_arrays={**state.host_arrays, **zeros})
        arrays = state.saved or self._store.read_state(state.state_index)
        return RecurrentState(state.min_length, host_arrays=arrays)

    def back_up(self, state: RecurrentState) -> None:
        """Copies it to the host behind the computation, so that it can later give up its row at once."""
        if self._arrays and state.state_index is not None and not state.backup:
            state.backup = self._store.read_state_later(state.state_index)

    def offload(self, state: RecurrentState) -> None:
        """Moves it to the host. No pass may be using it."""
        if state.state_index is not None:
            state.host_arrays = self.copy(state).host_arrays
            self._owners.pop(state.state_index, None)
            state.state_index = state.backup = None

    @contextmanager
    def on_device(self, states: Collection[RecurrentState]) -> Iterator[None]:
        """Loads the states, and keeps them from being offloaded until the block ends."""
        indices: list[int] = []
        try:
            for state in sorted(states, key=lambda state: state.state_index is None):
                indices.append(self._load(state))
                self._users[indices[-1]] += 1
            yield
        finally:
            self._users.subtract(indices)

    def _load(self, state: RecurrentState) -> int:
        if state.state_index is None:
            index = self._allocate() if self._arrays else 0
            self._store.write_state(index, state.host_arrays)
            state.state_index, state.host_arrays = index, {}
        state.backup = None  # the pass may write it in place
        self._owners.pop(state.state_index, None)
        self._owners[state.state_index] = state
        return state.state_index

    def _allocate(self) -> int:
        owners = dict(self._owners.items())  # by its keys, one could be freed before it is looked up
        taken = sorted(owners, key=lambda index: not owners[index].saved)
        for index in [*(set(range(self.count)) - set(owners)), *taken]:
            if not self._users[index]:
                if owner := owners.get(index):
                    self.offload(owner)
                return index
        raise HeadraceError(f"a forward pass needs more than the {self.count} recurrent states that fit")
