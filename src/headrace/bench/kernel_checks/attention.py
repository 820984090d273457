"""Cases for attention and the KV cache."""

import numpy as np
import torch

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import KV_QUANT_BLOCK, NO_INDEX, AttentionParams, KVTensor


def attend(
    rig: Rig,
    size: int,
    group: int,
    tokens: int,
    window: int = 0,
    cache: str = "f16",
    latent: int = 0,
    sinks: bool = False,
) -> Result:
    """Three sequences, with NaN in the KV entries between them. A `latent` value is the start of its key."""
    slices = (0, tokens, 3, 150, 0, 0), (tokens, 1, 400, 290, 0, 0), (tokens + 1, 2, 700, 0, 0, 0)
    used = np.concatenate([start + np.arange(past + count) for _, count, start, past, _, _ in slices])
    heads = 1 if latent else 2
    keys = rig.moved_kv(filled_kv(rig, used, heads, size, cache))
    values = keys.head_prefix(latent) if latent else rig.moved_kv(filled_kv(rig, used, heads, size, cache))
    q = rig.normal(rig.dtype, tokens + 3, heads * group, size)
    out = rig.poisoned(rig.dtype, *q.shape[:2], latent or size)
    sink_logits = 6 + rig.normal(torch.float32, heads * group) if sinks else None
    params = AttentionParams(2 / size**0.5, window, sinks=sink_logits)
    rig.kernels.attend(q, keys, values, rig.slices(*slices), params, out)
    return out, rig.dtype


def attend_after_prefix(rig: Rig, size: int, tokens: int, past: int, sinks: bool = False) -> Result:
    keys, values = map(KVTensor, rig.normal(torch.float16, 2, 5 + past + tokens, 1, size))
    q, out = rig.normal(rig.dtype, tokens, 2, size), rig.poisoned(rig.dtype, tokens, 2, size)
    params = AttentionParams(2 / size**0.5, sinks=9 + rig.normal(torch.float32, 2) if sinks else None)
    rig.kernels.attend(q, keys, values, rig.slices((0, tokens, 5, past, 0, 0)), params, out)
    return out, rig.dtype


def attend_within_images(rig: Rig) -> Result:
    """Two sequences, each with an image whose tokens see each other. The first is longer than the window."""
    slices, last_visible = ((0, 150, 3, 40, 0, 0), (150, 9, 400, 0, 0, 0)), np.r_[40:190, 0:9]
    last_visible[20:140], last_visible[151:157] = 179, 6
    keys, values = (rig.moved_kv(filled_kv(rig, np.r_[3:193, 400:409], 2, 64, "f16")) for _ in "kv")
    q, out = rig.normal(rig.dtype, 159, 4, 64), rig.poisoned(rig.dtype, 159, 4, 64)
    params = AttentionParams(0.25, 100, last_visible=rig.tensor(last_visible, torch.int64))
    rig.kernels.attend(q, keys, values, rig.slices(*slices), params, out)
    return out, rig.dtype


def attend_sliding_window(rig: Rig, size: int, tokens: int, chunked: bool, value_size: int = 0) -> Result:
    """One sequence has wrapped around its cache, one has filled part of it, and one is new."""
    slices = (0, tokens, 0, 530, 1, 0), (tokens, 1, 0, 40, 2, 0), (tokens + 1, 2, 0, 0, 0, 0)
    sizes = size, value_size or size
    caches = [rig.poisoned(torch.float16, 3, 256, 2, own) for own in sizes]
    for _, _, _, past, source, _ in slices:
        indices = np.arange(past)[-100:] % 256
        for cache in caches:
            cache[source, indices] = rig.normal(torch.float16, len(indices), *cache.shape[2:])
    k, v = (rig.normal(torch.float16, tokens + 3, 2, own) for own in sizes)
    q, out = rig.normal(rig.dtype, tokens + 3, 6, size), rig.poisoned(rig.dtype, tokens + 3, 6, sizes[1])
    sinks = None if chunked else 4 + rig.normal(torch.float32, 6)
    params = AttentionParams(2 / size**0.5, 100, chunked, sinks)
    rig.kernels.attend_sliding_window(q, (k, v), (caches[0], caches[1]), rig.slices(*slices), params, out)
    return out, rig.dtype


def store_sliding_window(rig: Rig) -> Result:
    """A slice longer than the cache, a copy to a state checkpoint, a step in place, and padding."""
    slices = (0, 150, 0, 30, 0, 1), (150, 9, 0, 180, 1, 2), (159, 3, 0, 254, 3, 3), (0, 0, 0, 257, 3, 3)
    cache = rig.normal(torch.float16, 4, 128, 3, 48)
    rig.kernels.store_sliding_window(rig.normal(torch.float16, 162, 3, 48), cache, rig.slices(*slices))
    return cache, None


def previous_rows(rig: Rig) -> Result:
    """A new sequence, one whose cache has just wrapped around, one token, and padding."""
    slices = (0, 5, 0, 0, 0, 1), (5, 3, 0, 18, 2, 0), (8, 1, 0, 7, 1, 1)
    x, out = rig.normal(torch.float16, 2, 11, 3, 400)
    rig.kernels.previous_rows(x, rig.normal(torch.float16, 3, 9, 3, 400), rig.slices(*slices), out)
    return out, None


def store_kv(rig: Rig, cache: str) -> Result:
    x, kv = rig.normal(torch.float16, 4, 9, 160), filled_kv(rig, np.arange(710), 9, 160, cache)
    x[1, 2] = 0
    rig.kernels.store_kv(x, rig.tensor([7, 0, 708, NO_INDEX], torch.int64), rig.moved_kv(kv))
    return torch.cat([part.flatten().float() for part in (kv.values, kv.scales) if part is not None]), None


def gather_kv(rig: Rig) -> Result:
    """Gathers into half of each row: within a sequence, at the start of two, and for padding."""
    values = rig.moved_kv(filled_kv(rig, np.array([6, 707]), 1, 1100, "f16"))
    kv_indices, positions = rig.tensor([[7, 0, 9, 708, NO_INDEX], [3, 0, 0, 1, 5]], torch.int64)
    out = rig.normal(torch.float16, 5, 2200)
    rig.kernels.gather_kv(out[:, 1100:], values, kv_indices, positions, 1)
    return out, None


def filled_kv(rig: Rig, used: np.ndarray, heads: int, size: int, cache: str) -> KVTensor:
    """A KV tensor that is random at the `used` indices, and NaN elsewhere."""
    blocks = size if cache == "f16" else size // KV_QUANT_BLOCK
    floats = rig.poisoned(torch.float16, 710, heads, blocks)
    floats[used] = rig.normal(torch.float16, len(used), heads, blocks)
    if cache == "f16":
        return KVTensor(floats)
    if cache == "q4_0":
        pairs = rig.tensor(rig.random.integers(0, 256, (710, heads, size // 2)), torch.uint8)
        return KVTensor(pairs, floats.div_(4).half().to(floats.dtype))
    quants = rig.tensor(rig.random.integers(-127, 128, (710, heads, size)), torch.int8)
    return KVTensor(quants, floats.div_(64).half().to(floats.dtype))
