"""The three ways in which a forward pass gets its experts' weights, one for each transfer mode."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import NO_EXPERT, DeviceLayerCache, ExpertMatrices, ExpertTiling
from headrace.kernels.reference import Kernels
from headrace.offload.arena import Arena, Workspace
from headrace.offload.ram_cache import RamCache
from headrace.offload.stager import Stager
from headrace.offload.transfer import Arrival, Marker, TransferQueue
from headrace.planner.execution import ExecutionPlan, TransferMode
from headrace.planner.footprint import MoESpec
from headrace.planner.workspace import WorkspacePlan

WeightGroup = tuple[range, list[ExpertMatrices]]
"""Consecutive experts that are computed together, and their matrices."""


class WeightSource(Protocol):
    def prefetch(self, layers: Iterable[int], elsewhere: Mapping[int, Iterable[int]] | None = None) -> None:
        """Starts the transfers that need not wait for a router. Other devices compute those `elsewhere`."""
        return

    def request(self, layer: int, tiling: ExpertTiling, counts: Tensor) -> None:
        """Tells it each layer's routing in turn, and the `counts` before the CPU took its share."""
        return

    def groups(self, layer: int) -> Iterator[WeightGroup]:
        """Each is valid for the kernels that are launched before the next is taken."""


class ResidentWeights(WeightSource):
    """Experts that never leave the device. `matrices` gives the matrices of some of a layer's."""

    def __init__(
        self,
        specs: Sequence[MoESpec],
        plan: WorkspacePlan,
        matrices: Callable[[int, range], list[ExpertMatrices]],
    ) -> None:
        self._specs, self._plan, self._matrices = specs, plan, matrices

    def groups(self, layer: int) -> Iterator[WeightGroup]:
        for experts in _ranges(self._specs[layer].count, self._plan.group_size(self._specs[layer])):
            yield experts, self._matrices(layer, experts)


@dataclass
class _Transfer:
    """The misses of one weight group."""

    layer: int
    wanted: np.ndarray  # a mask of all the layer's experts that the pass uses
    experts: range
    to_cache: np.ndarray
    cache_indices: np.ndarray
    to_buffer: np.ndarray
    requested: Marker
    buffer: int | None = None
    arrival: Arrival | None = None


class HostStreamer(WeightSource):
    """The host sends each missed expert once: into the cache if it has room, or else to a stream buffer.

    With experts on disk every miss goes to a stream buffer. What the device and RAM keep of it is decided,
    and copied, while the device computes. A buffer is refilled as soon as the device has finished with it.
    """

    def __init__(
        self, arena: Arena, transfers: TransferQueue, plan: ExecutionPlan, workspace: Workspace
    ) -> None:
        self._cache, self._specs, self._transfers = arena.cache, arena.plan.footprint.moe_specs, transfers
        self._plan, self._sizes, self.table = plan, plan.workspace, workspace.table
        buffers = workspace.scratch.alloc(torch.uint8, self._sizes.stream_buffers, self._sizes.buffer_bytes)
        self._free: deque[tuple[int, Marker]] = deque((arena.address(buffer), None) for buffer in buffers)
        self._waiting, self._sent = deque[_Transfer](), deque[_Transfer]()
        self._written: set[RamCache] = set()
        if plan.cpu_experts:  # a layer's cache will not change until the CPU's share has been chosen
            self._cache.tell_cpu_experts()
            if self._cache.layers[0].ram:  # a prefill that this pass interrupts may be writing to RAM
                transfers.wait(transfers.latest)

    def prefetch(self, layers: Iterable[int], elsewhere: Mapping[int, Iterable[int]] | None = None) -> None:
        for layer in layers if self._plan.transfer is TransferMode.PREFETCH else ():
            self._enqueue(layer, skipped=(elsewhere or {}).get(layer, ()))

    def request(self, layer: int, tiling: ExpertTiling, counts: Tensor) -> None:
        cache = self._cache.layers[layer]
        if self._plan.transfer is TransferMode.PREFETCH:
            return
        if len(counts) == 1 or cache.present.all():
            self._enqueue(layer)
            return
        left = tiling.counts.cpu().numpy()
        routed = left if counts is tiling.counts else counts.cpu().numpy()
        cache.count_uses(routed, len(tiling.row_of_pair))
        self._enqueue(layer, left > 0, on_cpu=routed > left)

    def groups(self, layer: int) -> Iterator[WeightGroup]:
        while self._sent and self._sent[0].layer == layer:
            transfer = self._sent.popleft()
            with self._invalidating_on_failure():
                self._transfers.wait(transfer.arrival)
            yield transfer.experts, self.table.matrices(layer, transfer.experts)
            if transfer.buffer is not None:
                self._retain(transfer, transfer.buffer)
                self._free.append((transfer.buffer, self._transfers.mark()))
                self._send_waiting()

    def close(self) -> None:
        """Lets copies under way land before their memory is used again."""
        with self._invalidating_on_failure():
            self._transfers.wait(self._transfers.latest)
        for ram in self._written:
            ram.confirm()

    def _enqueue(
        self,
        layer: int,
        routed: np.ndarray | None = None,
        on_cpu: np.ndarray | bool = False,
        skipped: Iterable[int] = (),
    ) -> None:
        """Queues the transfers of the experts in the mask `routed`, or of all that are not `skipped`."""
        cache, spec = self._cache.layers[layer], self._specs[layer]
        wanted = np.ones(spec.count, bool) if routed is None else routed
        wanted[list(skipped)] = False
        missed = np.flatnonzero(wanted & ~cache.present)
        if routed is not None:
            self._cache.hits += int(np.count_nonzero(routed)) - len(missed)
            self._cache.misses += len(missed)
        evicts = len(missed) and not (self._plan.read_only_cache or cache.ram)
        indices = cache.evict_for(wanted) if evicts else missed[:0]
        to_cache, to_buffer = missed[: len(indices)], missed[len(indices) :]

        capacity, mark, first = self._sizes.buffer_bytes // spec.expert_bytes, self._transfers.mark(), 0
        while first < spec.count:
            overflow = int(to_buffer[capacity]) if len(to_buffer) > capacity else spec.count
            last = min(first + self._sizes.group_size(spec), overflow)
            cached, buffered = to_cache.searchsorted(last), to_buffer.searchsorted(last)
            parts = to_cache[:cached], indices[:cached], to_buffer[:buffered]
            self._waiting.append(_Transfer(layer, wanted | on_cpu, range(first, last), *parts, mark))
            first, to_cache, indices, to_buffer = (
                last,
                to_cache[cached:],
                indices[cached:],
                to_buffer[buffered:],
            )
            self._send_waiting()

    def _send_waiting(self) -> None:
        while self._waiting and (self._free or not len(self._waiting[0].to_buffer)):
            self._sent.append(self._waiting.popleft())
            with self._invalidating_on_failure():
                self._send(self._sent[-1])

    def _send(self, transfer: _Transfer) -> None:
        cache, experts, buffered = self._cache.layers[transfer.layer], transfer.experts, transfer.to_buffer
        copies, after = cache.put(transfer.to_cache, transfer.cache_indices), [transfer.requested]
        addresses = cache.addresses_of(experts)
        if len(buffered):
            transfer.buffer, released = self._free.popleft()
            after.append(released)
            copies += cache.layout.copies_to_buffer(buffered, transfer.buffer)
            addresses[buffered - experts.start] = cache.layout.addresses(
                np.array([transfer.buffer]), len(buffered)
            )
        updates = self.table.update(transfer.layer, experts, addresses)
        if copies or updates:
            self._transfers.send(copies, updates, after)
            self._cache.bytes_moved += sum(copy.nbytes for copy in copies)
        transfer.arrival = self._transfers.latest

    def _retain(self, transfer: _Transfer, buffer: int) -> None:
        cache = self._cache.layers[transfer.layer]
        if not cache.ram or self._plan.read_only_cache:
            return
        busy = (
            transfer.wanted.copy()
        )  # in RAM: those that are still to be sent, or that the CPU may be reading
        busy[: 0 if self._plan.cpu_experts else transfer.experts.stop] = False
        self._written.add(cache.ram)
        with self._invalidating_on_failure():
            copies, moves = cache.retain(transfer.to_buffer, buffer, transfer.wanted, busy)
            if copies or moves:
                self._transfers.write_back(copies, moves)

    @contextmanager
    def _invalidating_on_failure(self) -> Iterator[None]:
        """After a failed or interrupted copy, any expert that this pass could have sent may be half there."""
        try:
            yield
        except BaseException:
            self.table.invalidate()
            if not self._plan.read_only_cache:
                self._cache.clear()
            for ram in self._written:
                ram.drop_unconfirmed()
            raise


@dataclass
class FetchKernels:
    """The kernels that update the device's cache table and fetch its misses, with their operands."""

    kernels: Kernels
    layers: list[DeviceLayerCache]
    orders: Tensor  # what one kernel tells the next
    stager: Stager | None


class DeviceFetcher(WeightSource):
    """A kernel fetches the missed experts from pinned memory, so the pass can be one CUDA graph.

    Each group uses all the stream buffers in turn, since its transfer takes far longer than its GEMMs.
    """

    def __init__(
        self, arena: Arena, fetch: FetchKernels, limit: int | None, plan: WorkspacePlan, workspace: Workspace
    ) -> None:
        self._arena, self._fetch, self._limit, self._plan, self._table = (
            arena,
            fetch,
            limit,
            plan,
            workspace.table,
        )
        self._buffers = workspace.scratch.alloc(torch.uint8, plan.stream_buffers * plan.buffer_bytes)
        self._table.invalidate()

    def request(self, layer: int, tiling: ExpertTiling, counts: Tensor) -> None:
        self._routing = tiling, counts

    def groups(self, layer: int) -> Iterator[WeightGroup]:
        plan, spec, stager = self._plan, self._arena.plan.footprint.moe_specs[layer], self._fetch.stager
        nbytes = min(len(self._buffers), stager.buffer_bytes) if stager else len(self._buffers)
        room = nbytes // spec.expert_bytes
        size = min(plan.group_size(spec), spec.count if plan.tokens * spec.top_k <= room else room)
        for experts in _ranges(spec.count, size):
            self._bring(layer, experts)
            yield experts, self._table.matrices(layer, experts)

    def _bring(self, layer: int, experts: range) -> None:
        kernels, cache, orders, stager = (
            self._fetch.kernels,
            self._fetch.layers[layer],
            self._fetch.orders,
            self._fetch.stager,
        )
        queue = stager.queue if stager and layer in stager.layers else None
        try:
            buffers = self._arena.address(self._buffers)
            kernels.update_cache(*self._routing, experts, cache, buffers, self._table.layers[layer], orders)
            if queue:
                kernels.request_staging(layer, orders, cache, queue)
            kernels.fetch(orders, cache, self._arena.memory, self._limit, queue)
        except BaseException:  # an interrupt between these would leave experts entered but not fetched
            cache.owners[int(self._arena.cache.permanent[layer].sum()) :] = NO_EXPERT
            raise


def _ranges(count: int, size: int) -> Iterator[range]:
    return (range(first, min(first + size, count)) for first in range(0, count, size))
