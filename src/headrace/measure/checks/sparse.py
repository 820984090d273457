"""Problems for sparse attention and its indexer."""

import numpy as np
import torch

from headrace.kernels.operands import FEW_TOKENS, NOWHERE, Span
from headrace.measure.checks.attention import filled_cells
from headrace.measure.checks.rig import Result, Rig


def pool(rig: Rig) -> Result:
    spans = rig.spans(Span(0, 9, 3, 6, 0, 0), Span(9, 1, 30, 3, 0, 0), Span(10, 2, 41, 0, 0, 0))
    keys, out = rig.normal(torch.float16, 43, 192)[:, :96], rig.poisoned(rig.narrow, 12, 192)[:, 96:]
    starts = rig.given(np.full(12, -1), torch.int64)
    rig.kernels.pool(keys, 4, spans, out, starts)
    return torch.cat([out, starts[:, None] / 8], 1), rig.narrow


def choose(rig: Rig, heads: int, block: int, tokens: int, past: int) -> Result:
    """Small whole numbers, whose scores are exact and often tie. Half of the tokens have room."""
    spans = (
        Span(0, tokens, 51, past, 0, 0),
        Span(tokens, 2, 1, 7 * block - 2, 0, 0),
        Span(tokens + 2, 1, 40, 0, 0, 0),
    )
    context = 51 + past + tokens
    keys = rig.given(rig.random.integers(-1, 2, (context, 96)), torch.float16)[:, 48:]
    q = rig.given(rig.random.integers(-1, 2, (tokens + 3, heads, 48)), rig.narrow)
    room = rig.given(
        rig.random.integers(-(2**31), 2**31, (tokens // 2 + 2) * (context // block + 16)), torch.int32
    )
    out = rig.given(np.full((tokens + 3, 7 * block - 1), -7), torch.int32)
    rig.kernels.choose(q, keys, block, rig.spans(*spans), room, out)
    return out, None


def attend_chosen(rig: Rig, size: int, group: int, tokens: int, quantised: bool = False) -> Result:
    """Lists that are full, nearly full and short, with NaN in the cells that none has."""
    spans = Span(0, tokens, 3, 300, 0, 0), Span(tokens, 2, 700, 0, 0, 0)
    chosen = np.full((tokens + 2, 99), NOWHERE)
    for token in range(tokens):
        chosen[token, : 99 - token % 4] = 3 + np.sort(rig.random.permutation(300)[: 99 - token % 4])
    chosen[-2:, 0], chosen[-1, 1] = 700, 701
    keys, values = (filled_cells(rig, np.unique(chosen)[1:], 2, size, quantised) for _ in range(2))
    q, parts = rig.normal(rig.narrow, tokens + 2, 2 * group, size), None
    out, shape = rig.poisoned(rig.narrow, *q.shape), (len(q), 2 * group, 4)
    if len(q) <= FEW_TOKENS:
        parts = rig.poisoned(rig.narrow, *shape, size), rig.poisoned(torch.float32, *shape)
    lists = rig.given(chosen, torch.int32)
    rig.kernels.attend_chosen(q, keys, values, lists, rig.spans(*spans), 2 / size**0.5, parts, out)
    return out, rig.narrow
