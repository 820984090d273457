"""MiniMax's indexer: each KV head selects its own blocks of tokens, by the best key in each."""

import torch
from torch import Tensor

from headrace.kernels.operands import MAX_GEMV_TOKENS, KVTensor
from headrace.layers.attention.gqa import head_counts, head_size
from headrace.layers.attention.kv_cache import KVStore
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import SlotRecord

BLOCKS = (16, 32, 64, 128)
MAX_HEADS, MAX_HEAD_SIZE, MAX_TOP_K = 16, 128, 64
SCORES_PER_TOKEN = 4096  # of scratch memory; in a longer context, queries are scored a few at a time


class HeadIndexer:
    def __init__(self, loader: WeightLoader, rope: Rope) -> None:
        keys = "head_count", "key_length", "block_size", "top_k", "local_blocks"
        heads, size, block, top_k, local = (loader.count(f"attention.indexer.{key}") for key in keys)
        if heads != head_counts(loader)[1] or heads > MAX_HEADS or not rope.size <= size <= MAX_HEAD_SIZE:
            loader.refuse(f"an indexer with {heads} heads of {size}, {rope.size} rotated, is not implemented")
        if block not in BLOCKS or not local < top_k <= MAX_TOP_K:
            loader.refuse(f"selecting {top_k} blocks of {block}, {local} of them local, is not implemented")
        self.rope, self.local, self.shape = rope, local, (heads, top_k, block)
        self.context_blocks = -(-(loader.options.context or loader.count("context_length")) // block)
        self.query = Linear.load(loader, "indexer.q_proj", heads * size, loader.width)
        self.key = Linear.load(loader, "indexer.k_proj", size, loader.width)
        self.q_norm, self.k_norm = (Norm.load(loader, f"indexer.{x}_norm", size) for x in "qk")
        self.cache = KVStore(loader, 1, size)
        loader.records.append(
            SlotRecord(
                "index", loader.index, self.cache.values, rotated="never", unused_values=head_size(loader)
            )
        )

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Returns int32 [tokens, KV heads, length]: the KV entries that each attends to."""
        tokens, heads = len(x), self.shape[0]
        row = heads * self.context_blocks
        selected = ops.scratch.alloc(torch.int32, tokens, *self.shape)
        with ops.scratch.scope():
            keys = self.write_keys(ops, x, batch)
            q = self.query(ops, x, ops.dtype).view(tokens, heads, -1)
            self.rope(ops, self.q_norm(ops, q, out=q), batch)
            scores = ops.scratch.alloc(
                torch.int32, MAX_GEMV_TOKENS * row + tokens * min(row, SCORES_PER_TOKEN)
            )
            scores = scores[: len(scores) // row * row].view(-1, heads, self.context_blocks)
            ops.kernels.select_by_head(q, keys, self.local, batch.slices, scores, selected)
        return selected.flatten(2)

    def write_keys(self, ops: Ops, x: Tensor, batch: Batch) -> KVTensor:
        k = self.key(ops, x, ops.dtype)[:, None]
        self.rope(ops, self.k_norm(ops, k, out=k), batch)
        self.cache.write(ops, k, batch)
        return self.cache.tensor(ops)
