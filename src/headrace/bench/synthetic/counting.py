"""Embeddings and an output matrix that make a model count: each token is followed by the next id.

Neighboring ids have similar embeddings, so a run of ids chooses experts with a trained model's locality. An
embedding is the sum of four parts: one common to all, a topic that changes slowly with the id, a phrase that
changes quickly, and the token's own signs. The output matrix's row for the next id is those signs.
"""

import math
from collections.abc import Iterator
from functools import cached_property
from statistics import NormalDist

import numpy as np

from headrace.bench.synthetic.shape import EMBEDDING_STD, Tensor
from headrace.formats.types import Type as Q
from headrace.formats.types import quantize

# The parts' shares of the variance, and the ids over which two of them are forgotten. With these, an LRU
# cache of experts hits about as often as has been published for Qwen's models.
COMMON, TOPIC, PHRASE, OWN = 0.1, 0.4, 0.3, 0.2
TOPIC_LENGTH, PHRASE_LENGTH = 256, 2
PERIOD = 8192  # ids, after which topics and phrases repeat, to save drawing them
CODE_STD = 32  # values are made as int8
UNSURE_SHARE = 0.25  # of ids, whose embeddings have only the second half of their signs, made louder
WRONG_BY = 16  # ids


class Counting:
    """Counts from `first` to the end of the vocabulary. The ids before `first` are followed by it."""

    def __init__(self, size: int, first: int, width: int, seed: int) -> None:
        self._size, self._first, self._width = size, first, width
        self._random = np.random.default_rng([seed, size])
        signs = self._random.choice(np.array([-1, 1], np.int8), size + width)
        self._signs = np.lib.stride_tricks.sliding_window_view(signs, width)  # shifts are uncorrelated
        self._unsure = self._random.random(size) < UNSURE_SHARE

    def embeddings(self, tensor: Tensor) -> Iterator[np.ndarray]:
        for ids in self._chunks():
            own = self._signs[np.where(ids < self._first, self._size - 1, ids)]
            unsure, half, size = self._unsure[ids], self._width // 2, CODE_STD * OWN**0.5
            own *= np.where(unsure, round(size * 2**0.5), round(size)).astype(np.int8)[:, None]
            own[unsure, :half] = 0
            yield _encode(own + self._shared[: len(ids)], tensor.type, tensor.std / CODE_STD)

    def outputs(self, tensor: Tensor) -> Iterator[np.ndarray]:
        for ids in self._chunks():
            rows = self._signs[np.where(ids > self._first, ids, self._size) - 1]
            rows[ids < self._first] = 0
            yield _encode(rows * CODE_STD, tensor.type, tensor.std / CODE_STD)

    def _chunks(self) -> Iterator[np.ndarray]:
        return (np.arange(start, min(start + PERIOD, self._size)) for start in range(0, self._size, PERIOD))

    @cached_property
    def _shared(self) -> np.ndarray:
        """int8 [PERIOD, width]: all parts but the token's own, with room to add that and to round."""
        values = COMMON**0.5 * self._random.standard_normal(self._width, np.float32)
        for share, length in (TOPIC, TOPIC_LENGTH), (PHRASE, PHRASE_LENGTH):
            walk = self._random.standard_normal((min(PERIOD, self._size), self._width), np.float32)
            kept = math.exp(-1 / length)
            for row in range(1, len(walk)):
                walk[row] = kept * walk[row - 1] + (1 - kept**2) ** 0.5 * walk[row]
            values = values + share**0.5 * walk
        return np.asarray((CODE_STD * values).round().clip(-3 * CODE_STD, 3 * CODE_STD), np.int8)


def mtp_projection(width: int, wrong: float | None) -> np.ndarray:
    """An MTP head's `eh_proj`, in Q8_0. It ignores the hidden state, and passes half of the embedding.

    By default that is the first half, so the head is right unless that half lacks the token's signs. Or it is
    the second half, plus a shifted copy that looks like a later token's. The two then compete, and their
    weights are such that noise favors the copy for the share `wrong` of the ids.
    """
    matrix, half = np.zeros((width, 2 * width), np.float32), width // 2
    if wrong is None:
        matrix[range(half), range(half)] = 1
    else:
        rows = np.arange(half, width - WRONG_BY)
        lead = 1 - 2 * wrong
        if 0 < wrong < 1:  # each logit is sqrt(OWN * rows) times the noise that the other weight adds to it
            lead = min(1, max(-1, NormalDist().inv_cdf(1 - wrong) / math.sqrt(2 * OWN * len(rows))))
        matrix[rows, rows], matrix[rows, rows + WRONG_BY] = 1 + lead, 1 - lead
    return quantize(EMBEDDING_STD * matrix, Q.Q8_0)


def _encode(codes: np.ndarray, type: Q, scale: float) -> np.ndarray:
    """Stores int8 `codes` times `scale`, in blocks that all have the same scale."""
    blocks = np.empty((codes.size // type.block_values, type.block_bytes), np.uint8)

    def levels(bits: int, *shape: int) -> np.ndarray:
        """Unsigned, with zero in the middle."""
        return ((codes.view(np.uint8) + (128 + (128 >> bits))) >> (8 - bits)).reshape(len(blocks), *shape)

    def halves(*values: float) -> np.ndarray:
        return np.array(values, np.float16).view(np.uint8)

    if type == Q.Q8_0:
        blocks[:, :2], blocks[:, 2:] = halves(scale), codes.view(np.uint8).reshape(-1, 32)
    elif type == Q.Q5_0:
        five = levels(5, 32)
        blocks[:, :2], blocks[:, 2:6] = halves(8 * scale), np.packbits(five >> 4, 1, "little")
        blocks[:, 6:] = five[:, :16] & 15 | five[:, 16:] << 4
    elif type == Q.Q4_K:  # each of the eight scales and minimums is 1
        four = levels(4, 4, 2, 32)
        blocks[:, :4], blocks[:, 4:16] = halves(16 * scale, 128 * scale), [1] * 8 + [0x11] * 4
        blocks[:, 16:] = (four[:, :, 0] | four[:, :, 1] << 4).reshape(-1, 128)
    elif type == Q.Q6_K:
        six = levels(6, 2, 4, 32)
        blocks[:, :128] = (six[:, :, :2] & 15 | six[:, :, 2:] << 4).reshape(-1, 128)
        high = [six[:, :, quarter] >> 4 << 2 * quarter for quarter in range(4)]
        blocks[:, 128:192] = (high[0] | high[1] | high[2] | high[3]).reshape(-1, 64)
        blocks[:, 192:208], blocks[:, 208:] = 1, halves(4 * scale)
    else:
        raise ValueError(f"no encoder for {type.name}")
    return blocks
