"""DeepSeekMoE, and Ling and ERNIE 4.5 after it: Llama's attention, many small experts, and shared ones."""

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import moe_layer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import SOFTMAX, load_gating
from headrace.layers.rope import Rope
from headrace.models.model import Model


def deepseek(loader: WeightLoader, *, normalized: bool = False) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=True)
    gating = load_gating(loader, SOFTMAX, normalized=normalized)
    return Model(loader, [moe_layer(view, Attention(view, rope), gating) for view in loader.layers()])


def ernie4_5(loader: WeightLoader) -> Model:
    return deepseek(loader, normalized=True)
