"""GLM-4.5 to 4.7, and 4.5V: grouped-query attention with DeepSeek's MoE."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.rope import Rope
from headrace.models.deepseek2 import deepseek_layer
from headrace.models.model import Model


def glm4moe(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False, mrope="in_runs")
    gating = load_gating(loader, SIGMOID)

    def layer(view: WeightLoader) -> DecoderLayer:
        attention = Attention(view, rope, qk_norm=view.has("attn_q_norm.weight"))
        return deepseek_layer(view, attention, gating, ffn_norm="post_attention_norm")

    return Model(loader, [layer(view) for view in loader.layers()], mtp_layer=layer)
