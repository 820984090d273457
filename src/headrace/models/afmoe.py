"""Arcee's Trinity: gated attention, norms around each branch, and no RoPE in its global layers."""

from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import SandwichLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_feed_forward, load_gating
from headrace.layers.rope import window_rope
from headrace.models.model import Model


def afmoe(loader: WeightLoader) -> Model:
    rope, gating = window_rope(loader, head_size(loader), interleaved=False), load_gating(loader, SIGMOID)

    def layer(view: WeightLoader) -> SandwichLayer:
        window, is_local = sliding_window(view, 4), view.in_pattern("attention.sliding_window_pattern", 4)
        attention = Attention(view, rope if is_local else None, qk_norm=True, gate="sigmoid", window=window)
        experts, shared = load_feed_forward(view)
        return SandwichLayer(view, attention, experts, gating=gating, shared=shared)

    return Model(loader, [layer(view) for view in loader.layers()], embedding_scale=loader.width**0.5)
