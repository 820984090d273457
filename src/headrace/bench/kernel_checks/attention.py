"""Problems for attention and its caches."""

import numpy as np
import torch

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels.operands import (
    CELL_RUN,
    NOWHERE,
    Cells,
    Sight,
    Span,
)


def attend(
    rig: Rig,
    size: int,
    group: int,
    tokens: int,
    window: int = 0,
    quantised: bool = False,
    latent: int = 0,
    sinks: bool = False,
) -> Result:
    """Three sequences, with NaN in the cells between them. A `latent` value is the start of its key."""
    spans = Span(0, tokens, 3, 150, 0, 0), Span(tokens, 1, 400, 290, 0, 0), Span(tokens + 1, 2, 700, 0, 0, 0)
    used = np.concatenate([span.cell + np.arange(span.past + span.tokens) for span in spans])
    heads = 1 if latent else 2
    keys = filled_cells(rig, used, heads, size, quantised)
    values = keys.narrowed(latent) if latent else filled_cells(rig, used, heads, size, quantised)
    q = rig.normal(rig.narrow, tokens + 3, heads * group, size)
    out = rig.poisoned(rig.narrow, *q.shape[:2], latent or size)
    sight = Sight(
        2 / size**0.5, window, sinks=6 + rig.normal(torch.float32, heads * group) if sinks else None
    )
    rig.kernels.attend(q, keys, values, rig.spans(*spans), sight, out)
    return out, rig.narrow


def attend_after_prefix(rig: Rig, size: int, tokens: int, past: int) -> Result:
    keys, values = map(Cells, rig.normal(torch.float16, 2, 5 + past + tokens, 1, size))
    q, out = rig.normal(rig.narrow, tokens, 2, size), rig.poisoned(rig.narrow, tokens, 2, size)
    sight = Sight(2 / size**0.5, sinks=9 + rig.normal(torch.float32, 2))
    rig.kernels.attend(q, keys, values, rig.spans(Span(0, tokens, 5, past, 0, 0)), sight, out)
    return out, rig.narrow


def attend_ring(rig: Rig, size: int, tokens: int, chunked: bool) -> Result:
    """One sequence has gone around its ring, one has filled a little of it, and one is new."""
    spans = Span(0, tokens, 0, 530, 1, 0), Span(tokens, 1, 0, 40, 2, 0), Span(tokens + 1, 2, 0, 0, 0, 0)
    rings = rig.poisoned(torch.float16, 2, 3, 256, 2, size)
    for span in spans:
        places = np.arange(span.past)[-100:] % 256
        rings[:, span.source, places] = rig.normal(torch.float16, 2, len(places), 2, size)
    k, v = rig.normal(torch.float16, 2, tokens + 3, 2, size)
    q, out = rig.normal(rig.narrow, tokens + 3, 6, size), rig.poisoned(rig.narrow, tokens + 3, 6, size)
    sight = Sight(2 / size**0.5, 100, chunked, None if chunked else 4 + rig.normal(torch.float32, 6))
    rig.kernels.attend_ring(q, (k, v), (rings[0], rings[1]), rig.spans(*spans), sight, out)
    return out, rig.narrow


def remember(rig: Rig) -> Result:
    """A span longer than the ring, a snapshot's copy, a step in place, and padding."""
    spans = [Span(0, 150, 0, 30, 0, 1), Span(150, 9, 0, 180, 1, 2), Span(159, 3, 0, 254, 3, 3)]
    spans.append(Span(0, 0, 0, 257, 3, 3))
    ring = rig.normal(torch.float16, 4, 128, 3, 48)
    rig.kernels.remember(rig.normal(torch.float16, 162, 3, 48), ring, rig.spans(*spans))
    return ring, None


def store(rig: Rig, quantised: bool) -> Result:
    x, cells = rig.normal(torch.float16, 4, 9, 160), filled_cells(rig, np.arange(710), 9, 160, quantised)
    x[1, 2] = 0
    rig.kernels.store(x, rig.given(np.array([7, 0, 708, NOWHERE]), torch.int64), cells)
    return torch.cat([part.flatten().float() for part in cells if part is not None]), None


def gather(rig: Rig) -> Result:
    """Into half of each row: within a sequence, at the start of two, and for padding."""
    values = filled_cells(rig, np.array([6, 707]), 1, 1100, quantised=False).values
    cells, positions = rig.given(np.array([[7, 0, 9, 708, NOWHERE], [3, 0, 0, 1, 5]]), torch.int64)
    out = rig.normal(torch.float16, 5, 2200)
    rig.kernels.gather(out[:, 1100:], values, cells, positions, 1)
    return out, None


def filled_cells(rig: Rig, used: np.ndarray, heads: int, size: int, quantised: bool) -> Cells:
    runs = size // CELL_RUN if quantised else size
    floats = rig.poisoned(torch.float16, 710, heads, runs)
    floats[used] = rig.normal(torch.float16, len(used), heads, runs)
    if not quantised:
        return Cells(floats)
    return Cells(
        rig.given(rig.random.integers(-127, 128, (710, heads, size)), torch.int8),
        floats.div_(64).half().to(floats.dtype),
    )
