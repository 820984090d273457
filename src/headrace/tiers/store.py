"""The arena, and every weight in it."""

import logging

import numpy as np
import torch
from torch import Tensor

from headrace.blocks.ops import Places
from headrace.blocks.scratch import Scratch
from headrace.blocks.weights import State, Vector
from headrace.errors import BudgetError
from headrace.kernels.operands import Matrix
from headrace.models.model import Model
from headrace.plan.memory import MemoryPlan
from headrace.progress import Progress
from headrace.sizes import format_size
from headrace.tiers.cache import shelve
from headrace.tiers.card_link import CardLink
from headrace.tiers.link import Copy, Link
from headrace.tiers.packing import Packing

log = logging.getLogger(__name__)


class Store:
    def __init__(self, model: Model, device: torch.device, plan: MemoryPlan) -> None:
        self.plan = plan
        self.arena = _allocate(plan.arena_bytes, device)
        self.link = CardLink(self.arena) if self.arena.is_cuda else Link(self.arena)
        self.packings = [Packing(layer.experts) for layer in model.layers]
        self.pool = range(plan.arena_bytes - plan.pool_bytes, plan.arena_bytes)
        self.shelves = shelve(plan.footprint.banks, self.pool)
        self.bytes_moved = 0  # of experts, since loading ended

        source, fixed = model.source, Scratch(self.arena[: self.pool.start - plan.short_bytes])
        matrices = {w: Matrix(w.layout, fixed.take(torch.uint8, w.layout.nbytes)) for w in source.matrices}
        arrays: dict[Vector | State, Tensor] = {v: fixed.take(torch.float32, v.size) for v in source.vectors}
        for state in source.states:
            count = plan.context if state.per == "token" else plan.footprint.carry_slots
            arrays[state] = fixed.take(state.dtype, count, *state.shape)
        self.places = Places(matrices, arrays)

    def load(self, pin_limit: int, progress: Progress) -> None:
        """Bring in all that stays on the card."""
        if isinstance(self.link, CardLink):
            self._pin_experts(self.link, pin_limit, progress)
        for handle, array in self.places.arrays.items():
            if isinstance(handle, Vector):
                array.copy_(torch.tensor(handle.read()))
        self._bring(
            [
                Copy(w.tensor, w.first_row * w.layout.row_bytes, w.layout.nbytes, self.address(matrix.data))
                for w, matrix in self.places.matrices.items()
            ]
        )

    def fill_cache(self, progress: Progress) -> None:
        """Put an expert in every empty slot."""
        shelves = list(zip(self.shelves, self.packings, strict=True))
        for done, (shelf, packing) in enumerate(shelves, 1):
            slots = shelf.vacate(np.ones_like(shelf.present))
            experts = np.flatnonzero(~shelf.present)[: len(slots)]
            self._bring(packing.copies_to_cache(experts, shelf.addresses[slots]))
            shelf.slot_of[experts] = slots
            progress("Loading", done, len(shelves))
        self.bytes_moved = 0
        if isinstance(self.link, CardLink) and not self.plan.streams:
            self.link.unpin()  # they were pinned only to load faster

    def _pin_experts(self, link: CardLink, limit: int, progress: Progress) -> None:
        tensors = [tensor for packing in self.packings for tensor in packing.tensors]
        total, pinned = sum(tensor.nbytes for tensor in tensors), link.pin(tensors, limit, progress)
        if pinned < total and self.plan.streams:
            cause = "the RAM budget allows" if total > limit else "the system pins"
            sizes = format_size(pinned), format_size(total)
            log.warning(
                "%s only %s of %s of experts; the rest go through a slower staging ring", cause, *sizes
            )

    def _bring(self, copies: list[Copy]) -> None:
        self.link.send(copies, after=[self.link.mark()])
        self.link.wait(self.link.latest())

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
