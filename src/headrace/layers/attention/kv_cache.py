"""What attention remembers: every token's keys and values, or only those in a window."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.operands import (
    KV_QUANT_BLOCK,
    MAX_GEMV_TOKENS,
    AttentionParams,
    KVTensor,
    Layout,
    LinearArgs,
    Matrix,
)
from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import SlotRecord, State, Vector

WINDOW_SLACK = 256  # how far back a window's ring can be rewound
RING_STEP = 128  # a ring is a whole number of the attention kernel's steps
MIN_HADAMARD_SIZE = 64


class CellStore:
    """Keys or values for each token, as float16 or Q8_0."""

    def __init__(self, loader: WeightLoader, heads: int, size: int, quantised: bool) -> None:
        if quantised and size % KV_QUANT_BLOCK:
            loader.refuse(
                f"a q8_0 cache needs heads of a multiple of {KV_QUANT_BLOCK}, and these have {size}"
            )
        self.values = loader.state(State("token", (heads, size), torch.int8 if quantised else torch.float16))
        self.scales = (
            loader.state(State("token", (heads, size // KV_QUANT_BLOCK), torch.float16))
            if quantised
            else None
        )

    def cells(self, ops: Ops) -> KVTensor:
        return KVTensor(ops[self.values], ops.optional(self.scales))

    def write(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        ops.kernels.store_kv(x, batch.kv_indices, self.cells(ops))


def hadamard(size: int) -> np.ndarray:
    shared_bits = np.arange(size)[:, None] & np.arange(size)
    return np.asarray((-1.0) ** np.bitwise_count(shared_bits) / size**0.5, np.float32)


class Rotation:
    """Hadamard's, on each `size` values; 0 is none. It spreads an outlier thin, and is its own inverse."""

    def __init__(self, loader: WeightLoader, size: int) -> None:
        self.size = size
        self.matrix = loader.computed(Vector(size * size, lambda: hadamard(size).ravel())) if size else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if self.matrix is None:
            return x
        out = ops.scratch.alloc(x.dtype, *x.shape)
        matrix = Matrix(Layout(Type.F32, self.size, self.size), ops[self.matrix].view(torch.uint8))
        runs, turned = x.view(-1, self.size), out.view(-1, self.size)
        if len(x) <= MAX_GEMV_TOKENS:  # the tokens choose the kernel, and not how many runs they have
            ops.kernels.fused_gemv(runs, [LinearArgs(matrix, turned)])
        else:
            ops.kernels.linear(runs, matrix, turned)
        return out


class FullCache:
    """Cells for the whole context. Quantised ones are rotated first, just as llama.cpp's are."""

    def __init__(self, loader: WeightLoader, heads: int, size: int) -> None:
        options, rotates = loader.options, size % MIN_HADAMARD_SIZE == 0
        self.keys = CellStore(loader, heads, size, options.quantized_keys)
        self.values = CellStore(loader, heads, size, options.quantized_values)
        largest_rotation = size & -size  # the power of two in it
        self.turn_keys = Rotation(loader, largest_rotation if rotates and options.quantized_keys else 0)
        self.turn_values = Rotation(loader, MIN_HADAMARD_SIZE if rotates and options.quantized_values else 0)

    def records(self, layer: int | None, sight: AttentionParams) -> list[SlotRecord]:
        keys, values, seen = self.keys, self.values, (sight.window, sight.chunked)
        return [
            SlotRecord("keys", layer, keys.values, keys.scales, self.turn_keys.size, *seen),
            SlotRecord("values", layer, values.values, values.scales, self.turn_values.size, *seen),
        ]

    def attend(
        self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, batch: Batch, sight: AttentionParams
    ) -> Tensor:
        self.write(ops, k, v, batch)
        return self.recall(ops, q, batch, sight)

    def write(self, ops: Ops, k: Tensor, v: Tensor, batch: Batch) -> None:
        self.keys.write(ops, self.turn_keys(ops, k), batch)
        self.values.write(ops, self.turn_values(ops, v), batch)

    def recall(self, ops: Ops, q: Tensor, batch: Batch, sight: AttentionParams) -> Tensor:
        """Attend to what has been written, by this layer or an earlier one."""
        out, keys, values = ops.scratch.alloc(q.dtype, *q.shape), self.keys.cells(ops), self.values.cells(ops)
        ops.kernels.attend(self.turn_keys(ops, q), keys, values, batch.slices, sight, out)
        return self.turn_values(ops, out)


@contextmanager
def remembering(ops: Ops, rows: Sequence[Tensor], rings: Sequence[Tensor], batch: Batch) -> Iterator[None]:
    """Write each of `rows` to its ring: in a step before the rings are read within, and otherwise after.

    Many tokens would overwrite what the first still sees. In a step, a guess must find the one before.
    """

    def write() -> None:
        for x, ring in zip(rows, rings, strict=True):
            ops.kernels.store_sliding_window(x, ring, batch.segments)

    if step := batch.slices.longest == 1:
        write()
    yield
    if not step:
        write()


class RingCache:
    """The latest tokens of each sequence, each at its position modulo the length."""

    def __init__(self, loader: WeightLoader, heads: int, size: int, length: int) -> None:
        self.keys, self.values = (
            loader.state(State("sequence", (length, heads, size), torch.float16, WINDOW_SLACK))
            for _ in range(2)
        )

    def records(self, layer: int | None, sight: AttentionParams) -> list[SlotRecord]:
        return [
            SlotRecord("keys", layer, self.keys, window=sight.window, chunked=sight.chunked),
            SlotRecord("values", layer, self.values, window=sight.window, chunked=sight.chunked),
        ]

    def attend(
        self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, batch: Batch, sight: AttentionParams
    ) -> Tensor:
        out, rings = ops.scratch.alloc(q.dtype, *q.shape), (ops[self.keys], ops[self.values])
        with remembering(ops, (k, v), rings, batch):
            ops.kernels.attend_sliding_window(q, (k, v), rings, batch.slices, sight, out)
        return out


def smallest_cache(loader: WeightLoader, heads: int, size: int, window: int) -> FullCache | RingCache:
    """A pass needs two rings, the one it reads and the one it writes. A short context may be less."""
    length = math.ceil((window + WINDOW_SLACK) / RING_STEP) * RING_STEP
    if window and 2 * length < (loader.options.context or math.inf):
        return RingCache(loader, heads, size, length)
    return FullCache(loader, heads, size)
