"""GLM-4.5 to 4.7: DeepSeek's experts behind ordinary attention."""

from headrace.layers.attention import Attention, head_size
from headrace.layers.blueprint import Blueprint
from headrace.layers.decoder import DecoderLayer
from headrace.layers.rope import Rope
from headrace.layers.router import SIGMOID, stated_gating
from headrace.models.deepseek2 import deepseek_layer
from headrace.models.model import Model


def glm4moe(source: Blueprint) -> Model:
    rope, gating = Rope(source, head_size(source), adjacent=False), stated_gating(source, SIGMOID)

    def layer(block: Blueprint) -> DecoderLayer:
        attention = Attention(block, rope, head_norms=block.has("attn_q_norm.weight"))
        return deepseek_layer(block, attention, gating, second_norm="post_attention_norm")

    return Model(source, [layer(block) for block in source.layers()], draft_layer=layer)
