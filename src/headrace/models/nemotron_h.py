"""Nemotron-H, dense and MoE: each block is just one of Mamba-2, attention or a feed-forward network."""

from torch import Tensor

from headrace.layers.attention.gqa import Attention
from headrace.layers.decoder import Mixer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, Experts, Router, Routing, SharedExpert, stated_gating
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.mamba import Mamba2
from headrace.models.model import Model


def nemotron_h(loader: WeightLoader) -> Model:
    """A layer is a feed-forward block with the mixers before it. The last also takes any that follow."""
    layers: list[NemotronLayer] = []
    mixers: list[tuple[Norm, Mixer]] = []
    width, scale = loader.count("embedding_length"), loader.real("attention.scale", 0.0)
    for block in loader.layers():
        norm = Norm.load(block, "attn_norm", width)
        if block.count("feed_forward_length", 0):
            layers.append(NemotronLayer(block, mixers, norm))
            mixers = []
        elif block.count("attention.head_count_kv", 0):
            mixers.append((norm, Attention(block, None, scale=scale)))
        else:
            mixers.append((norm, Mamba2(block)))
    if not layers:
        loader.refuse("a model with no feed-forward block is not implemented")
    layers[-1].after = mixers
    return Model(loader, layers)


class NemotronLayer:
    """The experts may work in a narrower space than the router and the shared expert."""

    def __init__(self, block: WeightLoader, before: list[tuple[Norm, Mixer]], norm: Norm) -> None:
        self.before, self.norm = before, norm
        self.after: list[tuple[Norm, Mixer]] = []
        self.shared = self.narrow = self.widen = None
        width, latent = block.count("embedding_length"), block.count("moe_latent_size", 0)
        if block.has("ffn_gate_inp.weight"):
            count = block.tensor("ffn_gate_inp.weight", None, width).shape[0]  # it may differ by layer
            self.experts = Experts.routed(block, activation="squared_relu", width=latent, count=count)
            self.shared = SharedExpert(
                block, block.count("expert_shared_feed_forward_length"), "squared_relu"
            )
            if latent:
                self.narrow = Linear.load(block, "ffn_latent_down", latent, width)
                self.widen = Linear.load(block, "ffn_latent_up", width, latent)
        else:
            self.experts = Experts.dense(block, "squared_relu")
        self.router = Router(block, self.experts, stated_gating(block, SIGMOID))

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        _mix(self.before, ops, x, batch)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        normed = self.norm(ops, x, out=None if self.narrow else out.inputs)
        self.router(ops, normed, out)
        if self.narrow:
            self.narrow.into(ops, normed, out.inputs)
        if self.shared:
            ops.kernels.add(x, self.shared(ops, normed))

    def finish(self, ops: Ops, x: Tensor, batch: Batch, answer: Tensor) -> None:
        if self.widen:
            answer = self.widen(ops, ops.converted(answer, ops.ffn_dtype))
        ops.kernels.add(x, answer)
        _mix(self.after, ops, x, batch)


def _mix(mixers: list[tuple[Norm, Mixer]], ops: Ops, x: Tensor, batch: Batch) -> None:
    for norm, mixer in mixers:
        with ops.scratch.scope():
            ops.kernels.add(x, mixer(ops, norm(ops, x), batch))
