"""Handles to a layer's weights and state. The layer holds the handle, and the engine places the memory."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from headrace.formats.gguf import StoredTensor
from headrace.formats.slot_file import Compression
from headrace.kernels.operands import Layout

Scope = Literal["token", "sequence"]  # these strings are hashed into stored conversations
RotationRule = Literal["never", "if_quantized", "always"]


@dataclass(frozen=True, eq=False)
class Weight:
    """A matrix: a range of rows of a GGUF tensor, or the same range of each expert in it."""

    tensor: StoredTensor
    rows: int
    first_row: int = 0

    @property
    def layout(self) -> Layout:
        return Layout(self.tensor.type, self.rows, self.tensor.shape[-1])

    @property
    def start(self) -> int:
        """Bytes into the tensor, or into each expert's part of it."""
        return self.first_row * self.layout.row_bytes


@dataclass(frozen=True, eq=False)
class Vector:
    """Flat float32 values, read or computed when the model loads."""

    size: int
    read: Callable[[], np.ndarray]

    def map(self, function: Callable[[np.ndarray], np.ndarray], size: int | None = None) -> "Vector":
        return Vector(size or self.size, lambda: function(self.read()))


@dataclass(frozen=True, eq=False)
class State:
    """An array that a layer keeps per token (KV entries) or per sequence (recurrent state).

    KV entries are append-only. Recurrent state is read from one state index and written to another, both
    given by the sequence slice. A layer needs to do nothing more for commits, checkpoints and rollback.
    """

    per: Scope
    shape: tuple[int, ...]
    dtype: torch.dtype
    slack: int = 0  # of a sliding-window cache: tokens held beyond the window, so that it can rewind
    of_mtp_head: bool = False  # it affects only draft tokens, so zeros can stand in for it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False)
class SlotRecord:
    """Maps a state to one of its layer's arrays in a llama.cpp slot file.

    "history" is a convolution's state and "matrices" an SSM's. "entries" are compressed KV entries, and
    "unfinished" the tokens that have yet to be compressed.
    """

    role: Literal["keys", "values", "latents", "index", "history", "matrices", "entries", "unfinished"]
    layer: int
    state: State
    scales: State | None = None  # if the state is quantized
    rotation: int = 0  # size of the Hadamard rotation applied before quantizing
    window: int = 0
    chunked: bool = False
    appended: bool = False  # follows another history of its layer in the file, and shares its type
    rotated: RotationRule = "if_quantized"  # when the file's rows are rotated
    unused_values: int = 0  # in each row of zeros that the file has beside an indexer's keys
    compression: Compression | None = None  # of "entries" and "unfinished"
    size: int = 0  # of a compressed entry
    biases: Vector | None = None  # [block, width]; the file adds them to the logits of unfinished blocks
