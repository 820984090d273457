"""Ministral 3 and Devstral 2: Llama with YaRN, and an attention temperature that rises with the position."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.rope import Rope, Temperature
from headrace.models.model import Model


def mistral3(loader: WeightLoader) -> Model:
    rope, temperature = Rope(loader, head_size(loader), interleaved=True), Temperature.load(loader)
    # In this family's files the key is `mscale_all_dim` itself, without DeepSeek's factor of 0.1.
    rope.mscale /= 1 + 0.1 * loader.real("rope.scaling.yarn_log_multiplier", 0.0) * rope.log_factor

    def layer(view: WeightLoader) -> DecoderLayer:
        return moe_layer(view, Attention(view, rope, temperature=temperature))

    return Model(loader, [layer(view) for view in loader.layers()])
