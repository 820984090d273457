"""What `check` runs. Sizes are ragged on purpose, and between them reach every tile shape."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.decoders import WEIGHT_TYPES
from headrace.kernels.operands import Layout, Span, Spans, Window
from headrace.measure.check_rig import Rig

Result = tuple[Tensor, torch.dtype | None]
"""A kernel's output, and the coarsest format on the way to it; `None` if it must be exact."""


@dataclass(frozen=True)
class Case:
    kernel: str
    name: str
    run: Callable[[Rig], Result]


def rms_norm(rig: Rig, rows: int, width: int) -> Result:
    out = rig.poisoned(rig.narrow, rows, width)
    rig.kernels.rms_norm(rig.normal(torch.float32, rows, width), rig.normal(torch.float32, width), 0.1, out)
    return out, rig.narrow


def rotate(rig: Rig, size: int, pairs: int, adjacent: bool) -> Result:
    x = rig.normal(rig.narrow, 5, 3, size)
    positions = rig.given(np.array([0, 1, 77, 4096, 131071]), torch.int64)
    frequencies = rig.given(1e6 ** -np.linspace(0, 1, pairs), torch.float32).float()
    rig.kernels.rotate(x, positions, frequencies, 1.25, adjacent)
    return x, rig.narrow


def attend(rig: Rig, size: int, group: int, tokens: int) -> Result:
    """Three sequences, with NaN in the cells between them."""
    spans = [
        Span(0, tokens, 3, 150, 0, 0),
        Span(tokens, 1, 400, 290, 0, 0),
        Span(tokens + 1, 2, 700, 0, 0, 0),
    ]
    keys, values = rig.poisoned(torch.float16, 2, 710, 2, size)
    for span in spans:
        cells = slice(span.cell, span.cell + span.past + span.tokens)
        keys[cells], values[cells] = rig.normal(torch.float16, 2, span.past + span.tokens, 2, size)
    q = rig.normal(rig.narrow, tokens + 3, 2 * group, size)
    out = rig.poisoned(rig.narrow, *q.shape)
    rig.kernels.attend(
        q, keys, values, Spans(rig.given(np.array(spans), torch.int32), tokens), 2 / size**0.5, out
    )
    return out, rig.narrow


def attend_after_prefix(rig: Rig, size: int, tokens: int, past: int) -> Result:
    span = Span(0, tokens, 5, past, 0, 0)
    keys, values = rig.normal(torch.float16, 2, 5 + past + tokens, 1, size)
    q, out = rig.normal(rig.narrow, tokens, 2, size), rig.poisoned(rig.narrow, tokens, 2, size)
    spans = Spans(rig.given(np.array([span]), torch.int32), tokens, span)
    rig.kernels.attend(q, keys, values, spans, 2 / size**0.5, out)
    return out, rig.narrow


def expand(rig: Rig, type: Type) -> Result:
    out = rig.poisoned(torch.float32, 37, 768)
    rig.kernels.expand(rig.matrix(Layout(type, 37, 768)), out)
    return out, None


def linear(rig: Rig, type: Type, tokens: int, width: int = 512) -> Result:
    out = rig.poisoned(torch.float32, tokens, 304)[:, 16:-16]
    rig.kernels.linear(rig.normal(rig.narrow, tokens, width), rig.matrix(Layout(type, 272, width)), out)
    return out, rig.narrow


def route(rig: Rig, count: int, chosen: int) -> Result:
    logits = (2 * rig.normal(torch.float32, 9, count)).round()  # with many ties
    experts, weights = rig.given(np.zeros((9, chosen)), torch.int32), rig.poisoned(torch.float32, 9, chosen)
    rig.kernels.route(logits, experts, weights)
    return torch.cat([experts / count, weights]), torch.float32


def sort(rig: Rig, tokens: int, count: int, chosen: int) -> Result:
    tiling = rig.tiling(rig.choices(tokens, count, chosen), count)
    tiles = int(tiling.first_tile[-1])
    rows = tiling.token_of_row[: tiles * tiling.tile_rows]
    parts = (
        tiling.first_tile,
        tiling.counts,
        tiling.expert_of_tile[:tiles],
        rows,
        tiling.row_of_pair.flatten(),
    )
    return torch.cat(parts), None


def expand_experts(rig: Rig, type: Type) -> Result:
    stack, _ = rig.stacks(3, Layout(type, 21, 256), Layout(type, 21, 256))
    stack.addresses[1] = -1 << 40  # absent, and not to be touched
    out = rig.normal(torch.float32, 3, 21, 256)
    rig.kernels.expand_experts(stack, rig.given(np.array([2, 0, 1]), torch.int32), out)
    return out, None


def experts(rig: Rig, gate: Type, up: Type, down: Type, tokens: int) -> Result:
    """Up, down and combine, over two groups of experts and windows of two tiles."""
    count, chosen, width, hidden, tiles = 4, 2, 256, 256, 2
    stacks = rig.stacks(
        count, Layout(gate, hidden, width), Layout(up, hidden, width), Layout(down, width, hidden)
    )
    tiling = rig.tiling(rig.choices(tokens, count, chosen), count)
    x, weights = rig.normal(rig.narrow, tokens, width), rig.normal(torch.float32, tokens, chosen)
    out = rig.normal(torch.float32, tokens, width)
    for group in (range(3), range(3, count)):
        gates, ups, downs = (replace(s, addresses=s.addresses[group.start : group.stop]) for s in stacks)
        for skip in range(0, len(tiling.expert_of_tile), tiles):
            window = Window(tiling, group, skip, tiles)
            middle, answers = (rig.poisoned(rig.wide, tiles * tiling.tile_rows, n) for n in (hidden, width))
            rig.kernels.expert_up(x, gates, ups, window, middle)
            rig.kernels.expert_down(middle, downs, window, answers)
            rig.kernels.combine(answers, weights, window, out)
    return out, max(rig.narrow, rig.wide, key=lambda dtype: torch.finfo(dtype).eps)


def _case(run: Callable[..., Result], **settings: Any) -> Case:
    name = " ".join(f"{key}={getattr(value, 'name', value)}" for key, value in settings.items())
    return Case(run.__name__, name, lambda rig: run(rig, **settings))


_TYPES = sorted(WEIGHT_TYPES)

CASES = [
    *(_case(rms_norm, rows=rows, width=width) for rows, width in ((3, 2880), (50, 96))),
    *(_case(rotate, size=128, pairs=n, adjacent=adjacent) for n in (64, 24) for adjacent in (False, True)),
    *(
        _case(attend, size=size, group=group, tokens=tokens)
        for size, group in ((24, 1), (64, 3), (128, 8), (256, 2))
        for tokens in (5, 170)
    ),
    *(_case(attend_after_prefix, size=size, tokens=2100, past=12300) for size in (64, 128, 256)),
    *(_case(expand, type=type) for type in _TYPES),
    *(_case(linear, type=type, tokens=tokens) for type in _TYPES for tokens in (11, 70)),
    _case(linear, type=Type.F16, tokens=150),
    _case(linear, type=Type.Q8_0, tokens=1, width=96),
    _case(linear, type=Type.F16, tokens=150, width=48),
    *(_case(route, count=count, chosen=chosen) for count, chosen in ((8, 2), (40, 6), (512, 10))),
    *(_case(sort, tokens=tokens, count=12, chosen=3) for tokens in (1, 100, 3000)),
    _case(expand_experts, type=Type.Q6_K),
    *(_case(experts, gate=type, up=type, down=type, tokens=tokens) for type in _TYPES for tokens in (5, 50)),
    _case(experts, gate=Type.Q4_K, up=Type.Q5_K, down=Type.Q4_0, tokens=1),
    _case(experts, gate=Type.F16, up=Type.F16, down=Type.BF16, tokens=200),
]
