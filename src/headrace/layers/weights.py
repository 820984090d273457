"""Handles for what a block needs in memory. A block holds the handle; the engine decides the place."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from headrace.formats.gguf import StoredTensor
from headrace.formats.slot_file import Compression
from headrace.kernels.operands import Layout

Turned = Literal["never", "if quantised", "always"]


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix: some rows of a tensor in the file, or the same rows of each expert in it."""

    tensor: StoredTensor
    rows: int
    first_row: int = 0

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor.type, self.rows, self.tensor.shape[-1])

    def part(self, rows: range) -> "Weight":
        return Weight(self.tensor, len(rows), self.first_row + rows.start)


@dataclass(frozen=True, eq=False)
class Vector:
    """Float32 values, read or computed when the model loads."""

    size: int
    read: Callable[[], np.ndarray]

    def mapped(self, function: Callable[[np.ndarray], np.ndarray], size: int | None = None) -> "Vector":
        return Vector(size or self.size, lambda: function(self.read()))


@dataclass(frozen=True, eq=False)
class State:
    """What a block remembers: an array for each token (a cell), or for each sequence (a carry).

    Cells only ever grow. A carry is read from one slot and written to another, both named by the span,
    which is all that a block must do for commits, snapshots and rollback to work.
    """

    per: Literal["token", "sequence"]
    shape: tuple[int, ...]
    dtype: torch.dtype
    slack: int = 0  # if a carry is a ring of tokens: how many it holds beyond those needed to go on

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class SlotRecord:
    """Says which of a layer's arrays in a llama.cpp slot file a state is."""

    role: Literal["keys", "values", "latents", "index", "history", "matrices", "entries", "unfinished"]
    layer: int | None
    state: State
    scales: State | None = None  # if it is quantised
    rotation: int = 0  # the size of the one that it was given before that
    window: int = 0
    chunked: bool = False
    appended: bool = False  # to another history of its layer, whose type it shares
    rotated: Turned = "if quantised"  # when the file's rows are rotated
    compression: Compression | None = None  # that made these entries, or that these tokens wait for
    size: int = 0  # of an entry
    biases: Vector | None = None  # [block, width], which the file adds to the logits of unfinished blocks
