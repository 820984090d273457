"""Ling 2, dots.llm1 and Hy3: Qwen3's attention with DeepSeek-V3's experts."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model


def bailingmoe2(loader: WeightLoader) -> Model:
    rope, gating = Rope(loader, head_size(loader), interleaved=False), load_gating(loader, SIGMOID)

    def layer(view: WeightLoader) -> DecoderLayer:
        return moe_layer(view, Attention(view, rope, qk_norm=True), gating)

    return Model(loader, [layer(view) for view in loader.layers()], mtp_layer=layer)
