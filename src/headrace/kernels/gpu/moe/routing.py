"""MoE routing: top-k selection, sorting tokens into tiles, and summing outputs. No atomics or host syncs."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from headrace.kernels import operands
from headrace.kernels.gpu.context import GpuContext
from headrace.kernels.gpu.elementwise import softplus
from headrace.kernels.gpu.indexing import window_args, window_tiles
from headrace.kernels.gpu.launcher import cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.gpu.topk import LOWEST as TAKEN
from headrace.kernels.gpu.topk import sortable
from headrace.kernels.operands import MAX_GEMV_TOKENS, ExpertTiling, Gating, TileWindow

MIN_WEIGHT_SUM = tl.constexpr(operands.MIN_WEIGHT_SUM)
EXCLUDED = tl.constexpr(float("-inf"))  # the rank of an expert that is not eligible
LOWEST = tl.constexpr(-1e38)  # the lowest other rank, so that even a row of NaN selects distinct experts
SORT_TOKENS = 2048  # in a step of the sort: at least a tile


def route(logits: Tensor, gating: Gating, bias: Tensor | None, experts: Tensor, weights: Tensor) -> None:
    tokens, size = logits.shape[0], logits.shape[1] // gating.groups
    route_kernel[(tokens,)](
        logits, bias, experts, weights, *gating, experts.shape[1],
        size, next_pow2(gating.groups), next_pow2(size), warps=1,
    )  # fmt: skip


def route_by_id(
    logits: Tensor, gating: Gating, table: Tensor, ids: Tensor, experts: Tensor, weights: Tensor
) -> None:
    (tokens, count), top_k = logits.shape, experts.shape[1]
    route_by_id_kernel[(tokens,)](
        logits, table, ids, experts, weights, *gating[:3],
        count, next_pow2(count), top_k, next_pow2(top_k), warps=1,
    )  # fmt: skip


def combine(ctx: GpuContext, x: Tensor, weights: Tensor, window: TileWindow, out: Tensor) -> None:
    (tokens, top_k), width, step = weights.shape, out.shape[1], 1024
    tiling, programs = window.tiling, max(1, 16 * ctx.gpu.processors // cdiv(width, step))
    combine_kernel[min(tokens, programs), cdiv(width, step)](
        x, weights, out, tokens, tiling.token_of_row, tiling.row_of_pair, tiling.tile_rows,
        *window_args(window), width, top_k, next_pow2(top_k), step,
    )  # fmt: skip


def mask_padding(experts: Tensor, kv_indices: Tensor) -> None:
    mask_padding_kernel[(cdiv(experts.numel(), 256),)](
        experts, kv_indices, experts.numel(), experts.shape[1], 256
    )


def sort(experts: Tensor, out: ExpertTiling) -> None:
    (tokens, top_k), count = experts.shape, out.counts.numel()
    tables = out.first_tile, out.expert_of_tile, out.token_of_row, out.row_of_pair
    if tokens <= out.tile_rows <= MAX_GEMV_TOKENS:
        shape = top_k, out.tile_rows, count, next_pow2(count)
        sort_small_kernel[(1,)](experts, tokens, out.counts, *tables, *shape, warps=8)
        return
    step = top_k, next_pow2(top_k), SORT_TOKENS
    count_pairs_kernel[(count,)](experts, tokens, out.counts, *step, warps=16)
    place_pairs_kernel[(count,)](
        experts, tokens, out.counts, out.tile_rows, *tables, next_pow2(count), *step, warps=16
    )


@triton.jit
def top_mask(rank: tensor, COUNT: constexpr) -> tensor:
    """A mask of the `COUNT` highest ranks. Ties go to the earlier. A warp reduces integers in one step."""
    index, left = tl.arange(0, rank.shape[0]), sortable(rank)
    for _ in tl.static_range(COUNT):
        best = tl.min(tl.where(left == tl.max(left, 0), index, rank.shape[0]), 0)
        left = tl.where(index == best, TAKEN, left)
    return left == TAKEN


@triton.jit
def score_logits(logit: tensor, all_logits: tensor, SCORING: constexpr) -> tensor:
    if SCORING == "softmax":
        peak = tl.max(all_logits, 0)
        score = tl.exp(logit - peak) / tl.sum(tl.exp(all_logits - peak), 0)
    elif SCORING == "sigmoid":
        score = tl.sigmoid(logit)
    else:
        score = tl.sqrt(softplus(logit))
    return score


@kernel(unaligned=["ids", "experts", "weights"])
def route_by_id_kernel(
    logits: tensor, table: tensor, ids: tensor, experts: tensor, weights: tensor,
    SCORING: constexpr, NORMALIZED: constexpr, scale: tensor,
    COUNT: constexpr, LANES: constexpr, TOP_K: constexpr, CHOICES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens."""
    pdl_wait()
    token, lane, choice = tl.program_id(0).to(tl.int64), tl.arange(0, LANES), tl.arange(0, CHOICES)
    logits, table = logits + token * COUNT, table + tl.load(ids + token) * 2 * TOP_K + choice
    expert = tl.load(table, choice < TOP_K, 0.0).to(tl.int32)
    score = score_logits(tl.load(logits + expert), tl.load(logits + lane, lane < COUNT, EXCLUDED), SCORING)
    score *= tl.load(table + TOP_K, choice < TOP_K, 0.0)
    if NORMALIZED:
        score /= tl.maximum(tl.sum(score, 0), MIN_WEIGHT_SUM)
    tl.store(experts + token * TOP_K + choice, expert, choice < TOP_K)
    tl.store(weights + token * TOP_K + choice, score * scale, choice < TOP_K)


@kernel(unaligned=["experts", "weights"])
def route_kernel(
    logits: tensor, bias: tensor, experts: tensor, weights: tensor,
    SCORING: constexpr, NORMALIZED: constexpr, scale: tensor, GROUPS: constexpr, KEPT_GROUPS: constexpr,
    TOP_K: constexpr, SIZE: constexpr, GROUP_LANES: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. Each group of `SIZE` experts is padded to `LANES`."""
    pdl_wait()
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, GROUP_LANES * LANES)
    expert, valid = lane // LANES * SIZE + lane % LANES, (lane // LANES < GROUPS) & (lane % LANES < SIZE)
    logit = tl.load(logits + token * GROUPS * SIZE + expert, valid, EXCLUDED)
    score = score_logits(logit, logit, SCORING)
    rank = logit if bias is None and GROUPS == 1 else score
    if bias is not None:
        rank += tl.load(bias + expert, valid, 0.0)
    rank = tl.where(valid, tl.where(rank > LOWEST, rank, LOWEST), EXCLUDED)
    if GROUPS > 1:
        table = tl.reshape(rank, (GROUP_LANES, LANES))
        runners_up = tl.where(tl.arange(0, LANES)[None, :] == tl.argmax(table, 1)[:, None], EXCLUDED, table)
        kept = top_mask(tl.max(table, 1) + tl.max(runners_up, 1), KEPT_GROUPS)
        rank = tl.reshape(tl.where(kept[:, None], table, EXCLUDED), (GROUP_LANES * LANES,))
    selected = top_mask(rank, TOP_K)
    if NORMALIZED:
        score /= tl.maximum(tl.sum(tl.where(selected, score, 0.0), 0), MIN_WEIGHT_SUM)
    choice = token * TOP_K + tl.cumsum(selected.to(tl.int32), 0) - 1
    tl.store(experts + choice, expert, selected)
    tl.store(weights + choice, score * scale, selected)


@kernel(varying=["tokens", "tile_rows", "first", "last", "skip", "tiles"])
def combine_kernel(
    x: tensor, weights: tensor, out: tensor, tokens: tensor,
    token_of_row: tensor, row_of_pair: tensor, tile_rows: tensor,
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor,
    WIDTH: constexpr, TOP_K: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size, blocks of columns. Each token belongs to one program, so nothing races.

    If the window has fewer rows than there are tokens, it loops over rows, and finds a token by its first.
    """
    pdl_wait()
    base, tiles = window_tiles(first_tile, first, last, skip, tiles)
    low, high, is_first = base * tile_rows, (base + tiles) * tile_rows, (first == 0) & (skip == 0)
    by_row = (high - low < tokens) & ~is_first
    column, choices = tl.program_id(1) * STEP + tl.arange(0, STEP), tl.arange(0, LANES)
    for work in range(tl.program_id(0), tl.where(by_row, high - low, tokens), tl.num_programs(0)):
        token = tl.load(token_of_row + low + work, by_row, work)
        rows = tl.load(row_of_pair + token * TOP_K + choices, (choices < TOP_K) & (token >= 0), -1)
        earliest = tl.min(tl.where(rows >= low, rows, high), 0)
        if is_first | tl.where(by_row, earliest == low + work, earliest < high):
            target = out + token.to(tl.int64) * WIDTH + column
            total = tl.load(target, (column < WIDTH) & ~is_first, 0.0)
            for choice in tl.static_range(TOP_K):
                row = tl.load(row_of_pair + token * TOP_K + choice)
                inside = (column < WIDTH) & (row >= low) & (row < high)
                values = tl.load(x + (row - low).to(tl.int64) * WIDTH + column, inside, 0.0).to(tl.float32)
                total = tl.fma(values, tl.load(weights + token * TOP_K + choice), total)
            tl.store(target, total, column < WIDTH)


@kernel(varying=["pairs"], unaligned=["kv_indices"])
def mask_padding_kernel(
    experts: tensor, kv_indices: tensor, pairs: tensor, TOP_K: constexpr, STEP: constexpr
) -> None:
    """Grid: blocks of pairs."""
    pdl_wait()
    pair = tl.program_id(0) * STEP + tl.arange(0, STEP)
    tl.store(experts + pair, -1, tl.load(kv_indices + pair // TOP_K, pair < pairs, 0) < 0)


@kernel(varying=["tokens"])
def sort_small_kernel(
    experts: tensor, tokens: tensor, counts: tensor,
    first_tile: tensor, expert_of_tile: tensor, token_of_row: tensor, row_of_pair: tensor,
    TOP_K: constexpr, TILE_ROWS: constexpr, COUNT: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Counts and places so few tokens that one tile holds an expert's. Grid: one program."""
    pdl_wait()
    expert, count, choices = tl.arange(0, LANES), tl.zeros((LANES,), tl.int32), ()
    for token in tl.static_range(TILE_ROWS):
        chosen = tl.full((LANES,), -1, tl.int32)  # which of the token's choices is the expert
        for choice in tl.static_range(TOP_K):
            routed = tl.load(experts + token * TOP_K + choice, token < tokens, -1)
            chosen = tl.where(routed == expert, choice, chosen)
        choices += (chosen,)  # type: ignore[assignment]
        count += (chosen >= 0).to(tl.int32)
    pair = tl.arange(0, triton.next_power_of_2(TILE_ROWS * TOP_K))
    tl.store(row_of_pair + pair, -1, tl.load(experts + pair, pair < tokens * TOP_K, 0) < 0)
    tiles = tl.cumsum((count > 0).to(tl.int32), 0)
    tl.store(counts + expert, count, expert < COUNT)
    tl.store(first_tile, 0)
    tl.store(first_tile + expert + 1, tiles, expert < COUNT)
    tl.store(expert_of_tile + tiles - 1, expert, count > 0)
    first = (tiles - 1) * TILE_ROWS
    row = first
    for token in tl.static_range(TILE_ROWS):
        tl.store(token_of_row + first + token, -1, (count > 0) & (token >= count))
        tl.store(token_of_row + row, token, choices[token] >= 0)
        tl.store(row_of_pair + token * TOP_K + choices[token], row, choices[token] >= 0)
        row += tl.where(choices[token] >= 0, 1, 0)


@triton.jit
def load_choices(
    experts: tensor, token: tensor, tokens: tensor, TOP_K: constexpr, CHOICES: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Each pair's index, whether it exists, and its expert: [tokens, choices]."""
    choice = tl.arange(0, CHOICES)[None, :]
    pair, inside = token[:, None] * TOP_K + choice, (token[:, None] < tokens) & (choice < TOP_K)
    return pair, inside, tl.load(experts + pair, inside, -1)


@kernel(varying=["tokens"])
def count_pairs_kernel(
    experts: tensor, tokens: tensor, counts: tensor, TOP_K: constexpr, CHOICES: constexpr, STEP: constexpr
) -> None:
    """Grid: experts."""
    pdl_wait()
    found = tl.zeros((STEP, CHOICES), tl.int32)
    for start in range(0, tokens, STEP):
        _, _, routed = load_choices(experts, start + tl.arange(0, STEP), tokens, TOP_K, CHOICES)
        found += (routed == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found))


@kernel(varying=["tokens", "tile_rows"])
def place_pairs_kernel(
    experts: tensor, tokens: tensor, counts: tensor, tile_rows: tensor,
    first_tile: tensor, expert_of_tile: tensor, token_of_row: tensor, row_of_pair: tensor,
    LANES: constexpr, TOP_K: constexpr, CHOICES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: experts. Each program finds its own tokens, in order. A token's experts are distinct."""
    pdl_wait()
    expert = tl.program_id(0)
    earlier = tl.arange(0, LANES)
    first = tl.sum(tl.cdiv(tl.load(counts + earlier, earlier < expert, 0), tile_rows), 0)
    last = first + tl.cdiv(tl.load(counts + expert), tile_rows)
    tl.store(first_tile + expert, first, expert == 0)
    tl.store(first_tile + expert + 1, last)
    step = tl.arange(0, STEP)
    for tile in range(first, last, STEP):
        tl.store(expert_of_tile + tile + step, expert, tile + step < last)
    next_row = first * tile_rows
    for start in range(0, tokens, STEP):
        pair, inside, routed = load_choices(experts, start + step, tokens, TOP_K, CHOICES)
        if expert == 0:
            tl.store(row_of_pair + pair, -1, inside & (routed < 0))  # padding
        own = tl.max(tl.where(routed == expert, pair, -1), 1)
        mine = (own >= 0).to(tl.int32)
        row = next_row + tl.cumsum(mine, 0) - 1
        tl.store(row_of_pair + own, row, own >= 0)
        tl.store(token_of_row + row, start + step, own >= 0)
        next_row += tl.sum(mine, 0)
    tl.store(token_of_row + next_row + step, -1, next_row + step < last * tile_rows)
