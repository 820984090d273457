"""DeepSeek-V4.1: V4 with entries and choices that layers share, and a memory of n-grams."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.formats.slot_file import Compression
from headrace.kernels.operands import CompressedKV, Layout, Matrix, Shortlist
from headrace.layers.attention.compressed import CompressedAttention, Compressor, EntryStore, Finisher
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.sparse import LARGEST_BLOCK, MOST_CHOSEN, Indexer, list_length
from headrace.layers.hyper_connections import MixedStreams
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import ROOT_SOFTPLUS, stated_gating
from headrace.layers.ngram_embedding import FoldingNgramTable
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops, whole_lines
from headrace.layers.rope import Rope
from headrace.models.deepseek4 import (
    MixingLayer,
    MixingModel,
    index_compression,
    main_layers,
    near_and_far_ropes,
)


class Notes:
    """What a token takes to later layers: the entries that it chose, its shortlist, and its n-grams' rows."""

    def __init__(self, loader: WeightLoader, ngram_bytes: int) -> None:
        self.length, self.groups, self.group = list_length(loader), 0, 0
        key = f"{loader.architecture}.attention.indexer.candidate_source_layer"
        self.shortlisting = loader.file.metadata.integer(key, -1)  # the layer that does
        if self.shortlisting >= 0:
            self.groups = loader.count("attention.indexer.candidate_top_k_blocks")
            self.group = loader.count("attention.indexer.candidate_block_size")
            if (
                self.groups > MOST_CHOSEN
                or self.group > LARGEST_BLOCK
                or (self.groups - 1) * self.group + 1 < self.length
            ):
                loader.refuse(
                    f"{self.length} entries cannot be chosen from {self.groups} groups of {self.group}"
                )
        self._lists, self._ngram_bytes = whole_lines(self.length) + whole_lines(self.groups), ngram_bytes
        self.size = self._lists + -(-ngram_bytes // 4)

    def chosen(self, notes: Tensor) -> Tensor:
        return notes[:, : self.length]

    def shortlist(self, notes: Tensor, layer: int) -> Shortlist | None:
        groups = notes[:, whole_lines(self.length) :][:, : self.groups]
        return (
            Shortlist(groups, self.group, layer == self.shortlisting)
            if 0 <= self.shortlisting <= layer
            else None
        )

    def ngrams(self, notes: Tensor) -> Tensor:
        """uint8, as they are in the file."""
        return notes[:, self._lists :].view(torch.uint8)[:, : self._ngram_bytes]


class Archivist:
    """Makes the entries of its own layer and those after. Each is followed by a key for their indexers."""

    def __init__(self, loader: WeightLoader, rope: Rope, kind: Compression) -> None:
        self.size, key_size = kind.width, loader.count("attention.indexer.key_length")
        self.layer, self.store = loader.index, EntryStore(loader, kind, self.size + key_size, "never")
        self.compress = Compressor(loader, "attn", kind, rope, placed=False)
        self.key = Linear.load(loader, "indexer.attn_k", key_size, self.size)
        self.finish_key = Finisher(loader, "indexer.k_norm", key_size, rope)

    def entries_and_keys(self, ops: Ops) -> tuple[CompressedKV, CompressedKV]:
        return self.store.entries(ops, slice(self.size)), self.store.entries(ops, slice(self.size, None))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        entries, keys = self.entries_and_keys(ops)
        with ops.scratch.scope():
            ops.kernels.fill(unrotated := ops.scratch.alloc(ops.dtype, len(x), self.size), 0)
            self.compress(ops, x, batch, entries, unrotated)
            self.finish_key(ops, self.key(ops, unrotated, ops.dtype), batch, keys)


@dataclass(frozen=True)
class SharedHistory:
    """A layer without an indexer sees the entries that the last one chose."""

    layer: int
    archivist: Archivist
    indexer: Indexer | None
    notes: Notes

    def __call__(self, ops: Ops, x: Tensor, narrowed: Tensor, batch: Batch) -> tuple[CompressedKV, Tensor]:
        assert batch.notes is not None
        (entries, keys), chosen = self.archivist.entries_and_keys(ops), self.notes.chosen(batch.notes)
        if self.archivist.layer == self.layer:
            self.archivist(ops, x, batch)
        if self.indexer:
            self.indexer(ops, x, narrowed, keys, batch, chosen, self.notes.shortlist(batch.notes, self.layer))
        return entries, chosen


class Engram:
    """The rows in its `place` give a value, and keys. A stream takes in as much as it matches its key."""

    def __init__(
        self, loader: WeightLoader, streams: MixedStreams, notes: Notes, layout: Layout, place: int
    ) -> None:
        self.streams, self.notes, self.layout, self.place = streams, notes, layout, place
        rows = [streams.wide, streams.width]
        self.key, self.value = Linear.load_fused(loader, "engram_kv", rows, sum(rows), layout.width)
        self.key_norm, self.query_norm = (
            Norm.bare(loader),
            Norm.load(loader, "engram_gate", streams.count, streams.width),
        )

    def __call__(self, ops: Ops, x: Tensor) -> None:
        own = self.notes.ngrams(self.streams.notes(x)).split(self.layout.row_bytes, 1)[self.place]
        stored = Matrix(self.layout._replace(rows=len(x)), ops.converted(own, own.dtype).flatten())
        ops.kernels.dequantize(stored, rows := ops.scratch.alloc(ops.dtype, len(x), self.layout.width))
        recalled = ops.converted(self.streams.residual(x), x.dtype)  # a norm needs evenly spaced rows
        queries, keys = self.query_norm(ops, recalled), self.key(ops, rows, ops.dtype).view(recalled.shape)
        ops.kernels.similarity_gate(
            queries, self.key_norm(ops, keys, out=keys), self.value(ops, rows), recalled
        )
        ops.kernels.add(x[:, : self.streams.wide], recalled.flatten(1))


class RememberingLayer(MixingLayer):
    memory: Engram | None = None

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        if self.memory:
            with ops.scratch.scope():
                self.memory(ops, x)
        super().mix(ops, x, batch)


def histories(
    loader: WeightLoader, blocks: list[WeightLoader], rope: Rope, notes: Notes
) -> list[SharedHistory | None]:
    kinds = {block: Compression(block, block, head_size(loader)) for block in (2, 1)}
    loader.compressions += [*kinds.values(), index_compression(loader)]
    archiving, indexing = (
        loader.integers(f"attention.{key}").tolist() for key in ("kv_source_layers", "indexer.source_layers")
    )
    found: list[SharedHistory | None] = []
    archivist, shortlisted_block = None, 0
    for index, block in enumerate(blocks):
        if (ratio := block.count("attention.compress_ratios", 0)) not in (0, *kinds):
            block.refuse(f"history compressed by {ratio} is not implemented, only by 1 or 2")
        if ratio and index in archiving:
            archivist = Archivist(block, rope, kinds[ratio]) if index in indexing else None
        indexer = Indexer(block, rope, whole=False) if ratio and index in indexing else None
        shortlisted_block = ratio if indexer and index == notes.shortlisting else shortlisted_block
        if ratio and not (archivist and archivist.store.block == ratio):
            block.refuse(f"no layer makes and chooses entries of {ratio} tokens for layer {index}")
        if indexer and 0 <= notes.shortlisting < index and ratio != shortlisted_block:
            block.refuse(f"layer {notes.shortlisting} makes no shortlist of the entries of layer {index}")
        found.append(SharedHistory(index, archivist, indexer, notes) if ratio and archivist else None)
    return found


class DeepSeek41(MixingModel):
    def __init__(self, loader: WeightLoader) -> None:
        remembering = loader.integers("ple.layers").tolist() if loader.has_key("ple.layers") else []
        table = FoldingNgramTable(loader, len(remembering)) if remembering else None
        self._notes = notes = Notes(loader, table.layout.row_bytes if table else 0)
        streams, (near, far), blocks = (
            MixedStreams(loader, notes.size),
            near_and_far_ropes(loader),
            main_layers(loader),
        )
        gating = stated_gating(loader, ROOT_SOFTPLUS)
        gating = gating._replace(normalized=gating.normalized and loader.count("expert_used_count") > 1)
        layers = []
        for block, history in zip(blocks, histories(loader, blocks, far, notes), strict=True):
            attention = CompressedAttention(block, far if history else near, history, head_norm=False)
            layers.append(RememberingLayer(block, streams, attention, gating, lagging=True))
        if remembering != sorted(set(remembering) & set(range(len(layers)))):
            loader.refuse(f"its n-grams are for layers {remembering}, which are not its own in order")
        for place, index in enumerate(remembering):
            assert table
            layout = table.layout._replace(width=table.layout.width // len(remembering))
            layers[index].memory = Engram(blocks[index], streams, notes, layout, place)
        super().__init__(loader, streams, layers, lambda ops, x: streams.weights(x, 1))
        self.ngrams = table

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        """With no branch before it, the first reads the first stream."""
        super().embed(ops, rows, out)
        ops.kernels.fill(shares := self.streams.weights(out, 1), 0)
        ops.kernels.fill(shares[:, :1], 1)
        if self.ngrams:
            ops.kernels.copy(rows[1].data.view(len(out), -1), self._notes.ngrams(self.streams.notes(out)))
