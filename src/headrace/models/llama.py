"""Llama, Mistral and Mixtral."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.rope import Rope
from headrace.models.model import Model


def llama(loader: WeightLoader) -> Model:
    rope, is_moe = Rope(loader, head_size(loader), interleaved=True), loader.count("expert_count", 0)

    def layer(view: WeightLoader) -> DecoderLayer:
        experts = Experts.routed(view, loader.count("feed_forward_length")) if is_moe else Experts.dense(view)
        return DecoderLayer(view, Attention(view, rope), experts)

    return Model(loader, [layer(view) for view in loader.layers()])
