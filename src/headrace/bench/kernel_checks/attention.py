"""Problems for attention and its caches."""

import numpy as np
import torch

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import (
    KV_QUANT_BLOCK,
    NO_INDEX,
    AttentionParams,
    KVTensor,
    SequenceSlice,
)


def attend(
    rig: Rig,
    size: int,
    group: int,
    tokens: int,
    window: int = 0,
    quantized: bool = False,
    latent: int = 0,
    sinks: bool = False,
) -> Result:
    """Three sequences, with NaN in the cells between them. A `latent` value is the start of its key."""
    spans = (
        SequenceSlice(0, tokens, 3, 150, 0, 0),
        SequenceSlice(tokens, 1, 400, 290, 0, 0),
        SequenceSlice(tokens + 1, 2, 700, 0, 0, 0),
    )
    used = np.concatenate([span.kv_start + np.arange(span.past + span.tokens) for span in spans])
    heads = 1 if latent else 2
    keys = filled_kv(rig, used, heads, size, quantized)
    values = keys.head_prefix(latent) if latent else filled_kv(rig, used, heads, size, quantized)
    q = rig.normal(rig.dtype, tokens + 3, heads * group, size)
    out = rig.poisoned(rig.dtype, *q.shape[:2], latent or size)
    sight = AttentionParams(
        2 / size**0.5, window, sinks=6 + rig.normal(torch.float32, heads * group) if sinks else None
    )
    rig.kernels.attend(q, keys, values, rig.slices(*spans), sight, out)
    return out, rig.dtype


def attend_after_prefix(rig: Rig, size: int, tokens: int, past: int) -> Result:
    keys, values = map(KVTensor, rig.normal(torch.float16, 2, 5 + past + tokens, 1, size))
    q, out = rig.normal(rig.dtype, tokens, 2, size), rig.poisoned(rig.dtype, tokens, 2, size)
    sight = AttentionParams(2 / size**0.5, sinks=9 + rig.normal(torch.float32, 2))
    rig.kernels.attend(q, keys, values, rig.slices(SequenceSlice(0, tokens, 5, past, 0, 0)), sight, out)
    return out, rig.dtype


def attend_ring(rig: Rig, size: int, tokens: int, chunked: bool) -> Result:
    """One sequence has gone around its ring, one has filled a little of it, and one is new."""
    spans = (
        SequenceSlice(0, tokens, 0, 530, 1, 0),
        SequenceSlice(tokens, 1, 0, 40, 2, 0),
        SequenceSlice(tokens + 1, 2, 0, 0, 0, 0),
    )
    rings = rig.poisoned(torch.float16, 2, 3, 256, 2, size)
    for span in spans:
        places = np.arange(span.past)[-100:] % 256
        rings[:, span.source, places] = rig.normal(torch.float16, 2, len(places), 2, size)
    k, v = rig.normal(torch.float16, 2, tokens + 3, 2, size)
    q, out = rig.normal(rig.dtype, tokens + 3, 6, size), rig.poisoned(rig.dtype, tokens + 3, 6, size)
    sight = AttentionParams(
        2 / size**0.5, 100, chunked, None if chunked else 4 + rig.normal(torch.float32, 6)
    )
    rig.kernels.attend_sliding_window(q, (k, v), (rings[0], rings[1]), rig.slices(*spans), sight, out)
    return out, rig.dtype


def remember(rig: Rig) -> Result:
    """A span longer than the ring, a snapshot's copy, a step in place, and padding."""
    spans = [
        SequenceSlice(0, 150, 0, 30, 0, 1),
        SequenceSlice(150, 9, 0, 180, 1, 2),
        SequenceSlice(159, 3, 0, 254, 3, 3),
    ]
    spans.append(SequenceSlice(0, 0, 0, 257, 3, 3))
    ring = rig.normal(torch.float16, 4, 128, 3, 48)
    rig.kernels.store_sliding_window(rig.normal(torch.float16, 162, 3, 48), ring, rig.slices(*spans))
    return ring, None


def store(rig: Rig, quantized: bool) -> Result:
    x, cells = rig.normal(torch.float16, 4, 9, 160), filled_kv(rig, np.arange(710), 9, 160, quantized)
    x[1, 2] = 0
    rig.kernels.store_kv(x, rig.tensor(np.array([7, 0, 708, NO_INDEX]), torch.int64), cells)
    return torch.cat([part.flatten().float() for part in cells if part is not None]), None


def gather(rig: Rig) -> Result:
    """Into half of each row: within a sequence, at the start of two, and for padding."""
    values = filled_kv(rig, np.array([6, 707]), 1, 1100, quantized=False).values
    cells, positions = rig.tensor(np.array([[7, 0, 9, 708, NO_INDEX], [3, 0, 0, 1, 5]]), torch.int64)
    out = rig.normal(torch.float16, 5, 2200)
    rig.kernels.gather_kv(out[:, 1100:], values, cells, positions, 1)
    return out, None


def filled_kv(rig: Rig, used: np.ndarray, heads: int, size: int, quantized: bool) -> KVTensor:
    runs = size // KV_QUANT_BLOCK if quantized else size
    floats = rig.poisoned(torch.float16, 710, heads, runs)
    floats[used] = rig.normal(torch.float16, len(used), heads, runs)
    if not quantized:
        return KVTensor(floats)
    return KVTensor(
        rig.tensor(rig.random.integers(-127, 128, (710, heads, size)), torch.int8),
        floats.div_(64).half().to(floats.dtype),
    )
