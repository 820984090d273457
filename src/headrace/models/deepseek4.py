"""DeepSeek-V4: compressed attention and mixed residual streams. Its first layers route by the token's id."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headrace.formats.slot_file import Compression
from headrace.kernels.operands import CompressedKV, Gating, Matrix
from headrace.layers.attention.compressed import CompressedAttention, Compressor, EntryStore
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.sparse import Indexer, list_length
from headrace.layers.decoder import Layer, Mixer
from headrace.layers.hyper_connections import MixedStreams, MixingBranch, Weigher
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import (
    ROOT_SOFTPLUS,
    Experts,
    HashRouter,
    Router,
    Routing,
    SharedExpert,
    stated_gating,
    stated_swiglu,
)
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.models.model import Model


class MixingLayer:
    """With `words`, the vocabulary's size, it routes by a table."""

    def __init__(
        self, loader: WeightLoader, streams: MixedStreams, mixer: Mixer, gating: Gating,
        *, words: int = 0, lagging: bool = False,
    ) -> None:  # fmt: skip
        assert loader.index is not None
        self.to_mixer, self.to_experts = (
            MixingBranch(loader, streams, side, lagging=lagging) for side in (0, 1)
        )
        self.streams, self.mixer, self.shared = streams, mixer, None
        routed, other = (stated_swiglu(loader, routed=routed) for routed in (True, False))
        if loader.index < loader.count("leading_dense_block_count", 0):
            self.experts = Experts.dense(loader, other)
        else:
            self.experts = Experts.routed(loader, activation=routed)
            self.shared = SharedExpert(
                loader, loader.count("expert_shared_count") * self.experts.hidden, other
            )
        if words:  # the table does not say which of a token's experts matter least
            self.experts = replace(self.experts, top_k=loader.count("expert_used_count"))
        self.router = (
            HashRouter(loader, self.experts, gating, words) if words else Router(loader, self.experts, gating)
        )
        loader.ignore("exp_probs_b_vl.bias")  # for images

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        batch = replace(batch, notes=self.streams.notes(x))
        self.to_mixer.write(ops, x, self.mixer(ops, self.to_mixer.read(ops, x), batch))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.to_experts.read(ops, x, out.inputs)
        if isinstance(self.router, HashRouter):
            self.router(ops, out.inputs, batch, out)
        else:
            self.router(ops, out.inputs, out)
        if self.shared:
            self.to_experts.write(ops, x, self.shared(ops, out.inputs))

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        self.to_experts.write(ops, x, answer)


class MixingModel(Model):
    """Every stream starts as the embedding. At the end, `shares` says how much of each the head reads."""

    def __init__(
        self,
        loader: WeightLoader,
        streams: MixedStreams,
        layers: Sequence[Layer],
        shares: Callable[[Ops, Tensor], Tensor],
    ) -> None:
        norm = Norm.load(loader, "output_norm", streams.width)
        super().__init__(loader, layers, norm=lambda ops, x: norm(ops, streams.read(ops, x, shares(ops, x))))
        self.streams, self.hidden_shape = streams, streams.shape

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        x = ops.scratch.alloc(torch.float32, len(out), self.streams.width)
        super().embed(ops, rows, x)
        ops.kernels.copy(x[:, None], self.streams.residual(out))


class OwnHistory:
    """With a `choosing` kind of compression, an indexer has small entries of its own, for the same blocks."""

    def __init__(
        self, loader: WeightLoader, rope: Rope, kind: Compression, choosing: Compression | None
    ) -> None:
        self.parts = [
            (
                Compressor(loader, "attn", kind, rope, placed=True),
                EntryStore(loader, kind, head_size(loader), "if quantised"),
            )
        ]
        self.indexer, self.length = None, list_length(loader)
        if choosing:
            self.indexer = Indexer(loader, rope, whole=False)
            compressor = Compressor(loader, "indexer", choosing, rope, placed=True)
            self.parts.append((compressor, EntryStore(loader, choosing, self.indexer.size, "always")))

    def __call__(
        self, ops: Ops, x: Tensor, narrowed: Tensor, batch: Batch
    ) -> tuple[CompressedKV, Tensor | None]:
        for compress, store in self.parts:
            compress(ops, x, batch, store.entries(ops))
        entries, *keys = (store.entries(ops) for _, store in self.parts)
        if self.indexer is None:
            return entries, None
        self.indexer(
            ops, x, narrowed, keys[0], batch, indices := ops.scratch.alloc(torch.int32, len(x), self.length)
        )
        return entries, indices


def near_and_far_ropes(loader: WeightLoader) -> tuple[Rope, Rope]:
    """For the layers that have only a window, and for the others."""
    size, far_base = head_size(loader), "attention.compress_rope_freq_base"
    far = Rope(loader, size, adjacent=True, at_end=True, yarn_gain=False, base_key=far_base)
    if far.gain != 1:
        loader.refuse(f"rope.scaling.attn_factor is not implemented for {loader.architecture}")
    return Rope(loader, size, adjacent=True, at_end=True, scaled=False), far


def index_compression(loader: WeightLoader) -> Compression:
    return Compression(4, 8, 2 * loader.count("attention.indexer.key_length"), of_indexer=True)


def main_layers(loader: WeightLoader) -> list[WeightLoader]:
    """Files without the draft block may still count it."""
    first_draft = loader.count("block_count") - loader.count("nextn_predict_layers", 0)
    return loader.layers(None if loader.has(f"blk.{first_draft}.nextn.eh_proj.weight") else 0)


def deepseek4(loader: WeightLoader) -> Model:
    streams, (near, far), size = MixedStreams(loader), near_and_far_ropes(loader), head_size(loader)
    gating, words = stated_gating(loader, ROOT_SOFTPLUS), loader.vocabulary_size()
    light, heavy, index = Compression(4, 8, 2 * size), Compression(128, 128, size), index_compression(loader)
    loader.compressions += [light, heavy, index]

    def layer(block: WeightLoader) -> MixingLayer:
        assert block.index is not None
        if (ratio := block.count("attention.compress_ratios", 0)) not in (0, light.block, heavy.block):
            block.refuse(f"history compressed by {ratio} is not implemented, only by 4 or 128")
        kinds = (light, index) if ratio == light.block else (heavy, None)
        history = OwnHistory(block, far, *kinds) if ratio else None
        attention = CompressedAttention(block, far if ratio else near, history, head_norm=True)
        hashes = block.index < block.count("hash_layer_count", 0)
        return MixingLayer(block, streams, attention, gating, words=words * hashes)

    layers, weigh = (
        list(map(layer, main_layers(loader))),
        Weigher(loader, streams, "output_hc", shares_only=True),
    )
    return MixingModel(
        loader,
        streams,
        layers,
        lambda ops, x: weigh(ops, x, ops.scratch.alloc(x.dtype, len(x), streams.count)),
    )
