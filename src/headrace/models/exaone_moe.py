"""K-EXAONE, Flint and Maple: sliding-window layers with RoPE, and global layers without it (NoPE)."""

from headrace.kernels.operands import Gating
from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SOFTMAX, load_gating, load_swiglu
from headrace.layers.rope import Rope, window_rope
from headrace.models.model import Model


def exaone_moe(loader: WeightLoader) -> Model:
    loader.ignore_key("rope.freq_base_swa")  # as llama.cpp does
    return _model(loader, Rope(loader, head_size(loader), interleaved=False), load_gating(loader, SOFTMAX))


def maple(loader: WeightLoader) -> Model:
    rope = window_rope(loader, head_size(loader), interleaved=False)
    return _model(loader, rope, load_gating(loader, SOFTMAX, normalized=True))


def _model(loader: WeightLoader, rope: Rope, gating: Gating) -> Model:
    def layer(view: WeightLoader) -> DecoderLayer:
        window = sliding_window(view, 4)
        attention = Attention(
            view,
            rope if view.flag("attention.rope_pattern", window > 0) else None,
            qk_norm=True,
            sinks=view.has("attn_sinks.weight"),
            window=window,
        )
        return moe_layer(view, attention, gating, (load_swiglu(view, routed=True), "swiglu"))

    return Model(loader, [layer(view) for view in loader.layers()])
