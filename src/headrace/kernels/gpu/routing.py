"""Choosing experts, sorting tokens by expert, and adding up the answers. No atomics, no host."""

import triton.language as tl
from triton.language import constexpr, tensor

from headrace.kernels.gpu.kernel import kernel
from headrace.kernels.gpu.products import window_tiles


@kernel(unaligned=["experts", "weights"])
def route(
    logits: tensor, experts: tensor, weights: tensor, COUNT: constexpr, CHOSEN: constexpr, LANES: constexpr
) -> None:
    """Grid: tokens."""
    token = tl.program_id(0).to(tl.int64)
    expert = tl.arange(0, LANES)
    logit = tl.load(logits + token * COUNT + expert, expert < COUNT, float("-inf"))
    # Lifted above the -inf that marks a taken expert, so that even a row of NaN picks distinct ones.
    rank = tl.where(expert < COUNT, tl.where(logit > -3e38, logit, -3e38), float("-inf"))
    for _ in tl.static_range(CHOSEN):
        rank = tl.where(expert == tl.argmax(rank, 0, tie_break_left=True), float("-inf"), rank)
    chosen = (rank == float("-inf")) & (expert < COUNT)
    logit = tl.where(chosen, logit, float("-inf"))
    share = tl.exp(logit - tl.max(logit, 0))
    place = token * CHOSEN + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(experts + place, expert, chosen)
    tl.store(weights + place, share / tl.sum(share, 0), chosen)


@kernel(varying=["pairs"])
def count(experts: tensor, pairs: tensor, counts: tensor, STEP: constexpr) -> None:
    """Grid: experts."""
    found = tl.zeros((STEP,), tl.int32)
    for start in range(0, pairs, STEP):
        pair = start + tl.arange(0, STEP)
        found += (tl.load(experts + pair, pair < pairs, -1) == tl.program_id(0)).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(found, 0))


@kernel(varying=["pairs", "tile_rows"])
def place(
    experts: tensor, pairs: tensor, counts: tensor, tile_rows: tensor,
    first_tile: tensor, expert_of_tile: tensor, token_of_row: tensor, row_of_pair: tensor,
    CHOSEN: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: experts. Each finds its own pairs, in order. `STEP` is at least a tile."""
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
    for start in range(0, pairs, STEP):
        pair = start + step
        mine = (tl.load(experts + pair, pair < pairs, -1) == expert).to(tl.int32)
        row = next_row + tl.cumsum(mine, 0) - 1
        tl.store(row_of_pair + pair, row, mine == 1)
        tl.store(token_of_row + row, pair // CHOSEN, mine == 1)
        next_row += tl.sum(mine, 0)
    tl.store(token_of_row + next_row + step, -1, next_row + step < last * tile_rows)


@kernel(varying=["tokens", "tile_rows", "first", "last", "skip", "tiles"])
def combine(
    x: tensor, weights: tensor, out: tensor, tokens: tensor, row_of_pair: tensor, tile_rows: tensor,
    first_tile: tensor, first: tensor, last: tensor, skip: tensor, tiles: tensor,
    WIDTH: constexpr, CHOSEN: constexpr, LANES: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size, column blocks. A token belongs to one program, so nothing races."""
    base, tiles = window_tiles(first_tile, first, last, skip, tiles)
    if tiles <= 0:
        return
    low, high = base * tile_rows, (base + tiles) * tile_rows
    column = tl.program_id(1) * STEP + tl.arange(0, STEP)
    choices = tl.arange(0, LANES)
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        rows = tl.load(row_of_pair + token * CHOSEN + choices, choices < CHOSEN, -1)
        if tl.max(((rows >= low) & (rows < high)).to(tl.int32), 0) > 0:
            answer = out + tl.cast(token, tl.int64) * WIDTH + column
            total = tl.load(answer, column < WIDTH)
            for choice in tl.static_range(CHOSEN):
                row = tl.load(row_of_pair + token * CHOSEN + choice)
                inside = (column < WIDTH) & (row >= low) & (row < high)
                values = tl.load(x + (row - low).to(tl.int64) * WIDTH + column, inside, 0.0).to(tl.float32)
                total = tl.fma(values, tl.load(weights + token * CHOSEN + choice), total)
            tl.store(answer, total, column < WIDTH)
