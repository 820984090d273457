"""DeepSeek-V4's attention: over a sliding window, and one compressed entry per block of earlier tokens."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from headrace.formats.slot_file import Compression
from headrace.kernels.operands import AttentionParams, CompressedKV, NormRope
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.kv_cache import add_window_state, updating_windows
from headrace.layers.attention.sparse import alloc_splits
from headrace.layers.linear import Linear, project, project_into
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import RotationRule, SlotRecord, Vector

ROW_ALIGNMENT = 16  # values; kernels can then use wide loads

History = Callable[[Ops, Tensor, Tensor, Batch], tuple[CompressedKV, Tensor | None]]
"""Maps a layer's input and query latent to the compressed entries and each token's selection (None: all)."""


class CompressedStore:
    """Spreads each compressed entry over the KV entries of its block, so it needs no other kind of state."""

    def __init__(self, loader: WeightLoader, kind: Compression, size: int, rotated: RotationRule) -> None:
        self.block, self.size = kind.block, size
        per_token = -(-size // (kind.block * ROW_ALIGNMENT)) * ROW_ALIGNMENT
        self.state = loader.add_state("token", (per_token,), torch.float16)
        record = SlotRecord("entries", loader.index, self.state, rotated=rotated, compression=kind, size=size)
        loader.records.append(record)

    def entries(self, ops: Ops, columns: slice = slice(None)) -> CompressedKV:
        stored = ops[self.state]
        shape = max(0, len(stored) + 1 - self.block), self.size
        return CompressedKV(
            stored.as_strided(shape, stored.stride())[:, columns], self.block, ops.anchor(self.state)
        )


class EntryWriter:
    """Pools rows if asked to, applies RMSNorm and RoPE, and stores the results as compressed entries."""

    def __init__(self, loader: WeightLoader, norm: str, size: int, rope: Rope) -> None:
        self.weight, self.epsilon = loader.vector(f"{norm}.weight", size), Norm.of(loader).epsilon
        self.frequencies = rope.frequencies

    def __call__(
        self, ops: Ops, x: Tensor, batch: Batch, out: CompressedKV,
        pooling: tuple[Tensor, Tensor] | None = None, unrotated: Tensor | None = None,
    ) -> None:  # fmt: skip
        norm_rope = NormRope(ops[self.weight], self.epsilon, ops[self.frequencies])
        ops.kernels.compress(x, pooling, norm_rope, batch.slices, out, unrotated)


class Compressor:
    """Compresses each block of tokens to their gated mean. With `ape`, a gate has a positional bias."""

    def __init__(self, loader: WeightLoader, name: str, kind: Compression, rope: Rope, *, ape: bool) -> None:
        block, width, name = kind.block, kind.width, f"{name}_compressor"
        self.write = EntryWriter(loader, f"{name}_norm", width * block // kind.window, rope)
        parts = ("kv", "gate") if block > 1 else ("kv",)
        self.projections = [Linear.load(loader, f"{name}_{part}", width, loader.width) for part in parts]
        self.width, self.window = width, None
        if block > 1:
            zeros = Vector(block * width, lambda: np.zeros(block * width, np.float32))
            biases = loader.raw_vector(f"{name}_ape.weight", block, width) if ape else zeros
            self.biases = loader.add_vector(biases)
            self.window = add_window_state(loader, kind.window, 1, 2 * width)
            record = SlotRecord("unfinished", loader.index, self.window, compression=kind, biases=self.biases)
            loader.records.append(record)

    def __call__(
        self, ops: Ops, x: Tensor, batch: Batch, out: CompressedKV, unrotated: Tensor | None = None
    ) -> None:
        with ops.scratch.scope():
            rows = ops.scratch.alloc(ops.dtype, len(x), len(self.projections) * self.width)
            project_into(ops, x, self.projections, rows.split(self.width, 1))
            if self.window is None:
                self.write(ops, rows, batch, out, None, unrotated)
                return
            window, biases = ops[self.window], ops[self.biases].view(-1, self.width)
            with updating_windows(ops, [rows[:, None]], [window], batch):
                self.write(ops, rows, batch, out, (window[:, :, 0], biases), unrotated)


class CompressedAttention:
    """One KV head serves as both key and value, so the output needs the inverse RoPE.

    The output projection is low-rank, with one down-projection per group of heads.
    """

    def __init__(
        self, loader: WeightLoader, rope: Rope, history: History | None, *, q_head_norm: bool
    ) -> None:
        width, heads, size = loader.width, loader.count("attention.head_count"), head_size(loader)
        q_rank, window = loader.count("attention.q_lora_rank"), loader.count("attention.sliding_window")
        groups = loader.count("attention.output_group_count")
        rank = loader.count("attention.output_lora_rank")
        if heads % groups or size % 2:
            loader.refuse(f"{heads} heads of {size} in {groups} groups are not implemented")
        self.rope, self.inverse_rope = rope, rope.inverse(loader)
        self.history, self.size, self.groups = history, size, groups
        self.q_down = Linear.load(loader, "attn_q_a", q_rank, width)
        self.q_norm = Norm.load(loader, "attn_q_a_norm", q_rank)
        self.q_up = Linear.load(loader, "attn_q_b", heads * size, q_rank)
        self.q_head_norm = Norm.of(loader) if q_head_norm else None
        self.kv = Linear.load(loader, "attn_kv", size, width)
        self.kv_norm = Norm.load(loader, "attn_kv_a_norm", size)
        self.sinks = loader.vector("attn_sinks.weight", heads)
        self.params = AttentionParams(size**-0.5, window)
        self.window = add_window_state(loader, window, 1, size)
        loader.records.append(SlotRecord("keys", loader.index, self.window, window=window))
        self.output_down = Linear.load(loader, "attn_output_a", groups * rank, heads // groups * size)
        self.output_up = Linear.load(loader, "attn_output_b", width, groups * rank)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        grouped = ops.scratch.alloc(ops.dtype, len(x), self.output_down.weight.rows)
        with ops.scratch.scope():
            out = self._attend(ops, x, batch)
            self.inverse_rope(ops, out, batch)
            self.output_down.into(ops, *(y.view(len(x), self.groups, -1) for y in (out, grouped)))
        return self.output_up(ops, grouped)

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        """Fills the sliding window without attending. The layer must have no history."""
        kv = self.kv_norm(ops, self.kv(ops, x))[:, None]
        self.rope(ops, kv, batch)
        ops.kernels.store_sliding_window(kv, ops[self.window], batch.segments)

    def _attend(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        q_latent, kv = project(ops, x, [self.q_down, self.kv], torch.float32)
        q_latent, kv = self.q_norm(ops, q_latent), self.kv_norm(ops, kv)
        entries, selected = self.history(ops, x, q_latent, batch) if self.history else (None, None)
        q = self.q_up(ops, q_latent, ops.dtype).view(len(x), -1, self.size)
        if self.q_head_norm:
            self.q_head_norm(ops, q, out=q)
        self.rope(ops, q, batch)
        self.rope(ops, kv[:, None], batch)
        params, splits = self.params._replace(sinks=ops[self.sinks]), alloc_splits(ops, q)
        with updating_windows(ops, [kv[:, None]], [ops[self.window]], batch):
            window = ops[self.window][:, :, 0]
            ops.kernels.attend_compressed(q, kv, window, entries, selected, batch.slices, params, splits, q)
        return q
