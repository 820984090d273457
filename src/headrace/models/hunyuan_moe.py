"""Hunyuan-A13B: QK-norm after RoPE, and a shared expert."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.rope import Rope
from headrace.models.model import Model


def hunyuan_moe(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False)

    def layer(view: WeightLoader) -> DecoderLayer:
        return moe_layer(view, Attention(view, rope, qk_norm="after_rope"))

    return Model(loader, [layer(view) for view in loader.layers()])
