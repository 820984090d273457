"""What a family says about its checkpoints, and the names that most families share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

TensorNames = Mapping[str, str | tuple[str, ...]]
"""Module names in a checkpoint, after `model.layers.N.`, to names in a GGUF file, after `blk.N.`.

A `*` stands for the number of an expert; the experts are stacked. Several GGUF names share the rows equally.
"""


@dataclass(frozen=True)
class Recipe:
    model_types: tuple[str, ...]  # as config.json has them
    architecture: str
    tensors: TensorNames
    adjacent_rope: bool = False  # checkpoints pair halves of a head, so q and k rows must be interleaved
    integers: Mapping[str, str] = field(default_factory=dict)  # config.json keys to GGUF keys
    optional_integers: Mapping[str, str] = field(default_factory=dict)  # left out when absent or 0
    reals: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, object] = field(default_factory=dict)  # what transformers assumes of absent keys
    requires: Mapping[str, object] = field(default_factory=dict)  # the only value implemented


ATTENTION: TensorNames = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
}
DENSE_FFN: TensorNames = {"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"}
EXPERTS: TensorNames = {
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.*.gate_proj": "ffn_gate_exps",
    "mlp.experts.*.up_proj": "ffn_up_exps",
    "mlp.experts.*.down_proj": "ffn_down_exps",
    "mlp.experts.gate_up_proj": ("ffn_gate_exps", "ffn_up_exps"),
    "mlp.experts.down_proj": "ffn_down_exps",
}
EXPERT_COUNTS = {"num_local_experts": "expert_count", "num_experts_per_tok": "expert_used_count"}
