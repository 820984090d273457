"""A few tokens' attention in native code, which reads the cells as they are stored."""

import math
from functools import reduce
from operator import add
from typing import Generic, NamedTuple

import torch
from torch import Tensor

from headrace.kernels.cpu.jit.builder import Builder, Ints, T, Word, jit
from headrace.kernels.cpu.jit.values import (
    Floats,
    Values,
    applied,
    converts,
    exceeds,
    lanes_for,
    real,
    total_of,
)
from headrace.kernels.cpu.launcher import Argument, Arguments, Call, Launcher, are_rows, pitch
from headrace.kernels.operands import (
    KV_QUANT_BLOCK,
    MAX_GEMV_TOKENS,
    NO_INDEX,
    AttentionParams,
    KVTensor,
    SequenceSlice,
    SliceTable,
)

MOST_HEADS = 4  # of a task, which share each key that it reads


class Attention(NamedTuple, Generic[T]):
    """A task is some neighbouring heads of one token, so the count of threads cannot change a bit."""

    q: T  # each is the address of three words: its own, and the pitches of its rows and its heads
    keys: T
    key_scales: T
    values: T
    value_scales: T
    out: T
    spans: T
    longest: T
    heads: T
    group: T  # heads that have the same keys
    task_heads: T
    scale: T
    window: T
    chunked: T
    sinks: T


class Format(NamedTuple):
    """Of a cell's head."""

    size: int
    dtype: torch.dtype

    @property
    def lanes(self) -> int:
        return lanes_for(self.size)

    @property
    def columns(self) -> range:
        return range(0, self.size, self.lanes)

    def read(self, cells: Word, scales: Word, cell: Word, head: Word) -> list[Values]:
        """A vector for each of the columns."""
        stored = Floats(_head(cells, cell, head), self.lanes, self.dtype)
        if self.dtype != torch.int8:
            return [stored[column] for column in self.columns]
        steps = Floats(_head(scales, cell, head), dtype=torch.float16)
        return [stored[column] * steps[column // KV_QUANT_BLOCK] for column in self.columns]


def store(launcher: Launcher, x: Tensor, cells: Tensor, out: KVTensor) -> list[Call]:
    if out.values.dtype != torch.float16 or x.stride(2) != 1 or not converts(out.values.dtype):
        return []
    write = _store(x.dtype, lanes_for(x.shape[2]))
    return [launcher.alone(write, _words_of(x), *x.shape, cells, _words_of(out.values))]


def attend(
    launcher: Launcher,
    q: Tensor,
    keys: KVTensor,
    values: KVTensor,
    spans: SliceTable,
    sight: AttentionParams,
    out: Tensor,
) -> list[Call]:
    if spans.longest > MAX_GEMV_TOKENS or not (are_rows(q, sight.sinks, out) and converts(torch.float16)):
        return []
    heads, group = q.shape[1], q.shape[1] // keys.values.shape[1]
    task_heads = max(count for count in range(1, MOST_HEADS + 1) if group % count == 0)
    work = Attention[Argument](
        _words_of(q), _words_of(keys.values), _words_of(keys.scales),
        _words_of(values.values), _words_of(values.scales), _words_of(out),
        spans.table, spans.longest, heads, group, task_heads,
        float(sight.scale), sight.window, sight.chunked, sight.sinks,
    )  # fmt: skip
    task = _attend(*(Format(cells.values.shape[2], cells.values.dtype) for cells in (keys, values)))
    return [
        launcher.together(task, Arguments(work), spans.table.shape[0] * spans.longest * heads // task_heads)
    ]


def _words_of(x: Tensor | None) -> Arguments | None:
    return None if x is None else Arguments((x, pitch(x), pitch(x, 1)))


def _head(tensor: Word, row: Word, head: Word) -> Word:
    return tensor[0] + row * tensor[1] + head * tensor[2]


@jit
def _store(
    dtype: torch.dtype, lanes: int, code: Builder,
    x: Word, tokens: Word, heads: Word, size: Word, cells: Word, out: Word,
) -> None:  # fmt: skip
    with code.loop(tokens) as token, code.when(cells[token] > NO_INDEX), code.loop(heads) as head:
        fresh = Floats(_head(x, token, head), lanes, dtype)
        kept = Floats(_head(out, cells[token], head), lanes, torch.float16)
        with code.loop(size, lanes) as column:
            kept[column] = fresh[column]


@jit
def _attend(keys: Format, values: Format, code: Builder, address: Word, task: Word) -> None:
    work = address.record(Attention[Word])
    query, first_head = task * work.task_heads // work.heads, task * work.task_heads % work.heads
    span, token = (
        Ints(work.spans + query // work.longest * 4 * len(SequenceSlice._fields)),
        query % work.longest,
    )
    row, tokens, cell, past = (span[index] for index in range(4))
    with code.when(token < tokens):
        first = _first_seen(work, past + token)
        _sweep(keys, values, work, row + token, first_head, cell + first, past + token + 1 - first)


def _first_seen(work: Attention[Word], position: Word) -> Word:
    start = position - position % work.window.at_least(1)
    sliding = (position + 1 - work.window).at_least(0)
    return (work.window > 0).choose((work.chunked > 0).choose(start, sliding), 0)


def _sweep(
    keys: Format, values: Format, work: Attention[Word], row: Word, first_head: Word, cell: Word, cells: Word
) -> None:
    """Each head's sum of values and its total weight are relative to its highest logit so far."""
    code, kv_head = row.code, first_head // work.group
    peaks, totals = Floats(code.stack_words(MOST_HEADS)), Floats(code.stack_words(MOST_HEADS))

    def sums_of(head: Word) -> Floats:
        return Floats(_head(work.out, row, first_head + head), values.lanes)

    with code.loop(work.task_heads) as head:
        peaks[head], totals[head], sums = -math.inf, 1.0, sums_of(head)  # a sink that weighs nothing
        with code.when(work.sinks > 0):
            peaks[head] = Floats(work.sinks)[first_head + head]
        for column in values.columns:
            sums[column] = 0.0
    with code.loop(cells) as seen, code.loop(work.task_heads) as head:
        q, sums = Floats(_head(work.q, row, first_head + head), keys.lanes), sums_of(head)
        key = keys.read(work.keys, work.key_scales, cell + seen, kv_head)
        terms = [q[column] * part for column, part in zip(keys.columns, key, strict=True)]
        logit = total_of(reduce(add, terms)) * real(work.scale)
        with code.when(exceeds(logit, peaks[head])):
            shrinkage = applied("llvm.exp.f32", peaks[head] - logit)
            peaks[head], totals[head] = logit, totals[head] * shrinkage
            for column in values.columns:
                sums[column] *= shrinkage
        weight = applied("llvm.exp.f32", logit - peaks[head])
        totals[head] += weight
        value = values.read(work.values, work.value_scales, cell + seen, kv_head)
        for column, part in zip(values.columns, value, strict=True):
            sums[column] += part * weight
    with code.loop(work.task_heads) as head:
        sums = sums_of(head)
        for column in values.columns:
            sums[column] /= totals[head]
