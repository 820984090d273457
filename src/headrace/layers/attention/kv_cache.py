"""A layer's KV cache: every token's keys and values, or only those in a sliding window."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels import operands
from headrace.kernels.operands import KV_DTYPES, KV_QUANT_BLOCK, AttentionParams, KVTensor, Layout, Matrix
from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import SlotRecord, State, Vector

WINDOW_SLACK = 256  # tokens by which a sliding-window cache can be rewound
WINDOW_ALIGNMENT = 128  # its length is a whole number of the attention kernel's steps
MIN_HADAMARD_SIZE = 64


class KVStore:
    """One key or value per token and head, in one of the `CACHE_TYPES`."""

    def __init__(self, loader: WeightLoader, heads: int, size: int, type: str = "f16") -> None:
        (blocks, uneven), quantized = divmod(size, KV_QUANT_BLOCK), type != "f16"
        if quantized and uneven:
            loader.refuse(f"a {type} cache needs heads of a multiple of {KV_QUANT_BLOCK}, not {size}")
        items = size // 2 if type == "q4_0" else size
        self.values = loader.add_state("token", (heads, items), KV_DTYPES[Type[type.upper()]])
        self.scales = loader.add_state("token", (heads, blocks), torch.float16) if quantized else None

    def tensor(self, ops: Ops) -> KVTensor:
        anchors = ops.anchor(self.values), ops.anchor(self.scales)
        return KVTensor(ops[self.values], ops.optional(self.scales), *anchors)

    def write(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        ops.kernels.store_kv(x, batch.kv_indices, self.tensor(ops))


def hadamard(size: int) -> np.ndarray:
    shared_bits = np.arange(size)[:, None] & np.arange(size)
    return np.asarray((-1.0) ** np.bitwise_count(shared_bits) / size**0.5, np.float32)


class HadamardRotation:
    """Rotates each group of `size` values, to spread outliers. It is its own inverse. Size 0 does nothing."""

    def __init__(self, loader: WeightLoader, size: int) -> None:
        self.size = size
        self.matrix = loader.add_vector(Vector(size * size, lambda: hadamard(size).ravel())) if size else None

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        if self.matrix is None:
            return x
        out = ops.scratch.alloc(x.dtype, *x.shape)
        matrix = Matrix(Layout(Type.F32, self.size, self.size), ops[self.matrix].view(torch.uint8))
        groups, rotated = x.view(-1, self.size), out.view(-1, self.size)
        if len(x) <= operands.MAX_GEMV_TOKENS:  # the count of tokens picks the kernel, not that of groups
            ops.kernels.fused_gemv(groups, [operands.LinearArgs(matrix, rotated)])
        else:
            ops.kernels.linear(groups, matrix, rotated)
        return out


class FullCache:
    """Keys and values for the whole context. As in llama.cpp, they are rotated before they are quantized."""

    def __init__(
        self, loader: WeightLoader, heads: int, size: int, params: AttentionParams, value_size: int = 0
    ) -> None:
        options, value_size = loader.options, value_size or size
        self.keys = keys = KVStore(loader, heads, size, options.cache_type_k)
        self.values = values = KVStore(loader, heads, value_size, options.cache_type_v)
        # Keys are rotated in groups of the largest power of two in a head.
        k_size = size & -size if keys.scales and size % MIN_HADAMARD_SIZE == 0 else 0
        v_size = MIN_HADAMARD_SIZE if values.scales and value_size % MIN_HADAMARD_SIZE == 0 else 0
        self.rotate_k, self.rotate_v = HadamardRotation(loader, k_size), HadamardRotation(loader, v_size)
        mask = params.window, params.chunked
        loader.records.append(SlotRecord("keys", loader.index, keys.values, keys.scales, k_size, *mask))
        loader.records.append(SlotRecord("values", loader.index, values.values, values.scales, v_size, *mask))

    def attend(
        self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, batch: Batch, params: AttentionParams
    ) -> Tensor:
        self.write(ops, k, v, batch)
        return self.attend_cached(ops, q, batch, params)

    def write(self, ops: Ops, k: Tensor, v: Tensor, batch: Batch) -> None:
        self.keys.write(ops, self.rotate_k(ops, k), batch)
        self.values.write(ops, self.rotate_v(ops, v), batch)

    def attend_cached(self, ops: Ops, q: Tensor, batch: Batch, params: AttentionParams) -> Tensor:
        """Attends to what this layer or an earlier one has written."""
        keys, values = self.keys.tensor(ops), self.values.tensor(ops)
        out = ops.scratch.alloc(q.dtype, *q.shape[:2], values.size)
        ops.kernels.attend(self.rotate_k(ops, q), keys, values, batch.slices, params, out)
        return self.rotate_v(ops, out)


class SlidingWindowCache:
    """Keys and values for the last `tokens` of each sequence."""

    def __init__(
        self,
        loader: WeightLoader,
        heads: int,
        size: int,
        params: AttentionParams,
        tokens: int,
        value_size: int,
    ) -> None:
        self.keys, self.values = (add_window_state(loader, tokens, heads, n) for n in (size, value_size))
        loader.records += [
            SlotRecord("keys", loader.index, self.keys, window=params.window, chunked=params.chunked),
            SlotRecord("values", loader.index, self.values, window=params.window, chunked=params.chunked),
        ]

    def attend(
        self, ops: Ops, q: Tensor, k: Tensor, v: Tensor, batch: Batch, params: AttentionParams
    ) -> Tensor:
        out = ops.scratch.alloc(q.dtype, *q.shape[:2], v.shape[-1])
        windows = ops[self.keys], ops[self.values]
        with updating_windows(ops, (k, v), windows, batch):
            ops.kernels.attend_sliding_window(q, (k, v), windows, batch.slices, params, out)
        return out


def make_cache(
    loader: WeightLoader, heads: int, size: int, params: AttentionParams, value_size: int = 0
) -> FullCache | SlidingWindowCache:
    """Picks the smaller cache. A window counts twice: a forward pass reads one copy and writes another."""
    length = math.ceil((params.window + WINDOW_SLACK) / WINDOW_ALIGNMENT) * WINDOW_ALIGNMENT
    if params.window and 2 * length < (loader.options.context or math.inf):
        return SlidingWindowCache(loader, heads, size, params, length - WINDOW_SLACK, value_size or size)
    return FullCache(loader, heads, size, params, value_size)


def add_window_state(loader: WeightLoader, tokens: int, heads: int, size: int) -> State:
    """Declares a circular buffer per sequence, which holds each token at its position modulo the length."""
    return loader.add_state("sequence", (tokens + WINDOW_SLACK, heads, size), torch.float16, WINDOW_SLACK)


@contextmanager
def updating_windows(
    ops: Ops, rows: Sequence[Tensor], windows: Sequence[Tensor], batch: Batch
) -> Iterator[None]:
    """Writes each of `rows` to its window: before the body reads them in decode, and after it in prefill.

    In prefill, later tokens would overwrite what the first still sees. In decode, each draft token is a slice
    of its own, and must find the previous one in the window.
    """

    def write() -> None:
        for x, window in zip(rows, windows, strict=True):
            ops.kernels.store_sliding_window(x, window, batch.segments)

    if is_decode := batch.slices.longest == 1:
        write()
    yield
    if not is_decode:
        write()
