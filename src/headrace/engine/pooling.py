"""Pools a prompt's final hidden states into an embedding, in llama.cpp's ways."""

import numpy as np

from headrace.config import POOLINGS, Pooling
from headrace.formats.metadata import Metadata


def file_pooling(metadata: Metadata) -> Pooling | None:
    """The pooling that a model's file names. "none" is also written by models that are not for embeddings."""
    number = metadata.integer(f"{metadata.text('general.architecture', '')}.pooling_type", 0)
    return POOLINGS[number] if 0 < number < len(POOLINGS) else None


def first_row(pooling: Pooling, tokens: int) -> int:
    """The first position whose hidden state `pool` needs. A reranker's head reads the last."""
    return tokens - 1 if pooling in ("last", "rank") else 0


def pool(pooling: Pooling, parts: list[np.ndarray]) -> np.ndarray:
    """Returns float32 [1, width], or with "none" [tokens, width]. `parts` are the rows of each pass."""
    match pooling:
        case "none":
            rows = np.concatenate(parts)
        case "mean":
            rows = sum(part.sum(0, np.float64, keepdims=True) for part in parts) / sum(map(len, parts))
        case "cls":
            rows = parts[0][:1]
        case "last" | "rank":
            rows = parts[-1][-1:]
    return np.array(rows, np.float32)
