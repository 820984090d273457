"""gpt-oss: attention with sinks, every other layer in a short window, and biased, clamped experts."""

from headrace.layers.attention import Attention, head_size
from headrace.layers.blueprint import Blueprint
from headrace.layers.decoder import DecoderLayer
from headrace.layers.experts import Experts
from headrace.layers.rope import Rope
from headrace.models.model import Model


def gpt_oss(source: Blueprint) -> Model:
    rope, window = Rope(source, head_size(source), adjacent=False), source.count("attention.sliding_window")

    def layer(block: Blueprint) -> DecoderLayer:
        windowed = block.follows("attention.sliding_window_pattern", 2)
        return DecoderLayer(
            block,
            Attention(block, rope, sinks=True, window=window if windowed else 0),
            Experts.routed(block, activation="clamped_swiglu"),
            second_norm="post_attention_norm",
        )

    return Model(source, [layer(block) for block in source.layers()])
