"""Qwen1.5 to 2.5: Llama with biased attention. The MoE models have a gated shared expert."""

from headrace.kernels.operands import Gating
from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.rope import Rope
from headrace.models.model import Model


def qwen2(loader: WeightLoader) -> Model:
    rope, gating = Rope(loader, head_size(loader), interleaved=False), Gating(normalized=False)
    return Model(loader, [moe_layer(view, Attention(view, rope), gating) for view in loader.layers()])
