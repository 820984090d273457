"""Laguna: a softplus gate on attention's output, and sliding windows between global layers with YaRN."""

from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model


def laguna(loader: WeightLoader) -> Model:
    global_rope = Rope(loader, head_size(loader), interleaved=False)
    local_rope = Rope(loader, head_size(loader), interleaved=False, local=True, default_base=global_rope.base)
    gating = load_gating(loader, SIGMOID)

    def layer(view: WeightLoader) -> DecoderLayer:
        window = sliding_window(view, 4, full_first=True)
        rope = local_rope if window else global_rope
        return moe_layer(view, Attention(view, rope, qk_norm=True, gate="softplus", window=window), gating)

    return Model(loader, [layer(view) for view in loader.layers()])
