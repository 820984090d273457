"""A supply of experts that the card fetches for itself, as its routers choose them.

The host never learns the routing, so it need not wait for it, and the pass can be a graph.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import torch

from headrace.kernels.operands import BARRED, NOBODY, Shelving, Stack, Tiling
from headrace.kernels.reference import Kernels
from headrace.offload.store import Store
from headrace.offload.workspace import Workspace
from headrace.planner.passes import PassPlan

WIDEST_READ = 16  # bytes


class Keeper:
    """Lends the cache's books to the card, whose copy counts while a pass has it."""

    def __init__(self, store: Store, kernels: Kernels) -> None:
        self.store, self._kernels, self._in_charge = store, kernels, False
        self._orders = self._on_card(np.zeros(1 + 2 * max(b.count for b in store.plan.footprint.banks), int))
        self._shelves: list[Shelving] = []  # made at the first pass, once the experts are pinned

    def serves(self, plan: PassPlan) -> bool:
        """Beside the lane's share the rest lie scattered, and would cost the host a copy each.

        So would experts that must be staged.
        """
        store, workers = self.store, self.store.workers
        suits = plan.sparse or bool(workers.lane_for(plan)) or (bool(workers.stager) and not plan.ahead)
        return store.plan.streams and suits and store.reachable and self._aligned

    @contextmanager
    def feed(self, plan: PassPlan, workspace: Workspace, *, guest: bool) -> Iterator["CardFeed"]:
        """A `guest` shares the books of a pass like itself, and leaves the slots of any other alone."""
        workspace.table.forget()
        self._shelves = self._shelves or [self._shelving(layer) for layer in range(len(self.store.packings))]
        if self._in_charge:
            yield CardFeed(self, plan, workspace)
            return
        store, cache, books = self.store, self.store.cache, self.store.cache.books.copy()
        (owners, used, totals), stager = cache.columns(books), store.workers.stager
        if guest:
            store.link.wait(store.link.latest())  # the books list experts that are still on their way
            used.fill(BARRED)
        else:  # in case an interrupt keeps them from coming back
            cache.clear()
        store.books.copy_(torch.from_numpy(books), non_blocking=True)
        try:
            self._in_charge = True
            yield CardFeed(self, plan, workspace)
        finally:
            self._in_charge = False
            torch.from_numpy(books).copy_(store.books)
            spoiled = bool(stager and stager.timed_out)
            if stager:
                stager.finish()
            if not (guest or spoiled):
                cache.owners[:], cache.used[:] = owners, used
            store.bytes_moved += int(totals[:, 0] @ cache.expert_bytes)
            fetches, microseconds, hits = totals.sum(0).tolist()
            store.fetches, store.hits = store.fetches + fetches, store.hits + hits
            store.link.stood_still(microseconds / 1e6)

    def bring(self, layer: int, experts: range, tiling: Tiling, ring: int, table: torch.Tensor) -> None:
        """Those of the `experts` that have tokens, with their addresses entered in the layer's `table`."""
        shelf, stager = self._shelves[layer], self.store.workers.stager
        queue = stager.queue if stager and layer in stager.layers else None
        try:
            self._kernels.admit(tiling, experts, shelf, ring, table, self._orders)
            if queue:
                self._kernels.request_staging(layer, self._orders, shelf, queue)
            self._kernels.fetch(self._orders, shelf, self.store.arena, self.store.link.limit, queue)
        except BaseException:  # an interrupt between the two would leave slots entered but not filled
            shelf.owners[int(self.store.cache.kept[layer].sum()) :] = NOBODY
            raise

    def _shelving(self, layer: int) -> Shelving:
        cache, packing = self.store.cache, self.store.packings[layer]
        owners, used, totals = (column[layer] for column in cache.columns(self.store.books))
        offsets, sizes = (
            packing.addresses(np.zeros(1, int))[0],
            np.array([part[1:] for part in packing.parts]),
        )
        places = map(self._on_card, (cache.addresses[layer], offsets, sizes, self._sources(layer)))
        addresses, within, parts, sources = places
        return Shelving(
            owners, used, totals, addresses, within, parts, sources, int(cache.expert_bytes[layer])
        )

    def _sources(self, layer: int) -> np.ndarray:
        ram, count = self.store.link.ram, self.store.plan.footprint.banks[layer].count
        return np.array(
            [ram.device_addresses(part.tensor, count) for part in self.store.packings[layer].parts]
        )

    @cached_property
    def _aligned(self) -> bool:
        sizes = np.array([part[1:] for packing in self.store.packings for part in packing.parts])
        sources = map(self._sources, range(len(self.store.packings)))
        return not any(np.mod(values, WIDEST_READ).any() for values in (sizes, *sources))

    def _on_card(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, device=self.store.arena.device)


class CardFeed:
    """Groups take turns in the whole ring, since the link's time dwarfs the products'."""

    def __init__(self, keeper: Keeper, plan: PassPlan, workspace: Workspace) -> None:
        self._keeper, self._plan, self._table = keeper, plan, workspace.table
        self._ring = workspace.scratch.take(torch.uint8, plan.ring_slots * plan.slot_bytes)

    def send_ahead(self, layers: Iterable[int]) -> None:
        """Nothing moves before the router has spoken."""

    def ask(self, layer: int, tiling: Tiling) -> None:
        self._tiling = tiling

    def take(self, layer: int) -> Iterator[tuple[range, list[Stack]]]:
        """Each group with its experts' matrices, valid for kernels launched before the next."""
        store, plan = self._keeper.store, self._plan
        bank, ring = store.plan.footprint.banks[layer], store.address(self._ring)
        room = len(self._ring) // bank.expert_bytes
        if stager := store.workers.stager:
            room = min(room, stager.buffer_bytes // bank.expert_bytes)
        size = min(plan.group_size(bank), bank.count if plan.tokens * bank.chosen <= room else room)
        for first in range(0, bank.count, size):
            experts = range(first, min(first + size, bank.count))
            self._keeper.bring(layer, experts, self._tiling, ring, self._table.layers[layer])
            yield experts, self._table.stacks(layer, experts)
