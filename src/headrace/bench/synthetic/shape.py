"""The base of every synthetic model: its metadata and tensors, scaled to keep activations near 1.

Each branch adds little to the residual. Otherwise what all tokens have in common would grow with
depth, and the last routers would send every token to the same experts.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from headrace.formats.gguf_writer import Value
from headrace.formats.types import Type as Q

Keys = dict[str, Value]  # GGUF metadata, without the architecture's prefix

EMBEDDING_STD = 8.0  # well above what the layers add, so that the token decides the routing and the output
STATE_DIM = 128  # the key size of a recurrent head, in every preset

# What llama-quantize uses for rows that are not a multiple of 256.
FALLBACK_TYPES = {Q.Q4_K: Q.Q5_0, Q.Q6_K: Q.Q8_0, Q.Q2_K: Q.Q4_0}


@dataclass(frozen=True)
class Tensor:
    """A tensor's name, shape and type, and the distribution of its values."""

    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is the input dimension
    type: Q = Q.F32
    mean: float | np.ndarray = 0.0  # one for the tensor, or one per element
    std: float = 0.0
    upper_bound: int = 0  # exclusive, for integer tensors


Tensors = Iterator[Tensor]


def in_layer(index: int, tensors: Iterable[Tensor]) -> Tensors:
    return (replace(tensor, name=f"blk.{index}.{tensor.name}") for tensor in tensors)


def matrix(name: str, *shape: int, type: Q, gain: float = 1.0) -> Tensor:
    stored = FALLBACK_TYPES[type] if shape[-1] % type.block_values else type
    return Tensor(f"{name}.weight", shape, stored, std=gain / shape[-1] ** 0.5)


def norm(name: str, *shape: int, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", shape, mean=gain, std=0.1 * gain)


def norms(hidden: int, *names: str, gain: float = 1.0) -> Tensors:
    return (norm(name, hidden, gain=gain) for name in names)


def bias(name: str, *shape: int, std: float = 0.02) -> Tensor:
    return Tensor(f"{name}.bias", shape, std=std)


def down_type(layer: int) -> Q:
    """Q4_K_M files keep about half of their down projections at six bits."""
    return Q.Q6_K if layer % 2 else Q.Q4_K


@dataclass(frozen=True)
class Shape:
    """A plain transformer, dense or MoE. Each family overrides the parts in which it differs."""

    architecture: str
    layers: int
    vocabulary_size: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    experts: int = 0
    top_k: int = 0
    expert_ffn: int = 0
    rope_base: float = 1e6
    epsilon: float = 1e-6
    quant: Q = Q.Q4_K  # the type of the embeddings and of the matrices outside the routed experts
    output_quant: Q = Q.Q6_K
    mtp_like: ClassVar[int] = 3  # the layer that an MTP head resembles: it has attention, and any experts

    def keys(self) -> Keys:
        routing: Keys = {
            "expert_count": self.experts,
            "expert_used_count": self.top_k,
            "expert_feed_forward_length": self.expert_ffn,
        }
        return {
            "block_count": self.layers,
            "vocab_size": self.vocabulary_size,
            "context_length": 131072,
            "embedding_length": self.hidden,
            "feed_forward_length": self.ffn,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": self.epsilon,
            "rope.freq_base": self.rope_base,
            **(routing if self.experts else {}),
        }

    def tensors(self) -> Tensors:
        yield from self.global_tensors()
        for i in range(self.layers):
            yield from in_layer(i, self.layer(i))

    def global_tensors(self) -> Tensors:
        """The tensors outside the layers."""
        yield self.projection("token_embd", self.vocabulary_size, gain=EMBEDDING_STD * self.hidden**0.5)
        yield norm("output_norm", self.hidden)
        yield matrix("output", self.vocabulary_size, self.hidden, type=self.output_quant, gain=2.0)

    def layer(self, i: int) -> Tensors:
        yield from norms(self.hidden, "attn_norm", "ffn_norm")
        yield from self.mixer()
        yield from self.feed_forward(i)

    def mtp_head(self, confidence: float) -> Tensors:
        """The head's layer, and what joins it to the model. `confidence` multiplies its logits."""
        yield from self.layer(self.mtp_like)
        yield from self.mtp_inputs(self.hidden)
        yield norm("nextn.shared_head_norm", self.hidden, gain=confidence)

    def mtp_inputs(self, *hidden_shape: int) -> Tensors:
        yield matrix("nextn.eh_proj", self.hidden, 2 * self.hidden, type=Q.Q8_0)
        yield from (norm("nextn.enorm", self.hidden), norm("nextn.hnorm", *hidden_shape))

    def mixer(self, gated: bool = False) -> Tensors:
        return self.attention(self.heads * self.head_dim, self.kv_heads * self.head_dim, gated)

    def feed_forward(self, i: int) -> Tensors:
        return self.routed(Q.Q4_K, down_type(i)) if self.experts else self.dense(i, "", self.ffn)

    def projection(self, name: str, *rows: int, gain: float = 1.0) -> Tensor:
        """A matrix whose input is the hidden state."""
        return matrix(name, *rows, self.hidden, type=self.quant, gain=gain)

    def attention(self, q: int, kv: int, gated: bool = False, values: bool = True) -> Tensors:
        yield self.projection("attn_q", 2 * q if gated else q)
        yield self.projection("attn_k", kv)
        if values:
            yield self.projection("attn_v", kv)
        yield matrix("attn_output", self.hidden, q, type=self.quant, gain=0.2)

    def low_rank_query(self, rank: int) -> Tensors:
        yield self.projection("attn_q_a", rank)
        yield norm("attn_q_a_norm", rank)
        yield matrix("attn_q_b", self.heads * self.head_dim, rank, type=self.quant)

    def mla(self, kv_rank: int, rope_dim: int, up_type: Q, value_dim: int = 0) -> Tensors:
        """Multi-head latent attention, without its query projection."""
        nope_dim, value_dim = self.head_dim - rope_dim, value_dim or self.head_dim
        gain = (nope_dim / kv_rank) ** 0.5  # attn_k_b is stored transposed: its input is the latent
        yield self.projection("attn_kv_a_mqa", kv_rank + rope_dim)
        yield norm("attn_kv_a_norm", kv_rank)
        yield matrix("attn_k_b", self.heads, kv_rank, nope_dim, type=up_type, gain=gain)
        yield matrix("attn_v_b", self.heads, value_dim, kv_rank, type=up_type)
        yield matrix("attn_output", self.hidden, self.heads * value_dim, type=self.quant, gain=0.2)

    def mamba(self, heads: int, head_dim: int, groups: int) -> Tensors:
        inner = heads * head_dim
        channels = inner + 2 * groups * STATE_DIM
        yield self.projection("ssm_in", inner + channels + heads)
        yield from ssm_common(channels, heads, 1)
        yield bias("ssm_conv1d", channels)
        yield Tensor("ssm_d", (heads, 1), mean=1.0, std=0.1)
        yield norm("ssm_norm", groups, inner // groups)
        yield matrix("ssm_out", self.hidden, inner, type=self.quant, gain=0.1)

    def kda(self, rates: Tensor, low_rank: bool = True) -> Tensors:
        """Kimi delta attention. Families store its `ssm_a` in different ways."""
        inner = self.heads * STATE_DIM
        yield from self.attention(inner, inner)
        yield from (Tensor(f"ssm_conv1d_{part}.weight", (inner, 1, 4), std=0.5) for part in "qkv")
        for name in ("ssm_f", "ssm_g"):
            if low_rank:
                yield matrix(f"{name}_a", STATE_DIM, self.hidden, type=Q.Q8_0)
                yield matrix(f"{name}_b", inner, STATE_DIM, type=Q.Q8_0)
            else:
                yield self.projection(f"{name}_a", inner)
        yield matrix("ssm_beta", self.heads, self.hidden, type=Q.Q8_0)
        yield Tensor("ssm_dt.bias", (inner,), mean=-4.0, std=1.0)
        yield from (rates, norm("ssm_norm", STATE_DIM))

    def router(self) -> Tensor:
        return Tensor("ffn_gate_inp.weight", (self.experts, self.hidden), std=self.hidden**-0.5)

    def selection_bias(self) -> Tensor:
        """The bias added for expert selection. It is small: the top sigmoid scores lie close together."""
        return bias("exp_probs_b", self.experts, std=0.005)

    def routed(self, up: Q, down: Q) -> Tensors:
        yield self.router()
        yield from self.gated_ffn("_exps", self.expert_ffn, up, down, self.experts)

    def dense(self, i: int, suffix: str, ffn: int) -> Tensors:
        return self.gated_ffn(suffix, ffn, self.quant, down_type(i) if self.quant == Q.Q4_K else self.quant)

    def gated_ffn(self, suffix: str, ffn: int, up: Q, down: Q, *stack: int) -> Tensors:
        yield matrix(f"ffn_gate{suffix}", *stack, ffn, self.hidden, type=up)
        yield matrix(f"ffn_up{suffix}", *stack, ffn, self.hidden, type=up)
        yield matrix(f"ffn_down{suffix}", *stack, self.hidden, ffn, type=down, gain=0.5)


def ssm_common(channels: int, *heads: int) -> Tensors:
    """The tensors that Gated DeltaNet and Mamba-2 share. `ssm_a` is negative, or the state would diverge."""
    yield Tensor("ssm_conv1d.weight", (channels, 4), std=0.5)
    yield Tensor("ssm_dt.bias", heads[:1], mean=-2.0, std=1.0)
    yield Tensor("ssm_a", heads, mean=np.linspace(-0.7, -0.3, heads[0]).reshape(heads))


def mla_keys(kv_rank: int, rope_dim: int, head_dim: int, value_dim: int = 0) -> Keys:
    return {
        "attention.kv_lora_rank": kv_rank,
        "attention.key_length": kv_rank + rope_dim,
        "attention.value_length": kv_rank,
        "attention.key_length_mla": head_dim,
        "attention.value_length_mla": value_dim or head_dim,
    }
