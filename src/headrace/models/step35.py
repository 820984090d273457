"""Step 3.5: a gate on each head, more heads in sliding-window layers, and a capped SwiGLU."""

from headrace.layers.attention.gqa import Attention, head_size, sliding_window
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_capped_swiglus, load_gating
from headrace.layers.mtp import MtpHead, PreNormMtpHead
from headrace.layers.rope import Rope
from headrace.models.model import Model


def step35(loader: WeightLoader) -> Model:
    global_rope = Rope(loader, head_size(loader), interleaved=False, halved=True)
    local_rope = Rope(loader, head_size(loader), interleaved=False, local=True)
    gating = load_gating(loader, SIGMOID)

    def layer(view: WeightLoader) -> DecoderLayer:
        window = sliding_window(view, 4, full_first=True)
        attention = Attention(
            view,
            local_rope if window else global_rope,
            qk_norm=view.has("attn_q_norm.weight"),
            gate="sigmoid" if view.has("attn_gate.weight") else None,
            window=window,
        )
        return moe_layer(view, attention, gating, load_capped_swiglus(view))

    def mtp_head(view: WeightLoader) -> MtpHead:
        head = PreNormMtpHead(view, layer(view), model.norm)
        if view.has("nextn.shared_head_head.weight"):  # it is trained apart from the model's
            head.output = Linear.load(view, "nextn.shared_head_head", model.vocabulary_size, view.width)
        return head

    model = Model(loader, [layer(view) for view in loader.layers()])
    model.add_mtp_head(mtp_head)
    return model
