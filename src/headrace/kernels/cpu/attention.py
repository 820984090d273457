"""Attention for a few tokens, which reads the KV cache in its stored format."""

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
    call_f32,
    can_convert,
    exceeds,
    float_argument,
    lanes_for,
    reduce_add,
)
from headrace.kernels.cpu.launcher import Argument, Arguments, Call, Launcher, are_f32_rows, pitch
from headrace.kernels.operands import (
    KV_QUANT_BLOCK,
    MAX_GEMV_TOKENS,
    NO_INDEX,
    AttentionParams,
    KVTensor,
    SequenceSlice,
    SliceTable,
)

MAX_TASK_HEADS = 4  # a task's heads share each key that it loads


class Attention(NamedTuple, Generic[T]):
    """The arguments. A task is a few adjacent heads of one token, so the thread count changes no bit."""

    q: T  # this and the next five point to (address, row pitch, head pitch)
    keys: T
    key_scales: T
    values: T
    value_scales: T
    out: T
    slices: T
    longest: T
    heads: T
    group: T  # query heads per KV head
    task_heads: T
    scale: T
    window: T
    chunked: T
    sinks: T


class HeadFormat(NamedTuple):
    """How one head of a key or value is stored."""

    size: int
    dtype: torch.dtype

    @property
    def lanes(self) -> int:
        return lanes_for(self.size)

    @property
    def columns(self) -> range:
        return range(0, self.size, self.lanes)

    def read(self, kv: Word, scales: Word, kv_index: Word, head: Word) -> list[Values]:
        """Load the head as float32 vectors, one for each of `columns`."""
        stored = Floats(_head(kv, kv_index, head), self.lanes, self.dtype)
        if self.dtype != torch.int8:
            return [stored[column] for column in self.columns]
        block_scales = Floats(_head(scales, kv_index, head), dtype=torch.float16)
        return [stored[column] * block_scales[column // KV_QUANT_BLOCK] for column in self.columns]


def store_kv(launcher: Launcher, x: Tensor, kv_indices: Tensor, out: KVTensor) -> list[Call]:
    if out.values.dtype != torch.float16 or x.stride(2) != 1 or not can_convert(out.values.dtype):
        return []
    kernel = _store_kv(x.dtype, lanes_for(x.shape[2]))
    return [launcher.serial(kernel, _descriptor(x), *x.shape, kv_indices, _descriptor(out.values))]


def attend(
    launcher: Launcher,
    q: Tensor,
    keys: KVTensor,
    values: KVTensor,
    slices: SliceTable,
    params: AttentionParams,
    out: Tensor,
) -> list[Call]:
    supported = (
        are_f32_rows(q, params.sinks, out) and can_convert(torch.float16) and params.last_visible is None
    )
    if slices.longest > MAX_GEMV_TOKENS or not supported or max(keys.per_item, values.per_item) > 1:
        return []
    heads, group = q.shape[1], q.shape[1] // keys.values.shape[1]
    task_heads = max(count for count in range(1, MAX_TASK_HEADS + 1) if group % count == 0)
    work = Attention[Argument](
        _descriptor(q), _descriptor(keys.values), _descriptor(keys.scales),
        _descriptor(values.values), _descriptor(values.scales), _descriptor(out),
        slices.table, slices.longest, heads, group, task_heads,
        float(params.scale), params.window, params.chunked, params.sinks,
    )  # fmt: skip
    task = _attend(*(HeadFormat(kv.values.shape[2], kv.values.dtype) for kv in (keys, values)))
    tasks = slices.table.shape[0] * slices.longest * heads // task_heads
    return [launcher.parallel(task, Arguments(work), tasks)]


def _descriptor(x: Tensor | None) -> Arguments | None:
    return None if x is None else Arguments((x, pitch(x), pitch(x, 1)))


def _head(tensor: Word, row: Word, head: Word) -> Word:
    return tensor[0] + row * tensor[1] + head * tensor[2]


@jit
def _store_kv(
    dtype: torch.dtype, lanes: int, code: Builder,
    x: Word, tokens: Word, heads: Word, size: Word, kv_indices: Word, out: Word,
) -> None:  # fmt: skip
    with code.loop(tokens) as token, code.when(kv_indices[token] > NO_INDEX), code.loop(heads) as head:
        source = Floats(_head(x, token, head), lanes, dtype)
        target = Floats(_head(out, kv_indices[token], head), lanes, torch.float16)
        with code.loop(size, lanes) as column:
            target[column] = source[column]


@jit
def _attend(keys: HeadFormat, values: HeadFormat, code: Builder, address: Word, task: Word) -> None:
    work = address.record(Attention[Word])
    query, first_head = task * work.task_heads // work.heads, task * work.task_heads % work.heads
    own = Ints(work.slices + query // work.longest * 4 * len(SequenceSlice._fields))
    token = query % work.longest
    row, tokens, kv_start, past = (own[index] for index in range(4))
    with code.when(token < tokens):
        first = _first_seen(work, past + token)
        _attend_heads(keys, values, work, row + token, first_head, kv_start + first, past + token + 1 - first)


def _first_seen(work: Attention[Word], position: Word) -> Word:
    start = position - position % work.window.at_least(1)
    sliding = (position + 1 - work.window).at_least(0)
    return (work.window > 0).select((work.chunked > 0).select(start, sliding), 0)


def _attend_heads(
    keys: HeadFormat,
    values: HeadFormat,
    work: Attention[Word],
    row: Word,
    first_head: Word,
    first_key: Word,
    length: Word,
) -> None:
    """Online softmax: each head's output and total weight are relative to its highest logit so far."""
    code, kv_head = row.code, first_head // work.group
    maxima, totals = Floats(code.stack_words(MAX_TASK_HEADS)), Floats(code.stack_words(MAX_TASK_HEADS))

    def sums_of(head: Word) -> Floats:
        return Floats(_head(work.out, row, first_head + head), values.lanes)

    with code.loop(work.task_heads) as head:
        maxima[head], totals[head], sums = -math.inf, 1.0, sums_of(head)  # as a sink of no weight
        with code.when(work.sinks > 0):
            maxima[head] = Floats(work.sinks)[first_head + head]
        for column in values.columns:
            sums[column] = 0.0
    with code.loop(length) as seen, code.loop(work.task_heads) as head:
        q, sums = Floats(_head(work.q, row, first_head + head), keys.lanes), sums_of(head)
        key = keys.read(work.keys, work.key_scales, first_key + seen, kv_head)
        terms = [q[column] * part for column, part in zip(keys.columns, key, strict=True)]
        logit = reduce_add(reduce(add, terms)) * float_argument(work.scale)
        with code.when(exceeds(logit, maxima[head])):
            rescale = call_f32("llvm.exp.f32", maxima[head] - logit)
            maxima[head], totals[head] = logit, totals[head] * rescale
            for column in values.columns:
                sums[column] *= rescale
        weight = call_f32("llvm.exp.f32", logit - maxima[head])
        totals[head] += weight
        value = values.read(work.values, work.value_scales, first_key + seen, kv_head)
        for column, part in zip(values.columns, value, strict=True):
            sums[column] += part * weight
    with code.loop(work.task_heads) as head:
        sums = sums_of(head)
        for column in values.columns:
            sums[column] /= totals[head]
