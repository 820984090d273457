"""Cases for MoE routing and grouped GEMM."""

from typing import Any

import numpy as np
import torch

from headrace.bench.kernel_checks.gemm import random_affine, random_int8_rows
from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import (
    GATELESS,
    NO_INDEX,
    Activation,
    ExpertMatrices,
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
    routed = rig.routing(tokens, count, top_k)
    kv_indices = np.where(np.arange(tokens) < tokens - tokens // 5, 0, NO_INDEX)
    rig.kernels.mask_padding(routed, rig.tensor(kv_indices, torch.int64))
    tiling = rig.tiling(routed, count)
    tiles = int(tiling.first_tile[-1])
    rows = tiling.token_of_row[: tiles * tiling.tile_rows]
    tables = tiling.first_tile, tiling.counts, tiling.expert_of_tile[:tiles]
    return torch.cat([*tables, rows, tiling.row_of_pair.flatten()]), None


def experts(rig: Rig, type: Type, tokens: int) -> Result:
    return _experts(rig, "swiglu", tokens, (type, type, type), affine=False)


def long_reduction(rig: Rig, tiles: int) -> Result:
    tokens, layout = tiles * 128, Layout(Type.BF16, 48, 2048)
    tiling = rig.tiling(rig.tensor(np.zeros((tokens, 1)), torch.int32), 1)
    x, out = rig.normal(rig.ffn_dtype, tokens, layout.width), rig.poisoned(rig.ffn_dtype, tokens, layout.rows)
    rig.kernels.expert_down(x, rig.expert_matrices(1, layout)[0], TileWindow(tiling, range(1), 0, tiles), out)
    return out, rig.coarsest


def mixed_experts(rig: Rig, activation: Activation, tokens: int) -> Result:
    """Experts with scales and biases, and a different type for each matrix."""
    types = (Type.F16, Type.F16, Type.BF16) if tokens >= 128 else (Type.Q8_0, Type.Q5_0, Type.Q4_0)
    return _experts(rig, activation, tokens, types, affine=True)


def _experts(rig: Rig, activation: Activation, tokens: int, types: tuple[Type, ...], affine: bool) -> Result:
    """Up, down and combine, over two groups of experts and windows of two tiles."""
    count, top_k, width, tiles = 4, 2, 256, 2
    projections = rig.expert_matrices(count, *(Layout(type, width, width) for type in types))
    if affine:
        projections = [each._replace(affine=random_affine(rig, count, width)) for each in projections]
    tiling = rig.tiling(rig.routing(tokens, count, top_k), count)
    x, weights = rig.normal(rig.dtype, tokens, width), rig.normal(torch.float32, tokens, top_k)
    out = rig.normal(torch.float32, tokens, width)
    for group in (range(3), range(3, count)):
        ids = slice(group.start, group.stop)
        gate, up, down = (each._replace(addresses=each.addresses[ids]) for each in projections)
        for skip in range(0, len(tiling.expert_of_tile), tiles):
            window = TileWindow(tiling, group, skip, tiles)
            hidden, outputs = rig.poisoned(rig.ffn_dtype, 2, tiles * tiling.tile_rows, width)
            rig.kernels.expert_up(x, activation, None if activation == GATELESS else gate, up, window, hidden)
            rig.kernels.expert_down(hidden, down, window, outputs)
            rig.kernels.combine(outputs, weights, window, out)
    return out, rig.coarsest


def dequantize_experts(rig: Rig, type: Type) -> Result:
    matrices, _ = rig.expert_matrices(3, Layout(type, 21, 256), Layout(type, 21, 256))
    matrices.addresses[1] = -1 << 40  # offloaded, and must not be read
    out = rig.normal(torch.float32, 3, 21, 256)
    rig.kernels.dequantize_experts(matrices, rig.tensor([2, 0, 1], torch.int32), out)
    return out, None


def int8_experts(rig: Rig, gated: bool) -> Result:
    count, width, layout = 4, 256, Layout(Type.I8, 96, 256)
    store = random_int8_rows(rig, 2 * count * layout.rows, width).view(torch.uint8).flatten()
    addresses = rig.tensor(rig.random.permutation(2 * count).reshape(count, 2) * layout.nbytes, torch.int64)
    first, second = (ExpertMatrices(layout, store, column) for column in addresses.unbind(1))
    tiling = rig.tiling(rig.routing(360, count, 2), count)
    window, rows = TileWindow(tiling, range(count), 0, len(tiling.expert_of_tile)), len(tiling.token_of_row)
    hidden, outputs = rig.poisoned(torch.float32, 2, rows, layout.rows)
    activation: Activation = "swiglu" if gated else "squared_relu"
    x = random_int8_rows(rig, 360, width)
    rig.kernels.expert_up(x, activation, first if gated else None, second, window, hidden)
    rig.kernels.expert_down(random_int8_rows(rig, rows, width), first, window, outputs)
    return torch.cat([hidden, outputs], 1)[tiling.row_of_pair.flatten() % rows], torch.float32
