"""Qwen3, dense and MoE: Llama with a norm on each query and key head."""

from collections.abc import Callable

from headrace.layers.attention import Attention, head_size
from headrace.layers.blueprint import Blueprint
from headrace.layers.decoder import DecoderLayer
from headrace.layers.experts import Experts
from headrace.layers.rope import Rope
from headrace.models.conversion.recipe import ATTENTION, DENSE_FFN, EXPERT_COUNTS, EXPERTS, Recipe
from headrace.models.model import Model


def qwen3(source: Blueprint, experts: Callable[[Blueprint], Experts] = Experts.dense) -> Model:
    rope = Rope(source, head_size(source), adjacent=False)

    def layer(block: Blueprint) -> DecoderLayer:
        return DecoderLayer(block, Attention(block, rope, head_norms=True), experts(block))

    return Model(source, [layer(block) for block in source.layers()])


def qwen3moe(source: Blueprint) -> Model:
    return qwen3(source, Experts.routed)


_ATTENTION = {**ATTENTION, "self_attn.q_norm": "attn_q_norm", "self_attn.k_norm": "attn_k_norm"}
QWEN3 = Recipe(
    ("qwen3",), "qwen3", {**_ATTENTION, **DENSE_FFN}, defaults={"head_dim": 128, "use_sliding_window": False}
)
QWEN3_MOE = Recipe(
    ("qwen3_moe",),
    "qwen3moe",
    {**_ATTENTION, **EXPERTS},
    integers={**EXPERT_COUNTS, "moe_intermediate_size": "expert_feed_forward_length"},
    defaults={"norm_topk_prob": False, "use_sliding_window": False},
    requires={"norm_topk_prob": True, "mlp_only_layers": [], "decoder_sparse_step": 1},
)
