"""Latent attention over the tokens that an indexer chooses: the layer's own, or an earlier layer's."""

import torch
from torch import Tensor

from headrace.kernels.operands import CompressedKV
from headrace.layers.basic import Linear
from headrace.layers.blueprint import Blueprint
from headrace.layers.indexer import Indexer, list_length, room_for_parts
from headrace.layers.kv_cache import CellStore
from headrace.layers.latent_attention import LatentAttention
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import Record


class IndexKeys:
    """One for each token. Or for each `block` of them, and then a cell has the token's own key, its gate, and
    if it ends a block, their gated mean.
    """

    def __init__(self, source: Blueprint, rope: Rope | None, size: int, block: int) -> None:
        width, self.rope, self.size, self.block = source.count("embedding_length"), rope, size, block
        self.key, self.epsilon = (
            Linear.load(source, "indexer.attn_k", size, width),
            source.real("attention.layer_norm_epsilon", 1e-6),
        )
        self.weight, self.bias = (
            source.vector(f"indexer.k_norm.{part}", size) for part in ("weight", "bias")
        )
        self.gate = Linear.load(source, "indexer_compressor_gate", size, width) if block > 1 else None
        self.biases = source.vector("indexer_compressor_ape.weight", block, size) if block > 1 else None
        self.cache = CellStore(source, 1, size * (3 if block > 1 else 1), quantised=False)
        source.records.append(
            Record("index", source.index, self.cache.values, turned="never" if block > 1 else "always")
        )

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> CompressedKV:
        size, kept = self.size, ops[self.cache.values][:, 0]
        cells = ops.scratch.take(ops.dtype, len(x), 1, kept.shape[1])
        ops.kernels.layer_norm(
            self.key(ops, x), ops[self.weight], ops[self.bias], self.epsilon, cells[:, 0, :size]
        )
        if self.rope:
            self.rope(ops, cells, batch)
        if self.gate and self.biases:
            self.gate.into(ops, x, cells[:, 0, size:-size])
            self.cache.write(ops, cells, batch)
            biases, starts = ops[self.biases].view(-1, size), ops.scratch.take(torch.int64, len(x))
            ops.kernels.pool_keys(
                kept[:, :-size], biases, self.block, batch.spans, cells[:, 0, -size:], starts
            )
        self.cache.write(ops, cells, batch)
        return CompressedKV(kept[self.block - 1 :, -size:], self.block)


class SparseLatentAttention(LatentAttention):
    """The batch's notes hold each token's list of cells, which a layer that `chooses` writes anew."""

    def __init__(
        self, source: Blueprint, rope: Rope | None, gain: float, block: int, *, chooses: bool
    ) -> None:
        super().__init__(source, rope, gain)
        self.length, self.indexing = list_length(source, block), None
        if self.query_bottleneck is None:
            source.refuse("an indexer needs queries of low rank, and attn_q_a is missing")
        if chooses:
            indexer = Indexer(source, rope, whole=True)
            self.indexing = indexer, IndexKeys(source, rope, indexer.size, block)
        elif any(record.role == "index" for record in source.records):
            source.ignore_all("indexer")  # some files repeat the earlier layer's
        else:
            source.refuse(f"layer {source.index} is to reuse an indexer's choice, but none comes before it")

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
            q, cells, None, self._chosen(batch), batch.spans, self.sight.scale, parts, out
        )

    def _chosen(self, batch: Batch) -> Tensor:
        assert batch.notes is not None
        return batch.notes[:, : self.length]
