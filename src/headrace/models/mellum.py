"""Mellum 2: Qwen3's MoE, with three sliding-window layers for each global layer, which alone has YaRN."""

from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SOFTMAX, load_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model


def mellum(loader: WeightLoader) -> Model:
    global_rope = Rope(loader, head_size(loader), interleaved=False)
    local_rope = Rope(loader, head_size(loader), interleaved=False, local=True, default_base=global_rope.base)
    gating = load_gating(loader, SOFTMAX, normalized=True)

    def layer(view: WeightLoader) -> DecoderLayer:
        window = sliding_window(view, 4)
        rope = local_rope if window else global_rope
        return moe_layer(view, Attention(view, rope, qk_norm=True, window=window), gating)

    return Model(loader, [layer(view) for view in loader.layers()], mtp_layer=layer)
