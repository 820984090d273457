"""The memory that a pass works in: its own for a short pass, borrowed from the cache for a long one."""

from collections.abc import Iterator
from contextlib import contextmanager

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

    def __init__(self, counts: list[int], scratch: Scratch) -> None:
        self.layers = scratch.take(torch.int64, sum(counts), 3).split(counts)  # each [experts, 3]
        self._known = [np.full((count, 3), UNKNOWN) for count in counts]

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


class Workspace:
    def __init__(self, store: Store, addresses: range) -> None:
        self.scratch = Scratch(store.arena[addresses.start : addresses.stop])
        self.table = AddressTable([bank.count for bank in store.plan.footprint.banks], self.scratch)
        self.busy = False


class Workspaces:
    """A short pass may run between the layers of a long one. Nothing else overlaps."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._short = Workspace(store, range(store.pool.start - store.plan.short_bytes, store.pool.start))
        self.on_loan = False

    @contextmanager
    def occupy(self, plan: PassPlan) -> Iterator[Workspace]:
        borrows, store = plan.tokens > SHORT_PASS, self._store
        if self._short.busy or (borrows and self.on_loan):
            raise RuntimeError("another pass is under way")
        workspace = self._short
        if borrows:
            store.end_cache_at(store.pool.stop - plan.nbytes)
            workspace = Workspace(store, store.pool[-plan.nbytes :])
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
