"""A memory of n-grams: the last few tokens are hashed to rows of a huge table."""

import math

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import Layout
from headrace.layers.hyper_connections import Streams
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.conv import Convolution

LONGEST_NGRAM, MOST_HEADS = 8, 64


class NgramTable:
    """It stays on disk. Each of its `layers` has several heads for each length of n-gram, and each head has
    its own range of rows. What lies before the start, or before the last end of a text, reads as an end.
    """

    def __init__(self, loader: WeightLoader, layers: int = 1) -> None:
        self.longest, each = loader.count("ple.ngram_size"), loader.count("ple.heads_per_ngram")
        heads, size = layers * (self.longest - 1) * each, loader.count("embedding_length_per_layer_input")
        if self.longest > LONGEST_NGRAM or not 0 < heads <= MOST_HEADS:
            loader.refuse(f"{heads} heads for n-grams of up to {self.longest} tokens are not implemented")
        self.tensor = loader.tensor("per_layer_token_embd.weight", None, size)
        self.layout = Layout(self.tensor.type, 1, heads * size)  # of a token's rows, end to end
        self._blank = loader.count("ple.eos_token_id", 0)
        self._multipliers = loader.integers("ple.layer_multipliers", layers * self.longest).reshape(
            layers, -1
        )
        self._firsts = loader.integers("ple.head_offsets", heads).reshape(layers, -1, each)
        self._counts = loader.integers("ple.head_vocab_sizes", heads).reshape(layers, -1, each)
        if not self._counts.all() or (self._firsts + self._counts.astype(float)).max() > self.tensor.shape[0]:
            loader.refuse(
                f"a head of its n-grams lies outside the {self.tensor.shape[0]} rows of their table"
            )

    def rows(self, before: list[int], tokens: list[int]) -> np.ndarray:
        """[tokens, heads]"""
        reach = self.longest - 1
        text = np.array([*([self._blank] * reach + before[-reach:])[-reach:], *tokens], np.uint64)
        words = self._words(np.lib.stride_tricks.sliding_window_view(text, self.longest)[:, ::-1])
        hashes = np.bitwise_xor.accumulate(words[:, None] * self._multipliers, 2)[..., 1:, None]
        return np.asarray(hashes % self._counts + self._firsts, np.int64).reshape(len(tokens), -1)

    def _words(self, ngrams: np.ndarray) -> np.ndarray:
        """What is hashed, for [tokens, longest] with the latest first."""
        ended = np.logical_or.accumulate(ngrams[:, 1:] == self._blank, 1)
        return np.hstack([ngrams[:, :1], np.where(ended, self._blank, ngrams[:, 1:])])


class FoldingNgramTable(NgramTable):
    """Tokens that differ only in case, accents or spaces count as one. Padding lies before the start."""

    def __init__(self, loader: WeightLoader, layers: int) -> None:
        super().__init__(loader, layers)
        words = loader.vocabulary_size()
        self._folded, self._blank = (
            loader.integers("engram.token_map", words),
            loader.count("engram.pad_token_id", 0),
        )
        if self._blank >= words:
            loader.refuse(f"its n-grams are padded with token {self._blank}, of a vocabulary of {words}")

    def _words(self, ngrams: np.ndarray) -> np.ndarray:
        return self._folded.take(ngrams.astype(np.int64))


class NgramMemory:
    """The rows give a value, and a key for each stream. A stream takes in as much as it matches its key."""

    def __init__(self, loader: WeightLoader, streams: Streams, table: NgramTable) -> None:
        wide, inputs = streams.count * streams.width, table.layout.width
        self.streams = streams
        self.key = Linear.load(loader, "ple_key", wide, inputs)
        self.value = Linear.load(loader, "ple_value", streams.width, inputs)
        self.key_norm, self.query_norm, self.norm = (
            Norm.load(loader, f"ple_norm_{name}", wide) for name in ("key", "query", "conv")
        )
        size = math.gcd(wide, 128)
        self.convolution = Convolution(loader, wide // size, size, name="ple", dilation=table.longest)

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        residual = self.streams.residual(x)
        recalled = ops.scratch.alloc(torch.float32, *residual.shape)
        with ops.scratch.scope():
            rows = ops.converted(self.streams.parcel(x), ops.dtype).flatten(1)
            keys = self.key(ops, rows, ops.dtype).view(residual.shape)
            self.key_norm(ops, keys, out=keys)
            ops.kernels.similarity_gate(self.query_norm(ops, residual), keys, self.value(ops, rows), recalled)
        ops.kernels.add(residual, recalled)
        ops.kernels.add(residual, self.convolution(ops, self.norm(ops, recalled), batch).view(residual.shape))
