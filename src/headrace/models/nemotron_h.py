"""Nemotron-H, dense and MoE: each stored layer is just one of Mamba-2, attention or an FFN."""

from torch import Tensor

from headrace.layers.attention.gqa import Attention
from headrace.layers.decoder import Mixer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, Experts, Router, Routing, SharedExpert, load_gating
from headrace.layers.mtp import MtpHead, NormFn, PlainMtpHead
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.mamba import Mamba2
from headrace.models.model import Model


def nemotron_h(loader: WeightLoader) -> Model:
    """Groups each FFN with the mixers before it into one `Layer`. The last also takes any that follow."""
    layers: list[NemotronLayer] = []
    mixers: list[tuple[Norm, Mixer]] = []
    scale = loader.real("attention.scale", 0.0)
    for view in loader.layers():
        norm = Norm.load(view, "attn_norm", loader.width)
        if view.count("feed_forward_length", 0):
            layers.append(NemotronLayer(view, mixers, norm))
            mixers = []
        elif view.count("attention.head_count_kv", 0):
            mixers.append((norm, Attention(view, None, scale=scale)))
        else:
            mixers.append((norm, Mamba2(view)))
    if not layers:
        loader.refuse("a model with no feed-forward layer is not implemented")
    layers[-1].after = mixers
    model = Model(loader, layers)
    model.add_mtp_head(lambda view: _mtp_head(view, scale, model.norm))
    return model


def _mtp_head(view: WeightLoader, scale: float, model_norm: NormFn) -> MtpHead:
    """One stored layer has both its attention and its experts. It ends in a LayerNorm without a bias."""
    width, attention = view.width, Attention(view, None, scale=scale)
    attn_norm, ffn_norm = (Norm.load(view, name, width) for name in ("attn_norm", "post_attention_norm"))
    weight = view.vector("nextn.shared_head_norm.weight", width)
    norm = Norm(view.real("attention.layer_norm_epsilon"), weight).centered(view)
    layer = NemotronLayer(view, [(attn_norm, attention)], ffn_norm)
    return PlainMtpHead(view, layer, attention, attn_norm, norm, model_norm)


class NemotronLayer:
    """In latent MoE, the routed experts work in a smaller space than the router and the shared expert."""

    def __init__(self, view: WeightLoader, before: list[tuple[Norm, Mixer]], norm: Norm) -> None:
        self.before, self.norm = before, norm
        self.after: list[tuple[Norm, Mixer]] = []
        self.shared = self.latent_down = self.latent_up = None
        width, latent = view.width, view.count("moe_latent_size", 0)
        if view.has("ffn_gate_inp.weight"):
            count = view.tensor("ffn_gate_inp.weight", None, width).shape[0]  # it may differ by layer
            self.experts = Experts.routed(view, activation="squared_relu", width=latent, count=count)
            self.shared = SharedExpert(view, view.count("expert_shared_feed_forward_length"), "squared_relu")
            if latent:
                self.latent_down = Linear.load(view, "ffn_latent_down", latent, width)
                self.latent_up = Linear.load(view, "ffn_latent_up", width, latent)
        else:
            self.experts = Experts.dense(view, "squared_relu")
        self.router = Router(view, self.experts, load_gating(view, SIGMOID))

    def mix(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        _mix(self.before, ops, x, batch)

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        normed = self.norm(ops, x, out=None if self.latent_down else out.inputs)
        self.router(ops, normed, batch, out)
        if self.latent_down:
            self.latent_down.into(ops, normed, out.inputs)
        if self.shared:
            ops.kernels.add(x, self.shared(ops, normed))

    def finish(self, ops: Ops, x: Tensor, batch: Batch, expert_out: Tensor) -> None:
        if self.latent_up:
            expert_out = self.latent_up(ops, ops.cast(expert_out, ops.ffn_dtype))
        ops.kernels.add(x, expert_out)
        _mix(self.after, ops, x, batch)


def _mix(mixers: list[tuple[Norm, Mixer]], ops: Ops, x: Tensor, batch: Batch) -> None:
    for norm, mixer in mixers:
        with ops.scratch.scope():
            ops.kernels.add(x, mixer(ops, norm(ops, x), batch))
