"""Each family's metadata and tensors, as llama.cpp's converter names them, for any number of layers."""

import math
from dataclasses import dataclass

import numpy as np
from gguf import ExpertGatingFuncType

from headrace.bench.synthetic.shape import (
    EMBEDDING_STD,
    STATE_DIM,
    Keys,
    Shape,
    Tensor,
    Tensors,
    bias,
    down_type,
    matrix,
    mla_keys,
    norm,
    norms,
    ssm_common,
)
from headrace.formats.types import Type as Q


@dataclass(frozen=True, kw_only=True)
class Llama3(Shape):
    """Llama 3's RoPE scaling: frequencies under one turn per 8,192 tokens are divided by `rope_factor`.

    Those of `high_freq_factor` turns or more are unchanged.
    """

    rope_factor: float
    high_freq_factor: float

    def global_tensors(self) -> Tensors:
        turns = 8192 / math.tau / self.rope_base ** np.linspace(0, 1, self.head_dim // 2, endpoint=False)
        yield rope_factors(1 / np.interp(turns, (1, self.high_freq_factor), (1 / self.rope_factor, 1)))
        yield from super().global_tensors()


class Llama4(Llama3):
    def keys(self) -> Keys:
        return super().keys() | {"interleave_moe_layer_step": 1}

    def feed_forward(self, i: int) -> Tensors:
        yield from super().feed_forward(i)
        yield from self.dense(i, "_shexp", self.expert_ffn)


class Qwen3(Shape):
    def mixer(self, gated: bool = False) -> Tensors:
        yield from norms(self.head_dim, "attn_q_norm", "attn_k_norm")
        yield from super().mixer(gated)


@dataclass(frozen=True, kw_only=True)
class HybridQwen(Qwen3):
    value_heads: int
    key_heads: int = 16

    def recurrent(self, i: int) -> bool:
        return i % 4 != 3

    def keys(self) -> Keys:
        keys = super().keys() | {
            "attention.recurrent_layers": [self.recurrent(i) for i in range(self.layers)],
            "full_attention_interval": 4,
            "rope.dimension_count": 64,
            **ssm_keys(self.value_heads * STATE_DIM, self.value_heads, self.key_heads),
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = self.expert_ffn
        if self.architecture != "qwen3next":
            keys["rope.dimension_sections"] = [11, 11, 10, 0]
        return keys

    def layer(self, i: int) -> Tensors:
        yield from norms(self.hidden, "attn_norm", "post_attention_norm")
        yield from self.delta_net() if self.recurrent(i) else self.mixer(gated=True)
        yield from self.feed_forward(i)
        if self.experts:
            yield Tensor("ffn_gate_inp_shexp.weight", (self.hidden,), std=self.hidden**-0.5)
            yield from self.dense(i, "_shexp", self.expert_ffn)

    def delta_net(self) -> Tensors:
        inner = self.value_heads * STATE_DIM
        channels = inner + 2 * self.key_heads * STATE_DIM
        yield self.projection("attn_qkv", channels)
        yield self.projection("attn_gate", inner)
        yield from ssm_common(channels, self.value_heads)
        if self.architecture == "qwen3next":
            yield self.projection("ssm_ba", 2 * self.value_heads)
        else:
            yield self.projection("ssm_beta", self.value_heads)
            yield self.projection("ssm_alpha", self.value_heads)
        yield norm("ssm_norm", STATE_DIM)
        yield matrix("ssm_out", self.hidden, inner, type=self.quant, gain=0.2)


class GptOss(Shape):
    def keys(self) -> Keys:
        return super().keys() | {
            "attention.sliding_window": 128,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        }

    def layer(self, i: int) -> Tensors:
        yield from norms(self.hidden, "attn_norm", "post_attention_norm")
        yield from biased(self.mixer(), "attn_q", "attn_k", "attn_v", "attn_output")
        yield Tensor("attn_sinks.weight", (self.heads,), mean=1.0, std=1.0)
        routed = self.routed(Q.MXFP4, Q.MXFP4)
        yield from biased(routed, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True, kw_only=True)
class Glm4(Shape):
    """GLM-4.5, without the MTP layer that follows the last layer in real files."""

    routed_scale: float
    rope_dim: int = 64

    def keys(self) -> Keys:
        return super().keys() | {
            "rope.dimension_count": self.rope_dim,
            "leading_dense_block_count": 1,
            "expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
            **sigmoid_routing_keys(self.routed_scale),
        }

    def layer(self, i: int) -> Tensors:
        yield from norms(self.hidden, "attn_norm", "post_attention_norm")
        yield from biased(self.mixer(), "attn_q", "attn_k", "attn_v")
        yield from self.feed_forward(i)

    def feed_forward(self, i: int) -> Tensors:
        if i == 0:
            yield from self.dense(i, "", self.ffn)
        else:
            yield self.selection_bias()
            yield from super().feed_forward(i)
            yield from self.dense(i, "_shexp", self.expert_ffn)


@dataclass(frozen=True, kw_only=True)
class Glm4Mla(Glm4):
    q_rank: int
    kv_rank: int

    @property
    def direct_query(self) -> bool:
        """Whether the query has no low-rank projection. llama.cpp infers that from these sizes alone."""
        return self.layers in (26, 27) or (self.layers, self.vocabulary_size) == (48, 128256)

    def keys(self) -> Keys:
        return super().keys() | {
            **({} if self.direct_query else {"attention.q_lora_rank": self.q_rank}),
            **mla_keys(self.kv_rank, self.rope_dim, self.head_dim),
        }

    def layer(self, i: int) -> Tensors:
        yield from norms(self.hidden, "attn_norm", "ffn_norm")
        if self.direct_query:
            yield self.projection("attn_q", self.heads * self.head_dim)
        else:
            yield from self.low_rank_query(self.q_rank)
        yield from self.mla(self.kv_rank, self.rope_dim, self.quant)
        yield from self.feed_forward(i)


@dataclass(frozen=True, kw_only=True)
class Gemma4(Shape):
    """`head_dim` and `kv_heads` are those of the global-attention layers."""

    swa_head_dim: int
    swa_kv_heads: int

    def is_swa(self, i: int) -> bool:
        return i % 6 != 5 and i != self.layers - 1  # the last layer is global at any depth

    def keys(self) -> Keys:
        pattern = [self.is_swa(i) for i in range(self.layers)]
        return super().keys() | {
            "attention.head_count_kv": [self.swa_kv_heads if w else self.kv_heads for w in pattern],
            "attention.key_length_swa": self.swa_head_dim,
            "attention.value_length_swa": self.swa_head_dim,
            "attention.sliding_window": 1024,
            "attention.sliding_window_pattern": pattern,
            "attention.shared_kv_layers": 0,
            "embedding_length_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "rope.dimension_count": self.head_dim,
            "rope.dimension_count_swa": self.swa_head_dim,
            "rope.freq_base_swa": 1e4,
        }

    def global_tensors(self) -> Tensors:
        yield rope_factors(np.where(np.arange(self.head_dim // 2) < self.head_dim // 8, 1, 1e30))
        # The model multiplies the embeddings by sqrt(hidden). The real ones are tied, and could not count.
        yield matrix(
            "token_embd", self.vocabulary_size, self.hidden, type=self.output_quant, gain=EMBEDDING_STD
        )
        yield from (tensor for tensor in super().global_tensors() if tensor.name != "token_embd.weight")

    def layer(self, i: int) -> Tensors:
        hidden, swa = self.hidden, self.is_swa(i)
        head_dim, kv_heads = (self.swa_head_dim, self.swa_kv_heads) if swa else (self.head_dim, self.kv_heads)
        yield from norms(hidden, "attn_norm", "ffn_norm", "pre_ffw_norm_2")
        yield from norms(head_dim, "attn_q_norm", "attn_k_norm", gain=head_dim**-0.25)  # scores are unscaled
        yield from self.attention(self.heads * head_dim, kv_heads * head_dim, values=swa)
        yield from self.dense(i, "", self.ffn)
        yield Tensor("ffn_gate_inp.scale", (hidden,), mean=hidden**0.5, std=1.0)  # undoes 1/sqrt(hidden)
        yield self.router()
        yield matrix("ffn_gate_up_exps", self.experts, 2 * self.expert_ffn, hidden, type=Q.Q4_K)
        yield matrix("ffn_down_exps", self.experts, hidden, self.expert_ffn, type=down_type(i))
        yield Tensor("ffn_down_exps.scale", (self.experts,), mean=1.0, std=0.02)
        yield from norms(hidden, "post_ffw_norm_1", "post_ffw_norm_2")
        # These two alone set how much each branch adds to the residual.
        yield norm("post_attention_norm", hidden, gain=0.05)
        yield norm("post_ffw_norm", hidden, gain=0.3)
        yield Tensor("layer_output_scale.weight", (1,), mean=0.98)


@dataclass(frozen=True, kw_only=True)
class NemotronH(Shape):
    pattern: str  # a letter per layer: M is Mamba-2, * is attention, any other is feed-forward
    ssm_heads: int
    ssm_head_dim: int
    groups: int = 8
    shared_ffn: int = 0
    routed_scale: float = 1.0

    def kind(self, i: int) -> str:
        return self.pattern[i % len(self.pattern)]

    def keys(self) -> Keys:
        kinds = [self.kind(i) for i in range(self.layers)]
        keys = super().keys() | {
            "feed_forward_length": [0 if kind in "M*" else self.ffn for kind in kinds],
            "attention.head_count_kv": [self.kv_heads if kind == "*" else 0 for kind in kinds],
            "attention.layer_norm_epsilon": self.epsilon,
            "rope.scaling.finetuned": False,
            **ssm_keys(self.ssm_heads * self.ssm_head_dim, self.ssm_heads, self.groups),
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = self.shared_ffn
            keys |= sigmoid_routing_keys(self.routed_scale)
        return keys

    def layer(self, i: int) -> Tensors:
        yield norm("attn_norm", self.hidden)
        if self.kind(i) == "M":
            yield from self.mamba(self.ssm_heads, self.ssm_head_dim, self.groups)
        elif self.kind(i) == "*":
            yield from self.mixer()
        elif self.experts:
            yield from (self.router(), self.selection_bias())
            yield from self.squared_ffn(i, "_exps", self.expert_ffn, self.experts)
            yield from self.squared_ffn(i, "_shexp", self.shared_ffn)
        else:
            yield from self.squared_ffn(i, "", self.ffn)

    def squared_ffn(self, i: int, suffix: str, ffn: int, *stack: int) -> Tensors:
        """An FFN with squared ReLU. Its gain is low, since all tokens share much of a non-negative output."""
        yield matrix(f"ffn_up{suffix}", *stack, ffn, self.hidden, type=Q.Q4_K)
        yield matrix(f"ffn_down{suffix}", *stack, self.hidden, ffn, type=down_type(i), gain=0.1)


def biased(weights: Tensors, *names: str) -> Tensors:
    """Yields the weights, with a bias after each one in `names`."""
    for weight in weights:
        yield weight
        if (name := weight.name.removesuffix(".weight")) in names:
            yield bias(name, *weight.shape[:-1])


def rope_factors(factors: np.ndarray) -> Tensor:
    return Tensor("rope_freqs.weight", factors.shape, mean=factors)


def sigmoid_routing_keys(scale: float) -> Keys:
    return {
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": scale,
    }


def ssm_keys(inner: int, heads: int, groups: int) -> Keys:
    return {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": STATE_DIM,
        "ssm.time_step_rank": heads,
        "ssm.group_count": groups,
    }
