"""gpt-oss: attention sinks, a sliding window in every other layer, and biased, clamped experts."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.rope import Rope
from headrace.models.model import Model


def gpt_oss(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False)
    window = loader.count("attention.sliding_window")

    def layer(view: WeightLoader) -> DecoderLayer:
        sliding = view.in_pattern("attention.sliding_window_pattern", 2)
        attention = Attention(view, rope, sinks=True, window=window if sliding else 0)
        experts = Experts.routed(view, activation="clamped_swiglu")
        return DecoderLayer(view, attention, experts, ffn_norm="post_attention_norm")

    return Model(loader, [layer(view) for view in loader.layers()])
