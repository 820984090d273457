"""OLMoE: QK-norm across all heads, and routing weights that are not renormalized."""

from headrace.kernels.operands import Gating
from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer, moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.rope import Rope
from headrace.models.model import Model


def olmoe(loader: WeightLoader) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False)

    def layer(view: WeightLoader) -> DecoderLayer:
        return moe_layer(view, Attention(view, rope, qk_norm="across_heads"), Gating(normalized=False))

    return Model(loader, [layer(view) for view in loader.layers()])
