"""The memory that a pass works in: its own for a short pass, borrowed from the cache for a long one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from headrace.blocks.scratch import Scratch
from headrace.plan.memory import SHORT_PASS
from headrace.plan.passes import PassPlan
from headrace.tiers.link import Note
from headrace.tiers.store import Store

UNKNOWN = -1


class AddressTable:
    """Where kernels find each expert. A copy on the host spares the link entries that have not changed."""

    def __init__(self, shapes: list[tuple[int, int]], scratch: Scratch) -> None:
        """For each layer: its experts, and the matrices of each."""
        sizes = list(map(math.prod, shapes))
        parts = scratch.take(torch.int64, sum(sizes)).split(sizes)
        self.layers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._known = [np.full(shape, UNKNOWN) for shape in shapes]

    def update(self, layer: int, experts: range, addresses: np.ndarray) -> list[Note]:
        """What must be sent for the entries of `experts` to be `addresses`."""
        entries = slice(experts.start, experts.stop)
        if np.array_equal(self._known[layer][entries], addresses):
            return []
        self._known[layer][entries] = addresses
        return [Note(addresses, self.layers[layer][entries])]

    def forget(self) -> None:
        for known in self._known:
            known.fill(UNKNOWN)


@dataclass
class Workspace:
    scratch: Scratch
    table: AddressTable
    busy: bool = False


class Workspaces:
    """A short pass may run between the layers of a long one, so each has a table. Nothing else overlaps."""

    def __init__(self, store: Store) -> None:
        scratch = Scratch(store.arena[store.pool.start - store.plan.short_bytes : store.pool.start])
        layers = zip(store.plan.footprint.banks, store.packings, strict=True)
        shapes = [(bank.count, len(packing.layouts)) for bank, packing in layers]
        self._store = store
        self._short = Workspace(scratch, AddressTable(shapes, scratch))
        self._long_table = AddressTable(shapes, scratch)
        self.on_loan = False

    @contextmanager
    def occupy(self, plan: PassPlan) -> Iterator[Workspace]:
        borrows, store = plan.tokens > SHORT_PASS, self._store
        if self._short.busy or (borrows and self.on_loan):
            raise RuntimeError("another pass is under way")
        workspace = self._short
        if borrows:
            store.end_cache_at(store.pool.stop - plan.nbytes)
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
                store.end_cache_at(store.pool.stop)
