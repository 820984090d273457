"""Multi-head latent attention: one short cached vector a token stands for every head's key and value.

Queries are taken into the latent's space and answers out of it, so the cache is never expanded.
"""

import torch
from torch import Tensor

from headrace.kernels.operands import KV_QUANT_BLOCK, AttentionParams
from headrace.layers.attention.kv_cache import CellStore
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import SlotRecord

RANKS = (*range(KV_QUANT_BLOCK, 257, KV_QUANT_BLOCK), 512)
MOST_ROTATED = 64


class LatentAttention:
    """A head's query and key have a plain part, then a rotated one. All heads share the rotated key."""

    def __init__(self, loader: WeightLoader, rope: Rope | None, gain: float) -> None:
        if loader.has("attn_kv_b.weight") and not loader.has("attn_k_b.weight"):
            loader.refuse("attn_kv_b in one piece is an old layout that is not implemented; get a newer file")
        loader.ignore("attn_kv_b.weight")
        width, heads = loader.count("embedding_length"), loader.count("attention.head_count")
        rank, query_rank = loader.count("attention.kv_lora_rank"), loader.count("attention.q_lora_rank", 0)
        size, value_size = (
            loader.count("attention.key_length_mla"),
            loader.count("attention.value_length_mla"),
        )
        rotated = rope.size if rope else 0
        if rank not in RANKS or not rotated <= min(size - 1, MOST_ROTATED):
            loader.refuse(f"a latent of {rank} with {rotated} of {size} rotated is not implemented")
        self.rope, self.heads, self.rank, self.plain, self.value_size = (
            rope,
            heads,
            rank,
            size - rotated,
            value_size,
        )

        self.query_bottleneck = None
        if query_rank and loader.has("attn_q_a.weight"):
            down, norm = (
                Linear.load(loader, "attn_q_a", query_rank, width),
                Norm.load(loader, "attn_q_a_norm", query_rank),
            )
            self.query_bottleneck = down, norm
            self.query = Linear.load(loader, "attn_q_b", heads * size, query_rank)
        else:
            self.query = Linear.load(loader, "attn_q", heads * size, width)
        self.latent = Linear.load(loader, "attn_kv_a_mqa", rank + rotated, width)
        self.latent_norm = Norm.load(loader, "attn_kv_a_norm", rank)
        self.into_latent = Linear.load(loader, "attn_k_b", heads, rank, self.plain)
        self.out_of_latent = Linear.load(loader, "attn_v_b", heads, value_size, rank)
        self.output = Linear.load(loader, "attn_output", width, heads * value_size)
        self.cache = CellStore(loader, 1, rank + rotated, loader.options.quantized_keys)
        loader.records.append(
            SlotRecord("latents", loader.index, self.cache.values, self.cache.scales, rotated="never")
        )
        self.sight = AttentionParams(gain / size**0.5)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        tokens, alloc = x.shape[0], ops.scratch.alloc
        self.remember(ops, x, batch)
        values = alloc(ops.dtype, tokens, self.heads, self.value_size)
        with ops.scratch.scope():
            q, mixed = self._queries(ops, x, batch), alloc(ops.dtype, tokens, self.heads, self.rank)
            self.attend(ops, q, batch, mixed)
            self.out_of_latent.into(ops, mixed, values)
        return self.output(ops, values.flatten(1))

    def attend(self, ops: Ops, q: Tensor, batch: Batch, out: Tensor) -> None:
        cells = self.cache.cells(ops)
        ops.kernels.attend(q, cells, cells.head_prefix(self.rank), batch.slices, self.sight, out)

    def narrowed(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """What the queries are made from."""
        if self.query_bottleneck is None:
            return x
        down, norm = self.query_bottleneck
        return norm(ops, down(ops, x, torch.float32))

    def remember(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        latent = self.latent(ops, x, ops.dtype)[:, None]
        self.latent_norm(ops, latent[:, 0, : self.rank], out=latent[:, 0, : self.rank])
        if self.rope:
            self.rope(ops, latent[..., self.rank :], batch)
        self.cache.write(ops, latent, batch)

    def _queries(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """[tokens, heads, rank + rotated]"""
        out = ops.scratch.alloc(ops.dtype, x.shape[0], self.heads, self.latent.weight.rows)
        with ops.scratch.scope():
            q = self.query(ops, self.narrowed(ops, x, batch), ops.dtype).view(x.shape[0], self.heads, -1)
            self.into_latent.into(ops, q[..., : self.plain], out[..., : self.rank])
            if self.rope:
                ops.kernels.copy(q[..., self.plain :], out[..., self.rank :])
                self.rope(ops, out[..., self.rank :], batch)
        return out
