"""MiniMax-M2: QK-norm across all heads, partial RoPE, and sigmoid routing with no shared expert."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model


def minimax_m2(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False)
    gating = load_gating(loader, SIGMOID, normalized=True)

    def layer(view: WeightLoader) -> DecoderLayer:
        return moe_layer(view, Attention(view, rope, qk_norm="across_heads"), gating)

    return Model(loader, [layer(view) for view in loader.layers()])
