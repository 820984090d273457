"""Qwen3.8-Flash-Next: Qwen3.5 with sparse attention, gated hyper-connections and n-gram embeddings."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.sparse import SparseAttention
from headrace.layers.decoder import Mixer
from headrace.layers.hyper_connections import GatedConnection, GatedReader, GatedStreams
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, Router, Routing, SharedExpert
from headrace.layers.mtp import MtpHead, StreamsMtpHead
from headrace.layers.ngram_embedding import NgramMemory, NgramTable
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.ssm.delta_net import GatedDeltaNet
from headrace.models.model import Model
from headrace.models.qwen35 import is_recurrent


class Qwen4(Model):
    def __init__(self, loader: WeightLoader) -> None:
        rope = Rope(loader, head_size(loader), interleaved=False, mrope="interleaved")
        ngrams = NgramTable(loader) if loader.has_key("ple.layers") else None
        ngram_layer = loader.integers("ple.layers", 1)[0] if ngrams else None
        self._streams = streams = GatedStreams(loader, ngrams.layout.width if ngrams else 0)

        def attention(view: WeightLoader) -> SparseAttention:
            return SparseAttention(
                view, rope, qk_norm=True, gated=True, scale=view.real("attention.scale", 0.0)
            )

        def layer(view: WeightLoader) -> Qwen4Layer:
            recurrent = is_recurrent(view)
            mixer = GatedDeltaNet(view, grouped=False, sigmoid_gate=True) if recurrent else attention(view)
            return Qwen4Layer(view, streams, mixer, ngrams if view.index == ngram_layer else None)

        def mtp_head(view: WeightLoader) -> MtpHead:
            block = Qwen4Layer(view, streams, mixer := attention(view), None)
            norm = GatedReader(view, streams, "nextn.hc_head")
            hnorm = Norm.load(view, "nextn.hnorm", streams.count * streams.width)
            return StreamsMtpHead(view, block, mixer, block.attn_hc.reader, norm, streams, hnorm)

        layers = [layer(view) for view in loader.layers()]
        if ngrams and not any(layer.memory for layer in layers):
            loader.refuse(f"its n-grams are for layer {ngram_layer}, which it does not have")
        super().__init__(loader, layers, norm=GatedReader(loader, streams, "output_hc"))
        self.hidden_shape, self.ngrams = streams.shape, ngrams
        self.lookback = max(view.count("attention.compress_ratios", 1) for view in loader.layers()) - 1
        self._ngram_scale = loader.optional_vector("per_layer_token_embd.scale", 1)
        self.add_mtp_head(mtp_head)

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        x, *ngrams = (ops.scratch.alloc(torch.float32, len(out), table.layout.width) for table in rows)
        super().embed(ops, rows, x)
        ops.kernels.copy(x[:, None], self._streams.residual(out))
        if ngrams:
            ops.kernels.dequantize(rows[1], ngrams[0])
            if self._ngram_scale:
                ops.kernels.scale(ngrams[0], ops[self._ngram_scale])
            ops.kernels.copy(ngrams[0].view(*out.shape[:2], -1), self._streams.ngrams(out))


class Qwen4Layer:
    def __init__(
        self, view: WeightLoader, streams: GatedStreams, mixer: Mixer, ngrams: NgramTable | None
    ) -> None:
        self.mixer = mixer
        self.memory = NgramMemory(view, streams, ngrams) if ngrams else None
        self.attn_hc = GatedConnection(view, streams, "hc_attn")
        self.ffn_hc = GatedConnection(view, streams, "hc_ffn")
        self.experts = Experts.routed(view)
        self.router = Router(view, self.experts)
        self.shared = SharedExpert(view, view.count("expert_shared_feed_forward_length"))

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        if self.memory:
            with ops.scratch.scope():
                self.memory(ops, x, batch)
        self.attn_hc.write(ops, x, self.mixer(ops, self.attn_hc.read(ops, x), batch))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.ffn_hc.read(ops, x, out.inputs)
        with ops.fork() as beside:
            self.ffn_hc.write(beside, x, self.shared(beside, out.inputs))
        self.router(ops, out.inputs, batch, out)

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        self.ffn_hc.write(ops, x, expert_out)
