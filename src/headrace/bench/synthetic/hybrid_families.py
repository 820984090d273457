"""Granite 4.0 H, LFM2, Kimi Linear, Ling 3, Mistral Small 4, and MiniMax-M2 and M3."""

from dataclasses import dataclass, replace

from gguf import ExpertGatingFuncType

from headrace.bench.synthetic.families import Qwen3, sigmoid_routing_keys, ssm_keys
from headrace.bench.synthetic.shape import (
    STATE_DIM,
    Keys,
    Shape,
    Tensor,
    Tensors,
    matrix,
    mla_keys,
    norm,
    norms,
)
from headrace.bench.synthetic.sparse_families import INDEX_DIM
from headrace.formats.types import Type as Q

SIGMOID = int(ExpertGatingFuncType.SIGMOID)
KV_RANK, ROPE_DIM, MAMBA_HEAD_DIM = 512, 64, 64


@dataclass(frozen=True, kw_only=True)
class Hybrid(Shape):
    """Has attention in every `period`-th layer from `first_attention` on, and is recurrent elsewhere."""

    first_attention: int
    period: int

    def attends(self, i: int) -> bool:
        return i % self.period == self.first_attention

    def keys(self) -> Keys:
        kv_heads = [self.kv_heads * self.attends(i) for i in range(self.layers)]
        return super().keys() | {"attention.head_count_kv": kv_heads}

    def layer(self, i: int) -> Tensors:
        yield from norms(self.hidden, "attn_norm", "ffn_norm")
        yield from self.mixer() if self.attends(i) else self.recurrent()
        yield from self.feed_forward(i)

    def recurrent(self) -> Tensors:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class SigmoidMoe(Shape):
    """Has a few dense layers, and then a selection bias and a shared expert."""

    dense_layers: int
    routed_scale: float

    def keys(self) -> Keys:
        own: Keys = {"leading_dense_block_count": self.dense_layers, "expert_gating_func": SIGMOID}
        return super().keys() | sigmoid_routing_keys(self.routed_scale) | own

    def feed_forward(self, i: int) -> Tensors:
        if i < self.dense_layers:
            yield from self.dense(i, "", self.ffn)
        else:
            yield self.selection_bias()
            yield from super().feed_forward(i)
            yield from self.dense(i, "_shexp", self.expert_ffn)


class GraniteHybrid(Hybrid):
    """`ffn` is the shared expert's size."""

    def keys(self) -> Keys:
        return super().keys() | {
            "feed_forward_length": self.expert_ffn,
            "expert_shared_feed_forward_length": self.ffn,
            "residual_scale": 0.22,
            "rope.scaling.finetuned": False,
            **ssm_keys(2 * self.hidden, 2 * self.hidden // MAMBA_HEAD_DIM, 1),
        }

    def recurrent(self) -> Tensors:
        return self.mamba(2 * self.hidden // MAMBA_HEAD_DIM, MAMBA_HEAD_DIM, 1)

    def feed_forward(self, i: int) -> Tensors:
        yield from super().feed_forward(i)
        yield from self.dense(i, "_shexp", self.ffn)


class Lfm2(Hybrid, Qwen3):
    def keys(self) -> Keys:
        own: Keys = {"shortconv.l_cache": 3, "leading_dense_block_count": 2, "expert_gating_func": SIGMOID}
        return super().keys() | own

    def global_tensors(self) -> Tensors:
        tensors = super().global_tensors()
        return (replace(t, name=t.name.replace("output_norm", "token_embd_norm")) for t in tensors)

    def recurrent(self) -> Tensors:
        yield self.projection("shortconv.in_proj", 3 * self.hidden)
        yield Tensor("shortconv.conv.weight", (self.hidden, 3), std=0.5)
        yield self.projection("shortconv.out_proj", self.hidden, gain=0.2)

    def feed_forward(self, i: int) -> Tensors:
        if i < 2:
            yield from self.dense(i, "", self.ffn)
        else:
            yield from (self.selection_bias(), *super().feed_forward(i))


@dataclass(frozen=True, kw_only=True)
class KimiLinear(Hybrid, SigmoidMoe):
    def attends(self, i: int) -> bool:
        return super().attends(i) or i == self.layers - 1

    def keys(self) -> Keys:
        return super().keys() | {
            **mla_keys(KV_RANK, ROPE_DIM, self.head_dim, STATE_DIM),
            "rope.dimension_count": ROPE_DIM,
            "ssm.conv_kernel": 4,
            "kda.head_dim": STATE_DIM,
        }

    def mixer(self, gated: bool = False) -> Tensors:
        yield self.projection("attn_q", self.heads * self.head_dim)
        yield from self.mla(KV_RANK, ROPE_DIM, Q.Q8_0, STATE_DIM)

    def recurrent(self) -> Tensors:
        return self.kda(Tensor("ssm_a", (self.heads, 1), mean=-1.0))


class Ling3(KimiLinear):
    mtp_like = 5

    def keys(self) -> Keys:
        own: Keys = {"kda.gate_lower_bound": -5.0, "expert_group_count": 8, "expert_group_used_count": 4}
        return super().keys() | own

    def mixer(self, gated: bool = False) -> Tensors:
        yield from (*super().mixer(), self.projection("attn_gate", self.heads))

    def recurrent(self) -> Tensors:
        return self.kda(Tensor("ssm_a", (self.heads, 1), mean=1.0), low_rank=False)

    def mtp_head(self, confidence: float) -> Tensors:
        tensors = super().mtp_head(confidence)
        return (replace(t, name=t.name.replace("nextn.shared_head", "layer_output")) for t in tensors)


@dataclass(frozen=True, kw_only=True)
class Mistral4(Shape):
    q_rank: int
    kv_rank: int

    def keys(self) -> Keys:
        return super().keys() | {
            **mla_keys(self.kv_rank, ROPE_DIM, self.head_dim),
            "attention.q_lora_rank": self.q_rank,
            "rope.dimension_count": ROPE_DIM,
            "expert_shared_count": 1,
            "expert_weights_norm": True,
        }

    def mixer(self, gated: bool = False) -> Tensors:
        yield from (*self.low_rank_query(self.q_rank), *self.mla(self.kv_rank, ROPE_DIM, Q.Q8_0))

    def feed_forward(self, i: int) -> Tensors:
        yield from (*super().feed_forward(i), *self.dense(i, "_shexp", self.expert_ffn))


class MiniMaxM2(Shape):
    def keys(self) -> Keys:
        return super().keys() | {
            "feed_forward_length": self.expert_ffn,  # llama.cpp takes the experts' width from it
            "rope.dimension_count": ROPE_DIM,
            "expert_gating_func": SIGMOID,
        }

    def layer(self, i: int) -> Tensors:
        yield from super().layer(i)
        yield norm("attn_q_norm", self.heads * self.head_dim)
        yield norm("attn_k_norm", self.kv_heads * self.head_dim)
        yield self.selection_bias()


@dataclass(frozen=True, kw_only=True)
class MiniMaxM3(SigmoidMoe, Qwen3):
    """The dense layers have dense attention too."""

    def keys(self) -> Keys:
        return super().keys() | {
            "rope.dimension_count": ROPE_DIM,
            "attention.indexer.head_count": self.kv_heads,
            "attention.indexer.key_length": INDEX_DIM,
            "attention.indexer.top_k": 16,
            "attention.indexer.block_size": 128,
            "attention.indexer.local_blocks": 1,
        }

    def layer(self, i: int) -> Tensors:
        yield from super().layer(i)
        if i >= self.dense_layers:
            yield matrix("indexer.q_proj", self.kv_heads * INDEX_DIM, self.hidden, type=Q.F32)
            yield matrix("indexer.k_proj", INDEX_DIM, self.hidden, type=Q.F32)
            yield from norms(INDEX_DIM, "indexer.q_norm", "indexer.k_norm")
