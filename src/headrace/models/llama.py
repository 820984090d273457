"""Llama, Mistral and Mixtral."""

from headrace.layers.attention import Attention, head_size
from headrace.layers.blueprint import Blueprint
from headrace.layers.decoder import DecoderLayer
from headrace.layers.experts import Experts
from headrace.layers.rope import Rope
from headrace.models.conversion.recipe import ATTENTION, DENSE_FFN, EXPERT_COUNTS, EXPERTS, Recipe
from headrace.models.model import Model


def llama(source: Blueprint) -> Model:
    rope = Rope(source, head_size(source), adjacent=True)

    def layer(block: Blueprint) -> DecoderLayer:
        routed = source.count("expert_count", 0)
        experts = (
            Experts.routed(block, source.count("feed_forward_length")) if routed else Experts.dense(block)
        )
        return DecoderLayer(block, Attention(block, rope), experts)

    return Model(source, [layer(block) for block in source.layers()])


LLAMA = Recipe(("llama", "mistral"), "llama", {**ATTENTION, **DENSE_FFN}, adjacent_rope=True)
MIXTRAL = Recipe(
    ("mixtral",),
    "llama",
    {
        **ATTENTION,
        **EXPERTS,
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.*.w1": "ffn_gate_exps",
        "block_sparse_moe.experts.*.w3": "ffn_up_exps",
        "block_sparse_moe.experts.*.w2": "ffn_down_exps",
    },
    adjacent_rope=True,
    integers=EXPERT_COUNTS,
    defaults={"rope_theta": 1e6},
)
