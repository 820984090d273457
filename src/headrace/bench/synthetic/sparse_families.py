"""The families with sparse attention or hyper-connections: Qwen 4, DeepSeek V4 and GLM-5."""

from dataclasses import dataclass, replace

import numpy as np

from headrace.bench.synthetic.families import HybridQwen
from headrace.bench.synthetic.shape import (
    STATE_DIM,
    Keys,
    Shape,
    Tensor,
    Tensors,
    bias,
    matrix,
    mla_keys,
    norm,
    norms,
)
from headrace.formats.types import Type as Q

HC_COUNT, INDEX_DIM = 4, 128
SQRT_SOFTPLUS = 4  # the gating function's id; importing it from the router would make `synth` load PyTorch


@dataclass(frozen=True, kw_only=True)
class Qwen4(HybridQwen):
    """Qwen3.8-Flash-Next. Its n-gram embedding table scales with the vocabulary."""

    ngrams_per_token: float  # table rows per head, over the vocabulary size
    rank: int = 320
    ngram_heads: int = 16

    @property
    def ngrams(self) -> int:
        return round(self.ngrams_per_token * self.vocabulary_size)

    def keys(self) -> Keys:
        counts = self.ngrams - np.arange(self.ngram_heads, dtype=np.uint64)
        return super().keys() | {
            "hyper_connection.count": HC_COUNT,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": 4,
            "attention.indexer.key_length": INDEX_DIM,
            "attention.indexer.top_k": 2048,
            "attention.compress_ratios": [0 if self.recurrent(i) else 4 for i in range(self.layers)],
            "embedding_length_per_layer_input": self.hidden // self.ngram_heads,
            "ple.layers": [min(1, self.layers - 1)],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": self.ngram_heads // 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 2,
            "ple.layer_multipliers": list(np.array([3**27, 5**19, 7**15], np.uint64)),
            "ple.head_offsets": list(counts.cumsum() - counts),
            "ple.head_vocab_sizes": list(counts),
        }

    def global_tensors(self) -> Tensors:
        table = self.ngrams * self.ngram_heads, self.hidden // self.ngram_heads
        yield from (tensor for tensor in super().global_tensors() if tensor.name != "output_norm.weight")
        yield from self.hc_input("output_hc")
        yield Tensor("per_layer_token_embd.weight", table, Q.IQ4_NL, std=1.0)

    def layer(self, i: int) -> Tensors:
        wide = HC_COUNT * self.hidden
        skipped = "attn_norm.weight", "post_attention_norm.weight"
        yield from (tensor for tensor in super().layer(i) if tensor.name not in skipped)
        for name in ("hc_attn", "hc_ffn"):
            yield from self.hc_input(name)
            yield matrix(f"{name}_inject", HC_COUNT, wide, type=Q.F32)
        if not self.recurrent(i):
            yield matrix("indexer.q_proj", 4 * INDEX_DIM, self.hidden, type=Q.F32)
            yield matrix("indexer.k_proj", INDEX_DIM, self.hidden, type=Q.F32)
            yield from norms(INDEX_DIM, "indexer.q_norm", "indexer.k_norm")
        if i == min(1, self.layers - 1):
            yield self.projection("ple_key", wide)
            yield self.projection("ple_value", self.hidden, gain=0.5)
            yield from norms(wide, "ple_norm_key", "ple_norm_query", "ple_norm_conv")
            yield Tensor("ple_conv1d.weight", (wide, 4), std=0.1)

    def feed_forward(self, i: int) -> Tensors:
        return self.routed(Q.IQ3_XXS, Q.IQ4_NL)

    def mtp_head(self, confidence: float) -> Tensors:
        yield from (*self.layer(self.mtp_like), *self.mtp_inputs(HC_COUNT * self.hidden))
        yield from self.hc_input("nextn.hc_head", confidence)

    def hc_input(self, name: str, gain: float = 1.0) -> Tensors:
        """Mixes the hyper-connections into a sublayer's input. The norm's gain offsets gates of about 0.5."""
        yield norm(f"{name}_norm", HC_COUNT * self.hidden, gain=2 * gain)
        yield matrix(f"{name}_down", self.rank, HC_COUNT * self.hidden, type=Q.Q8_0, gain=1 / gain)
        yield matrix(f"{name}_up", HC_COUNT * self.hidden, self.rank, type=Q.Q8_0)


@dataclass(frozen=True, kw_only=True)
class SparseAttentionShape(Shape):
    """The base of the families with DeepSeek's indexer. Their experts have about two bits per weight."""

    q_rank: int
    index_heads: int
    index_top_k: int
    routed_scale: float
    dense_layers: int = 0

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.q_lora_rank": self.q_rank,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": INDEX_DIM,
            "attention.indexer.top_k": self.index_top_k,
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": 1,
            "expert_weights_norm": True,
            "expert_weights_scale": self.routed_scale,
        }

    def hc_keys(self) -> Keys:
        return {
            "hyper_connection.count": HC_COUNT,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "swiglu_clamp_exp": [10.0] * self.layers,
        }

    def hc_weights(self, name: str, parts: int = 3) -> Tensors:
        count = sum((HC_COUNT, HC_COUNT, HC_COUNT**2)[:parts])
        yield matrix(f"{name}_fn", count, HC_COUNT * self.hidden, type=Q.F32)
        yield Tensor(f"{name}_base.weight", (count,), std=0.5)
        yield norm(f"{name}_scale", parts, gain=0.5)

    def indexer(self) -> Tensors:
        yield matrix("indexer.attn_q_b", self.index_heads * INDEX_DIM, self.q_rank, type=self.quant)
        yield matrix("indexer.proj", self.index_heads, self.hidden, type=Q.F32)

    def feed_forward(self, i: int) -> Tensors:
        if i < self.dense_layers:
            yield from self.dense(i, "", self.ffn)
        else:
            yield self.expert_selection(i)
            yield from self.routed(Q.IQ2_XXS, Q.Q2_K)
            yield from self.dense(i, "_shexp", self.expert_ffn)

    def expert_selection(self, i: int) -> Tensor:
        return self.selection_bias()


@dataclass(frozen=True, kw_only=True)
class DeepSeek4(SparseAttentionShape):
    hash_layers: int = 3
    group_rank: int = 1024
    mtp_like = 1  # it has only a sliding window

    @property
    def groups(self) -> int:
        return max(1, self.heads // 8)

    def ratio(self, i: int) -> int:
        return 0 if i < 2 else 128 if i % 2 else 4

    def keys(self) -> Keys:
        own: Keys = {
            "expert_gating_func": SQRT_SOFTPLUS,
            "hash_layer_count": self.hash_layers,
            "attention.sliding_window": 128,
            "attention.compress_ratios": [self.ratio(i) for i in range(self.layers)],
            "attention.compress_rope_freq_base": 1.6e5,
            "attention.output_group_count": self.groups,
            "attention.output_lora_rank": self.group_rank,
            "rope.dimension_count": 64,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 65536,
        }
        return super().keys() | self.hc_keys() | own

    def global_tensors(self) -> Tensors:
        yield from super().global_tensors()
        yield from self.hc_weights("output_hc", 1)

    def layer(self, i: int) -> Tensors:
        yield from (*self.hc_weights("hc_attn"), *self.hc_weights("hc_ffn"))
        yield from (*super().layer(i), *self.compressed_attention(i))

    def mtp_head(self, confidence: float) -> Tensors:
        return Shape.mtp_head(replace(self, hash_layers=0), confidence)

    def mixer(self, gated: bool = False) -> Tensors:
        grouped = self.groups * self.group_rank
        yield from self.low_rank_query(self.q_rank)
        yield self.projection("attn_kv", self.head_dim)
        yield norm("attn_kv_a_norm", self.head_dim)
        yield Tensor("attn_sinks.weight", (self.heads,), std=1.0)
        yield matrix("attn_output_a", grouped, self.heads // self.groups * self.head_dim, type=self.quant)
        yield matrix("attn_output_b", self.hidden, grouped, type=self.quant, gain=0.2)

    def compressed_attention(self, i: int) -> Tensors:
        if ratio := self.ratio(i):
            yield from self.compressor("attn", self.head_dim, ratio)
        if ratio == 4:
            yield from self.compressor("indexer", INDEX_DIM, ratio)
            yield from self.indexer()

    def compressor(self, name: str, size: int, ratio: int) -> Tensors:
        width = 2 * size if ratio == 4 else size
        for part in ("kv", "gate"):
            yield self.projection(f"{name}_compressor_{part}", width)
        yield Tensor(f"{name}_compressor_ape.weight", (ratio, width), std=0.5)
        yield norm(f"{name}_compressor_norm", size)

    def expert_selection(self, i: int) -> Tensor:
        if i >= self.hash_layers:
            return super().expert_selection(i)
        shape = self.vocabulary_size, self.top_k
        return Tensor("ffn_gate_tid2eid.weight", shape, Q.I32, upper_bound=self.experts)


@dataclass(frozen=True, kw_only=True)
class DeepSeek41(DeepSeek4):
    """DeepSeek V4.1. Its special layers scale with the depth, and its n-gram table with the vocabulary."""

    ngrams_per_token: float  # table rows per head, over the vocabulary size
    ngram_dim: int = 256

    def scaled_layers(self, *published: int) -> list[int]:
        return sorted({layer * self.layers // 40 for layer in published})

    @property
    def kv_sources(self) -> list[int]:
        return self.scaled_layers(2, 8, 14, 20)

    @property
    def index_sources(self) -> list[int]:
        return self.scaled_layers(2, 8, 14, 20, 24, 28, 32, 36)

    @property
    def buckets(self) -> np.ndarray:
        """The table's rows for each head: eight heads for each of three n-gram lengths, per Engram layer."""
        heads = np.arange(24 * len(self.scaled_layers(1, 14)), dtype=np.uint64)
        return round(self.ngrams_per_token * self.vocabulary_size) + heads

    def ratio(self, i: int) -> int:
        return 0 if i < self.kv_sources[0] else 2 if i < self.kv_sources[-1] else 1

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.kv_source_layers": self.kv_sources,
            "attention.indexer.source_layers": self.index_sources,
            "attention.indexer.candidate_source_layer": np.int32(self.kv_sources[-1]),
            "attention.indexer.candidate_top_k_blocks": 2048,
            "attention.indexer.candidate_block_size": 8,
            "embedding_length_per_layer_input": self.ngram_dim,
            "ple.layers": self.scaled_layers(1, 14),
            "ple.ngram_size": 4,
            "ple.heads_per_ngram": 8,
            "ple.layer_multipliers": list(
                3**27 + 2 * 5**15 * np.arange(len(self.buckets) // 6, dtype=np.uint64)
            ),
            "ple.head_offsets": list(self.buckets.cumsum() - self.buckets),
            "ple.head_vocab_sizes": list(self.buckets),
            "engram.pad_token_id": 2,
            "engram.token_map": list(range(self.vocabulary_size)),
        }

    def global_tensors(self) -> Tensors:
        rows = int(self.buckets.sum())
        yield from Shape.global_tensors(self)
        yield Tensor("per_layer_token_embd.weight", (rows, self.ngram_dim), Q.IQ4_NL, std=1.0)

    def compressed_attention(self, i: int) -> Tensors:
        if i in self.kv_sources:
            for part in ("kv", "gate")[: self.ratio(i)]:
                yield self.projection(f"attn_compressor_{part}", self.head_dim)
            yield norm("attn_compressor_norm", self.head_dim)
            yield matrix("indexer.attn_k", INDEX_DIM, self.head_dim, type=self.quant)
            yield norm("indexer.k_norm", INDEX_DIM)
        if i in self.index_sources:
            yield from self.indexer()
        if i in self.scaled_layers(1, 14):
            rows = (HC_COUNT + 1) * self.hidden
            yield matrix("engram_kv", rows, 24 * self.ngram_dim, type=self.quant, gain=0.5)
            yield norm("engram_gate", HC_COUNT, self.hidden)


@dataclass(frozen=True, kw_only=True)
class GlmDsa(SparseAttentionShape):
    """GLM-5.2, in which every fourth layer has an indexer."""

    rope_dim: int = 64
    kv_rank: int = 512
    mtp_like = 6

    def has_indexer(self, i: int) -> bool:
        return i < 2 or i % 4 == 2

    def keys(self) -> Keys:
        return super().keys() | {
            **mla_keys(self.kv_rank, self.rope_dim, self.head_dim),
            "attention.indexer.types": [self.has_indexer(i) for i in range(self.layers)],
            "rope.dimension_count": self.rope_dim,
        }

    def layer(self, i: int) -> Tensors:
        yield from super().layer(i)
        if self.has_indexer(i):
            yield from self.indexer()

    def mixer(self, gated: bool = False) -> Tensors:
        yield from self.low_rank_query(self.q_rank)
        yield from self.mla(self.kv_rank, self.rope_dim, Q.Q8_0)

    def indexer(self) -> Tensors:
        yield from super().indexer()
        yield self.projection("indexer.attn_k", INDEX_DIM)
        yield from (norm("indexer.k_norm", INDEX_DIM), bias("indexer.k_norm", INDEX_DIM))


@dataclass(frozen=True, kw_only=True)
class Glm5Next(GlmDsa):
    rope_dim: int = 0
    key_pool: int = 4
    mtp_like = 3

    def has_indexer(self, i: int) -> bool:
        """The other layers are Kimi delta attention."""
        return i % 4 == 3

    def keys(self) -> Keys:
        own: Keys = {
            "attention.head_count_kv": [int(self.has_indexer(i)) for i in range(self.layers)],
            "attention.layer_norm_epsilon": 1e-6,
            "attention.indexer.kpool": self.key_pool,
            "ssm.conv_kernel": 4,
            "kda.head_dim": STATE_DIM,
            "kda.gate_lower_bound": -5.0,
        }
        return super().keys() | self.hc_keys() | own

    def layer(self, i: int) -> Tensors:
        yield from (*self.hc_weights("hc_attn"), *self.hc_weights("hc_ffn"))
        if self.has_indexer(i):
            yield from super().layer(i)
            yield matrix("indexer_compressor_gate", INDEX_DIM, self.hidden, type=Q.F32)
            yield Tensor("indexer_compressor_ape.weight", (self.key_pool, INDEX_DIM), std=0.5)
        else:
            yield from (
                *norms(self.hidden, "attn_norm", "ffn_norm"),
                *self.kda(Tensor("ssm_a", (self.heads,), mean=-1.0)),
                *self.feed_forward(i),
            )

    def mtp_head(self, confidence: float) -> Tensors:
        """Its layer has a plain residual."""
        return (tensor for tensor in super().mtp_head(confidence) if not tensor.name.startswith("hc_"))
