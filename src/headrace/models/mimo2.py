"""MiMo-V2: short sliding windows with sinks, and values that are narrower than keys, and scaled."""

from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.mtp import PreNormMtpHead
from headrace.layers.rope import Rope
from headrace.models.model import Model


def mimo2(loader: WeightLoader) -> Model:
    size = head_size(loader, values_may_differ=True)
    global_rope, local_rope = (Rope(loader, size, interleaved=False, local=local) for local in (False, True))
    gating = load_gating(loader, SIGMOID, normalized=True)

    def layer(view: WeightLoader) -> DecoderLayer:
        window = sliding_window(view, 6)
        attention = Attention(
            view,
            local_rope if window else global_rope,
            sinks=view.has("attn_sinks.weight"),
            value_scale=loader.real("attention.value_scale", 1.0),
            window=window,
        )
        return moe_layer(view, attention, gating)

    model = Model(loader, [layer(view) for view in loader.layers()])
    model.add_mtp_head(lambda view: PreNormMtpHead(view, layer(view), model.norm))
    return model
