"""The arena, and every weight in it."""

import numpy as np
import torch
from torch import Tensor

from headrace.blocks.ops import Places, Scratch
from headrace.blocks.weights import State, Vector, Weight
from headrace.errors import BudgetError
from headrace.kernels.backend import Backend
from headrace.kernels.operands import Matrix
from headrace.models.model import Model
from headrace.plan.footprint import CARRY_SLOTS
from headrace.plan.memory import MemoryPlan
from headrace.progress import Progress
from headrace.sizes import format_size
from headrace.tiers.cache import shelve
from headrace.tiers.card_link import CardLink
from headrace.tiers.link import Copy, Link
from headrace.tiers.packing import Packing


class Store:
    def __init__(self, model: Model, backend: Backend, plan: MemoryPlan) -> None:
        self.plan = plan
        self.arena = _allocate(plan.arena_bytes, backend.device)
        self.link = (
            CardLink(self.arena) if self.arena.is_cuda else Link(self.arena, expands=not backend.decodes)
        )
        self.packings = [Packing(layer.experts, backend) for layer in model.layers]
        self.pool = range(plan.arena_bytes - plan.pool_bytes, plan.arena_bytes)
        self.shelves = shelve(plan.footprint.banks, self.pool)
        self.bytes_moved = 0  # of experts, since loading ended

        source, fixed = model.source, Scratch(self.arena[: self.pool.start - plan.short_bytes])
        matrices: dict[Weight, Matrix] = {}
        for weight in source.matrices:
            layout = backend.held(weight.layout)
            matrices[weight] = Matrix(layout, fixed.take(torch.uint8, layout.nbytes))
        arrays: dict[Vector | State, Tensor] = {v: fixed.take(torch.float32, v.size) for v in source.vectors}
        for state in source.states:
            count = plan.context if state.per == "token" else CARRY_SLOTS
            arrays[state] = fixed.take(state.dtype, count, *state.shape)
        self.places = Places(matrices, arrays)

    def load(self, pin_limit: int, progress: Progress) -> None:
        """Bring in all that stays, and as many experts as the cache holds."""
        if isinstance(self.link, CardLink) and self.plan.streams:
            self.link.pin([t for packing in self.packings for t in packing.tensors], pin_limit, progress)
        for handle, array in self.places.arrays.items():
            if isinstance(handle, Vector):
                array.copy_(torch.tensor(handle.read()))
            elif handle.per == "sequence":
                array.zero_()
        copies = [
            Copy(w.tensor, w.first_row * w.layout.row_bytes, w.layout.nbytes, self.address(matrix.data))
            for w, matrix in self.places.matrices.items()
        ]
        for shelf, packing in zip(self.shelves, self.packings, strict=True):
            for slot, address in enumerate(shelf.addresses.tolist()):
                copies += packing.copies(np.array([slot]), address)
                shelf.slot_of[slot] = slot
        done, total, step = 0, sum(copy.nbytes for copy in copies), 96
        for start in range(0, len(copies), step):
            self.link.send(copies[start : start + step], after=[self.link.mark()])
            self.link.wait(self.link.latest())
            done += sum(copy.nbytes for copy in copies[start : start + step])
            progress("Loading", done, total)

    def address(self, view: Tensor) -> int:
        return view.data_ptr() - self.arena.data_ptr()

    def end_cache_at(self, address: int) -> None:
        for shelf in self.shelves:
            shelf.end_at(address)


def _allocate(nbytes: int, device: torch.device) -> Tensor:
    try:
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    except RuntimeError as error:
        raise BudgetError(f"{device} has no {format_size(nbytes)} free; lower --vram, --ram or -c") from error
