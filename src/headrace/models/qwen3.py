"""Qwen3, dense and MoE: Llama with a norm on each query and key head."""

from collections.abc import Callable

from headrace.layers.attention.gqa import Attention, head_size
from headrace.layers.decoder import DecoderLayer
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.rope import Rope
from headrace.models.convert.recipes import ATTENTION, DENSE_FFN, EXPERT_COUNTS, EXPERTS, Recipe
from headrace.models.model import Model


def qwen3(loader: WeightLoader, experts: Callable[[WeightLoader], Experts] = Experts.dense) -> Model:
    rope = Rope(loader, head_size(loader), adjacent=False)

    def layer(block: WeightLoader) -> DecoderLayer:
        return DecoderLayer(block, Attention(block, rope, head_norms=True), experts(block))

    return Model(loader, [layer(block) for block in loader.layers()])


def qwen3moe(loader: WeightLoader) -> Model:
    return qwen3(loader, Experts.routed)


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
