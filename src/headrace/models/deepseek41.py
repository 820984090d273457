"""DeepSeek-V4.1: V4 with compressed entries and selections that layers share, and Engram n-gram memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.formats.slot_file import Compression
from headrace.kernels.operands import CompressedKV, Layout, Matrix, Shortlist
from headrace.layers.attention.compressed import CompressedAttention, CompressedStore, Compressor, EntryWriter
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.sparse import MAX_BLOCK, MAX_TOP_K, LightningIndexer, max_selected
from headrace.layers.hyper_connections import FFN, MhcStreams
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import ROOT_SOFTPLUS, load_gating
from headrace.layers.ngram_embedding import EngramTable
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops, align_words
from headrace.layers.rope import Rope
from headrace.models.deepseek4 import MhcLayer, MhcModel, index_compression, load_ropes, main_layers


class AuxLayout:
    """What a token passes to later layers: its selected entries, its candidate blocks and its n-gram rows."""

    def __init__(self, loader: WeightLoader, ngram_bytes: int) -> None:
        self.length, self.blocks, self.block = max_selected(loader), 0, 0
        key = f"{loader.architecture}.attention.indexer.candidate_source_layer"
        self.candidate_layer = loader.file.metadata.integer(key, -1)
        if self.candidate_layer >= 0:
            self.blocks = blocks = loader.count("attention.indexer.candidate_top_k_blocks")
            self.block = block = loader.count("attention.indexer.candidate_block_size")
            if blocks > MAX_TOP_K or block > MAX_BLOCK or (blocks - 1) * block + 1 < self.length:
                loader.refuse(f"{self.length} entries cannot be selected from {blocks} blocks of {block}")
        self._ngram_start = align_words(self.length) + align_words(self.blocks)
        self._ngram_bytes = ngram_bytes
        self.words = self._ngram_start + -(-ngram_bytes // 4)

    def selected(self, aux: Tensor) -> Tensor:
        return aux[:, : self.length]

    def candidates(self, aux: Tensor, layer: int) -> Shortlist | None:
        if not 0 <= self.candidate_layer <= layer:
            return None
        blocks = aux[:, align_words(self.length) :][:, : self.blocks]
        return Shortlist(blocks, self.block, layer == self.candidate_layer)

    def ngrams(self, aux: Tensor) -> Tensor:
        """The rows as they are stored in the file, uint8."""
        return aux[:, self._ngram_start :].view(torch.uint8)[:, : self._ngram_bytes]


class KVSource:
    """Writes the compressed entries that its layer and later ones read, each followed by an indexer key."""

    def __init__(self, view: WeightLoader, rope: Rope, kind: Compression) -> None:
        self.size, key_size = kind.width, view.count("attention.indexer.key_length")
        self.layer, self.store = view.index, CompressedStore(view, kind, self.size + key_size, "never")
        self.compressor = Compressor(view, "attn", kind, rope, ape=False)
        self.key = Linear.load(view, "indexer.attn_k", key_size, self.size)
        self.write_key = EntryWriter(view, "indexer.k_norm", key_size, rope)

    def entries_and_keys(self, ops: Ops) -> tuple[CompressedKV, CompressedKV]:
        return self.store.entries(ops, slice(self.size)), self.store.entries(ops, slice(self.size, None))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        entries, keys = self.entries_and_keys(ops)
        with ops.scratch.scope():
            ops.kernels.fill(unrotated := ops.scratch.alloc(ops.dtype, len(x), self.size), 0)
            self.compressor(ops, x, batch, entries, unrotated)
            self.write_key(ops, self.key(ops, unrotated, ops.dtype), batch, keys)


@dataclass(frozen=True)
class SharedHistory:
    """A layer's access to a `KVSource`. Without an indexer, it reuses the last selection."""

    layer: int
    source: KVSource
    indexer: LightningIndexer | None
    aux: AuxLayout

    def __call__(self, ops: Ops, x: Tensor, q_latent: Tensor, batch: Batch) -> tuple[CompressedKV, Tensor]:
        assert batch.aux is not None
        (entries, keys), selected = self.source.entries_and_keys(ops), self.aux.selected(batch.aux)
        if self.source.layer == self.layer:
            self.source(ops, x, batch)
        if self.indexer:
            self.indexer(ops, x, q_latent, keys, batch, selected, self.aux.candidates(batch.aux, self.layer))
        return entries, selected


class Engram:
    """Projects its `part` of the n-gram rows to a value, which each stream adds, gated by its key's match."""

    def __init__(
        self, view: WeightLoader, streams: MhcStreams, aux: AuxLayout, layout: Layout, part: int
    ) -> None:
        self.streams, self.aux, self.layout, self.part = streams, aux, layout, part
        rows = [streams.total, streams.width]
        self.key, self.value = Linear.load_fused(view, "engram_kv", rows, layout.width)
        self.key_norm = Norm.of(view)
        self.query_norm = Norm.load(view, "engram_gate", streams.count, streams.width)

    def __call__(self, ops: Ops, x: Tensor) -> None:
        own = self.aux.ngrams(self.streams.aux(x)).split(self.layout.row_bytes, 1)[self.part]
        stored = Matrix(self.layout._replace(rows=len(x)), ops.cast(own, own.dtype).flatten())
        ops.kernels.dequantize(stored, rows := ops.scratch.alloc(ops.dtype, len(x), self.layout.width))
        y = ops.cast(self.streams.residual(x), x.dtype)  # a norm needs evenly strided rows
        queries, keys = self.query_norm(ops, y), self.key(ops, rows, ops.dtype).view(y.shape)
        ops.kernels.similarity_gate(queries, self.key_norm(ops, keys, out=keys), self.value(ops, rows), y)
        ops.kernels.add(x[:, : self.streams.total], y.flatten(1))


class DeepSeek41Layer(MhcLayer):
    engram: Engram | None = None

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        if self.engram:
            with ops.scratch.scope():
                self.engram(ops, x)
        super().mix(ops, x, batch)


class DeepSeek41(MhcModel):
    def __init__(self, loader: WeightLoader) -> None:
        engram_layers = loader.integers("ple.layers").tolist() if loader.has_key("ple.layers") else []
        table = EngramTable(loader, len(engram_layers)) if engram_layers else None
        self._aux = aux = AuxLayout(loader, table.layout.row_bytes if table else 0)
        streams = MhcStreams(loader, aux.words)
        (window_rope, rope), views = load_ropes(loader), main_layers(loader)
        gating = load_gating(loader, ROOT_SOFTPLUS)
        gating = gating._replace(normalized=gating.normalized and loader.count("expert_used_count") > 1)
        layers = []
        for view, history in zip(views, _load_histories(loader, views, rope, aux), strict=True):
            own_rope = rope if history else window_rope
            attention = CompressedAttention(view, own_rope, history, q_head_norm=False)
            layers.append(DeepSeek41Layer(view, streams, attention, gating, lagged=True))
        if engram_layers != sorted(set(engram_layers) & set(range(len(layers)))):
            loader.refuse(f"its n-grams are for layers {engram_layers}, which are not its own in order")
        if table:
            layout = table.layout._replace(width=table.layout.width // len(engram_layers))
            for part, index in enumerate(engram_layers):
                layers[index].engram = Engram(views[index], streams, aux, layout, part)
        super().__init__(loader, streams, layers, lambda ops, x: streams.coefficients(x, FFN))
        self.ngrams = table

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        super().embed(ops, rows, out)
        # The first branch has no previous one to take `pre` weights from, and reads only the first stream.
        ops.kernels.fill(pre := self.streams.coefficients(out, FFN), 0)
        ops.kernels.fill(pre[:, :1], 1)
        if self.ngrams:
            ops.kernels.copy(rows[1].data.view(len(out), -1), self._aux.ngrams(self.streams.aux(out)))


def _load_histories(
    loader: WeightLoader, views: list[WeightLoader], rope: Rope, aux: AuxLayout
) -> list[SharedHistory | None]:
    kinds = {block: Compression(block, block, head_size(loader)) for block in (2, 1)}
    loader.compressions += [*kinds.values(), index_compression(loader)]
    source_layers = loader.integers("attention.kv_source_layers").tolist()
    indexer_layers = loader.integers("attention.indexer.source_layers").tolist()
    histories: list[SharedHistory | None] = []
    source, candidate_ratio = None, 0
    for index, view in enumerate(views):
        if (ratio := view.count("attention.compress_ratios", 0)) not in (0, *kinds):
            view.refuse(f"history compressed by {ratio} is not implemented, only by 1 or 2")
        if ratio and index in source_layers:
            source = KVSource(view, rope, kinds[ratio]) if index in indexer_layers else None
        has_indexer = ratio and index in indexer_layers
        indexer = LightningIndexer(view, rope, list_tokens=False) if has_indexer else None
        candidate_ratio = ratio if indexer and index == aux.candidate_layer else candidate_ratio
        if ratio and not (source and source.store.block == ratio):
            view.refuse(f"no layer writes and selects entries of {ratio} tokens for layer {index}")
        if indexer and 0 <= aux.candidate_layer < index and ratio != candidate_ratio:
            view.refuse(f"layer {aux.candidate_layer} selects no candidates for the entries of layer {index}")
        histories.append(SharedHistory(index, source, indexer, aux) if ratio and source else None)
    return histories
