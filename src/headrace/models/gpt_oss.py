"""gpt-oss: attention with sinks, every other layer in a short window, and biased, clamped experts."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.rope import Rope
from headrace.models.model import Model


def gpt_oss(loader: WeightLoader) -> Model:
    rope, window = Rope(loader, head_size(loader), adjacent=False), loader.count("attention.sliding_window")

    def layer(block: WeightLoader) -> DecoderLayer:
        windowed = block.follows("attention.sliding_window_pattern", 2)
        return DecoderLayer(
            block,
            Attention(block, rope, sinks=True, window=window if windowed else 0),
            Experts.routed(block, activation="clamped_swiglu"),
            second_norm="post_attention_norm",
        )

    return Model(loader, [layer(block) for block in loader.layers()])
