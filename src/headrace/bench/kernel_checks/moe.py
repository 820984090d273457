from typing import Any

import numpy as np
import torch

from headrace.bench.kernel_checks.gemm import random_affine
from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import (
    GATELESS,
    NO_AFFINE,
    NO_INDEX,
    Activation,
    Gating,
    Layout,
    TileWindow,
)


def route(rig: Rig, count: int, top_k: int, biased: bool = False, **gating: Any) -> Result:
    logits, bias = 2 * rig.normal(torch.float32, 9, count), rig.normal(torch.float32, count) / 8
    experts, weights = rig.tensor(np.zeros((9, top_k)), torch.int32), rig.poisoned(torch.float32, 9, top_k)
    if biased:
        rig.kernels.route(logits, Gating(**gating), bias, experts, weights)
    else:  # with many ties
        rig.kernels.route(logits.round(), Gating(**gating), None, experts, weights)
    return torch.cat([experts / count, weights]), torch.float32


def route_by_id(rig: Rig) -> Result:
    listed = np.sort(rig.random.random((20, 40)).argsort()[:, :6])
    table = rig.tensor(np.stack([listed, rig.random.integers(3, size=(20, 6))], 1), torch.float32)
    experts, weights = rig.tensor(np.zeros((9, 6)), torch.int32), rig.poisoned(torch.float32, 9, 6)
    ids, gating = rig.tensor(rig.random.integers(20, size=9), torch.int64), Gating("root_softplus", scale=1.5)
    rig.kernels.route_by_id(4 * rig.normal(torch.float32, 9, 40), gating, table, ids, experts, weights)
    return torch.cat([experts / 40, weights]), torch.float32


def sort(rig: Rig, tokens: int, count: int, top_k: int) -> Result:
    choices = rig.routing(tokens, count, top_k)
    cells = np.where(np.arange(tokens) < tokens - tokens // 5, 0, NO_INDEX)
    rig.kernels.mask_padding(choices, rig.tensor(cells, torch.int64))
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


def experts(rig: Rig, type: Type, tokens: int) -> Result:
    return _experts(rig, "swiglu", tokens, (type, type, type), affine=False)


def long_sums(rig: Rig, tiles: int) -> Result:
    tokens, layout = tiles * 128, Layout(Type.BF16, 48, 2048)
    tiling = rig.tiling(rig.tensor(np.zeros((tokens, 1)), torch.int32), 1)
    x, out = rig.normal(rig.ffn_dtype, tokens, layout.width), rig.poisoned(rig.ffn_dtype, tokens, layout.rows)
    rig.kernels.expert_down(x, rig.expert_matrices(1, layout)[0], TileWindow(tiling, range(1), 0, tiles), out)
    return out, rig.coarsest


def mixed_experts(rig: Rig, activation: Activation, tokens: int) -> Result:
    """With scales and biases, and a type of its own for each matrix."""
    types = (Type.F16, Type.F16, Type.BF16) if tokens >= 128 else (Type.Q8_0, Type.Q5_0, Type.Q4_0)
    return _experts(rig, activation, tokens, types, affine=True)


def _experts(rig: Rig, activation: Activation, tokens: int, types: tuple[Type, ...], affine: bool) -> Result:
    """Up, down and combine, over two groups of experts and windows of two tiles."""
    count, top_k, width, tiles = 4, 2, 256, 2
    stacks = rig.expert_matrices(count, *(Layout(type, width, width) for type in types))
    stacks = [
        stack._replace(affine=random_affine(rig, count, width) if affine else NO_AFFINE) for stack in stacks
    ]
    tiling = rig.tiling(rig.routing(tokens, count, top_k), count)
    x, weights = rig.normal(rig.dtype, tokens, width), rig.normal(torch.float32, tokens, top_k)
    out = rig.normal(torch.float32, tokens, width)
    for group in (range(3), range(3, count)):
        gate, up, down = (
            stack._replace(addresses=stack.addresses[group.start : group.stop]) for stack in stacks
        )
        for skip in range(0, len(tiling.expert_of_tile), tiles):
            window = TileWindow(tiling, group, skip, tiles)
            hidden, answers = rig.poisoned(rig.ffn_dtype, 2, tiles * tiling.tile_rows, width)
            rig.kernels.expert_up(x, activation, None if activation == GATELESS else gate, up, window, hidden)
            rig.kernels.expert_down(hidden, down, window, answers)
            rig.kernels.combine(answers, weights, window, out)
    return out, rig.coarsest
