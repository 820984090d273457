"""Qwen3.8-Flash-Next: Qwen3.5 with sparse attention, several residual streams and a memory of n-grams."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.kernels.operands import Matrix
from headrace.layers.attention.gqa import head_size
from headrace.layers.attention.sparse import SparseAttention
from headrace.layers.decoder import Mixer
from headrace.layers.hyper_connections import Branch, StreamReader, Streams
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, Router, Routing, SharedExpert
from headrace.layers.ngram_embedding import NgramMemory, NgramTable
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.ssm.delta_net import DeltaNet
from headrace.models.model import Model


class Qwen4Layer:
    def __init__(self, loader: WeightLoader, rope: Rope, streams: Streams, ngrams: NgramTable | None) -> None:
        self.mixer: Mixer
        if loader.flag("attention.recurrent_layers", loader.follows("full_attention_interval", 4)):
            self.mixer = DeltaNet(loader, grouped=False, sigmoid_gate=True)
        else:
            scale = loader.real("attention.scale", 0.0)
            self.mixer = SparseAttention(loader, rope, head_norms=True, gated=True, scale=scale)
        self.memory = NgramMemory(loader, streams, ngrams) if ngrams else None
        self.to_mixer, self.to_experts = Branch(loader, streams, "hc_attn"), Branch(loader, streams, "hc_ffn")
        self.experts = Experts.routed(loader)
        self.router = Router(loader, self.experts)
        self.shared = SharedExpert(loader, loader.count("expert_shared_feed_forward_length"))

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        if self.memory:
            with ops.scratch.scope():
                self.memory(ops, x, batch)
        self.to_mixer.write(ops, x, self.mixer(ops, self.to_mixer.read(ops, x), batch))

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        self.router(ops, self.to_experts.read(ops, x, out.inputs), out)
        self.to_experts.write(ops, x, self.shared(ops, out.inputs))

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        self.to_experts.write(ops, x, answer)


class Qwen4(Model):
    def __init__(self, loader: WeightLoader) -> None:
        rope = Rope(loader, head_size(loader), adjacent=False)
        ngrams = NgramTable(loader) if loader.has_key("ple.layers") else None
        remembering = loader.integers("ple.layers", 1)[0] if ngrams else None
        self._streams = streams = Streams(loader, parcel=ngrams.layout.width if ngrams else 0)
        layers = [
            Qwen4Layer(block, rope, streams, ngrams if block.index == remembering else None)
            for block in loader.layers()
        ]
        if ngrams and not any(layer.memory for layer in layers):
            loader.refuse(f"its n-grams are for layer {remembering}, which it does not have")
        super().__init__(loader, layers, norm=StreamReader(loader, streams, "output_hc"))
        self.hidden_shape, self.ngrams = streams.shape, ngrams
        scale = "per_layer_token_embd.scale"
        self._ngram_scale = loader.vector(scale, 1) if loader.has(scale) else None

    def embed(self, ops: Ops, rows: Sequence[Matrix], out: Tensor) -> None:
        x, *ngrams = (ops.scratch.alloc(torch.float32, len(out), table.layout.width) for table in rows)
        super().embed(ops, rows, x)
        ops.kernels.copy(x[:, None], self._streams.residual(out))
        if ngrams:
            ops.kernels.dequantize(rows[1], ngrams[0])
            if self._ngram_scale:
                ops.kernels.scale(ngrams[0], ops[self._ngram_scale])
            ops.kernels.copy(ngrams[0].view(*out.shape[:2], -1), self._streams.parcel(out))
