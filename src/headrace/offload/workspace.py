"""The memory that a pass works in: its own for a short pass, borrowed from the cache for a long one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import repeat

import numpy as np
import torch

from headrace.kernels.operands import Stack
from headrace.layers.scratch import Scratch
from headrace.offload.link import Note
from headrace.offload.store import Store
from headrace.planner.memory import SHORT_PASS
from headrace.planner.passes import PassPlan


class AddressTable:
    """Where kernels find each expert. A copy on the host spares the link entries that have not changed."""

    def __init__(self, store: Store, scratch: Scratch) -> None:
        self._store = store
        layers = zip(store.plan.footprint.banks, store.packings, strict=True)
        shapes = [(bank.count, len(packing.layouts)) for bank, packing in layers]
        sizes = list(map(math.prod, shapes))
        parts = scratch.take(torch.int64, sum(sizes)).split(sizes)
        self.layers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._known = dict[int, np.ndarray]()  # by layer

    def stacks(self, layer: int, experts: range) -> list[Stack]:
        addresses = self.layers[layer][experts.start : experts.stop].unbind(1)
        return list(map(Stack, self._store.packings[layer].layouts, repeat(self._store.arena), addresses))

    def update(self, layer: int, experts: range, addresses: np.ndarray) -> list[Note]:
        """What must be sent for the entries of `experts` to be `addresses`."""
        entries = slice(experts.start, experts.stop)
        if layer not in self._known:
            self._known[layer] = np.full(self.layers[layer].shape, -1)
        known = self._known[layer][entries]
        if np.array_equal(known, addresses):
            return []
        known[:] = addresses
        return [Note(addresses, self.layers[layer][entries])]

    def forget(self) -> None:
        self._known.clear()


@dataclass
class Workspace:
    scratch: Scratch
    table: AddressTable
    busy: bool = False


class Workspaces:
    """A short pass may run between the layers of a long one, so each has a table. Nothing else overlaps."""

    def __init__(self, store: Store) -> None:
        scratch = Scratch(store.arena[store.pool.start - store.plan.short_bytes : store.pool.start])
        self._store = store
        self._short = Workspace(scratch, AddressTable(store, scratch))
        self._long_table = AddressTable(store, scratch)
        self.on_loan = False

    @contextmanager
    def occupy(self, plan: PassPlan) -> Iterator[Workspace]:
        borrows, store = plan.tokens > SHORT_PASS, self._store
        if self._short.busy or (borrows and self.on_loan):
            raise RuntimeError("another pass is under way")
        workspace = self._short
        if borrows:
            store.cache.end_at(store.pool.stop - plan.nbytes)
            workspace = Workspace(Scratch(store.arena[-plan.nbytes :]), self._long_table)
            self.on_loan = True
        workspace.busy = True
        try:
            with workspace.scratch.scope():
                yield workspace
        finally:
            workspace.busy = False
            if borrows:
                self.on_loan = False
                store.cache.end_at(store.pool.stop)
