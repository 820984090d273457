"""Multithreaded copies of experts into pinned staging buffers."""

import platform
from typing import Generic, NamedTuple

from llvmlite import ir

from headrace.kernels.cpu.jit.builder import I8, I32, Builder, T, Word, jit
from headrace.kernels.cpu.thread_pool import parallel_for
from headrace.kernels.staging import EXPERTS, LAYER, SLICES, TASKS_LEFT

CACHE_LINE, TASK_BYTES = 64, 1 << 16
LINE = ir.VectorType(I32, CACHE_LINE // 4)


class Queue(NamedTuple, Generic[T]):
    """The host addresses of a `StagingQueue` and of what serves it."""

    header: T
    experts: T
    ready: T
    done: T  # [experts]: tasks finished for each entry of the request, until it is ready
    buffer: T
    layers: T  # the address of each `Layer`


class Layer(NamedTuple, Generic[T]):
    expert_bytes: T
    tensors: T
    parts: T  # the address of each tensor's `Part`


class Part(NamedTuple, Generic[T]):
    """One expert's share of a tensor."""

    sources: T  # [experts]: their addresses
    nbytes: T
    offset: T  # within the staged expert


@jit
def stage_experts(code: Builder, address: Word) -> Word:
    """Serve the device's staging request: claim tasks until none is left, and return how many were run.

    Any thread may call it. The request cannot change while one of its tasks is claimed.
    """
    queue, done = address.record(Queue[Word]), code.stack_words(1)
    with code.while_(lambda: queue.header.acquire(TASKS_LEFT) > 0):
        left = queue.header.fetch_add(TASKS_LEFT, -1)
        with code.when(left > 0):
            layer = queue.layers[queue.header[LAYER]].record(Layer[Word])
            each = layer.tensors * SLICES
            task = queue.header[EXPERTS] * each - left
            entry, part = task // each, layer.parts[task % each // SLICES].record(Part[Word])
            size = (part.nbytes // (SLICES * CACHE_LINE) + 1) * CACHE_LINE
            start = (task % SLICES * size).at_most(part.nbytes)
            source = part.sources[queue.experts[entry]] + start
            target = queue.buffer + entry * layer.expert_bytes + part.offset + start
            _copy_bytes(code, target, source, size.at_most(part.nbytes - start))
            with code.when(queue.done.fetch_add(entry, 1) + 2 > each):  # it was the expert's last
                queue.done[entry] = 0
                queue.ready.release(entry, 1)
            done[0] += 1
    return done[0]


@jit
def copy_all(code: Builder, pool: Word, copies: Word, count: Word) -> None:
    """Run `count` copies on the pool. Each is three words: source, bytes and target."""
    with code.loop(count) as index:
        copy = copies + index * 24
        parallel_for(code, pool, _copy_task().address, copy, (copy[1] + TASK_BYTES - 1) // TASK_BYTES)


@jit
def _copy_task(code: Builder, copy: Word, index: Word) -> None:
    """Copy with non-temporal stores, since so many bytes would only flush the caches."""
    start = index * TASK_BYTES
    source, nbytes, target = copy[0] + start, (copy[1] - start).at_most(TASK_BYTES), copy[2] + start
    lines = (target % CACHE_LINE < 1).select(nbytes // CACHE_LINE * CACHE_LINE, 0)
    with code.loop(lines, CACHE_LINE) as at:
        store = code.store((source + at).load(LINE), (target + at).to(LINE), align=CACHE_LINE)
        store.set_metadata("nontemporal", code.module.add_metadata([I32(1)]))
    if platform.machine() == "x86_64":
        code.extern("llvm.x86.sse.sfence", ir.VoidType())
    _copy_bytes(code, target + lines, source + lines, nbytes - lines)


def _copy_bytes(code: Builder, target: Word, source: Word, nbytes: Word) -> None:
    code.extern("memcpy", ir.PointerType(I8), target.to(I8), source.to(I8), nbytes.value)
