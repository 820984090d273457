"""What compressed attention remembers: the latest tokens, and one entry for each block of earlier ones."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from headrace.formats.slot_file import Compression
from headrace.kernels.operands import AttentionParams, CompressedKV, NormRope
from headrace.layers.attention import kv_cache
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.sparse import room_for_parts
from headrace.layers.linear import Linear, project, project_into
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import SlotRecord, State, Turned, Vector

ALIGNED_VALUES = 16  # kernels read rows that are so far apart in wide pieces


class Ring:
    """The latest `tokens` of each sequence, each at its position modulo the length."""

    def __init__(self, loader: WeightLoader, tokens: int, width: int) -> None:
        shape = tokens + kv_cache.WINDOW_SLACK, 1, width
        self.state = loader.state(State("sequence", shape, torch.float16, kv_cache.WINDOW_SLACK))

    @contextmanager
    def taking(self, ops: Ops, x: Tensor, batch: Batch) -> Iterator[Tensor]:
        ring = ops[self.state]
        with kv_cache.remembering(ops, [x[:, None]], [ring], batch):
            yield ring[:, :, 0]


class EntryStore:
    """An entry lies across the cells of its block's tokens, so the pool needs no other kind of state."""

    def __init__(self, loader: WeightLoader, kind: Compression, size: int, rotated: Turned) -> None:
        self.block, self.size = kind.block, size
        share = -(-size // (kind.block * ALIGNED_VALUES)) * ALIGNED_VALUES
        self.state = loader.state(State("token", (share,), torch.float16))
        loader.records.append(
            SlotRecord("entries", loader.index, self.state, rotated=rotated, compression=kind, size=size)
        )

    def entries(self, ops: Ops, columns: slice = slice(None)) -> CompressedKV:
        cells = ops[self.state]
        shape = max(0, len(cells) + 1 - self.block), self.size
        return CompressedKV(cells.as_strided(shape, cells.stride())[:, columns], self.block)


class Finisher:
    """Makes entries of rows."""

    def __init__(self, loader: WeightLoader, norm: str, size: int, rope: Rope) -> None:
        self.weight, self.epsilon = loader.vector(f"{norm}.weight", size), Norm.bare(loader).epsilon
        self.frequencies = rope.frequencies

    def __call__(
        self, ops: Ops, x: Tensor, batch: Batch, out: CompressedKV,
        pooling: tuple[Tensor, Tensor] | None = None, unrotated: Tensor | None = None,
    ) -> None:  # fmt: skip
        finish = NormRope(ops[self.weight], self.epsilon, ops[self.frequencies])
        ops.kernels.compress(x, pooling, finish, batch.slices, out, unrotated)


class Compressor:
    """An entry is a gated mean of its block's tokens. `placed` gates depend on the place in the block too."""

    def __init__(
        self, loader: WeightLoader, name: str, kind: Compression, rope: Rope, *, placed: bool
    ) -> None:
        block, width, name = kind.block, kind.width, f"{name}_compressor"
        self.finish = Finisher(loader, f"{name}_norm", width * block // kind.window, rope)
        self.projections = [
            Linear.load(loader, f"{name}_{part}", width, loader.count("embedding_length"))
            for part in ("kv", "gate")[:block]
        ]
        self.ring = None
        if block > 1:
            zeros = Vector(block * width, lambda: np.zeros(block * width, np.float32))
            self.biases = (
                loader.vector(f"{name}_ape.weight", block, width) if placed else loader.computed(zeros)
            )
            self.ring = Ring(loader, kind.window, 2 * width)
            loader.records.append(
                SlotRecord("unfinished", loader.index, self.ring.state, compression=kind, biases=self.biases)
            )

    def __call__(
        self, ops: Ops, x: Tensor, batch: Batch, out: CompressedKV, unrotated: Tensor | None = None
    ) -> None:
        with ops.scratch.scope():
            width = self.projections[0].weight.rows
            rows = ops.scratch.alloc(ops.dtype, len(x), len(self.projections) * width)
            project_into(ops, x, self.projections, rows.split(width, 1))
            if self.ring is None:
                self.finish(ops, rows, batch, out, None, unrotated)
                return
            with self.ring.taking(ops, rows, batch) as ring:
                self.finish(ops, rows, batch, out, (ring, ops[self.biases].view(-1, width)), unrotated)


# MERGED: Attention over a window of tokens and the compressed rest. One head serves as every key and value.
History = Callable[[Ops, Tensor, Tensor, Batch], tuple[CompressedKV, Tensor | None]]
"""From the layer's input and that of its queries: the entries, and unless it is all, those that each sees."""


class CompressedAttention:
    """Since keys are values, an answer has to be rotated back. Groups of heads then share a projection."""

    def __init__(self, loader: WeightLoader, rope: Rope, history: History | None, *, head_norm: bool) -> None:
        width, heads, size = (
            loader.count("embedding_length"),
            loader.count("attention.head_count"),
            head_size(loader),
        )
        rank, window = loader.count("attention.q_lora_rank"), loader.count("attention.sliding_window")
        groups, group_rank = (loader.count(f"attention.output_{key}") for key in ("group_count", "lora_rank"))
        if heads % groups or size % 2:
            loader.refuse(f"{heads} heads of {size} in {groups} groups are not implemented")
        self.rope, self.unrope, self.history, self.size, self.groups = (
            rope,
            rope.backwards(loader),
            history,
            size,
            groups,
        )
        self.query_down = Linear.load(loader, "attn_q_a", rank, width)
        self.query_norm = Norm.load(loader, "attn_q_a_norm", rank)
        self.query = Linear.load(loader, "attn_q_b", heads * size, rank)
        self.head_norm = Norm.bare(loader) if head_norm else None
        self.key, self.key_norm = (
            Linear.load(loader, "attn_kv", size, width),
            Norm.load(loader, "attn_kv_a_norm", size),
        )
        self.sinks, self.sight = (
            loader.vector("attn_sinks.weight", heads),
            AttentionParams(size**-0.5, window),
        )
        self.ring = Ring(loader, window, size)
        loader.records.append(SlotRecord("keys", loader.index, self.ring.state, window=window))
        self.by_group = Linear.load(loader, "attn_output_a", groups * group_rank, heads // groups * size)
        self.output = Linear.load(loader, "attn_output_b", width, groups * group_rank)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        grouped = ops.scratch.alloc(ops.dtype, len(x), self.by_group.weight.rows)
        with ops.scratch.scope():
            mixed = self._attend(ops, x, batch)
            self.unrope(ops, mixed, batch)
            self.by_group.into(ops, *(y.view(len(x), self.groups, -1) for y in (mixed, grouped)))
        return self.output(ops, grouped)

    def _attend(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        narrowed, k = project(ops, x, [self.query_down, self.key], torch.float32)
        narrowed, k = self.query_norm(ops, narrowed), self.key_norm(ops, k)
        entries, chosen = self.history(ops, x, narrowed, batch) if self.history else (None, None)
        q = self.query(ops, narrowed, ops.dtype).view(len(x), -1, self.size)
        if self.head_norm:
            self.head_norm(ops, q, out=q)
        self.rope(ops, q, batch)
        self.rope(ops, k[:, None], batch)
        sight, parts = self.sight._replace(sinks=ops[self.sinks]), room_for_parts(ops, q)
        with self.ring.taking(ops, k, batch) as ring:
            ops.kernels.attend_compressed(q, k, ring, entries, chosen, batch.slices, sight, parts, q)
        return q
