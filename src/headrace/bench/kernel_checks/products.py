"""Problems for products with weights, and for routing tokens to them."""

from itertools import starmap
from typing import Any

import numpy as np
import torch

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import (
    AS_IT_IS,
    GATELESS,
    NOWHERE,
    Activation,
    Affine,
    Gating,
    Layout,
    Product,
    Window,
)


def expand(rig: Rig, type: Type) -> Result:
    out = rig.poisoned(torch.float32, 37, 768)
    rig.kernels.expand(rig.matrix(Layout(type, 37, 768)), out)
    return out, None


def linear(rig: Rig, type: Type, tokens: int, width: int = 512, rows: int = 272) -> Result:
    out = rig.poisoned(torch.float32, tokens, rows + 32)[:, 16:-16]
    rig.kernels.linear(rig.normal(rig.narrow, tokens, width), rig.matrix(Layout(type, rows, width)), out)
    return out, rig.narrow


def linears(rig: Rig, tokens: int) -> Result:
    """Of three types, from rows that are not aligned."""
    x, out = rig.normal(rig.narrow, tokens, 772)[:, 4:], rig.poisoned(torch.float32, tokens, 75)
    kinds = zip((Type.Q4_K, Type.F32, Type.Q8_0), out.split([37, 1, 37], 1), strict=True)
    parts = [(rig.matrix(Layout(type, part.shape[1], 768)), part) for type, part in kinds]
    rig.kernels.linears(x, [Product(*parts[0], _affine(rig, 1, 37)), *starmap(Product, parts[1:])])
    return out, torch.float32


def linear_by_head(rig: Rig, type: Type, tokens: int) -> Result:
    x, out = (
        rig.normal(rig.narrow, tokens, 3, 96)[..., :64],
        rig.poisoned(rig.narrow, tokens, 3, 96)[..., 16:],
    )
    rig.kernels.linear(x, rig.matrix(Layout(type, 3 * 80, 64)), out, _affine(rig, 1, 3 * 80))
    return out, rig.narrow


def route(rig: Rig, count: int, chosen: int, biased: bool = False, **gating: Any) -> Result:
    logits, bias = 2 * rig.normal(torch.float32, 9, count), rig.normal(torch.float32, count) / 8
    experts, weights = rig.given(np.zeros((9, chosen)), torch.int32), rig.poisoned(torch.float32, 9, chosen)
    if biased:
        rig.kernels.route(logits, Gating(**gating), bias, experts, weights)
    else:  # with many ties
        rig.kernels.route(logits.round(), Gating(**gating), None, experts, weights)
    return torch.cat([experts / count, weights]), torch.float32


def route_by_id(rig: Rig) -> Result:
    listed = np.sort(rig.random.random((20, 40)).argsort()[:, :6])
    table = rig.given(np.stack([listed, rig.random.integers(3, size=(20, 6))], 1), torch.float32)
    experts, weights = rig.given(np.zeros((9, 6)), torch.int32), rig.poisoned(torch.float32, 9, 6)
    ids, gating = rig.given(rig.random.integers(20, size=9), torch.int64), Gating("root_softplus", scale=1.5)
    rig.kernels.route_by_id(4 * rig.normal(torch.float32, 9, 40), gating, table, ids, experts, weights)
    return torch.cat([experts / 40, weights]), torch.float32


def sort(rig: Rig, tokens: int, count: int, chosen: int) -> Result:
    choices = rig.choices(tokens, count, chosen)
    cells = np.where(np.arange(tokens) < tokens - tokens // 5, 0, NOWHERE)
    rig.kernels.dismiss(choices, rig.given(cells, torch.int64))
    tiling = rig.tiling(choices, count)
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


def experts(rig: Rig, type: Type, tokens: int) -> Result:
    return _experts(rig, "swiglu", tokens, (type, type, type), affine=False)


def long_sums(rig: Rig, tiles: int) -> Result:
    tokens, layout = tiles * 128, Layout(Type.BF16, 48, 2048)
    tiling = rig.tiling(rig.given(np.zeros((tokens, 1)), torch.int32), 1)
    x, out = rig.normal(rig.wide, tokens, layout.width), rig.poisoned(rig.wide, tokens, layout.rows)
    rig.kernels.expert_down(x, rig.stacks(1, layout)[0], Window(tiling, range(1), 0, tiles), out)
    return out, rig.coarsest


def unusual_experts(rig: Rig, activation: Activation, tokens: int) -> Result:
    """With scales and biases, and a type of its own for each matrix."""
    types = (Type.F16, Type.F16, Type.BF16) if tokens >= 128 else (Type.Q8_0, Type.Q5_0, Type.Q4_0)
    return _experts(rig, activation, tokens, types, affine=True)


def _experts(rig: Rig, activation: Activation, tokens: int, types: tuple[Type, ...], affine: bool) -> Result:
    """Up, down and combine, over two groups of experts and windows of two tiles."""
    count, chosen, width, tiles = 4, 2, 256, 2
    stacks = rig.stacks(count, *(Layout(type, width, width) for type in types))
    stacks = [stack._replace(affine=_affine(rig, count, width) if affine else AS_IT_IS) for stack in stacks]
    tiling = rig.tiling(rig.choices(tokens, count, chosen), count)
    x, weights = rig.normal(rig.narrow, tokens, width), rig.normal(torch.float32, tokens, chosen)
    out = rig.normal(torch.float32, tokens, width)
    for group in (range(3), range(3, count)):
        gate, up, down = (
            stack._replace(addresses=stack.addresses[group.start : group.stop]) for stack in stacks
        )
        for skip in range(0, len(tiling.expert_of_tile), tiles):
            window = Window(tiling, group, skip, tiles)
            hidden, answers = rig.poisoned(rig.wide, 2, tiles * tiling.tile_rows, width)
            rig.kernels.expert_up(x, activation, None if activation == GATELESS else gate, up, window, hidden)
            rig.kernels.expert_down(hidden, down, window, answers)
            rig.kernels.combine(answers, weights, window, out)
    return out, rig.coarsest


def _affine(rig: Rig, experts: int, rows: int) -> Affine:
    return Affine(3 + rig.normal(torch.float32, experts) / 2, 3 * rig.normal(torch.float32, experts * rows))
