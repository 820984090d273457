"""The experts on the device: a cache for each layer. It keeps the tables; callers move the bytes."""

from collections.abc import Sequence
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from headrace.formats.gguf import StoredTensor
from headrace.kernels import eviction
from headrace.kernels.operands import NO_EXPERT
from headrace.layers.moe import Experts
from headrace.layers.scratch import aligned
from headrace.offload.ram_cache import RamCache
from headrace.offload.staging import Copy, Move
from headrace.offload.transfer import Readback
from headrace.planner.footprint import MoESpec, stored_layouts
from headrace.planner.placement import placement_order

Table = TypeVar("Table", np.ndarray, Tensor)


class Columns(NamedTuple, Generic[Table]):
    """The parts of the cache table, each [layers, ...]. `DeviceLayerCache` describes a row's."""

    owners: Table
    locked: Table
    uses: Table


class ExpertPart(NamedTuple):
    """One expert's share of a tensor."""

    tensor: StoredTensor
    nbytes: int
    offset: int  # in a buffer for one expert


class ExpertLayout:
    """Where a layer's experts lie in a device buffer, and the copies that put them there.

    A buffer for n experts has each tensor's n parts side by side, as the file does, so neighbors travel in
    one copy. In the cache n is 1.
    """

    def __init__(self, experts: Experts) -> None:
        tensors = {weight.tensor.name: weight.tensor for weight in experts.matrices}
        parts, offset = {}, 0
        for name, layout in stored_layouts(experts).items():
            parts[name] = ExpertPart(tensors[name], layout.nbytes, offset)
            offset += aligned(layout.nbytes)
        self.count, self.parts = experts.count, list(parts.values())
        self.matrices = [weight.layout for weight in experts.matrices]
        self._offsets = np.array([parts[weight.tensor.name].offset for weight in experts.matrices])
        self._strides = np.array([parts[weight.tensor.name].nbytes for weight in experts.matrices])
        self._shifts = np.array([weight.start for weight in experts.matrices])

    def addresses(self, buffers: np.ndarray, count: int = 1) -> np.ndarray:
        """[buffers * count, matrices]: those of each expert's matrices, in buffers that hold `count` each."""
        within = count * self._offsets + np.arange(count)[:, None] * self._strides + self._shifts
        return np.asarray(buffers[:, None, None] + within).reshape(-1, len(self.matrices))

    def copies_to_cache(self, experts: np.ndarray, addresses: np.ndarray) -> list[Copy]:
        return [
            Copy(part.tensor, expert * part.nbytes, part.nbytes, address + part.offset)
            for expert, address in zip(experts.tolist(), addresses.tolist(), strict=True)
            for part in self.parts
        ]

    def copies_to_buffer(self, experts: np.ndarray, buffer: int) -> list[Copy]:
        """Those that fill one buffer with the experts, which are in ascending order."""
        starts = [0, *(np.flatnonzero(np.diff(experts) != 1) + 1).tolist()]
        return [
            Copy(
                part.tensor,
                int(experts[start]) * part.nbytes,
                (stop - start) * part.nbytes,
                buffer + len(experts) * part.offset + start * part.nbytes,
            )
            for start, stop in zip(starts, [*starts[1:], len(experts)], strict=True)
            for part in self.parts
        ]

    def copies_in_buffer(self, experts: np.ndarray, held: np.ndarray, buffer: int) -> list[Copy]:
        """Where the parts of `experts` lie in a buffer that `copies_to_buffer` has filled with `held`."""
        return [
            Copy(tensor, expert * nbytes, nbytes, buffer + len(held) * offset + index * nbytes)
            for expert, index in zip(experts.tolist(), held.searchsorted(experts).tolist(), strict=True)
            for tensor, nbytes, offset in self.parts
        ]


class LayerCache:
    """One layer's cache. `wanted` is always a mask of its experts."""

    def __init__(self, layout: ExpertLayout, addresses: list[int], row: Columns[np.ndarray]) -> None:
        self.layout, self.addresses = layout, np.array(addresses, np.int64)  # by cache index, ascending
        self._owners, self._locked = row.owners[: len(addresses)], row.locked[: len(addresses)]
        self._uses = row.uses[: layout.count]
        self.ram: RamCache | None = None  # once loaded, if some experts are on disk

    @property
    def present(self) -> np.ndarray:
        return np.asarray(np.bincount(self._owners - NO_EXPERT, minlength=self.layout.count + 1)[1:] > 0)

    def addresses_of(self, experts: range) -> np.ndarray:
        """[experts, matrices]. Those of an expert that is not cached mean nothing."""
        starts = np.zeros(self.layout.count + 1, np.int64)  # the last is NO_EXPERT's
        starts[self._owners] = self.addresses
        return self.layout.addresses(starts[experts.start : experts.stop])

    def count_uses(self, counts: np.ndarray, tokens: int) -> None:
        eviction.count_uses(self._uses, counts, tokens)

    def evict_for(self, wanted: np.ndarray) -> np.ndarray:
        """Frees a cache index for each missing expert that is wanted, as far as the others allow."""
        missing = int(np.count_nonzero(wanted & ~self.present))
        indices = eviction.victims(self._owners, self._locked, self._uses, wanted, missing)
        self._owners[indices] = NO_EXPERT
        return indices

    def put(self, experts: np.ndarray, indices: np.ndarray) -> list[Copy]:
        """Enters the experts, and returns the copies that must follow."""
        self._owners[indices] = experts
        return self.layout.copies_to_cache(experts, self.addresses[indices])

    def retain(
        self, buffered: np.ndarray, buffer: int, wanted: np.ndarray, busy: np.ndarray
    ) -> tuple[list[Copy], list[Move]]:
        """Keeps the most used of a stream buffer's experts here, and the next most used in RAM.

        Those that they evict from here compete for RAM too. Nothing `wanted` leaves the device, and nothing
        `busy` leaves RAM. Returns what must be written back to RAM, and then moved within the device.
        """
        assert self.ram
        layout, uses = self.layout, self._uses
        entering, indices = eviction.replacements(self._owners, self._locked, uses, wanted, buffered)
        evicted, addresses = self._owners[indices], self.addresses[indices]
        sources, targets = layout.copies_in_buffer(entering, buffered, buffer), self.put(entering, indices)
        moves = [Move(old.target, old.nbytes, new.target) for old, new in zip(sources, targets, strict=True)]

        present, candidates = self.present, np.concatenate([evicted[evicted != NO_EXPERT], buffered])
        admitted = np.zeros(layout.count + 1, bool)  # the last is NO_EXPERT's
        admitted[self.ram.admit(candidates[~present[candidates]], uses, present, busy)] = True
        written = layout.copies_to_cache(evicted[admitted[evicted]], addresses[admitted[evicted]])
        return written + layout.copies_in_buffer(buffered[admitted[buffered]], buffered, buffer), moves


class ExpertCache:
    """The layers' caches share one table, which the device takes over until the host next needs it."""

    def __init__(
        self, specs: Sequence[MoESpec], layouts: Sequence[ExpertLayout], pool: range, device: torch.device
    ) -> None:
        places = _deal(specs, pool)
        width = max(2, *map(len, places))
        self.addresses = np.array([own + [pool.stop] * (width - len(own)) for own in places])
        self.expert_bytes = np.array([spec.expert_bytes for spec in specs])
        experts = max(spec.count for spec in specs)
        self._table = np.zeros((len(specs), 2 * width + experts), np.int32)
        self._owners, self._locked, self._uses = columns = self.columns(self._table)
        rows = [Columns(*row) for row in zip(*columns, strict=True)]
        self._layers = list(map(LayerCache, layouts, places, rows))
        self.device_table = torch.tensor(self._table, device=device)
        self._readback, self._on_device = Readback(self.device_table), False
        self.permanent = np.zeros_like(self._owners, bool)
        self._lent, self._end = np.zeros_like(self.permanent), pool.stop
        self.clear()
        self.end_at(pool.stop)
        self.hits = self.misses = self.bytes_moved = 0  # since loading

    @property
    def layers(self) -> list[LayerCache]:
        self._to_host()
        return self._layers

    def columns(self, table: Table) -> Columns[Table]:
        width = self.addresses.shape[1]
        return Columns(table[:, :width], table[:, width : 2 * width], table[:, 2 * width :])

    def to_device(self, *, read_only: bool = False) -> None:
        """Hands the table over to passes that fetch for themselves. A `read_only` one gets a locked copy."""
        if self._on_device and not read_only:
            return
        self._to_host()
        table = self._table.copy()
        self.columns(table).locked[:] |= read_only
        self.device_table.copy_(torch.from_numpy(table), non_blocking=True)
        self._on_device = not read_only

    @cached_property
    def device_not_for_cpu(self) -> Tensor:
        """int32 [layers, experts]: like `owners`, but it lists those on disk too. See `tell_cpu_experts`."""
        return torch.zeros(self._uses.shape, dtype=torch.int32, device=self.device_table.device)

    def tell_cpu_experts(self) -> None:
        """Lets the device know which experts the CPU cannot take, for a pass that the host sends to."""
        if not self.layers[0].ram:
            self.to_device(read_only=True)
            return
        listed = np.full_like(self._uses, NO_EXPERT)
        for row, own in zip(listed, self.layers, strict=True):
            assert own.ram
            experts = np.flatnonzero(own.present | ~own.ram.present)
            row[experts] = experts
        self.device_not_for_cpu.copy_(torch.from_numpy(listed), non_blocking=True)

    def lock(self, counts: Sequence[int]) -> None:
        """So many of each layer's first cache indices keep their experts. No pass may borrow them."""
        self._to_host()
        self.permanent = np.arange(self._owners.shape[1]) < np.array(counts)[:, None]
        self._locked |= self.permanent

    def clear(self) -> None:
        """Forgets all that a pass could have written."""
        self._to_host()
        np.copyto(self._owners, NO_EXPERT, where=~self.permanent)
        self._uses.fill(0)  # the passes that compile kernels count whatever their scratch holds

    def end_at(self, address: int) -> None:
        """Uses only the memory below `address`, and forgets the experts above it."""
        self._to_host()
        beyond = (self.addresses + self.expert_bytes[:, None] > address) | self._lent
        self._owners[beyond], self._locked[:], self._end = NO_EXPERT, beyond | self.permanent, address

    def lend(self, memory: range) -> None:
        """Leaves these addresses to the KV cache, in place of the last, and forgets the experts there."""
        ends = self.addresses + self.expert_bytes[:, None]
        self._lent = (ends > memory.start) & (self.addresses < memory.stop)
        self.end_at(self._end)

    def _to_host(self) -> None:
        """Waits for the device, if that has the table."""
        if self._on_device:
            self._readback.start()
            self._table[:], self._on_device = self._readback.result(), False


def _deal(specs: Sequence[MoESpec], pool: range) -> list[list[int]]:
    """Gives the pool's addresses to the layers in turn, so that borrowing its end costs each alike."""
    addresses: list[list[int]] = [[] for _ in specs]
    address = pool.start
    for layer in placement_order(tuple(specs)):
        if address + specs[layer].expert_bytes <= pool.stop:
            addresses[layer].append(address)
            address += specs[layer].expert_bytes
    return addresses
