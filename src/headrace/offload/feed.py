"""One pass's supply of experts, sent by the host.

An absent expert goes to a cache slot if one can be had, and otherwise through the ring, whose slots
are refilled as soon as the card has finished with them. Either way it crosses the link once.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from headrace.kernels.operands import Stack, Tiling
from headrace.offload.link import Arrival, Marker
from headrace.offload.store import Store
from headrace.offload.workspace import Workspace
from headrace.planner.passes import PassPlan


@dataclass
class Group:
    """Consecutive experts of a layer that arrive, and are computed, together."""

    layer: int
    experts: range
    to_cache: np.ndarray
    cache_slots: np.ndarray
    to_ring: np.ndarray
    asked_at: Marker
    ring_slot: int | None = None
    arrival: Arrival | None = None


class Feed:
    """A `guest` runs inside a longer pass, and leaves the cache alone because that pass relies on it."""

    def __init__(self, store: Store, plan: PassPlan, workspace: Workspace, *, guest: bool) -> None:
        self._store = store
        self._link = store.link
        self._plan = plan
        self.table = workspace.table
        self._guest = guest
        ring = workspace.scratch.take(torch.uint8, plan.ring_slots, plan.slot_bytes)
        start = store.address(ring)
        slots = range(start, start + ring.nbytes, plan.slot_bytes)
        self._free: deque[tuple[int, Marker]] = deque((slot, None) for slot in slots)
        self._waiting: deque[Group] = deque()
        self._sent: deque[Group] = deque()
        if store.workers.lane_for(plan):  # a layer's shelf will not change until the lane has had its pick
            store.books.copy_(torch.tensor(store.cache.books), non_blocking=True)

    def send_ahead(self, layers: Iterable[int]) -> None:
        """Set the link to work, if these layers' experts need not wait for their routers."""
        for layer in layers if self._plan.ahead else ():
            self._request(layer)

    def ask(self, layer: int, tiling: Tiling) -> None:
        """Send for the experts that have tokens, unless they are on their way."""
        if not self._plan.ahead:
            whole = len(tiling.counts) == 1 or self._store.cache.shelves[layer].present.all()
            self._request(layer, None if whole else tiling.counts.cpu().numpy() > 0)

    def take(self, layer: int) -> Iterator[tuple[range, list[Stack]]]:
        """Each group with its experts' matrices, valid for kernels launched before the next."""
        while self._sent and self._sent[0].layer == layer:
            group = self._sent.popleft()
            with self._distrusting_on_failure():
                self._link.wait(group.arrival)
            yield group.experts, self.table.stacks(layer, group.experts)
            if group.ring_slot is not None:
                self._free.append((group.ring_slot, self._link.mark()))
                self._pump()

    def close(self) -> None:
        """Let copies under way land before their memory is used again."""
        with self._distrusting_on_failure():
            self._link.wait(self._link.latest())

    def _request(self, layer: int, routed: np.ndarray | None = None) -> None:
        """Start fetching the experts of the mask `routed`, or all. Layers are asked for in order."""
        shelf, bank = self._store.cache.shelves[layer], self._store.plan.footprint.banks[layer]
        wanted = np.ones(bank.count, bool) if routed is None else routed
        absent = np.flatnonzero(wanted & ~shelf.present)
        if routed is not None:
            shelf.touch(routed)
            self._store.hits += int(np.count_nonzero(routed)) - len(absent)
            self._store.fetches += len(absent)
        slots = shelf.vacate(wanted) if len(absent) and not self._guest else absent[:0]
        to_cache, to_ring = absent[: len(slots)], absent[len(slots) :]

        capacity, asked_at = self._plan.slot_bytes // bank.expert_bytes, self._link.mark()
        first = 0
        while first < bank.count:
            overflow = int(to_ring[capacity]) if len(to_ring) > capacity else bank.count
            last = min(first + self._plan.group_size(bank), overflow)
            cached, ringed = to_cache.searchsorted(last), to_ring.searchsorted(last)
            self._waiting.append(
                Group(
                    layer, range(first, last), to_cache[:cached], slots[:cached], to_ring[:ringed], asked_at
                )
            )
            first, to_cache, slots, to_ring = last, to_cache[cached:], slots[cached:], to_ring[ringed:]
            self._pump()

    @contextmanager
    def _distrusting_on_failure(self) -> Iterator[None]:
        """After a failed or interrupted copy, any slot that this pass could fill may be half filled."""
        try:
            yield
        except BaseException:
            self.table.forget()
            if self._store.plan.streams and not self._guest:  # otherwise nothing was on its way to a slot
                self._store.cache.clear()
            raise

    def _pump(self) -> None:
        while self._waiting and (self._free or not len(self._waiting[0].to_ring)):
            self._sent.append(self._waiting.popleft())
            with self._distrusting_on_failure():
                self._send(self._sent[-1])

    def _send(self, group: Group) -> None:
        shelf, packing = self._store.cache.shelves[group.layer], self._store.packings[group.layer]
        copies, after = (
            packing.copies_to_cache(group.to_cache, shelf.addresses[group.cache_slots]),
            [group.asked_at],
        )
        shelf.put(group.to_cache, group.cache_slots)
        addresses = packing.addresses(shelf.homes(group.experts))
        if len(group.to_ring):
            group.ring_slot, released = self._free.popleft()
            after.append(released)
            copies += packing.copies_to_ring(group.to_ring, group.ring_slot)
            in_ring = packing.addresses(np.array([group.ring_slot]), len(group.to_ring))
            addresses[group.to_ring - group.experts.start] = in_ring
        notes = self.table.update(group.layer, group.experts, addresses)
        if copies or notes:
            self._link.send(copies, notes, after)
            self._store.bytes_moved += sum(copy.nbytes for copy in copies)
        group.arrival = self._link.latest()
