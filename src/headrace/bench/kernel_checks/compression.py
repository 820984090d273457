"""Problems for compressed history."""

import numpy as np
import torch

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.bench.kernel_checks.sparse_attention import parts_for
from headrace.kernels.operands import NO_INDEX, AttentionParams, CompressedKV, NormRope, SequenceSlice


def compress(rig: Rig, block: int, reach: int, size: int) -> Result:
    """A sequence that goes on in the middle of a block, a step that ends one, and a new sequence."""
    spans = (
        SequenceSlice(0, block + 2, 3, 3 * block - 1, 1, 1),
        SequenceSlice(block + 2, 1, 600, 2 * block - 1, 0, 0),
    )
    new, width = SequenceSlice(block + 3, block + 1, 900, 0, 2, 2), size * reach // block
    x = rig.normal(torch.float16, 2 * block + 4, 2 * width if reach else size)
    ring = rig.normal(torch.float16, 3, reach + 5, 2 * width)
    ring[2] = torch.nan
    frequencies = rig.tensor(1e4 ** -np.linspace(0, 1, 12), torch.float32).float()
    finish = NormRope(rig.normal(torch.float32, size), 0.1, frequencies)
    out, unrotated = (rig.tensor(np.zeros((rows, size)), torch.float16) for rows in (1100, len(x)))
    pooling = (ring, rig.normal(torch.float32, block, width)) if reach else None
    rig.kernels.compress(x, pooling, finish, rig.slices(*spans, new), CompressedKV(out, block), unrotated)
    return torch.cat([out, unrotated]), torch.float16


def attend_compressed(
    rig: Rig, size: int, heads: int, tokens: int, block: int, listed: bool = False
) -> Result:
    """A ring that has gone around, and a new sequence, with NaN in its ring and in all cells but entries'."""
    spans, window = (SequenceSlice(0, tokens, 3, 300, 1, 1), SequenceSlice(tokens, 2, 400, 0, 0, 0)), 70
    x, ring = rig.normal(torch.float16, tokens + 2, size), rig.normal(torch.float16, 2, window + 9, size)
    ring[0] = torch.nan
    entries, chosen = None, np.full((tokens + 2, 48), NO_INDEX)
    if block:
        firsts, entries = (
            3 + block * np.arange((300 + tokens) // block),
            CompressedKV(rig.poisoned(torch.float16, 402, size), block),
        )
        entries.values[firsts] = rig.normal(torch.float16, len(firsts), size)
    if listed:
        chosen[:tokens, :40] = [
            np.sort(rig.random.permutation(firsts[: 300 // block])[:40]) for _ in range(tokens)
        ]
    q, sight = rig.normal(rig.dtype, tokens + 2, heads, size), AttentionParams(2 / size**0.5, window)
    sight = sight._replace(sinks=rig.normal(torch.float32, heads) + 4)
    lists = rig.tensor(chosen, torch.int32)[:, :40] if listed else None
    rig.kernels.attend_compressed(q, x, ring, entries, lists, rig.slices(*spans), sight, parts_for(rig, q), q)
    return q, rig.dtype
