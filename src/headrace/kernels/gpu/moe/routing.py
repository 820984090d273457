"""Choosing experts, and adding up their answers. No atomics, no host."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.launcher import blocks, kernel, lanes, take_turn
from headrace.kernels.gpu.ssm.mamba2 import softplus
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.operands import Gating, TileWindow
from headrace.kernels.reference import RoutingKernels

MIN_WEIGHT_SUM = tl.constexpr(operands.MIN_WEIGHT_SUM)
OUT = tl.constexpr(float("-inf"))  # the rank of an expert that is taken or barred
LOWEST = tl.constexpr(-1e38)  # and the least of any other, so that even a row of NaN picks distinct ones


class CardRouting(RoutingKernels):
    gpu: GpuSpec

    def route(
        self, logits: Tensor, gating: Gating, bias: Tensor | None, experts: Tensor, weights: Tensor
    ) -> None:
        tokens, size = logits.shape[0], logits.shape[1] // gating.groups
        route[(tokens,)](
            logits, bias, experts, weights, *gating, experts.shape[1],
            size, lanes(gating.groups), lanes(size), warps=1,
        )  # fmt: skip

    def route_by_id(
        self, logits: Tensor, gating: Gating, table: Tensor, ids: Tensor, experts: Tensor, weights: Tensor
    ) -> None:
        (tokens, count), top_k = logits.shape, experts.shape[1]
        route_by_id[(tokens,)](
            logits,
            table,
            ids,
            experts,
            weights,
            *gating[:3],
            count,
            lanes(count),
            top_k,
            lanes(top_k),
            warps=1,
        )

    def combine(self, x: Tensor, weights: Tensor, window: TileWindow, out: Tensor) -> None:
        (tokens, top_k), width, step = weights.shape, out.shape[1], 1024
        tiling, programs = window.tiling, max(1, 16 * self.gpu.processors // blocks(width, step))
        combine[min(tokens, programs), blocks(width, step)](
            x, weights, out, tokens, tiling.token_of_row, tiling.row_of_pair, tiling.tile_rows,
            *bounds_of(window), width, top_k, lanes(top_k), step,
        )  # fmt: skip


def bounds_of(window: TileWindow) -> tuple[Tensor, int, int, int, int]:
    """The arguments of `window_tiles`."""
    return window.tiling.first_tile, window.experts.start, window.experts.stop, window.skip, window.tiles


@triton.jit
def window_tiles(
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor
) -> tuple[tensor, tensor]:
    """A window's first tile, and how many it really has."""
    start = tl.load(first_tile + first) + skip
    return start, tl.minimum(tiles, tl.load(first_tile + last) - start)


@triton.jit
def best(rank: tensor, COUNT: constexpr) -> tensor:
    """A mask of the highest. Ties go to the earlier."""
    index, left = tl.arange(0, rank.shape[0]), rank
    for _ in tl.static_range(COUNT):
        left = tl.where(index == tl.argmax(left, 0, tie_break_left=True), OUT, left)
    return left != rank


@triton.jit
def scored(logit: tensor, every: tensor, SCORING: constexpr) -> tensor:
    if SCORING == "softmax":
        peak = tl.max(every, 0)
        score = tl.exp(logit - peak) / tl.sum(tl.exp(every - peak), 0)
    elif SCORING == "sigmoid":
        score = tl.sigmoid(logit)
    else:
        score = tl.sqrt(softplus(logit))
    return score


@kernel(unaligned=["ids", "experts", "weights"])
def route_by_id(
    logits: tensor, table: tensor, ids: tensor, experts: tensor, weights: tensor,
    SCORING: constexpr, NORMALISED: constexpr, scale: tensor,
    COUNT: constexpr, LANES: constexpr, TOP_K: constexpr, CHOICES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    take_turn()
    token, lane, choice = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, CHOICES)
    logits, table = logits + token * COUNT, table + tl.load(ids + token) * 2 * TOP_K + choice
    expert = tl.load(table, choice < TOP_K, 0.0).to(tl.int32)
    score = scored(tl.load(logits + expert), tl.load(logits + lane, lane < COUNT, OUT), SCORING)
    score *= tl.load(table + TOP_K, choice < TOP_K, 0.0)
    if NORMALISED:
        score /= tl.maximum(tl.sum(score, 0), MIN_WEIGHT_SUM)
    tl.store(experts + token * TOP_K + choice, expert, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, score * scale, choice < TOP_K)


@kernel(unaligned=["experts", "weights"])
def route(
    logits: tensor, bias: tensor, experts: tensor, weights: tensor,
    SCORING: constexpr, NORMALISED: constexpr, scale: tensor, GROUPS: constexpr, KEPT_GROUPS: constexpr,
    TOP_K: constexpr, SIZE: constexpr, GROUP_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. Each group of `SIZE` experts has `LANES`."""
    take_turn()
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_LANES * LANES)
    expert, real = lane // LANES * SIZE + lane % LANES, (lane // LANES < GROUPS) & (lane % LANES < SIZE)
    logit = tl.load(logits + token * GROUPS * SIZE + expert, real, OUT)
    score = scored(logit, logit, SCORING)
    rank = logit if bias is None and GROUPS == 1 else score
    if bias is not None:
        rank += tl.load(bias + expert, real, 0.0)
    rank = tl.where(real, tl.where(rank > LOWEST, rank, LOWEST), OUT)
    if GROUPS > 1:
        table = tl.reshape(rank, (GROUP_LANES, LANES))
        runners_up = tl.where(tl.arange(0, LANES)[None, :] == tl.argmax(table, 1)[:, None], OUT, table)
        kept = best(tl.max(table, 1) + tl.max(runners_up, 1), KEPT_GROUPS)
        rank = tl.reshape(tl.where(kept[:, None], table, OUT), (GROUP_LANES * LANES,))
    selected = best(rank, TOP_K)
    if NORMALISED:
        score /= tl.maximum(tl.sum(tl.where(selected, score, 0.0), 0), MIN_WEIGHT_SUM)
    choice = token * TOP_K + tl.cumsum(selected.to(tl.int32), 0) - 1
    tl.store(experts + choice, expert, selected)
    tl.store(weights + choice, score * scale, selected)


@kernel(varying=["tokens", "tile_rows", "first", "last", "skip", "tiles"])
def combine(
    x: tensor, weights: tensor, out: tensor, tokens: tensor,
    token_of_row: tensor, row_of_pair: tensor, tile_rows: tensor,
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor,
    WIDTH: constexpr, TOP_K: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size, column blocks. A token belongs to one program, so nothing races.

    Where the window has fewer rows than there are tokens, each is found by way of its first row there.
    """
    take_turn()
    base, tiles = window_tiles(first_tile, first, last, skip, tiles)
    low, high, opens = base * tile_rows, (base + tiles) * tile_rows, (first == 0) & (skip == 0)
    by_row = (high - low < tokens) & ~opens
    column, choices = tl.program_id(1) * STEP + tl.arange(0, STEP), tl.arange(0, LANES)
    for work in range(tl.program_id(0), tl.where(by_row, high - low, tokens), tl.num_programs(0)):
        token = tl.load(token_of_row + low + work, by_row, work)
        rows = tl.load(row_of_pair + token * TOP_K + choices, (choices < TOP_K) & (token >= 0), -1)
        earliest = tl.min(tl.where(rows >= low, rows, high), 0)
        if opens | tl.where(by_row, earliest == low + work, earliest < high):
            answer = out + token.to(tl.int64) * WIDTH + column
            total = tl.load(answer, (column < WIDTH) & ~opens, 0.0)
            for choice in tl.static_range(TOP_K):
                row = tl.load(row_of_pair + token * TOP_K + choice)
                inside = (column < WIDTH) & (row >= low) & (row < high)
                values = tl.load(x + (row - low).to(tl.int64) * WIDTH + column, inside, 0.0).to(tl.float32)
                total = tl.fma(values, tl.load(weights + token * TOP_K + choice), total)
            tl.store(answer, total, column < WIDTH)
