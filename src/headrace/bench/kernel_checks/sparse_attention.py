"""Problems for sparse attention and its indexer."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.attention import filled_kv
from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import MAX_GEMV_TOKENS, NO_INDEX, CompressedKV, SequenceSlice, Shortlist


def pool(rig: Rig, gated: bool) -> Result:
    spans = rig.slices(
        SequenceSlice(0, 9, 3, 6, 0, 0), SequenceSlice(9, 1, 30, 3, 0, 0), SequenceSlice(10, 2, 41, 0, 0, 0)
    )
    keys = rig.normal(torch.float16, 43, 288)[:, : 96 * (1 + gated)]
    out, starts = rig.poisoned(rig.dtype, 12, 192)[:, 96:], rig.tensor(np.full(12, -1), torch.int64)
    rig.kernels.pool_keys(keys, rig.normal(torch.float32, 4, 96) if gated else None, 4, spans, out, starts)
    return torch.cat([out, starts[:, None] / 8], 1), rig.dtype


def choose(
    rig: Rig, heads: int, block: int, tokens: int, past: int, whole: bool = True, shortlisted: bool = False
) -> Result:
    """Small whole numbers, whose scores are exact and often tie. Half of the tokens have room.

    Where blocks are not `whole`, heads have weights. If `shortlisted`, one indexer binds a second.
    """
    spans = (
        SequenceSlice(0, tokens, 51, past, 0, 0),
        SequenceSlice(tokens, 2, 1, 7 * block - 2, 0, 0),
        SequenceSlice(tokens + 2, 1, 40, 0, 0, 0),
    )
    context, length, count = 51 + past + tokens, 7 * block - 1 if whole else 6, tokens + 3
    keys = CompressedKV(
        rig.tensor(rig.random.integers(-1, 2, (context, 96)), torch.float16)[block - 1 :, 48:], block
    )
    noise = rig.random.integers(-(2**31), 2**31, (tokens // 2 + 2) * (context // block + 16))
    room, out = rig.tensor(noise, torch.int32), rig.tensor(np.full((count, 96), -7), torch.int32)
    for turn in range(1 + shortlisted):
        q = rig.tensor(rig.random.integers(-1, 2, (count, heads, 48)), rig.dtype)
        weights = None if whole else rig.tensor(rig.random.integers(-3, 2, (count, heads)), torch.float32)
        shortlist = Shortlist(out[:, 64:68], 3, new=turn == 0) if shortlisted else None
        lists = out[:, 32 * turn :][:, :length]
        rig.kernels.select_blocks(q, weights, keys, whole, shortlist, rig.slices(*spans), room, lists)
    return out, None


def attend_chosen(
    rig: Rig, size: int, group: int, tokens: int, quantized: bool = False, latent: int = 0
) -> Result:
    """Lists that are full, nearly full and short, with NaN in the cells that none has."""
    spans = SequenceSlice(0, tokens, 3, 300, 0, 0), SequenceSlice(tokens, 2, 700, 0, 0, 0)
    chosen = np.full((tokens + 2, 99), NO_INDEX)
    for token in range(tokens):
        chosen[token, : 99 - token % 4] = 3 + np.sort(rig.random.permutation(300)[: 99 - token % 4])
    chosen[-2:, 0], chosen[-1, 1] = 700, 701
    kv_heads = 1 if latent else 2
    keys, values = (filled_kv(rig, np.unique(chosen)[1:], kv_heads, size, quantized) for _ in range(2))
    q = rig.normal(rig.dtype, tokens + 2, kv_heads * group, size)
    out, lists = rig.poisoned(rig.dtype, *q.shape[:2], latent or size), rig.tensor(chosen, torch.int32)
    rig.kernels.attend_sparse(
        q,
        keys,
        None if latent else values,
        lists,
        rig.slices(*spans),
        2 / size**0.5,
        parts_for(rig, out),
        out,
    )
    return out, rig.dtype


def parts_for(rig: Rig, out: Tensor) -> tuple[Tensor, Tensor] | None:
    shape = *out.shape[:2], 4
    parts = rig.poisoned(rig.dtype, *shape, out.shape[2]), rig.poisoned(torch.float32, *shape)
    return parts if len(out) <= MAX_GEMV_TOKENS else None
