"""Each family's metadata and tensors, as llama.cpp's converter names them, for any number of layers."""

import math
from dataclasses import dataclass, replace

import numpy as np
from gguf import ExpertGatingFuncType

from headrace.bench.synthetic.tensors import (
    Tensor,
    Tensors,
    attention,
    bias,
    biased,
    down_type,
    gated_ffn,
    matrix,
    norm,
    norms,
    recurrence,
    rope_divisors,
    router,
    selection_bias,
    squared_ffn,
)
from headrace.formats.gguf_writer import Value
from headrace.formats.types import Type as Q

Keys = dict[str, Value]
"""Metadata, without the architecture's prefix."""

STATE = 128  # the size of a recurrent head's keys, in every model here


@dataclass(frozen=True)
class Shape:
    """A plain transformer, dense or with experts. Families override what they do otherwise."""

    architecture: str
    layers: int
    vocabulary_size: int
    width: int
    heads: int
    kv_heads: int
    head: int
    ff: int
    experts: int = 0
    used: int = 0
    expert_ff: int = 0
    rope_base: float = 1e6
    epsilon: float = 1e-6
    trunk: Q = Q.Q4_K  # the type of the embeddings and of the matrices outside the routed experts
    output: Q = Q.Q6_K

    def keys(self) -> Keys:
        routing: Keys = {
            "expert_count": self.experts,
            "expert_used_count": self.used,
            "expert_feed_forward_length": self.expert_ff,
        }
        return {
            "block_count": self.layers,
            "vocab_size": self.vocabulary_size,
            "context_length": 131072,
            "embedding_length": self.width,
            "feed_forward_length": self.ff,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head,
            "attention.value_length": self.head,
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "rope.freq_base": self.rope_base,
            **(routing if self.experts else {}),
        }

    def tensors(self) -> Tensors:
        yield from self.ends()
        for i in range(self.layers):
            yield from (replace(tensor, name=f"blk.{i}.{tensor.name}") for tensor in self.layer(i))

    def ends(self) -> Tensors:
        yield matrix("token_embd", self.vocabulary_size, self.width, type=self.trunk, gain=self.width**0.5)
        yield norm("output_norm", self.width)
        yield matrix("output", self.vocabulary_size, self.width, type=self.output, gain=2.0)

    def layer(self, i: int) -> Tensors:
        yield from norms(self.width, "attn_norm", "ffn_norm")
        yield from self.mixer()
        yield from self.feed_forward(i)

    def mixer(self, gated: bool = False) -> Tensors:
        return attention(self.width, self.heads * self.head, self.kv_heads * self.head, self.trunk, gated)

    def feed_forward(self, i: int) -> Tensors:
        return self.routed(Q.Q4_K, down_type(i)) if self.experts else self.dense(i, "", self.ff)

    def routed(self, up: Q, down: Q) -> Tensors:
        yield router(self.experts, self.width)
        yield from gated_ffn("_exps", self.width, self.expert_ff, up, down, (self.experts,))

    def dense(self, i: int, suffix: str, ff: int) -> Tensors:
        down = down_type(i) if self.trunk == Q.Q4_K else self.trunk
        return gated_ffn(suffix, self.width, ff, self.trunk, down)


@dataclass(frozen=True, kw_only=True)
class Llama3(Shape):
    """Pairs that turn less than once in 8,192 tokens slow by `stretch`; from `fast_turns` up, none do."""

    stretch: float
    fast_turns: float

    def ends(self) -> Tensors:
        turns = 8192 / math.tau / self.rope_base ** np.linspace(0, 1, self.head // 2, endpoint=False)
        yield rope_divisors(1 / np.interp(turns, (1, self.fast_turns), (1 / self.stretch, 1)))
        yield from super().ends()


class Llama4(Llama3):
    def keys(self) -> Keys:
        return super().keys() | {"interleave_moe_layer_step": 1}

    def feed_forward(self, i: int) -> Tensors:
        yield from super().feed_forward(i)
        yield from self.dense(i, "_shexp", self.expert_ff)


class Qwen3(Shape):
    def mixer(self, gated: bool = False) -> Tensors:
        yield from norms(self.head, "attn_q_norm", "attn_k_norm")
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
            **state_keys(self.value_heads * STATE, self.value_heads, self.key_heads),
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = self.expert_ff
        if self.architecture != "qwen3next":
            keys["rope.dimension_sections"] = [11, 11, 10, 0]
        return keys

    def layer(self, i: int) -> Tensors:
        yield from norms(self.width, "attn_norm", "post_attention_norm")
        yield from self.delta_net() if self.recurrent(i) else self.mixer(gated=True)
        yield from self.feed_forward(i)
        if self.experts:
            yield Tensor("ffn_gate_inp_shexp.weight", (self.width,), std=self.width**-0.5)
            yield from self.dense(i, "_shexp", self.expert_ff)

    def delta_net(self) -> Tensors:
        inner = self.value_heads * STATE
        channels = inner + 2 * self.key_heads * STATE
        yield matrix("attn_qkv", channels, self.width, type=self.trunk)
        yield matrix("attn_gate", inner, self.width, type=self.trunk)
        yield from recurrence(channels, self.value_heads)
        if self.architecture == "qwen3next":
            yield matrix("ssm_ba", 2 * self.value_heads, self.width, type=self.trunk)
        else:
            yield matrix("ssm_beta", self.value_heads, self.width, type=self.trunk)
            yield matrix("ssm_alpha", self.value_heads, self.width, type=self.trunk)
        yield norm("ssm_norm", STATE)
        yield matrix("ssm_out", self.width, inner, type=self.trunk, gain=0.2)


class GptOss(Shape):
    def keys(self) -> Keys:
        return super().keys() | {
            "attention.sliding_window": 128,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 4096,
        }

    def layer(self, i: int) -> Tensors:
        yield from norms(self.width, "attn_norm", "post_attention_norm")
        yield from biased(self.mixer(), "attn_q", "attn_k", "attn_v", "attn_output")
        yield Tensor("attn_sinks.weight", (self.heads,), mean=1.0, std=1.0)
        routed = self.routed(Q.MXFP4, Q.MXFP4)
        yield from biased(routed, "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True, kw_only=True)
class Glm4(Shape):
    """Without the draft block that follows the last layer in the real files."""

    routed_scale: float
    rotated: int = 64  # values of a head

    def keys(self) -> Keys:
        return super().keys() | {
            "rope.dimension_count": self.rotated,
            "leading_dense_block_count": 1,
            "expert_gating_func": int(ExpertGatingFuncType.SIGMOID),
            **sigmoid_routing_keys(self.routed_scale),
        }

    def layer(self, i: int) -> Tensors:
        yield from norms(self.width, "attn_norm", "post_attention_norm")
        yield from biased(self.mixer(), "attn_q", "attn_k", "attn_v")
        yield from self.feed_forward(i)

    def feed_forward(self, i: int) -> Tensors:
        if i == 0:
            yield from self.dense(i, "", self.ff)
        else:
            yield selection_bias(self.experts)
            yield from super().feed_forward(i)
            yield from self.dense(i, "_shexp", self.expert_ff)


@dataclass(frozen=True, kw_only=True)
class LatentGlm4(Glm4):
    query_rank: int
    latent: int

    @property
    def direct_query(self) -> bool:
        """llama.cpp knows the models without a low-rank query by these sizes, whatever their keys say."""
        return self.layers in (26, 27) or (self.layers, self.vocabulary_size) == (48, 128256)

    def keys(self) -> Keys:
        return super().keys() | {
            **({} if self.direct_query else {"attention.q_lora_rank": self.query_rank}),
            **latent_keys(self.latent, self.rotated, self.head),
        }

    def layer(self, i: int) -> Tensors:
        inner = self.heads * self.head
        yield from norms(self.width, "attn_norm", "ffn_norm")
        if self.direct_query:
            yield matrix("attn_q", inner, self.width, type=self.trunk)
        else:
            yield matrix("attn_q_a", self.query_rank, self.width, type=self.trunk)
            yield norm("attn_q_a_norm", self.query_rank)
            yield matrix("attn_q_b", inner, self.query_rank, type=self.trunk)
        yield matrix("attn_kv_a_mqa", self.latent + self.rotated, self.width, type=self.trunk)
        yield norm("attn_kv_a_norm", self.latent)
        plain = self.head - self.rotated
        gain = (plain / self.latent) ** 0.5  # stored transposed: the input is the latent
        yield matrix("attn_k_b", self.heads, self.latent, plain, type=self.trunk, gain=gain)
        yield matrix("attn_v_b", self.heads, self.head, self.latent, type=self.trunk)
        yield matrix("attn_output", self.width, inner, type=self.trunk, gain=0.2)
        yield from self.feed_forward(i)


@dataclass(frozen=True, kw_only=True)
class Gemma4(Shape):
    """`head` and `kv_heads` are those of the global layers."""

    window_head: int
    window_kv_heads: int

    def windowed(self, i: int) -> bool:
        return i % 6 != 5 and i != self.layers - 1  # the last layer is global at any depth

    def keys(self) -> Keys:
        pattern = [self.windowed(i) for i in range(self.layers)]
        return super().keys() | {
            "attention.head_count_kv": [self.window_kv_heads if w else self.kv_heads for w in pattern],
            "attention.key_length_swa": self.window_head,
            "attention.value_length_swa": self.window_head,
            "attention.sliding_window": 1024,
            "attention.sliding_window_pattern": pattern,
            "attention.shared_kv_layers": 0,
            "embedding_length_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "rope.dimension_count": self.head,
            "rope.dimension_count_swa": self.window_head,
            "rope.freq_base_swa": 1e4,
        }

    def ends(self) -> Tensors:
        yield rope_divisors(np.where(np.arange(self.head // 2) < self.head // 8, 1, 1e30))
        # The model multiplies these by sqrt(width).
        yield matrix("token_embd", self.vocabulary_size, self.width, type=self.output)
        # They are the output matrix too. Mixed signs stop each token from predicting itself.
        yield Tensor("output_norm.weight", (self.width,), std=2.0)

    def layer(self, i: int) -> Tensors:
        width, windowed = self.width, self.windowed(i)
        head, kv_heads = (self.window_head, self.window_kv_heads) if windowed else (self.head, self.kv_heads)
        yield from norms(width, "attn_norm", "ffn_norm", "pre_ffw_norm_2")
        yield from norms(head, "attn_q_norm", "attn_k_norm", gain=head**-0.25)  # the attention scale is 1
        yield from attention(width, self.heads * head, kv_heads * head, self.trunk, values=windowed)
        yield from self.dense(i, "", self.ff)
        yield Tensor("ffn_gate_inp.scale", (width,), mean=width**0.5, std=1.0)  # undoes 1/sqrt(width)
        yield router(self.experts, width)
        yield matrix("ffn_gate_up_exps", self.experts, 2 * self.expert_ff, width, type=Q.Q4_K)
        yield matrix("ffn_down_exps", self.experts, width, self.expert_ff, type=down_type(i))
        yield Tensor("ffn_down_exps.scale", (self.experts,), mean=1.0, std=0.02)
        yield from norms(width, "post_ffw_norm_1", "post_ffw_norm_2")
        # These two alone set how much each branch adds to the residual.
        yield norm("post_attention_norm", width, gain=0.05)
        yield norm("post_ffw_norm", width, gain=0.3)
        yield Tensor("layer_output_scale.weight", (1,), mean=0.98)


@dataclass(frozen=True, kw_only=True)
class NemotronH(Shape):
    pattern: str  # a letter a layer: M is Mamba-2, * is attention, any other is feed-forward
    state_heads: int
    state_head: int
    groups: int = 8
    shared_ff: int = 0
    routed_scale: float = 1.0

    def kind(self, i: int) -> str:
        return self.pattern[i % len(self.pattern)]

    def keys(self) -> Keys:
        kinds = [self.kind(i) for i in range(self.layers)]
        keys = super().keys() | {
            "feed_forward_length": [0 if kind in "M*" else self.ff for kind in kinds],
            "attention.head_count_kv": [self.kv_heads if kind == "*" else 0 for kind in kinds],
            "attention.layer_norm_epsilon": self.epsilon,
            "rope.scaling.finetuned": False,
            **state_keys(self.state_heads * self.state_head, self.state_heads, self.groups),
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = self.shared_ff
            keys |= sigmoid_routing_keys(self.routed_scale)
        return keys

    def layer(self, i: int) -> Tensors:
        yield norm("attn_norm", self.width)
        if self.kind(i) == "M":
            yield from self.mamba()
        elif self.kind(i) == "*":
            yield from self.mixer()
        elif self.experts:
            yield from (router(self.experts, self.width), selection_bias(self.experts))
            yield from squared_ffn("_exps", self.width, self.expert_ff, down_type(i), (self.experts,))
            yield from squared_ffn("_shexp", self.width, self.shared_ff, down_type(i))
        else:
            yield from squared_ffn("", self.width, self.ff, down_type(i))

    def mamba(self) -> Tensors:
        inner = self.state_heads * self.state_head
        channels = inner + 2 * self.groups * STATE
        yield matrix("ssm_in", inner + channels + self.state_heads, self.width, type=self.trunk)
        yield from recurrence(channels, self.state_heads, 1)
        yield bias("ssm_conv1d", channels)
        yield Tensor("ssm_d", (self.state_heads, 1), mean=1.0, std=0.1)
        yield norm("ssm_norm", self.groups, inner // self.groups)
        yield matrix("ssm_out", self.width, inner, type=self.trunk, gain=0.1)


def sigmoid_routing_keys(scale: float) -> Keys:
    return {
        "expert_shared_count": 1,
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": scale,
    }


def latent_keys(latent: int, rotated: int, head: int) -> Keys:
    return {
        "attention.kv_lora_rank": latent,
        "attention.key_length": latent + rotated,
        "attention.value_length": latent,
        "attention.key_length_mla": head,
        "attention.value_length_mla": head,
    }


def state_keys(inner: int, heads: int, groups: int) -> Keys:
    return {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": STATE,
        "ssm.time_step_rank": heads,
        "ssm.group_count": groups,
    }
