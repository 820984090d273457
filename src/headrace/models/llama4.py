"""Llama 4: three layers that attend within chunks for each that sees everything, with no RoPE."""

from torch import Tensor

from headrace.kernels.operands import Gating
from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts, Routing, SharedExpert
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.models.model import Model

CHUNK = 8192  # files do not state it; a sliding window of 0 turns it off
SHARPENING = 0.1
MAVERICK_EXPERTS = 128  # the one model with no norm on queries and keys


def llama4(loader: WeightLoader) -> Model:
    rope, scale = Rope(loader, head_size(loader), adjacent=True), loader.real("attention.scale", 0.0)
    chunks = not loader.has_key("attention.sliding_window") or loader.count("attention.sliding_window", 0)

    def attention(block: WeightLoader) -> Attention:
        local = not chunks or block.follows("attention.sliding_window_pattern", 4)
        window = CHUNK if chunks and local else 0
        if not block.flag("attention.rope_pattern", local):
            return SharpenedAttention(block, None, scale=scale, window=window, chunked=True)
        rotary = Attention(block, rope, scale=scale, window=window, chunked=True)
        if loader.count("expert_count", 0) != MAVERICK_EXPERTS:
            if rope.gain != 1:
                loader.refuse("RoPE that changes lengths, as YaRN does, is not implemented for llama4")
            rotary.norms = [Norm.bare(loader)] * 2  # before the rotation or after, it is all one
        return rotary

    def layer(block: WeightLoader) -> DecoderLayer:
        if not block.has("ffn_gate_inp.weight"):
            return DecoderLayer(block, attention(block), Experts.dense(block))
        experts = Experts.routed(block)
        if experts.top_k > 1:
            loader.refuse("more than one expert for each token is not implemented for llama4")
        gating, shared = Gating("sigmoid", normalized=False), SharedExpert(block, experts.hidden)
        return WeighedInputLayer(block, attention(block), experts, gating=gating, shared=shared)

    return Model(loader, [layer(block) for block in loader.layers()])


class SharpenedAttention(Attention):
    """Queries grow with the position, so that attention does not blur as the keys multiply."""

    def position(self, ops: Ops, q: Tensor, k: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        ops.kernels.scale_by_position(q, batch.positions, CHUNK, SHARPENING)
        return q, k


class WeighedInputLayer(DecoderLayer):
    """The router's weight scales what goes into the expert, not what comes out."""

    def route(self, ops: Ops, x: Tensor, batch: Batch, out: Routing) -> None:
        super().route(ops, x, batch, out)
        ops.kernels.scale(out.inputs, out.weights)
        ops.kernels.fill(out.weights, 1)
