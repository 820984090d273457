"""The experts on the device: a cache for each layer. It keeps the tables; callers move the bytes."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from headrace.formats.gguf import StoredTensor
from headrace.kernels import eviction
from headrace.kernels.operands import NO_EXPERT
from headrace.layers.moe import Experts
from headrace.layers.scratch import aligned
from headrace.offload.staging import Copy
from headrace.planner.footprint import MoESpec, stored_layouts
from headrace.planner.placement import placement_order

COUNTERS = 3  # at the end of each layer's row of the cache table
DISK_COST = 16  # of a miss that is read from disk, in misses that RAM holds
Table = TypeVar("Table", np.ndarray, Tensor)


class Columns(NamedTuple, Generic[Table]):
    """The parts of the cache table, each [layers, ...]. `DeviceLayerCache` describes a row's."""

    owners: Table
    locked: Table
    uses: Table
    totals: Table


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
        self._shifts = np.array([weight.first_row * weight.layout.row_bytes for weight in experts.matrices])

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


class LayerCache:
    """One layer's cache. `wanted` is always a mask of its experts."""

    def __init__(self, layout: ExpertLayout, addresses: list[int], row: Columns[np.ndarray]) -> None:
        self.layout, self.addresses = layout, np.array(addresses, np.int64)  # by cache index, ascending
        self._owners, self._locked = row.owners[: len(addresses)], row.locked[: len(addresses)]
        self._uses = row.uses[: layout.count]
        self.on_disk = 0  # so many of the first experts are not in RAM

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
        """Frees a cache index for each missing expert that is wanted, in order, as far as the others allow.

        One that RAM holds does not replace one from disk that is worth more, which is most of them.
        """
        missing = np.flatnonzero(wanted & ~self.present)
        worth = self._uses * np.where(np.arange(len(wanted)) < self.on_disk, DISK_COST, 1)
        indices = eviction.victims(self._owners, self._locked, worth, wanted, len(missing))
        old, new = self._owners[indices], missing[: len(indices)]
        loses = (old != NO_EXPERT) & (old < self.on_disk) & (new >= self.on_disk) & (worth[old] > worth[new])
        indices = indices[: np.argmax(loses)] if loses.any() else indices
        self._owners[indices] = NO_EXPERT
        return indices

    def put(self, experts: np.ndarray, indices: np.ndarray) -> list[Copy]:
        """Enters the experts, and returns the copies that must follow."""
        self._owners[indices] = experts
        return self.layout.copies_to_cache(experts, self.addresses[indices])


class ExpertCache:
    """The layers' caches share one `table`, so that the device can take it over for a pass."""

    def __init__(
        self, specs: Sequence[MoESpec], layouts: Sequence[ExpertLayout], pool: range, device: torch.device
    ) -> None:
        places = _deal(specs, pool)
        width = max(2, *map(len, places))
        self.addresses = np.array([own + [pool.stop] * (width - len(own)) for own in places])
        self.expert_bytes = np.array([spec.expert_bytes for spec in specs])
        experts = max(spec.count for spec in specs)
        self.table = np.zeros((len(specs), 2 * width + experts + COUNTERS), np.int32)
        self.owners, self._locked, self._uses, _ = columns = self.columns(self.table)
        rows = [Columns(*row) for row in zip(*columns, strict=True)]
        self.layers = list(map(LayerCache, layouts, places, rows))
        self.permanent = np.zeros_like(self.owners, bool)
        self.clear()
        self.end_at(pool.stop)
        self.device_table = torch.tensor(self.table, device=device)  # valid during a pass that uses it
        self.hits = self.misses = self.bytes_moved = 0  # since loading

    def columns(self, table: Table) -> Columns[Table]:
        width = self.addresses.shape[1]
        owners, locked, rest = table[:, :width], table[:, width : 2 * width], table[:, 2 * width :]
        return Columns(owners, locked, rest[:, :-COUNTERS], rest[:, -COUNTERS:])

    def lock(self, counts: Sequence[int]) -> None:
        """So many of each layer's first cache indices keep their experts. No pass may borrow them."""
        self.permanent = np.arange(self.owners.shape[1]) < np.array(counts)[:, None]
        self._locked |= self.permanent

    def clear(self) -> None:
        """Forgets all that a pass could have written."""
        np.copyto(self.owners, NO_EXPERT, where=~self.permanent)
        self._uses.fill(0)  # the passes that compile kernels count whatever their scratch holds

    def end_at(self, address: int) -> None:
        """Uses only the memory below `address`, and forgets the experts above it."""
        beyond = self.addresses + self.expert_bytes[:, None] > address
        self.owners[beyond], self._locked[:] = NO_EXPERT, beyond | self.permanent


def _deal(specs: Sequence[MoESpec], pool: range) -> list[list[int]]:
    """Gives the pool's addresses to the layers in turn, so that borrowing its end costs each alike."""
    addresses: list[list[int]] = [[] for _ in specs]
    address = pool.start
    for layer in placement_order(tuple(specs)):
        if address + specs[layer].expert_bytes <= pool.stop:
            addresses[layer].append(address)
            address += specs[layer].expert_bytes
    return addresses
