"""Attention over the few tokens that a cheap indexer chooses, whose cost stops growing with the text."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.operands import CompressedKV
from headrace.layers.attention import Attention
from headrace.layers.basic import Linear, Norm
from headrace.layers.blueprint import Blueprint
from headrace.layers.indexer import Chooser, list_length, room_for_parts
from headrace.layers.kv_cache import CellStore, FullCache
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import Record


class BlockIndexer:
    """Scores each block of tokens by the mean of their keys.

    A cell has the token's own key and, if it ends a block, the block's. So any token can be gone back to.
    """

    def __init__(self, source: Blueprint, rope: Rope) -> None:
        self.choose, self.block = Chooser(source, rope, whole=True), source.count("attention.compress_ratios")
        width, heads, size = source.count("embedding_length"), self.choose.heads, self.choose.size
        self.rope, self.size, self.length = rope, size, list_length(source, self.block)
        self.query = Linear.load(source, "indexer.q_proj", heads * size, width)
        self.key = Linear.load(source, "indexer.k_proj", size, width)
        self.query_norm, self.key_norm = (Norm.load(source, f"indexer.{x}_norm", size) for x in "qk")
        self.cache = CellStore(source, 1, 2 * size, quantised=False)
        source.records.append(Record("index", source.index, self.cache.values, turned="never"))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The cells that each token is to see."""
        tokens, take = len(x), ops.scratch.take
        chosen = take(torch.int32, tokens, self.length)
        own_keys, block_keys = ops[self.cache.values][:, 0].split(self.size, 1)
        with ops.scratch.scope():
            cells, starts = take(ops.dtype, tokens, 1, 2 * self.size), take(torch.int64, tokens)
            own, pooled = cells[:, 0].split(self.size, 1)
            self.key.into(ops, x, own)
            self.cache.write(ops, cells, batch)
            ops.kernels.pool_keys(own_keys, None, self.block, batch.spans, pooled, starts)
            self.rope(ops, self.key_norm(ops, pooled, out=pooled)[:, None], replace(batch, positions=starts))
            self.cache.write(ops, cells, batch)

            q = self.query(ops, x, ops.dtype).view(tokens, -1, self.size)
            self.rope(ops, self.query_norm(ops, q, out=q), batch)
            self.choose(ops, q, None, CompressedKV(block_keys[self.block - 1 :], self.block), batch, chosen)
        return chosen


class SparseAttention(Attention):
    cache: FullCache

    def __init__(self, source: Blueprint, rope: Rope, **options: Any) -> None:
        super().__init__(source, rope, **options)
        self.indexer = BlockIndexer(source, rope)

    def attend(self, ops: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        cache, chosen = self.cache, self.indexer(ops, x, batch)
        cache.write(ops, k, v, batch)
        out = ops.scratch.take(q.dtype, *q.shape)
        cells = cache.keys.cells(ops), cache.values.cells(ops)
        ops.kernels.attend_sparse(
            cache.turn_keys(ops, q),
            *cells,
            chosen,
            batch.spans,
            self.sight.scale,
            room_for_parts(ops, out),
            out,
        )
        return cache.turn_values(ops, out)
