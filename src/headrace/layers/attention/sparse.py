"""Choosing the few blocks of earlier tokens that each query attends to."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.operands import MAX_GEMV_TOKENS, SCORE_ALIGNMENT, CompressedKV, Shortlist
from headrace.layers.attention.gqa import Attention
from headrace.layers.attention.kv_cache import CellStore, FullCache
from headrace.layers.attention.mla import LatentAttention
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import SlotRecord

MOST_HEADS, LARGEST_HEAD, LARGEST_BLOCK, MOST_CHOSEN = 64, 128, 16, 8192
SCORES_EACH = 8192  # room for each token. In a longer context, tokens take turns
PARTS = 32  # of its cells, for a query that would otherwise leave the card idle


def list_length(loader: WeightLoader, whole_block: int = 1) -> int:
    """The most cells that a query sees. Whole blocks are followed by the unfinished one."""
    budget = loader.count("attention.indexer.top_k")
    if whole_block > LARGEST_BLOCK or budget > MOST_CHOSEN or budget % whole_block:
        loader.refuse(f"choosing {budget} tokens in blocks of {whole_block} is not implemented")
    return budget + whole_block - 1


def room_for_parts(ops: Ops, out: Tensor) -> tuple[Tensor, Tensor] | None:
    """For attention over a list, whose answer is to go to `out`."""
    if len(out) > MAX_GEMV_TOKENS:
        return None
    shape = MAX_GEMV_TOKENS, out.shape[1], PARTS
    return ops.scratch.alloc(out.dtype, *shape, out.shape[2]), ops.scratch.alloc(torch.float32, *shape)


class Chooser:
    """Lists a block's entry or, if `whole`, its tokens."""

    def __init__(self, loader: WeightLoader, rope: Rope | None, *, whole: bool) -> None:
        heads, size = (
            loader.count("attention.indexer.head_count"),
            loader.count("attention.indexer.key_length"),
        )
        rotated = rope.size if rope else 0
        if heads > MOST_HEADS or not rotated <= size <= LARGEST_HEAD or size % 2:
            loader.refuse(f"an indexer with {heads} heads of {size}, {rotated} rotated, is not implemented")
        self.heads, self.size, self.whole = heads, size, whole
        self.context = loader.options.context or loader.count("context_length")

    def __call__(
        self, ops: Ops, q: Tensor, weights: Tensor | None, keys: CompressedKV, batch: Batch, out: Tensor,
        shortlist: Shortlist | None = None,
    ) -> None:  # fmt: skip
        scores = MAX_GEMV_TOKENS * (self.context // keys.block + SCORE_ALIGNMENT) + len(q) * SCORES_EACH
        room = ops.scratch.alloc(torch.int32, scores)
        ops.kernels.select_blocks(q, weights, keys, self.whole, shortlist, batch.slices, room, out)


class Indexer:
    """DeepSeek's: its queries come from attention's `narrowed` input, and each token weighs their heads."""

    def __init__(self, loader: WeightLoader, rope: Rope | None, *, whole: bool) -> None:
        self.rope, self.choose = rope, Chooser(loader, rope, whole=whole)
        self.size, heads = self.choose.size, self.choose.heads
        self.query = Linear.load(
            loader, "indexer.attn_q_b", heads * self.size, loader.count("attention.q_lora_rank")
        )
        self.weights = Linear.load(loader, "indexer.proj", heads, loader.count("embedding_length"))

    def __call__(
        self, ops: Ops, x: Tensor, narrowed: Tensor, keys: CompressedKV, batch: Batch, out: Tensor,
        shortlist: Shortlist | None = None,
    ) -> None:  # fmt: skip
        with ops.scratch.scope():
            q = self.query(ops, narrowed, ops.dtype).view(len(x), -1, self.size)
            if self.rope:
                self.rope(ops, q, batch)
            self.choose(ops, q, self.weights(ops, x), keys, batch, out, shortlist)


# MERGED: Attention over the few tokens that a cheap indexer chooses, whose cost stops growing with the text.
class BlockIndexer:
    """Scores each block of tokens by the mean of their keys.

    A cell has the token's own key and, if it ends a block, the block's. So any token can be gone back to.
    """

    def __init__(self, loader: WeightLoader, rope: Rope) -> None:
        self.choose, self.block = Chooser(loader, rope, whole=True), loader.count("attention.compress_ratios")
        width, heads, size = loader.count("embedding_length"), self.choose.heads, self.choose.size
        self.rope, self.size, self.length = rope, size, list_length(loader, self.block)
        self.query = Linear.load(loader, "indexer.q_proj", heads * size, width)
        self.key = Linear.load(loader, "indexer.k_proj", size, width)
        self.query_norm, self.key_norm = (Norm.load(loader, f"indexer.{x}_norm", size) for x in "qk")
        self.cache = CellStore(loader, 1, 2 * size, quantised=False)
        loader.records.append(SlotRecord("index", loader.index, self.cache.values, rotated="never"))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The cells that each token is to see."""
        tokens, alloc = len(x), ops.scratch.alloc
        chosen = alloc(torch.int32, tokens, self.length)
        own_keys, block_keys = ops[self.cache.values][:, 0].split(self.size, 1)
        with ops.scratch.scope():
            cells, starts = alloc(ops.dtype, tokens, 1, 2 * self.size), alloc(torch.int64, tokens)
            own, pooled = cells[:, 0].split(self.size, 1)
            self.key.into(ops, x, own)
            self.cache.write(ops, cells, batch)
            ops.kernels.pool_keys(own_keys, None, self.block, batch.slices, pooled, starts)
            self.rope(ops, self.key_norm(ops, pooled, out=pooled)[:, None], replace(batch, positions=starts))
            self.cache.write(ops, cells, batch)

            q = self.query(ops, x, ops.dtype).view(tokens, -1, self.size)
            self.rope(ops, self.query_norm(ops, q, out=q), batch)
            self.choose(ops, q, None, CompressedKV(block_keys[self.block - 1 :], self.block), batch, chosen)
        return chosen


class SparseAttention(Attention):
    cache: FullCache

    def __init__(self, loader: WeightLoader, rope: Rope, **options: Any) -> None:
        super().__init__(loader, rope, **options)
        self.indexer = BlockIndexer(loader, rope)

    def attend(self, ops: Ops, x: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:
        cache, chosen = self.cache, self.indexer(ops, x, batch)
        cache.write(ops, k, v, batch)
        out = ops.scratch.alloc(q.dtype, *q.shape)
        cells = cache.keys.cells(ops), cache.values.cells(ops)
        ops.kernels.attend_sparse(
            cache.turn_keys(ops, q),
            *cells,
            chosen,
            batch.slices,
            self.sight.scale,
            room_for_parts(ops, out),
            out,
        )
        return cache.turn_values(ops, out)


# MERGED: Latent attention over the tokens that an indexer chooses: the layer's own, or an earlier layer's.
class IndexKeys:
    """One for each token. Or for each `block` of them, and then a cell has the token's own key, its gate, and
    if it ends a block, their gated mean.
    """

    def __init__(self, loader: WeightLoader, rope: Rope | None, size: int, block: int) -> None:
        width, self.rope, self.size, self.block = loader.count("embedding_length"), rope, size, block
        self.key, self.epsilon = (
            Linear.load(loader, "indexer.attn_k", size, width),
            loader.real("attention.layer_norm_epsilon", 1e-6),
        )
        self.weight, self.bias = (
            loader.vector(f"indexer.k_norm.{part}", size) for part in ("weight", "bias")
        )
        self.gate = Linear.load(loader, "indexer_compressor_gate", size, width) if block > 1 else None
        self.biases = loader.vector("indexer_compressor_ape.weight", block, size) if block > 1 else None
        self.cache = CellStore(loader, 1, size * (3 if block > 1 else 1), quantised=False)
        loader.records.append(
            SlotRecord("index", loader.index, self.cache.values, rotated="never" if block > 1 else "always")
        )

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> CompressedKV:
        size, kept = self.size, ops[self.cache.values][:, 0]
        cells = ops.scratch.alloc(ops.dtype, len(x), 1, kept.shape[1])
        ops.kernels.layer_norm(
            self.key(ops, x), ops[self.weight], ops[self.bias], self.epsilon, cells[:, 0, :size]
        )
        if self.rope:
            self.rope(ops, cells, batch)
        if self.gate and self.biases:
            self.gate.into(ops, x, cells[:, 0, size:-size])
            self.cache.write(ops, cells, batch)
            biases, starts = ops[self.biases].view(-1, size), ops.scratch.alloc(torch.int64, len(x))
            ops.kernels.pool_keys(
                kept[:, :-size], biases, self.block, batch.slices, cells[:, 0, -size:], starts
            )
        self.cache.write(ops, cells, batch)
        return CompressedKV(kept[self.block - 1 :, -size:], self.block)


class SparseLatentAttention(LatentAttention):
    """The batch's notes hold each token's list of cells, which a layer that `chooses` writes anew."""

    def __init__(
        self, loader: WeightLoader, rope: Rope | None, gain: float, block: int, *, chooses: bool
    ) -> None:
        super().__init__(loader, rope, gain)
        self.length, self.indexing = list_length(loader, block), None
        if self.query_bottleneck is None:
            loader.refuse("an indexer needs queries of low rank, and attn_q_a is missing")
        if chooses:
            indexer = Indexer(loader, rope, whole=True)
            self.indexing = indexer, IndexKeys(loader, rope, indexer.size, block)
        elif any(record.role == "index" for record in loader.records):
            loader.ignore_all("indexer")  # some files repeat the earlier layer's
        else:
            loader.refuse(f"layer {loader.index} is to reuse an indexer's choice, but none comes before it")

    def narrowed(self, ops: Ops, x: Tensor, batch: Batch) -> Tensor:
        """The indexer's queries are made from it too."""
        narrowed = super().narrowed(ops, x, batch)
        if self.indexing:
            choose, keys = self.indexing
            with ops.scratch.scope():
                choose(ops, x, narrowed, keys(ops, x, batch), batch, self._chosen(batch))
        return narrowed

    def attend(self, ops: Ops, q: Tensor, batch: Batch, out: Tensor) -> None:
        cells, parts = self.cache.cells(ops), room_for_parts(ops, out)
        ops.kernels.attend_sparse(
            q, cells, None, self._chosen(batch), batch.slices, self.sight.scale, parts, out
        )

    def _chosen(self, batch: Batch) -> Tensor:
        assert batch.notes is not None
        return batch.notes[:, : self.length]
