"""llama-perplexity's KL base file: a text's tokens, and a model's predictions for them.

    "_logits_", u32 chunk length, i32 vocabulary size, i32 chunks
    i32 tokens[chunks][chunk length]
    for each scored token: f32 scale, f32 floor, u16 levels[vocabulary size, rounded up to even]

A log-probability is `floor + scale * level`. The layout is llama.cpp's, and has no version.
"""

import math
import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from headrace.config import MIN_CHUNK_LENGTH
from headrace.errors import HeadraceError
from headrace.formats.atomic import FileKind, atomic_file, starts_with

MAGIC = b"_logits_"
HEADER = struct.Struct("<8sIii")
LOG_PROB_RANGE = 16.0  # log-probabilities further than this below the best are stored as the floor
MAX_LEVEL = 65535

# One flag names the file both to read and to write, so a typo must not overwrite a model or a text.
KL_BASE = FileKind("a KL base file", starts_with(MAGIC))


def scored_per_chunk(length: int) -> int:
    """Counts a chunk's scored tokens. Its first half is only context, and its last token predicts nothing."""
    return length - 1 - length // 2


class KlBase:
    """Reads a base file. Its header and size are checked at once, and its predictions as they are read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        header = self._read(0, HEADER.size)
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise HeadraceError(f"{path} is not a KL base file; write one with -f and --kl-divergence-base")
        _, length, vocabulary_size, count = HEADER.unpack(header)
        if length < MIN_CHUNK_LENGTH or vocabulary_size < 1 or count < 1:
            raise self._damaged(f"it claims {count} chunks of {length} and a vocabulary of {vocabulary_size}")
        expected, size = _file_size(count, length, vocabulary_size), path.stat().st_size
        if size != expected:
            raise self._damaged(f"it has {size} bytes where its header calls for {expected}")
        self.vocabulary_size: int = vocabulary_size
        self.chunks = np.frombuffer(self._read(HEADER.size, 4 * count * length), "<i4").reshape(count, length)
        if self.chunks.min() < 0 or self.chunks.max() >= vocabulary_size:
            raise self._damaged(f"it holds tokens outside its vocabulary of {vocabulary_size}")

    def log_probs(self, first: int, count: int) -> np.ndarray:
        """Returns [count, vocabulary]. Scored tokens are numbered consecutively across the chunks."""
        row = _row_type(self.vocabulary_size)
        data = self._read(HEADER.size + self.chunks.nbytes + first * row.itemsize, count * row.itemsize)
        if len(data) != count * row.itemsize:
            raise self._damaged("it shrank while it was being read")
        rows = np.frombuffer(data, row)
        with np.errstate(all="ignore"):  # damage shows in the totals
            log_probs: np.ndarray = rows["floor"] + rows["scale"] * rows["levels"][:, : self.vocabulary_size]
            totals = np.exp(log_probs).sum(axis=1)
        raised_to_floor = self.vocabulary_size * math.exp(-LOG_PROB_RANGE)
        valid = (totals > 0.99) & (totals < 1.01 + raised_to_floor)
        if not valid.all():
            raise self._damaged(f"the probabilities of prediction {first + valid.argmin()} do not sum to 1")
        return log_probs

    def _read(self, offset: int, size: int) -> bytes:
        try:
            with self.path.open("rb") as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise HeadraceError(f"cannot read {self.path}: {error.strerror}") from error

    def _damaged(self, how: str) -> HeadraceError:
        return HeadraceError(f"the KL base file {self.path} is damaged or incomplete: {how}; write it again")


@contextmanager
def write_kl_base(
    path: Path, chunks: np.ndarray, vocabulary_size: int
) -> Iterator[Callable[[np.ndarray], object]]:
    """Yields a function that appends log-probabilities, [rows, vocabulary]. The file appears at the end."""
    count, length = chunks.shape
    size = _file_size(count, length, vocabulary_size)
    with atomic_file(path, size, kind=KL_BASE) as temporary, temporary.open("wb") as file:
        file.write(HEADER.pack(MAGIC, length, vocabulary_size, count))
        file.write(chunks.astype("<i4").tobytes())
        yield lambda log_probs: file.write(_quantize(log_probs).tobytes())


def _quantize(log_probs: np.ndarray) -> np.ndarray:
    count, vocabulary_size = log_probs.shape
    best = log_probs.max(axis=1, keepdims=True)
    floor = np.maximum(log_probs.min(axis=1, keepdims=True), best - LOG_PROB_RANGE)
    scale = (best - floor) / MAX_LEVEL
    levels = (log_probs - floor) / np.where(scale > 0, scale, 1)
    rows = np.zeros(count, _row_type(vocabulary_size))
    rows["scale"], rows["floor"] = scale, floor
    rows["levels"][:, :vocabulary_size] = levels.round().clip(0, MAX_LEVEL)
    return rows


def _row_type(vocabulary_size: int) -> np.dtype[np.void]:
    levels = _even(vocabulary_size)
    return np.dtype([("scale", "<f4", (1,)), ("floor", "<f4", (1,)), ("levels", "<u2", (levels,))])


def _file_size(count: int, length: int, vocabulary_size: int) -> int:
    return HEADER.size + count * (4 * length + scored_per_chunk(length) * (8 + 2 * _even(vocabulary_size)))


def _even(number: int) -> int:
    return number + number % 2
