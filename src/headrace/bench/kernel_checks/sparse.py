"""Cases for sparse and compressed attention, and the indexer."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.attention import filled_kv
from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import (
    MAX_GEMV_TOKENS,
    NO_INDEX,
    AttentionParams,
    CompressedKV,
    KVTensor,
    NormRope,
    Shortlist,
)


def pool_keys(rig: Rig, gated: bool) -> Result:
    slices = rig.slices((0, 9, 3, 6, 0, 0), (9, 1, 30, 3, 0, 0), (10, 2, 41, 0, 0, 0))
    keys = rig.moved_kv(KVTensor(rig.normal(torch.float16, 43, 1, 288))).head_prefix(96 * (1 + gated))
    out, starts = rig.poisoned(rig.dtype, 12, 192)[:, 96:], rig.tensor(np.full(12, -1), torch.int64)
    biases, positions = rig.normal(torch.float32, 4, 96) if gated else None, np.arange(3, 15)
    rig.kernels.pool_keys(keys, biases, 4, slices, rig.tensor(positions, torch.int64), out, starts)
    return torch.cat([out, starts[:, None] / 8], 1), rig.dtype


def select_blocks(
    rig: Rig, heads: int, block: int, tokens: int, past: int, whole: bool = True, shortlisted: bool = False
) -> Result:
    """Small integers, whose scores are exact and often tie. The workspace fits half of the tokens.

    Where blocks are not `whole`, heads have weights. If `shortlisted`, one indexer restricts a second.
    """
    slices = (0, tokens, 51, past, 0, 0), (tokens, 2, 1, 7 * block - 2, 0, 0), (tokens + 2, 1, 40, 0, 0, 0)
    context, length, count = 51 + past + tokens, 7 * block - 1 if whole else 6, tokens + 3
    stored, anchor = rig.moved(rig.tensor(rig.random.integers(-1, 2, (context, 96)), torch.float16))
    keys = CompressedKV(stored[block - 1 :, 48:], block, anchor)
    noise = rig.random.integers(-(2**31), 2**31, (tokens // 2 + 2) * (context // block + 16))
    workspace, out = rig.tensor(noise, torch.int32), rig.tensor(np.full((count, 96), -7), torch.int32)
    for turn in range(1 + shortlisted):
        q = rig.tensor(rig.random.integers(-1, 2, (count, heads, 48)), rig.dtype)
        weights = None if whole else rig.tensor(rig.random.integers(-3, 2, (count, heads)), torch.float32)
        shortlist = Shortlist(out[:, 64:68], 3, new=turn == 0) if shortlisted else None
        lists = out[:, 32 * turn :][:, :length]
        rig.kernels.select_blocks(q, weights, keys, whole, shortlist, rig.slices(*slices), workspace, lists)
    return out, None


def attend_by_head(rig: Rig, tokens: int, past: int, block: int, local: int) -> Result:
    """Selects by small integers, whose scores are exact and often tie, and attends to the selection."""
    slices = (0, tokens, 51, past, 0, 0), (tokens, 2, 1, 31, 0, 0)
    context, count, heads = 51 + past + tokens, tokens + 2, 3
    q = rig.tensor(rig.random.integers(-1, 2, (count, heads, 96)), rig.dtype)
    index = rig.moved_kv(KVTensor(rig.tensor(rig.random.integers(-1, 2, (context, 1, 96)), torch.float16)))
    noise = rig.random.integers(-(2**31), 2**31, (tokens // 2 + 2, heads, context // block + 1))
    selected, table = rig.tensor(np.full((count, heads, 3, block), -7), torch.int32), rig.slices(*slices)
    rig.kernels.select_by_head(q, index, local, table, rig.tensor(noise, torch.int32), selected)
    keys, values = (KVTensor(rig.normal(torch.float16, context, heads, 32)) for _ in range(2))
    q, out = rig.normal(rig.dtype, count, 2 * heads, 32), rig.poisoned(rig.dtype, count, 2 * heads, 32)
    lists, splits = selected.flatten(2), _split_workspace(rig, out)
    rig.kernels.attend_sparse(q, keys, values, lists, table, AttentionParams(0.35), splits, out)
    return out, rig.dtype


def attend_sparse(
    rig: Rig,
    size: int,
    group: int,
    tokens: int,
    cache: str = "f16",
    latent: int = 0,
    sinks: bool = False,
) -> Result:
    """Selections that are full, nearly full and short, with NaN in the KV entries that none includes."""
    slices = (0, tokens, 3, 300, 0, 0), (tokens, 2, 700, 0, 0, 0)
    selected = np.full((tokens + 2, 99), NO_INDEX)
    for token in range(tokens):
        selected[token, : 99 - token % 4] = 3 + np.sort(rig.random.permutation(300)[: 99 - token % 4])
    selected[-2:, 0], selected[-1, 1] = 700, 701
    kv_heads = 1 if latent else 2
    used = np.unique(selected)[1:]
    keys, values = (rig.moved_kv(filled_kv(rig, used, kv_heads, size, cache)) for _ in range(2))
    q = rig.normal(rig.dtype, tokens + 2, kv_heads * group, size)
    out, lists = rig.poisoned(rig.dtype, *q.shape[:2], latent or size), rig.tensor(selected, torch.int32)
    table, splits = rig.slices(*slices), _split_workspace(rig, out)
    params = AttentionParams(
        2 / size**0.5, sinks=rig.normal(torch.float32, q.shape[1]) + 4 if sinks else None
    )
    rig.kernels.attend_sparse(q, keys, None if latent else values, lists, table, params, splits, out)
    return out, rig.dtype


def _split_workspace(rig: Rig, out: Tensor) -> tuple[Tensor, Tensor] | None:
    shape = *out.shape[:2], 4
    splits = rig.poisoned(rig.dtype, *shape, out.shape[2]), rig.poisoned(torch.float32, *shape)
    return splits if len(out) <= MAX_GEMV_TOKENS else None


def compress(rig: Rig, block: int, reach: int, size: int) -> Result:
    """A sequence that resumes in mid-block, a decode step that completes a block, and a new sequence."""
    slices = (0, block + 2, 3, 3 * block - 1, 1, 1), (block + 2, 1, 600, 2 * block - 1, 0, 0)
    new, width = (block + 3, block + 1, 900, 0, 2, 2), size * reach // block
    x = rig.normal(torch.float16, 2 * block + 4, 2 * width if reach else size)
    cache = rig.normal(torch.float16, 3, reach + 5, 2 * width)
    cache[2] = torch.nan
    frequencies = rig.tensor(1e4 ** -np.linspace(0, 1, 12), torch.float32).float()
    norm_rope = NormRope(rig.normal(torch.float32, size), 0.1, frequencies)
    out, unrotated = (rig.tensor(np.zeros((rows, size)), torch.float16) for rows in (1100, len(x)))
    pooling = (cache, rig.normal(torch.float32, block, width)) if reach else None
    old, anchor = rig.moved(out)
    rig.kernels.compress(
        x, pooling, norm_rope, rig.slices(*slices, new), CompressedKV(old, block, anchor), unrotated
    )
    return torch.cat([out, unrotated]), torch.float16


def attend_compressed(
    rig: Rig, size: int, heads: int, tokens: int, block: int, listed: bool = False
) -> Result:
    """A sequence that has wrapped around its cache, and a new one. All unused memory is NaN."""
    slices, window = ((0, tokens, 3, 300, 1, 1), (tokens, 2, 400, 0, 0, 0)), 70
    x, cache = rig.normal(torch.float16, tokens + 2, size), rig.normal(torch.float16, 2, window + 9, size)
    cache[0] = torch.nan
    entries, selected = None, np.full((tokens + 2, 48), NO_INDEX)
    if block:
        firsts = 3 + block * np.arange((300 + tokens) // block)
        stored = rig.poisoned(torch.float16, 402, size)
        stored[firsts] = rig.normal(torch.float16, len(firsts), size)
        old, anchor = rig.moved(stored)
        entries = CompressedKV(old, block, anchor)
    if listed:
        for token in range(tokens):
            selected[token, :40] = np.sort(rig.random.permutation(firsts[: 300 // block])[:40])
    q, params = rig.normal(rig.dtype, tokens + 2, heads, size), AttentionParams(2 / size**0.5, window)
    params = params._replace(sinks=rig.normal(torch.float32, heads) + 4)
    lists = rig.tensor(selected, torch.int32)[:, :40] if listed else None
    splits = _split_workspace(rig, q)
    rig.kernels.attend_compressed(q, x, cache, entries, lists, rig.slices(*slices), params, splits, q)
    return q, rig.dtype
