"""The stand-ins of families with sparse attention and several residual streams."""

from dataclasses import dataclass

import numpy as np

from headrace.bench.synthetic.families import STATE, HybridQwen, Keys, Shape, latent_keys
from headrace.bench.synthetic.tensors import (
    Tensor,
    Tensors,
    attention,
    bias,
    matrix,
    norm,
    norms,
    selection_bias,
)
from headrace.formats.types import Type as Q

STREAMS, INDEX_HEAD = 4, 128
ROOT_SOFTPLUS = 4  # as a gating function; importing the router's would make `synth` load PyTorch


@dataclass(frozen=True, kw_only=True)
class Qwen4(HybridQwen):
    """The table of n-grams shrinks with the vocabulary."""

    ngrams_per_token: float  # rows of each head
    rank: int = 320
    ngram_heads: int = 16

    @property
    def ngrams(self) -> int:
        return round(self.ngrams_per_token * self.vocabulary_size)

    def keys(self) -> Keys:
        counts = self.ngrams - np.arange(self.ngram_heads, dtype=np.uint64)
        return super().keys() | {
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": self.rank,
            "attention.indexer.head_count": 4,
            "attention.indexer.key_length": INDEX_HEAD,
            "attention.indexer.top_k": 2048,
            "attention.compress_ratios": [0 if self.recurrent(i) else 4 for i in range(self.layers)],
            "embedding_length_per_layer_input": self.width // self.ngram_heads,
            "ple.layers": [min(1, self.layers - 1)],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": self.ngram_heads // 2,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 2,
            "ple.layer_multipliers": list(np.array([3**27, 5**19, 7**15], np.uint64)),
            "ple.head_offsets": list(counts.cumsum() - counts),
            "ple.head_vocab_sizes": list(counts),
        }

    def ends(self) -> Tensors:
        size = self.width // self.ngram_heads
        yield from (tensor for tensor in super().ends() if tensor.name != "output_norm.weight")
        yield from self.reader("output_hc")
        yield Tensor("per_layer_token_embd.weight", (self.ngrams * self.ngram_heads, size), Q.IQ4_NL, std=1.0)

    def layer(self, i: int) -> Tensors:
        wide = STREAMS * self.width
        yield from (
            t for t in super().layer(i) if t.name not in ("attn_norm.weight", "post_attention_norm.weight")
        )
        for name in ("hc_attn", "hc_ffn"):
            yield from self.reader(name)
            yield matrix(f"{name}_inject", STREAMS, wide, type=Q.F32)
        if not self.recurrent(i):
            yield matrix("indexer.q_proj", 4 * INDEX_HEAD, self.width, type=Q.F32)
            yield matrix("indexer.k_proj", INDEX_HEAD, self.width, type=Q.F32)
            yield from norms(INDEX_HEAD, "indexer.q_norm", "indexer.k_norm")
        if i == min(1, self.layers - 1):
            yield matrix("ple_key", wide, self.width, type=self.trunk)
            yield matrix("ple_value", self.width, self.width, type=self.trunk, gain=0.5)
            yield from norms(wide, "ple_norm_key", "ple_norm_query", "ple_norm_conv")
            yield Tensor("ple_conv1d.weight", (wide, 4), std=0.1)

    def feed_forward(self, i: int) -> Tensors:
        return self.routed(Q.IQ3_XXS, Q.IQ4_NL)

    def reader(self, name: str) -> Tensors:
        """Its gates are a half on average, which the norm makes up for."""
        yield norm(f"{name}_norm", STREAMS * self.width, gain=2.0)
        yield matrix(f"{name}_down", self.rank, STREAMS * self.width, type=Q.Q8_0)
        yield matrix(f"{name}_up", STREAMS * self.width, self.rank, type=Q.Q8_0)


@dataclass(frozen=True, kw_only=True)
class Indexed(Shape):
    """What the families with DeepSeek's indexer share. Their experts take about two bits a weight."""

    query_rank: int
    index_heads: int
    chosen_keys: int
    routed_scale: float
    dense_layers: int = 0

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.q_lora_rank": self.query_rank,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": INDEX_HEAD,
            "attention.indexer.top_k": self.chosen_keys,
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": 1,
            "expert_weights_norm": True,
            "expert_weights_scale": self.routed_scale,
        }

    def mixing_keys(self) -> Keys:
        return {
            "hyper_connection.count": STREAMS,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "swiglu_clamp_exp": [10.0] * self.layers,
        }

    def weigher(self, name: str, parts: int = 3) -> Tensors:
        count = sum((STREAMS, STREAMS, STREAMS**2)[:parts])
        yield matrix(f"{name}_fn", count, STREAMS * self.width, type=Q.F32)
        yield Tensor(f"{name}_base.weight", (count,), std=0.5)
        yield norm(f"{name}_scale", parts, gain=0.5)

    def queries(self) -> Tensors:
        yield matrix("attn_q_a", self.query_rank, self.width, type=self.trunk)
        yield norm("attn_q_a_norm", self.query_rank)
        yield matrix("attn_q_b", self.heads * self.head, self.query_rank, type=self.trunk)

    def indexer(self) -> Tensors:
        yield matrix("indexer.attn_q_b", self.index_heads * INDEX_HEAD, self.query_rank, type=self.trunk)
        yield matrix("indexer.proj", self.index_heads, self.width, type=Q.F32)

    def feed_forward(self, i: int) -> Tensors:
        if i < self.dense_layers:
            yield from self.dense(i, "", self.ff)
        else:
            yield self.steering(i)
            yield from self.routed(Q.IQ2_XXS, Q.Q2_K)
            yield from self.dense(i, "_shexp", self.expert_ff)

    def steering(self, i: int) -> Tensor:
        return selection_bias(self.experts)


@dataclass(frozen=True, kw_only=True)
class DeepSeek4(Indexed):
    hash_layers: int = 3
    group_rank: int = 1024

    @property
    def groups(self) -> int:
        return max(1, self.heads // 8)

    def ratio(self, i: int) -> int:
        return 0 if i < 2 else 128 if i % 2 else 4

    def keys(self) -> Keys:
        own: Keys = {
            "expert_gating_func": ROOT_SOFTPLUS,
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
        return super().keys() | self.mixing_keys() | own

    def ends(self) -> Tensors:
        yield from super().ends()
        yield from self.weigher("output_hc", 1)

    def layer(self, i: int) -> Tensors:
        yield from (*self.weigher("hc_attn"), *self.weigher("hc_ffn"))
        yield from (*super().layer(i), *self.history(i))

    def mixer(self, gated: bool = False) -> Tensors:
        grouped = self.groups * self.group_rank
        yield from self.queries()
        yield matrix("attn_kv", self.head, self.width, type=self.trunk)
        yield norm("attn_kv_a_norm", self.head)
        yield Tensor("attn_sinks.weight", (self.heads,), std=1.0)
        yield matrix("attn_output_a", grouped, self.heads // self.groups * self.head, type=self.trunk)
        yield matrix("attn_output_b", self.width, grouped, type=self.trunk, gain=0.2)

    def history(self, i: int) -> Tensors:
        ratio = self.ratio(i)
        for name, size in {
            0: [],
            128: [("attn", self.head)],
            4: [("attn", self.head), ("indexer", INDEX_HEAD)],
        }[ratio]:
            width = size * (1 + (ratio == 4))
            yield from (
                matrix(f"{name}_compressor_{part}", width, self.width, type=self.trunk)
                for part in ("kv", "gate")
            )
            yield Tensor(f"{name}_compressor_ape.weight", (ratio, width), std=0.5)
            yield norm(f"{name}_compressor_norm", size)
        if ratio == 4:
            yield from self.indexer()

    def steering(self, i: int) -> Tensor:
        table = Tensor(
            "ffn_gate_tid2eid.weight", (self.vocabulary_size, self.used), Q.I32, below=self.experts
        )
        return table if i < self.hash_layers else super().steering(i)


@dataclass(frozen=True, kw_only=True)
class DeepSeek41(DeepSeek4):
    """A cut one has the same kinds of layer, closer together. Its table shrinks with the vocabulary."""

    ngrams_per_token: float  # rows of each head
    ngram_head: int = 256

    def places(self, *published: int) -> list[int]:
        return sorted({layer * self.layers // 40 for layer in published})

    @property
    def archiving(self) -> list[int]:
        return self.places(2, 8, 14, 20)

    @property
    def indexing(self) -> list[int]:
        return self.places(2, 8, 14, 20, 24, 28, 32, 36)

    @property
    def buckets(self) -> np.ndarray:
        """Eight heads for each of three lengths, in each layer that remembers."""
        heads = np.arange(24 * len(self.places(1, 14)), dtype=np.uint64)
        return round(self.ngrams_per_token * self.vocabulary_size) + heads

    def ratio(self, i: int) -> int:
        return 0 if i < self.archiving[0] else 2 if i < self.archiving[-1] else 1

    def keys(self) -> Keys:
        return super().keys() | {
            "attention.kv_source_layers": self.archiving,
            "attention.indexer.source_layers": self.indexing,
            "attention.indexer.candidate_source_layer": np.int32(self.archiving[-1]),
            "attention.indexer.candidate_top_k_blocks": 2048,
            "attention.indexer.candidate_block_size": 8,
            "embedding_length_per_layer_input": self.ngram_head,
            "ple.layers": self.places(1, 14),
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

    def ends(self) -> Tensors:
        yield from Shape.ends(self)
        yield Tensor(
            "per_layer_token_embd.weight", (int(self.buckets.sum()), self.ngram_head), Q.IQ4_NL, std=1.0
        )

    def history(self, i: int) -> Tensors:
        if i in self.archiving:
            for part in ("kv", "gate")[: self.ratio(i)]:
                yield matrix(f"attn_compressor_{part}", self.head, self.width, type=self.trunk)
            yield norm("attn_compressor_norm", self.head)
            yield matrix("indexer.attn_k", INDEX_HEAD, self.head, type=self.trunk)
            yield norm("indexer.k_norm", INDEX_HEAD)
        if i in self.indexing:
            yield from self.indexer()
        if i in self.places(1, 14):
            yield matrix(
                "engram_kv", (STREAMS + 1) * self.width, 24 * self.ngram_head, type=self.trunk, gain=0.5
            )
            yield norm("engram_gate", STREAMS, self.width)


@dataclass(frozen=True, kw_only=True)
class GlmDsa(Indexed):
    """GLM-5.2, in which every fourth layer chooses."""

    rotated: int = 64
    latent: int = 512

    def chooses(self, i: int) -> bool:
        return i < 2 or i % 4 == 2

    def keys(self) -> Keys:
        return super().keys() | {
            **latent_keys(self.latent, self.rotated, self.head),
            "attention.indexer.types": [self.chooses(i) for i in range(self.layers)],
            "rope.dimension_count": self.rotated,
        }

    def layer(self, i: int) -> Tensors:
        yield from super().layer(i)
        if self.chooses(i):
            yield from self.indexer()

    def mixer(self, gated: bool = False) -> Tensors:
        plain = self.head - self.rotated
        yield from self.queries()
        yield matrix("attn_kv_a_mqa", self.latent + self.rotated, self.width, type=self.trunk)
        yield norm("attn_kv_a_norm", self.latent)
        yield matrix(
            "attn_k_b", self.heads, self.latent, plain, type=Q.Q8_0, gain=(plain / self.latent) ** 0.5
        )
        yield matrix("attn_v_b", self.heads, self.head, self.latent, type=Q.Q8_0)
        yield matrix("attn_output", self.width, self.heads * self.head, type=self.trunk, gain=0.2)

    def indexer(self) -> Tensors:
        yield from super().indexer()
        yield matrix("indexer.attn_k", INDEX_HEAD, self.width, type=self.trunk)
        yield from (norm("indexer.k_norm", INDEX_HEAD), bias("indexer.k_norm", INDEX_HEAD))


@dataclass(frozen=True, kw_only=True)
class Glm5Next(GlmDsa):
    rotated: int = 0
    pooled: int = 4

    def chooses(self, i: int) -> bool:
        """The others are delta nets."""
        return i % 4 == 3

    def keys(self) -> Keys:
        own: Keys = {
            "attention.head_count_kv": [int(self.chooses(i)) for i in range(self.layers)],
            "attention.layer_norm_epsilon": 1e-6,
            "attention.indexer.kpool": self.pooled,
            "ssm.conv_kernel": 4,
            "kda.head_dim": STATE,
            "kda.gate_lower_bound": -5.0,
        }
        return super().keys() | self.mixing_keys() | own

    def layer(self, i: int) -> Tensors:
        yield from (*self.weigher("hc_attn"), *self.weigher("hc_ffn"))
        if self.chooses(i):
            yield from super().layer(i)
            yield matrix("indexer_compressor_gate", INDEX_HEAD, self.width, type=Q.F32)
            yield Tensor("indexer_compressor_ape.weight", (self.pooled, INDEX_HEAD), std=0.5)
        else:
            yield from (*norms(self.width, "attn_norm", "ffn_norm"), *self.delta_net(), *self.feed_forward(i))

    def delta_net(self) -> Tensors:
        inner = self.heads * STATE
        yield from attention(self.width, inner, inner, self.trunk)
        yield from (Tensor(f"ssm_conv1d_{part}.weight", (inner, 1, 4), std=0.5) for part in "qkv")
        for name in ("ssm_f", "ssm_g"):
            yield matrix(f"{name}_a", STATE, self.width, type=Q.Q8_0)
            yield matrix(f"{name}_b", inner, STATE, type=Q.Q8_0)
        yield matrix("ssm_beta", self.heads, self.width, type=Q.Q8_0)
        yield Tensor("ssm_dt.bias", (inner,), mean=-4.0, std=1.0)
        yield Tensor("ssm_a", (self.heads,), mean=-1.0)
        yield norm("ssm_norm", STATE)
