"""The stand-ins of families with sparse attention and several residual streams."""

from dataclasses import dataclass

import numpy as np

from headrace.formats.types import Type as Q
from headrace.measure.standin_families import HybridQwen, Keys
from headrace.measure.standin_parts import Tensor, Tensors, matrix, norm, norms

STREAMS, INDEX_HEAD = 4, 128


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
