"""The device's memory, allocated once at load, and divided as `planner.memory` shows."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.errors import BudgetError
from headrace.kernels.operands import ExpertMatrices, Matrix
from headrace.layers.ops import Bindings
from headrace.layers.scratch import Scratch
from headrace.layers.weights import State, Vector
from headrace.models.model import Model
from headrace.offload.dense_weights import OffloadedMatrices
from headrace.offload.expert_cache import ExpertCache, ExpertLayout
from headrace.offload.staging import Copy
from headrace.offload.transfer import TableUpdate, TransferQueue
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.planner.workspace import WorkspacePlan
from headrace.sizes import format_size


class AddressTable:
    """Where kernels find each expert. A copy on the host saves sending entries that have not changed."""

    def __init__(self, memory: Tensor, layouts: Sequence[ExpertLayout], scratch: Scratch) -> None:
        self._memory, self._layouts = memory, layouts
        shapes = [(layout.count, len(layout.matrices)) for layout in layouts]
        sizes = list(map(math.prod, shapes))
        parts = scratch.alloc(torch.int64, sum(sizes)).split(sizes)
        self.layers = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self._known = dict[int, np.ndarray]()  # by layer

    def matrices(self, layer: int, experts: range) -> list[ExpertMatrices]:
        addresses = self.layers[layer][experts.start : experts.stop].unbind(1)
        return list(map(ExpertMatrices, self._layouts[layer].matrices, repeat(self._memory), addresses))

    def update(self, layer: int, experts: range, addresses: np.ndarray) -> list[TableUpdate]:
        """What must be sent for the entries of `experts` to be `addresses`."""
        entries = slice(experts.start, experts.stop)
        if layer not in self._known:
            self._known[layer] = np.full(self.layers[layer].shape, -1)
        known = self._known[layer][entries]
        if np.array_equal(known, addresses):
            return []
        known[:] = addresses
        return [TableUpdate(addresses, self.layers[layer][entries])]

    def invalidate(self) -> None:
        self._known.clear()


class Workspace(NamedTuple):
    scratch: Scratch
    table: AddressTable


class Arena:
    """A short pass has a workspace of its own, so it can run between the layers of a long one."""

    def __init__(self, model: Model, plan: MemoryPlan, device: torch.device) -> None:
        try:
            self.memory = torch.empty(plan.arena_bytes, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            size = format_size(plan.arena_bytes)
            raise BudgetError(f"{device} has no {size} free; lower --vram, --ram or -c") from error
        self.plan, cache_start = plan, plan.arena_bytes - plan.cache_bytes
        layouts = [ExpertLayout(experts) for experts in model.experts]
        self.cache = ExpertCache(
            plan.footprint.moe_specs, layouts, range(cache_start, plan.arena_bytes), device
        )

        loader, fixed = model.loader, Scratch(self.memory[: cache_start - plan.short_bytes])
        self.offloaded = OffloadedMatrices(loader.matrices, plan.footprint.offloaded, fixed)
        resident = (weight for weight in loader.matrices if weight not in self.offloaded.matrices)
        self._resident = {w: Matrix(w.layout, fixed.alloc(torch.uint8, w.layout.nbytes)) for w in resident}
        arrays: dict[Vector | State, Tensor] = {v: fixed.alloc(torch.float32, v.size) for v in loader.vectors}
        for state in loader.states:
            if state.per == "sequence":
                arrays[state] = fixed.alloc(state.dtype, plan.footprint.state_count, *state.shape)
            elif not plan.elastic:  # or else `ElasticStorage` places it
                arrays[state] = fixed.alloc(state.dtype, plan.context, *state.shape)
        self.places = Bindings(self._resident | self.offloaded.matrices, arrays)

        scratch = Scratch(self.memory[cache_start - plan.short_bytes : cache_start])
        self.short = Workspace(scratch, AddressTable(self.memory, layouts, scratch))
        self._long_table = AddressTable(self.memory, layouts, scratch)
        # Free between passes, since it is the end of the short workspace.
        self.spare = self.memory[cache_start - plan.workspace_for(SHORT_PASS).buffer_bytes : cache_start]

    def load_weights(self, transfers: TransferQueue) -> None:
        """Copies in all the weights that stay on the device."""
        for handle, array in self.places.arrays.items():
            if isinstance(handle, Vector):
                array.copy_(torch.tensor(handle.read()))
        transfers.send_now(
            [
                Copy(w.tensor, w.start, w.layout.nbytes, self.address(m.data))
                for w, m in self._resident.items()
            ]
        )

    def address(self, view: Tensor) -> int:
        return view.data_ptr() - self.memory.data_ptr()

    @contextmanager
    def workspace(self, plan: WorkspacePlan) -> Iterator[Workspace]:
        if plan.tokens <= SHORT_PASS:
            with self.short.scratch.scope():
                yield self.short
            return
        self.cache.end_at(len(self.memory) - plan.nbytes)
        try:
            yield Workspace(Scratch(self.memory[-plan.nbytes :]), self._long_table)
        finally:
            self.cache.end_at(len(self.memory))
