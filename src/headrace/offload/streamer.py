"""Loads the experts into RAM and the cache, and opens a `WeightSource` for each forward pass."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from operator import mul

import numpy as np
import torch

from headrace.errors import HeadraceError
from headrace.kernels.operands import DeviceLayerCache
from headrace.kernels.reference import Kernels
from headrace.offload.arena import Arena, Workspace
from headrace.offload.host_experts import HeldTensor
from headrace.offload.ram_cache import RamCache
from headrace.offload.sources import DeviceFetcher, FetchKernels, HostStreamer, ResidentWeights, WeightSource
from headrace.offload.stager import Stager
from headrace.offload.transfer import Readback, TransferQueue
from headrace.planner.execution import ExecutionPlan, TransferMode
from headrace.planner.placement import Placement
from headrace.progress import Progress

log = logging.getLogger(__name__)

FETCH_ALIGNMENT = 16  # bytes


class WeightStreamer:
    def __init__(self, arena: Arena, transfers: TransferQueue, placement: Placement) -> None:
        self.transfers, self.placement = transfers, placement
        self.fetch: FetchKernels | None = None  # once loaded, if a kernel can reach every offloaded expert
        self._arena, self._cache = arena, arena.cache
        self._totals = torch.zeros(len(arena.cache.layers), 3, dtype=torch.int32, device=arena.memory.device)
        self._readback = Readback(self._totals)

    def start_loading(self) -> None:
        """Other threads fill RAM meanwhile."""
        layers = zip(self._cache.layers, self.placement.first_in_ram, strict=True)
        held = [
            HeldTensor(p.tensor, own.layout.count, first) for own, first in layers for p in own.layout.parts
        ]
        self.transfers.hold(held, writable=not self.placement.diskless)

    def finish_loading(self, kernels: Kernels, progress: Progress) -> None:
        """Waits for RAM, and fills each layer's cache with its first experts."""
        self.transfers.finish_pinning(progress)
        if self.transfers.pins and (pinning := self.transfers.ram.pinning.describe()):
            log.info("Experts in RAM: %s", pinning)
        self._cache.clear()  # of whatever the passes that compiled kernels asked for
        for layer, cache in enumerate(self._cache.layers):
            indices = cache.evict_for(np.ones_like(cache.present))
            self.transfers.send_now(cache.put(np.flatnonzero(~cache.present)[: len(indices)], indices))
            if not self._arena.plan.offloads:  # they will never move, so one table serves every pass
                addresses = cache.addresses_of(range(cache.layout.count))
                self._arena.short.table.layers[layer].copy_(torch.from_numpy(addresses))
            progress("Loading", layer + 1, len(self._cache.layers))
        self.transfers.finish_loading()
        if not self.placement.diskless:
            for cache, first_in_ram in zip(self._cache.layers, self.placement.first_in_ram, strict=True):
                tensors = [part.tensor for part in cache.layout.parts]
                cache.ram = RamCache(self.transfers.ram, tensors, cache.layout.count, first_in_ram)
        elif self._arena.plan.offloads:
            self._cache.lock(self.placement.first_in_ram)
            self.fetch = self.fetch_kernels(kernels) if self.transfers.pins else None

    def fetch_kernels(self, kernels: Kernels) -> FetchKernels | None:
        """None if the experts are not aligned, or are neither pinned nor fit to be staged."""
        cache, transfers, device = self._cache, self.transfers, self._arena.memory.device
        layers = []
        for layer, own in enumerate(cache.layers):
            parts = np.array([(part.nbytes, part.offset) for part in own.layout.parts])
            sources = np.array(
                [transfers.ram.device_addresses(p.tensor, own.layout.count) for p in own.layout.parts]
            )
            if (parts % FETCH_ALIGNMENT).any() or (sources % FETCH_ALIGNMENT).any():
                return None
            owners, locked, uses = (column[layer] for column in cache.columns(cache.device_table))
            row = owners, locked, uses[: own.layout.count], self._totals[layer]
            tables = cache.addresses[layer], own.layout.addresses(np.zeros(1, int))[0], parts, sources
            addresses, offsets, sizes, origins = (torch.tensor(table, device=device) for table in tables)
            nbytes = int(cache.expert_bytes[layer])
            layers.append(DeviceLayerCache(*row, addresses, offsets, sizes, origins, nbytes))
        stager = None
        if transfers.ram.pinning.unpinned:
            if not transfers.staging_address or cache.expert_bytes.max() > transfers.staging.memory.nbytes:
                return None
            stager = Stager(transfers, cache, device)
        orders = torch.zeros(
            1 + 2 * max(own.layout.count for own in cache.layers), dtype=torch.int64, device=device
        )
        return FetchKernels(kernels, layers, orders, stager)

    def check_files(self, *, idle: bool) -> None:
        """Raises if a file has changed. A pass would crash on the embeddings of one that was cut short."""
        try:
            if idle:
                self.transfers.reset()
            self.transfers.drives.check()
        except HeadraceError:
            if idle and self._arena.plan.offloads:  # some experts may have come since the change
                self._cache.clear()
            raise

    @contextmanager
    def open(
        self, plan: ExecutionPlan, workspace: Workspace, outer: WeightSource | None
    ) -> Iterator[WeightSource]:
        """`outer` is the source of the prefill that this pass is interleaved with."""
        arena = self._arena
        with ExitStack() as stack:
            if plan.transfer is TransferMode.RESIDENT:
                yield ResidentWeights(
                    arena.plan.footprint.moe_specs, plan.workspace, arena.short.table.matrices
                )
            elif self.fetch and plan.transfer is TransferMode.DEVICE_ON_DEMAND:
                if not isinstance(outer, DeviceFetcher):  # else the device has the table already
                    stack.enter_context(self._table_on_device(self.fetch.stager, plan.read_only_cache))
                yield DeviceFetcher(arena, self.fetch, self.transfers.limit, plan.workspace, workspace)
            else:
                yield stack.enter_context(closing(HostStreamer(arena, self.transfers, plan, workspace)))

    def read_back(self, plan: ExecutionPlan) -> None:
        """Call it once a pass's layers are launched, so that `count` need not wait for the device again."""
        if plan.transfer is TransferMode.DEVICE_ON_DEMAND:
            self._readback.start()
            self._totals.zero_()

    def count(self, plan: ExecutionPlan) -> None:
        """Adds up what the device has fetched, for this pass and for any drafts before it."""
        if plan.transfer is TransferMode.DEVICE_ON_DEMAND:
            cache, (misses, microseconds, hits) = self._cache, self._readback.result().T.tolist()
            cache.misses, cache.hits = cache.misses + sum(misses), cache.hits + sum(hits)
            cache.bytes_moved += sum(map(mul, misses, cache.expert_bytes.tolist()))
            self.transfers.add_stall(sum(microseconds) / 1e6)

    @contextmanager
    def _table_on_device(self, stager: Stager | None, read_only: bool) -> Iterator[None]:
        if read_only:
            self.transfers.wait(self.transfers.latest)  # the table lists experts that are still on their way
        self._cache.to_device(read_only=read_only)
        try:
            yield
        finally:
            if stager:
                if mark := self.transfers.mark():
                    mark.synchronize()
                if stager.timed_out and not read_only:
                    self._cache.clear()
                stager.finish()
