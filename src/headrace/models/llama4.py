"""Llama 4: three layers of chunked attention for each global layer without RoPE (NoPE)."""

from torch import Tensor

from headrace.kernels.operands import Gating
from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, Routing, SharedExpert
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope, Temperature
from headrace.models.model import Model

ATTENTION_CHUNK = 8192  # files do not state it; a sliding window of 0 turns it off
TEMPERATURE = Temperature(ATTENTION_CHUNK, 0.1, offset=1)
MAVERICK_EXPERTS = 128  # the one model with no QK-norm


def llama4(loader: WeightLoader) -> Model:
    rope, scale = Rope(loader, head_size(loader), interleaved=True), loader.real("attention.scale", 0.0)
    chunked = not loader.has_key("attention.sliding_window") or loader.count("attention.sliding_window", 0)

    def attention(view: WeightLoader) -> Attention:
        local = not chunked or view.in_pattern("attention.sliding_window_pattern", 4)
        window = ATTENTION_CHUNK if chunked and local else 0
        if not view.flag("attention.rope_pattern", local):
            return Attention(view, None, scale=scale, temperature=TEMPERATURE, window=window, chunked=True)
        rotary = Attention(view, rope, scale=scale, window=window, chunked=True)
        if loader.count("expert_count", 0) != MAVERICK_EXPERTS:
            if rope.mscale != 1:
                loader.refuse("RoPE that changes lengths, as YaRN does, is not implemented for llama4")
            rotary.norms = [Norm.of(loader)] * 2  # a norm without weights commutes with RoPE
        return rotary

    def layer(view: WeightLoader) -> DecoderLayer:
        if not view.has("ffn_gate_inp.weight"):
            return DecoderLayer(view, attention(view), Experts.dense(view))
        experts = Experts.routed(view)
        if experts.top_k > 1:
            loader.refuse("more than one expert for each token is not implemented for llama4")
        gating, shared = Gating("sigmoid", normalized=False), SharedExpert(view, experts.hidden)
        return Llama4MoeLayer(view, attention(view), experts, gating=gating, shared=shared)

    return Model(loader, [layer(view) for view in loader.layers()])


class Llama4MoeLayer(DecoderLayer):
    """Applies the router's weight to the expert's input, not its output."""

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        super().route(ops, x, batch, out)
        ops.join()  # the shared expert takes the inputs unscaled
        ops.kernels.scale(out.inputs, out.weights)
        ops.kernels.fill(out.weights, 1)
