"""MoE routing: selecting experts, sorting tokens by expert, and combining the expert outputs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.cpu.elementwise import times_sigmoid
from headrace.kernels.cpu.jit.builder import F32, Builder, Ints, T, Word, jit
from headrace.kernels.cpu.jit.values import (
    Floats,
    Values,
    Variable,
    call_f32,
    clamp,
    exceeds,
    float_argument,
    lanes_for,
)
from headrace.kernels.cpu.launcher import Argument, Arguments, Call, Launcher, are_f32_rows, pitch
from headrace.kernels.operands import (
    MIN_WEIGHT_SUM,
    NO_EXPERT,
    NO_INDEX,
    ExpertTiling,
    Gating,
    Scoring,
    TileWindow,
)

LOWEST, SELECTED = torch.finfo(torch.float32).min, -math.inf  # ranks: the floor, and the mark of a winner


class Tiles(NamedTuple, Generic[T]):
    """A `TileWindow` and its `ExpertTiling`."""

    tile_rows: T
    first_tile: T
    expert_of_tile: T
    token_of_row: T
    row_of_pair: T
    first_expert: T
    end_expert: T
    skip: T
    tiles: T


def window_arguments(window: TileWindow) -> Arguments:
    tiling, experts = window.tiling, window.experts
    tables = tiling.first_tile, tiling.expert_of_tile, tiling.token_of_row, tiling.row_of_pair
    return Arguments(
        Tiles[Argument](tiling.tile_rows, *tables, experts.start, experts.stop, window.skip, window.tiles)
    )


@contextmanager
def each_row(window: Tiles[Word]) -> Iterator[tuple[Word, Word]]:
    """Loop over the rows that are not padding. Yields the row within the window, and its expert."""
    (first, rows), code = rows_of(window), window.tiles.code
    with code.loop(rows) as row, code.when(Ints(window.token_of_row)[first + row] > NO_INDEX):
        yield row, Ints(window.expert_of_tile)[(first + row) // window.tile_rows]


def rows_of(window: Tiles[Word]) -> tuple[Word, Word]:
    """Return the window's first row in the tiling, and its number of rows."""
    start = Ints(window.first_tile)[window.first_expert] + window.skip
    tiles = (Ints(window.first_tile)[window.end_expert] - start).at_most(window.tiles)
    return start * window.tile_rows, tiles * window.tile_rows


def route(
    launcher: Launcher, logits: Tensor, gating: Gating, bias: Tensor | None, experts: Tensor, weights: Tensor
) -> list[Call]:
    if gating.groups > 1 or not are_f32_rows(logits, bias, weights):
        return []
    tokens, count = logits.shape
    scratch = launcher.scratch("ranks", 8 * count)
    inputs = logits, pitch(logits), tokens, count, bias, float(gating.scale), scratch
    outputs = experts.shape[1], experts, pitch(experts), weights, pitch(weights)
    return [launcher.serial(_route(gating.scoring, gating.normalized), *inputs, *outputs)]


def sort(launcher: Launcher, experts: Tensor, out: ExpertTiling) -> list[Call]:
    tiles = window_arguments(TileWindow(out, range(out.counts.numel()), 0, out.expert_of_tile.numel()))
    return [launcher.serial(_sort(), experts, pitch(experts), *experts.shape, tiles, out.counts)]


def combine(launcher: Launcher, x: Tensor, weights: Tensor, window: TileWindow, out: Tensor) -> list[Call]:
    if not are_f32_rows(x, weights, out):
        return []
    (tokens, top_k), width = weights.shape, out.shape[1]
    inputs = x, pitch(x), weights, pitch(weights), tokens, top_k, window_arguments(window)
    return [launcher.serial(_combine(lanes_for(width)), *inputs, out, pitch(out), width)]


@jit
def _route(
    scoring: Scoring, normalized: bool, code: Builder, logits: Word, logits_pitch: Word, tokens: Word,
    count: Word, bias: Word, scale: Word, scratch: Word,
    top_k: Word, experts: Word, experts_pitch: Word, weights: Word, weights_pitch: Word,
) -> None:  # fmt: skip
    scores, ranks, lowest = Floats(scratch), Floats(scratch + count * 4), Values(code, F32(LOWEST))
    with code.loop(tokens) as token:
        own = Floats(logits + token * logits_pitch)
        _score(scoring, code, own, count, scores)
        with code.loop(count) as expert:
            ranks[expert] = own[expert]
            with code.when(bias > 0):
                ranks[expert] = scores[expert] + Floats(bias)[expert]
            ranks[expert] = call_f32("llvm.maxnum.f32", ranks[expert], lowest)  # also replaces NaN
        with code.loop(top_k):
            ranks[_argmax(code, ranks, count)] = SELECTED
        best, out_weights = Ints(experts + token * experts_pitch), Floats(weights + token * weights_pitch)
        found, total = code.stack_words(1), Variable(code, 0.0)
        with code.loop(count) as expert, code.when(exceeds(lowest, ranks[expert])):
            best[found[0]] = expert
            found[0] += 1
            total.values += scores[expert]
        divisor = clamp(total.values, MIN_WEIGHT_SUM, math.inf) if normalized else 1.0
        with code.loop(top_k) as choice:
            out_weights[choice] = scores[best[choice]] / divisor * float_argument(scale)


def _score(scoring: Scoring, code: Builder, logits: Floats, count: Word, scores: Floats) -> None:
    if scoring == "softmax":
        highest, total = logits[_argmax(code, logits, count)], Variable(code, 0.0)
        with code.loop(count) as expert:
            scores[expert] = call_f32("llvm.exp.f32", logits[expert] - highest)
            total.values += scores[expert]
        with code.loop(count) as expert:
            scores[expert] /= total.values
        return
    with code.loop(count) as expert:
        logit = logits[expert]
        if scoring == "sigmoid":
            scores[expert] = times_sigmoid(Values(code, F32(1)), logit)
        else:
            excess = call_f32("log1pf", call_f32("llvm.exp.f32", call_f32("llvm.fabs.f32", logit) * -1.0))
            scores[expert] = call_f32("llvm.sqrt.f32", excess + clamp(logit, 0, math.inf))


def _argmax(code: Builder, values: Floats, count: Word) -> Word:
    """The first index wins a tie."""
    best, highest = code.stack_words(1), Variable(code, -math.inf)
    with code.loop(count) as index, code.when(exceeds(values[index], highest.values)):
        best[0], highest.values = index, values[index]
    return best[0]


@jit
def _sort(
    code: Builder, experts: Word, experts_pitch: Word, tokens: Word, top_k: Word, address: Word, sizes: Word
) -> None:
    out, counts = address.record(Tiles[Word]), Ints(sizes)
    first_tile, token_of_row, row_of_pair = map(Ints, (out.first_tile, out.token_of_row, out.row_of_pair))
    with code.loop(out.end_expert) as expert:
        counts[expert] = 0
    with code.loop(tokens) as token, code.loop(top_k) as choice:
        expert, pair = Ints(experts + token * experts_pitch)[choice], token * top_k + choice
        row_of_pair[pair] = NO_INDEX
        with code.when(expert > NO_EXPERT):
            row_of_pair[pair] = counts[expert]  # for now, relative to the expert's first row
            counts[expert] += 1
    first_tile[0] = 0
    with code.loop(out.end_expert) as expert:
        tiles = counts[expert].ceil_div(out.tile_rows)
        first_tile[expert + 1] = first_tile[expert] + tiles
        with code.loop(tiles) as tile:
            Ints(out.expert_of_tile)[first_tile[expert] + tile] = expert
    with code.loop(out.tiles * out.tile_rows) as row:
        token_of_row[row] = NO_INDEX
    with code.loop(tokens) as token, code.loop(top_k) as choice:
        expert, pair = Ints(experts + token * experts_pitch)[choice], token * top_k + choice
        with code.when(expert > NO_EXPERT):
            row_of_pair[pair] += first_tile[expert] * out.tile_rows
            token_of_row[row_of_pair[pair]] = token


@jit
def _combine(
    lanes: int, code: Builder, x: Word, x_pitch: Word, weights: Word, weights_pitch: Word, tokens: Word,
    top_k: Word, address: Word, out: Word, out_pitch: Word, width: Word,
) -> None:  # fmt: skip
    window = address.record(Tiles[Word])
    first, rows = rows_of(window)
    with code.loop(tokens) as token:
        sums = Floats(out + token * out_pitch, lanes)
        with code.when(window.first_expert + window.skip < 1), code.loop(width, lanes) as column:
            sums[column] = 0.0
        with code.loop(top_k) as choice:
            row = Ints(window.row_of_pair)[token * top_k + choice] - first
            weight = Floats(weights + token * weights_pitch)[choice]
            with code.when((row > -1) & (row < rows)), code.loop(width, lanes) as column:
                sums[column] += Floats(x + row * x_pitch, lanes)[column] * weight
