"""LFM2, dense and MoE: gated short convolutions, with attention in a few layers."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import Mixer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SIGMOID, load_gating
from headrace.layers.norm import Norm
from headrace.layers.rope import Rope
from headrace.layers.ssm.conv import GatedShortConv
from headrace.models.model import Model


def lfm2(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False)
    gating = load_gating(loader, SIGMOID, normalized=True)

    def mixer(view: WeightLoader) -> Mixer:
        if not view.count("attention.head_count_kv", 0):
            return GatedShortConv(view)
        return Attention(view, rope, qk_norm=True, window=view.count("attention.sliding_window", 0))

    layers = [moe_layer(view, mixer(view), gating) for view in loader.layers()]
    return Model(loader, layers, norm=Norm.load(loader, "token_embd_norm", loader.width))  # the last, in fact
