"""Sparse attention: a cheap indexer selects the top-k earlier tokens, so attention's cost stops growing."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.operands import (
    MAX_GEMV_TOKENS,
    SCORE_ALIGNMENT,
    AttentionParams,
    CompressedKV,
    Shortlist,
)
from headrace.layers.attention.gqa import Attention
from headrace.layers.attention.head_indexer import HeadIndexer
from headrace.layers.attention.kv_cache import FullCache, KVStore
from headrace.layers.attention.mla import LatentAttention
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops, align_words
from headrace.layers.rope import Rope
from headrace.layers.weights import RotationRule, SlotRecord

MAX_HEADS, MAX_HEAD_SIZE, MAX_BLOCK, MAX_TOP_K = 64, 128, 16, 8192
SCORES_PER_TOKEN = 8192  # of scratch memory; in a longer context, queries are scored a few at a time
KV_SPLITS = 32  # as in flash-decoding, for so few queries that the GPU would otherwise idle


def max_selected(loader: WeightLoader, block: int = 1) -> int:
    """Returns the most KV entries that a query attends to: the top-k, and the unfinished block."""
    top_k = loader.count("attention.indexer.top_k")
    if block > MAX_BLOCK or top_k > MAX_TOP_K or top_k % block:
        loader.refuse(f"selecting {top_k} tokens in blocks of {block} is not implemented")
    return top_k + block - 1


def alloc_splits(ops: Ops, out: Tensor) -> tuple[Tensor, Tensor] | None:
    """Allocates the partial results of split-KV attention into `out`, unless there are many queries."""
    if len(out) > MAX_GEMV_TOKENS:
        return None
    shape = MAX_GEMV_TOKENS, out.shape[1], KV_SPLITS
    return ops.scratch.alloc(out.dtype, *shape, out.shape[2]), ops.scratch.alloc(torch.float32, *shape)


class TopKSelector:
    """Lists each query's best blocks: their compressed entries or, if `list_tokens`, all their tokens."""

    def __init__(self, loader: WeightLoader, rope: Rope | None, *, list_tokens: bool) -> None:
        self.heads = heads = loader.count("attention.indexer.head_count")
        self.size = size = loader.count("attention.indexer.key_length")
        rope_size = rope.size if rope else 0
        if heads > MAX_HEADS or not rope_size <= size <= MAX_HEAD_SIZE or size % 2:
            loader.refuse(f"an indexer with {heads} heads of {size}, {rope_size} rotated, is not implemented")
        self.rope, self.list_tokens = rope, list_tokens
        self.context = loader.options.context or loader.count("context_length")

    def select(
        self, ops: Ops, q: Tensor, weights: Tensor | None, keys: CompressedKV, batch: Batch, out: Tensor,
        shortlist: Shortlist | None = None,
    ) -> None:  # fmt: skip
        count = MAX_GEMV_TOKENS * (self.context // keys.block + SCORE_ALIGNMENT) + len(q) * SCORES_PER_TOKEN
        scores, keys = ops.scratch.alloc(torch.int32, count), keys._replace(max_rows=self.context)
        ops.kernels.select_blocks(q, weights, keys, self.list_tokens, shortlist, batch.slices, scores, out)


class BlockIndexer(TopKSelector):
    """Qwen's indexer, which scores each block of tokens by the mean of their keys.

    A KV entry holds the token's own key and, if it ends a block, the block's, so any token can be rewound to.
    """

    rope: Rope

    def __init__(self, loader: WeightLoader, rope: Rope) -> None:
        super().__init__(loader, rope, list_tokens=True)
        self.block = loader.count("attention.compress_ratios")
        self.length = max_selected(loader, self.block)
        self.query = Linear.load(loader, "indexer.q_proj", self.heads * self.size, loader.width)
        self.key = Linear.load(loader, "indexer.k_proj", self.size, loader.width)
        self.q_norm, self.k_norm = (Norm.load(loader, f"indexer.{x}_norm", self.size) for x in "qk")
        self.cache = _index_cache(loader, 2 * self.size, "never")

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Returns int32 [tokens, length]: the KV entries that each token attends to."""
        selected = ops.scratch.alloc(torch.int32, len(x), self.length)
        with ops.scratch.scope():
            keys = self.write_keys(ops, x, batch)
            q = self.query(ops, x, ops.dtype).view(len(x), -1, self.size)
            self.rope(ops, self.q_norm(ops, q, out=q), batch)
            self.select(ops, q, None, keys, batch, selected)
        return selected

    def write_keys(self, ops: Ops, x: Tensor, batch: Batch) -> CompressedKV:
        tokens, alloc = len(x), ops.scratch.alloc
        cached = self.cache.tensor(ops)
        entries, starts = alloc(ops.dtype, tokens, 1, 2 * self.size), alloc(torch.int64, tokens)
        own, pooled = entries[:, 0].split(self.size, 1)
        self.key.into(ops, x, own)
        self.cache.write(ops, entries, batch)
        keys = cached.head_prefix(self.size)
        ops.kernels.pool_keys(keys, None, self.block, batch.slices, batch.positions, pooled, starts)
        firsts = replace(batch, positions=starts, mrope=batch.mrope and batch.mrope.back(self.block - 1))
        self.rope(ops, self.k_norm(ops, pooled, out=pooled)[:, None], firsts)
        self.cache.write(ops, entries, batch)
        return CompressedKV(cached.values[self.block - 1 :, 0, self.size :], self.block, cached.anchor)


class SparseAttention(Attention):
    """Grouped-query attention over the tokens that an indexer selects."""

    cache: FullCache

    def __init__(self, loader: WeightLoader, rope: Rope, *, by_head: bool = False, **options: Any) -> None:
        super().__init__(loader, rope, **options)
        self.indexer = HeadIndexer(loader, rope) if by_head else BlockIndexer(loader, rope)

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        super().write_kv(ops, x, batch)
        self.indexer.write_keys(ops, x, batch)

    def attend(self, ops: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        cache, selected = self.cache, self.indexer(ops, x, batch)
        cache.write(ops, k, v, batch)
        out = ops.scratch.alloc(q.dtype, *q.shape)
        q, splits = cache.rotate_k(ops, q), alloc_splits(ops, out)
        keys, values = cache.keys.tensor(ops), cache.values.tensor(ops)
        ops.kernels.attend_sparse(q, keys, values, selected, batch.slices, self.params, splits, out)
        return cache.rotate_v(ops, out)


class LightningIndexer(TopKSelector):
    """DeepSeek's indexer. Its queries come from attention's query latent; each token weights its heads."""

    def __init__(self, loader: WeightLoader, rope: Rope | None, *, list_tokens: bool) -> None:
        super().__init__(loader, rope, list_tokens=list_tokens)
        q_rank = loader.count("attention.q_lora_rank")
        self.query = Linear.load(loader, "indexer.attn_q_b", self.heads * self.size, q_rank)
        self.weights = Linear.load(loader, "indexer.proj", self.heads, loader.width)

    def __call__(
        self, ops: Ops, x: Tensor, q_latent: Tensor, keys: CompressedKV, batch: Batch, out: Tensor,
        shortlist: Shortlist | None = None,
    ) -> None:  # fmt: skip
        with ops.scratch.scope():
            q = self.query(ops, q_latent, ops.dtype).view(len(x), -1, self.size)
            if self.rope:
                self.rope(ops, q, batch)
            self.select(ops, q, self.weights(ops, x), keys, batch, out, shortlist)


class IndexerOptions(NamedTuple):
    """What differs between the families' lightning indexers."""

    rope: Rope | None
    block: int = 1  # tokens that share a key
    epsilon: float = 1e-6  # of the keys' LayerNorm, unless the file states one
    rotated: RotationRule = "always"  # the keys in a slot file


class IndexerKeys:
    """Computes and caches a lightning indexer's keys, one per `block` tokens.

    If `block` > 1, a KV entry holds the token's key, its gate and, if it ends a block, the gated mean.
    """

    def __init__(self, loader: WeightLoader, size: int, options: IndexerOptions) -> None:
        self.rope, self.size, self.block, pooled = options.rope, size, options.block, options.block > 1
        self.key = Linear.load(loader, "indexer.attn_k", size, loader.width)
        self.epsilon = loader.real("attention.layer_norm_epsilon", options.epsilon)
        self.weight = loader.vector("indexer.k_norm.weight", size)
        self.bias = loader.vector("indexer.k_norm.bias", size)
        self.gate = Linear.load(loader, "indexer_compressor_gate", size, loader.width) if pooled else None
        self.gate_biases = (
            loader.vector("indexer_compressor_ape.weight", self.block, size) if pooled else None
        )
        self.cache = _index_cache(loader, 3 * size if pooled else size, options.rotated)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> CompressedKV:
        size, cached = self.size, self.cache.tensor(ops)
        entries = ops.scratch.alloc(ops.dtype, len(x), 1, cached.size)
        keys = self.key(ops, x)
        ops.kernels.layer_norm(keys, ops[self.weight], ops[self.bias], self.epsilon, entries[:, 0, :size])
        if self.rope:
            self.rope(ops, entries, batch)
        if self.gate and self.gate_biases:
            self.gate.into(ops, x, entries[:, 0, size:-size])
            self.cache.write(ops, entries, batch)
            biases, starts = ops[self.gate_biases].view(-1, size), ops.scratch.alloc(torch.int64, len(x))
            pooled = entries[:, 0, -size:]
            ops.kernels.pool_keys(
                cached.head_prefix(2 * size),
                biases,
                self.block,
                batch.slices,
                batch.positions,
                pooled,
                starts,
            )
        self.cache.write(ops, entries, batch)
        return CompressedKV(cached.values[self.block - 1 :, 0, -size:], self.block, cached.anchor)


class SparseLatentAttention(LatentAttention):
    """MLA over the tokens listed in `batch.aux`. A layer with no indexer reuses an earlier layer's list."""

    def __init__(
        self, loader: WeightLoader, rope: Rope | None, softmax_gain: float, indexer: IndexerOptions,
        *, has_indexer: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(loader, rope, softmax_gain)
        self.length, self.indexer = max_selected(loader, indexer.block), None
        if self.q_lora is None:
            loader.refuse("an indexer needs low-rank queries, and attn_q_a is missing")
        if has_indexer:
            self.indexer = LightningIndexer(loader, indexer.rope, list_tokens=True)
            self.indexer_keys = IndexerKeys(loader, self.indexer.size, indexer)
        elif any(record.role == "index" for record in loader.records):
            loader.ignore_prefix("indexer")  # some files repeat the earlier layer's
        else:
            loader.refuse(f"layer {loader.index} is to reuse a selection, but no indexer comes before it")

    def query_latent(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """Also runs the indexer, whose queries come from the same latent."""
        latent = super().query_latent(ops, x, batch)
        if self.indexer:
            with ops.scratch.scope():
                self.indexer(ops, x, latent, self.indexer_keys(ops, x, batch), batch, self._selected(batch))
        return latent

    def attend(self, ops: Ops, q: Tensor, batch: Batch, params: AttentionParams, out: Tensor) -> None:
        kv, selected, splits = self.cache.tensor(ops), self._selected(batch), alloc_splits(ops, out)
        ops.kernels.attend_sparse(q, kv, None, selected, batch.slices, params, splits, out)

    def _selected(self, batch: Batch) -> Tensor:
        assert batch.aux is not None
        return batch.aux[:, : self.length]


class IndexedLatentAttention(SparseLatentAttention):
    """Has an indexer of its own, whose selection is passed to no other layer."""

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        selected = ops.scratch.alloc(torch.int32, len(x), align_words(self.length))
        return super().__call__(ops, x, replace(batch, aux=selected))

    def write_kv(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        super().write_kv(ops, x, batch)
        if batch.aux is None:  # it is not about to attend, which would write the indexer's keys too
            self.indexer_keys(ops, x, batch)


def _index_cache(loader: WeightLoader, size: int, rotated: RotationRule) -> KVStore:
    cache = KVStore(loader, 1, size)
    loader.records.append(SlotRecord("index", loader.index, cache.values, rotated=rotated))
    return cache
