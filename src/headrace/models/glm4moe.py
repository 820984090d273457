"""GLM-4.5 to 4.7: DeepSeek's experts behind ordinary attention."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, stated_gating
from headrace.layers.rope import Rope
from headrace.models.deepseek2 import deepseek_layer
from headrace.models.model import Model


def glm4moe(loader: WeightLoader) -> Model:
    rope, gating = Rope(loader, head_size(loader), adjacent=False), stated_gating(loader, SIGMOID)

    def layer(block: WeightLoader) -> DecoderLayer:
        attention = Attention(block, rope, head_norms=block.has("attn_q_norm.weight"))
        return deepseek_layer(block, attention, gating, second_norm="post_attention_norm")

    return Model(loader, [layer(block) for block in loader.layers()], draft_layer=layer)
