"""DeepSeek-V4: compressed attention and mHC hyper-connections. Its first layers route by token id."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.formats.slot_file import Compression
from headrace.kernels.operands import CompressedKV, Gating, Matrix
from headrace.layers import moe
from headrace.layers.attention.compressed import CompressedAttention, CompressedStore, Compressor
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.sparse import LightningIndexer, max_selected
from headrace.layers.decoder import Layer, Mixer
from headrace.layers.hyper_connections import ATTN, FFN, MhcCoefficients, MhcConnection, MhcStreams
from headrace.layers.loader import WeightLoader
from headrace.layers.mtp import MtpHead, NormFn, StreamsMtpHead, shared_head_norm
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.models.model import Model


def deepseek4(loader: WeightLoader) -> Model:
    streams, (window_rope, rope), size = MhcStreams(loader), load_ropes(loader), head_size(loader)
    gating, vocabulary_size = moe.load_gating(loader, moe.ROOT_SOFTPLUS), loader.vocabulary_size()
    sparse, heavy, index = Compression(4, 8, 2 * size), Compression(128, 128, size), index_compression(loader)
    loader.compressions += [sparse, heavy, index]

    def layer(view: WeightLoader) -> MhcLayer:
        if (ratio := view.count("attention.compress_ratios", 0)) not in (0, sparse.block, heavy.block):
            view.refuse(f"history compressed by {ratio} is not implemented, only by 4 or 128")
        kinds = (sparse, index) if ratio == sparse.block else (heavy, None)
        history = LayerHistory(view, rope, *kinds) if ratio else None
        attention = CompressedAttention(view, rope if ratio else window_rope, history, q_head_norm=True)
        hashed = view.index < view.count("hash_layer_count", 0)
        return MhcLayer(view, streams, attention, gating, hash_rows=vocabulary_size if hashed else 0)

    def mtp_head(view: WeightLoader) -> MtpHead:
        """In a file of its own, the head has `output_hc` weights of its own too."""
        attention = CompressedAttention(view, window_rope, None, q_head_norm=True)
        block, root = MhcLayer(view, streams, attention, gating), copy.copy(loader)
        root.file = view.file
        norm = reading(streams, output_weights(root, streams), shared_head_norm(view, model.output_norm))
        hnorm = Norm.load(view, "nextn.hnorm", streams.width)
        return StreamsMtpHead(view, block, attention, block.attn_hc.read, norm, streams, hnorm)

    layers = [layer(view) for view in main_layers(loader)]
    model = MhcModel(loader, streams, layers, output_weights(loader, streams))
    model.add_mtp_head(mtp_head)
    return model


class MhcLayer:
    """A decoder layer on mHC streams. Given `hash_rows`, the vocabulary's size, it routes by token id."""

    def __init__(
        self, view: WeightLoader, streams: MhcStreams, mixer: Mixer, gating: Gating,
        *, hash_rows: int = 0, lagged: bool = False, limits_dense: bool = True,
    ) -> None:  # fmt: skip
        self.attn_hc = MhcConnection(view, streams, ATTN, lagged=lagged)
        self.ffn_hc = MhcConnection(view, streams, FFN, lagged=lagged)
        self.streams, self.mixer = streams, mixer
        dense = moe.load_swiglu(view, routed=False) if limits_dense else "swiglu"
        self.experts, self.shared = moe.load_feed_forward(view, moe.load_swiglu(view, routed=True), dense)
        self.router: moe.Router | moe.HashRouter
        if hash_rows:  # the table does not rank a token's experts, so --experts-used cannot drop any
            self.experts = replace(self.experts, top_k=view.count("expert_used_count"))
            self.router = moe.HashRouter(view, self.experts, gating, hash_rows)
        else:
            self.router = moe.Router(view, self.experts, gating)
        view.ignore("exp_probs_b_vl.bias")  # for images

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        batch = replace(batch, aux=self.streams.aux(x))
        self.attn_hc.write(ops, x, self.mixer(ops, self.attn_hc.read(ops, x), batch))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: moe.Routing) -> None:
        self.ffn_hc.read(ops, x, out.inputs)
        if self.shared:
            with ops.fork() as beside:
                self.ffn_hc.write(beside, x, self.shared(beside, out.inputs))
        self.router(ops, out.inputs, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        self.ffn_hc.write(ops, x, expert_out)


class MhcModel(Model):
    """Starts every stream as the embedding. The output head reads their sum, weighted by `pre`."""

    def __init__(
        self, loader: WeightLoader, streams: MhcStreams, layers: Sequence[Layer], pre: NormFn
    ) -> None:
        self.output_norm = Norm.load(loader, "output_norm", streams.width)
        super().__init__(loader, layers, norm=reading(streams, pre, self.output_norm))
        self.streams, self.hidden_shape = streams, streams.shape

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        x = ops.scratch.alloc(torch.float32, len(out), self.streams.width)
        super().embed(ops, rows, x)
        ops.kernels.copy(x[:, None], self.streams.residual(out))


class LayerHistory:
    """A layer's own compressed entries. With `index`, an indexer with its own keys selects among them."""

    def __init__(self, view: WeightLoader, rope: Rope, kind: Compression, index: Compression | None) -> None:
        self.compressor = Compressor(view, "attn", kind, rope, ape=True)
        self.store = CompressedStore(view, kind, head_size(view), "if_quantized")
        self.indexer, self.length = None, max_selected(view)
        if index:
            self.indexer = LightningIndexer(view, rope, list_tokens=False)
            self.key_compressor = Compressor(view, "indexer", index, rope, ape=True)
            self.key_store = CompressedStore(view, index, self.indexer.size, "always")

    def __call__(
        self, ops: Ops, x: Tensor, q_latent: Tensor, batch: Batch
    ) -> tuple[CompressedKV, Tensor | None]:
        self.compressor(ops, x, batch, entries := self.store.entries(ops))
        if self.indexer is None:
            return entries, None
        self.key_compressor(ops, x, batch, keys := self.key_store.entries(ops))
        selected = ops.scratch.alloc(torch.int32, len(x), self.length)
        self.indexer(ops, x, q_latent, keys, batch, selected)
        return entries, selected


def output_weights(loader: WeightLoader, streams: MhcStreams) -> NormFn:
    """Computes the weights with which the output head reads the streams."""
    coefficients = MhcCoefficients(loader, streams, "output_hc", pre_only=True)
    return lambda ops, x: coefficients(ops, x, ops.scratch.alloc(x.dtype, len(x), streams.count))


def reading(streams: MhcStreams, pre: NormFn, norm: NormFn) -> NormFn:
    """Sums the streams, weighted by `pre`, before `norm`."""
    return lambda ops, x: norm(ops, streams.read(ops, x, pre(ops, x)))


def load_ropes(loader: WeightLoader) -> tuple[Rope, Rope]:
    """Returns the RoPE of layers with only a sliding window, and that of layers with compressed entries."""
    size, base_key = head_size(loader), "attention.compress_rope_freq_base"
    rope = Rope(loader, size, interleaved=True, at_end=True, yarn_mscale=False, base_key=base_key)
    if rope.mscale != 1:
        loader.refuse(f"rope.scaling.attn_factor is not implemented for {loader.architecture}")
    return Rope(loader, size, interleaved=True, at_end=True, scaled=False), rope


def index_compression(loader: WeightLoader) -> Compression:
    return Compression(4, 8, 2 * loader.count("attention.indexer.key_length"), of_indexer=True)


def main_layers(loader: WeightLoader) -> list[WeightLoader]:
    """Like `loader.layers()`, for files that may declare an MTP layer which they do not hold."""
    first_mtp = loader.count("block_count") - loader.count("nextn_predict_layers", 0)
    return loader.layers(None if loader.has(f"blk.{first_mtp}.nextn.eh_proj.weight") else 0)
