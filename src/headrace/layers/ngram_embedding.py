"""Hashed n-gram embeddings: the last few tokens select rows of a very large table, which stays on disk."""

import math

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import Layout
from headrace.layers.hyper_connections import GatedStreams
from headrace.layers.linear import Linear
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Batch, Ops
from headrace.layers.ssm.conv import CausalConv

MAX_NGRAM, MAX_HEADS = 8, 64


class NgramTable:
    """Hashes n-grams to rows. Each of `layers` has several heads per n, each with its own range of rows.

    Tokens before the start of the sequence, or before its last EOS, are read as EOS.
    """

    def __init__(self, loader: WeightLoader, layers: int = 1) -> None:
        self.max_n, heads_per_n = loader.count("ple.ngram_size"), loader.count("ple.heads_per_ngram")
        heads = layers * (self.max_n - 1) * heads_per_n
        size = loader.count("embedding_length_per_layer_input")
        if self.max_n > MAX_NGRAM or not 0 < heads <= MAX_HEADS:
            loader.refuse(f"{heads} heads for n-grams of up to {self.max_n} tokens are not implemented")
        self.tensor = loader.table("per_layer_token_embd.weight", None, size)
        self.layout = Layout(self.tensor.type, 1, heads * size)  # of one token's rows, concatenated
        self._pad = loader.count("ple.eos_token_id", 0)
        self._image_token = loader.count("ple.image_token_id", self._pad)
        self._multipliers = loader.integers("ple.layer_multipliers", layers * self.max_n).reshape(layers, -1)
        self._offsets = loader.integers("ple.head_offsets", heads).reshape(layers, -1, heads_per_n)
        self._sizes = loader.integers("ple.head_vocab_sizes", heads).reshape(layers, -1, heads_per_n)
        if not self._sizes.all() or (self._offsets + self._sizes.astype(float)).max() > self.tensor.shape[0]:
            loader.refuse(f"an n-gram head lies outside the {self.tensor.shape[0]} rows of the table")

    def rows(self, before: list[int], tokens: list[int]) -> np.ndarray:
        """Returns int64 [tokens, heads]: the rows for `tokens`, which follow those `before`."""
        context = self.max_n - 1
        text = np.array([*([self._pad] * context + before[-context:])[-context:], *tokens])
        text = np.where(text < 0, self._image_token, text).astype(np.uint64)
        ids = self._hash_inputs(np.lib.stride_tricks.sliding_window_view(text, self.max_n)[:, ::-1])
        hashes = np.bitwise_xor.accumulate(ids[:, None] * self._multipliers, 2)[..., 1:, None]
        return np.asarray(hashes % self._sizes + self._offsets, np.int64).reshape(len(tokens), -1)

    def _hash_inputs(self, ngrams: np.ndarray) -> np.ndarray:
        """Maps n-grams [tokens, max_n], latest token first, to the ids that are hashed."""
        ended = np.logical_or.accumulate(ngrams[:, 1:] == self._pad, 1)
        return np.hstack([ngrams[:, :1], np.where(ended, self._pad, ngrams[:, 1:])])


class EngramTable(NgramTable):
    """DeepSeek's table. Tokens that differ only in case, accents or spaces hash alike; EOS is not special."""

    def __init__(self, loader: WeightLoader, layers: int) -> None:
        super().__init__(loader, layers)
        size = loader.vocabulary_size()
        self._token_map = loader.integers("engram.token_map", size)
        self._pad = loader.count("engram.pad_token_id", 0)
        if self._pad >= size:
            loader.refuse(f"its n-grams are padded with token {self._pad}, of a vocabulary of {size}")

    def _hash_inputs(self, ngrams: np.ndarray) -> np.ndarray:
        return self._token_map.take(ngrams.astype(np.int64))


class NgramMemory:
    """Projects the rows to a value and a key per stream. Each stream adds the value, gated by its key."""

    def __init__(self, loader: WeightLoader, streams: GatedStreams, table: NgramTable) -> None:
        self.streams, total = streams, streams.count * streams.width
        self.key = Linear.load(loader, "ple_key", total, table.layout.width)
        self.value = Linear.load(loader, "ple_value", streams.width, table.layout.width)
        self.key_norm = Norm.load(loader, "ple_norm_key", total)
        self.query_norm = Norm.load(loader, "ple_norm_query", total)
        self.conv_norm = Norm.load(loader, "ple_norm_conv", total)
        size = math.gcd(total, 128)
        self.conv = CausalConv(
            loader, total // size, size, names=["ple_conv1d"], kernel_key="ple.conv_kernel",
            dilation=table.max_n, appended=True,
        )  # fmt: skip

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        residual = self.streams.residual(x)
        gated = ops.scratch.alloc(torch.float32, *residual.shape)
        with ops.scratch.scope():
            rows = ops.cast(self.streams.ngrams(x), ops.dtype).flatten(1)
            keys = self.key(ops, rows, ops.dtype).view(residual.shape)
            self.key_norm(ops, keys, out=keys)
            ops.kernels.similarity_gate(self.query_norm(ops, residual), keys, self.value(ops, rows), gated)
        ops.kernels.add(residual, gated)
        ops.kernels.add(residual, self.conv(ops, self.conv_norm(ops, gated), batch).view(residual.shape))
