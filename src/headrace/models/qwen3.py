"""Qwen3, dense and MoE: Llama with QK-norm. Qwen3-VL adds M-RoPE, which only images tell from RoPE."""

from collections.abc import Callable

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.rope import Rope
from headrace.models.model import Model


def qwen3(loader: WeightLoader, experts: Callable[[WeightLoader], Experts] = Experts.dense) -> Model:
    rope = Rope(loader, head_size(loader), interleaved=False, mrope="interleaved")

    def layer(view: WeightLoader) -> DecoderLayer:
        return DecoderLayer(view, Attention(view, rope, qk_norm=True), experts(view))

    model = Model(loader, [layer(view) for view in loader.layers()])
    if loader.has("cls.output.weight"):  # Qwen3-Reranker: the output head's rows for "yes" and "no"
        model.classifier = loader.raw_vector("cls.output.weight", 2, loader.width)
    return model


def qwen3moe(loader: WeightLoader) -> Model:
    return qwen3(loader, Experts.routed)
