"""Where an expert's matrices lie within a slot, and the copies that put them there."""

from typing import NamedTuple

import numpy as np

from headrace.formats.gguf import StoredTensor
from headrace.layers.experts import Experts
from headrace.layers.scratch import aligned
from headrace.offload.reads import Copy
from headrace.planner.footprint import stored_layouts


class Part(NamedTuple):
    """One expert's share of a tensor."""

    tensor: StoredTensor
    nbytes: int
    offset: int  # in a slot for one expert


class Packing:
    """A slot for n experts has each tensor's n parts side by side, as the file does.

    Neighbouring experts then travel in one copy. A cache slot is the case n = 1.
    """

    def __init__(self, experts: Experts) -> None:
        tensors = {weight.tensor.name: weight.tensor for weight in experts.matrices}
        self._parts: dict[str, Part] = {}
        offset = 0
        for name, layout in stored_layouts(experts).items():
            self._parts[name] = Part(tensors[name], layout.nbytes, offset)
            offset += aligned(layout.nbytes)
        self.parts, self.tensors = list(self._parts.values()), list(tensors.values())
        self.layouts = [weight.layout for weight in experts.matrices]
        owners = [self._parts[weight.tensor.name] for weight in experts.matrices]
        self._offsets = np.array([part.offset for part in owners])
        self._strides = np.array([part.nbytes for part in owners])
        self._shifts = np.array([weight.first_row * weight.layout.row_bytes for weight in experts.matrices])

    def addresses(self, slots: np.ndarray, count: int = 1) -> np.ndarray:
        """[slots * count, matrices]: those of each expert in slots that hold `count` each."""
        within = count * self._offsets + np.arange(count)[:, None] * self._strides + self._shifts
        return np.asarray(slots[:, None, None] + within).reshape(-1, len(self.layouts))

    def copies_to_cache(self, experts: np.ndarray, slots: np.ndarray) -> list[Copy]:
        return [
            Copy(part.tensor, expert * part.nbytes, part.nbytes, slot + part.offset)
            for expert, slot in zip(experts.tolist(), slots.tolist(), strict=True)
            for part in self._parts.values()
        ]

    def copies_to_ring(self, experts: np.ndarray, slot: int) -> list[Copy]:
        """Fill one slot with the experts, which are in ascending order."""
        starts = [0, *(np.flatnonzero(np.diff(experts) != 1) + 1).tolist()]
        return [
            Copy(
                part.tensor,
                int(experts[start]) * part.nbytes,
                (stop - start) * part.nbytes,
                slot + len(experts) * part.offset + start * part.nbytes,
            )
            for start, stop in zip(starts, [*starts[1:], len(experts)], strict=True)
            for part in self._parts.values()
        ]
