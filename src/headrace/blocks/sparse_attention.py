"""Attention over the few tokens that a cheap indexer chooses, whose cost stops growing with the text."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.blocks.attention import Attention
from headrace.blocks.basic import Linear, Norm
from headrace.blocks.blueprint import Blueprint
from headrace.blocks.kv_cache import CellStore, FullCache
from headrace.blocks.ops import Batch, Ops
from headrace.blocks.rope import Rope
from headrace.blocks.weights import Record
from headrace.kernels.operands import FEW_TOKENS, SCORES_STEP

MOST_HEADS, LARGEST_HEAD, LARGEST_BLOCK, MOST_CHOSEN = 64, 128, 16, 8192
SCORES_EACH = 8192  # room for each token. In a longer context, tokens take turns
PARTS = 32  # of its cells, for a query that would otherwise leave the card idle


class BlockIndexer:
    """Scores each block of tokens by the mean of their keys.

    A cell has the token's own key and, if it ends a block, the block's. So any token can be gone back to.
    """

    def __init__(self, source: Blueprint, rope: Rope) -> None:
        width, heads = source.count("embedding_length"), source.count("attention.indexer.head_count")
        size, budget = source.count("attention.indexer.key_length"), source.count("attention.indexer.top_k")
        block = source.count("attention.compress_ratios")
        if heads > MOST_HEADS or not rope.size <= size <= LARGEST_HEAD:
            source.refuse(f"an indexer with {heads} heads of {size}, {rope.size} rotated, is not implemented")
        if block > LARGEST_BLOCK or budget > MOST_CHOSEN or budget % block:
            source.refuse(f"choosing {budget} tokens in blocks of {block} is not implemented")
        self.rope, self.size, self.block, self.budget = rope, size, block, budget
        self.context = source.options.context or source.count("context_length")
        self.query = Linear.load(source, "indexer.q_proj", heads * size, width)
        self.key = Linear.load(source, "indexer.k_proj", size, width)
        self.query_norm, self.key_norm = (Norm.load(source, f"indexer.{x}_norm", size) for x in "qk")
        self.cache = CellStore(source, 1, 2 * size, quantised=False)
        source.records.append(Record("index", source.index, self.cache.values))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The cells that each token is to see."""
        tokens, take = len(x), ops.scratch.take
        chosen = take(torch.int32, tokens, self.budget + self.block - 1)
        own_keys, block_keys = ops[self.cache.values][:, 0].split(self.size, 1)
        with ops.scratch.scope():
            cells, starts = take(ops.narrow, tokens, 1, 2 * self.size), take(torch.int64, tokens)
            own, pooled = cells[:, 0].split(self.size, 1)
            self.key.into(ops, x, own)
            self.cache.write(ops, cells, batch)
            ops.kernels.pool(own_keys, self.block, batch.spans, pooled, starts)
            self.rope(ops, self.key_norm(ops, pooled, out=pooled)[:, None], replace(batch, positions=starts))
            self.cache.write(ops, cells, batch)

            q = self.query(ops, x, ops.narrow).view(tokens, -1, self.size)
            self.rope(ops, self.query_norm(ops, q, out=q), batch)
            room = FEW_TOKENS * (self.context // self.block + SCORES_STEP) + tokens * SCORES_EACH
            ops.kernels.choose(q, block_keys, self.block, batch.spans, take(torch.int32, room), chosen)
        return chosen


class SparseAttention(Attention):
    cache: FullCache

    def __init__(self, source: Blueprint, rope: Rope, **options: Any) -> None:
        super().__init__(source, rope, **options)
        self.indexer = BlockIndexer(source, rope)

    def attend(self, ops: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        cache, chosen, take = self.cache, self.indexer(ops, x, batch), ops.scratch.take
        cache.write(ops, k, v, batch)
        out, parts, shape = take(q.dtype, *q.shape), None, (FEW_TOKENS, q.shape[1], PARTS)
        if len(q) <= FEW_TOKENS:
            parts = take(q.dtype, *shape, self.size), take(torch.float32, *shape)
        cells = cache.keys.cells(ops), cache.values.cells(ops)
        ops.kernels.attend_chosen(
            cache.turn_keys(ops, q), *cells, chosen, batch.spans, self.sight.scale, parts, out
        )
        return cache.turn_values(ops, out)
