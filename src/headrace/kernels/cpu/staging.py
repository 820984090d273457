"""The CPU's side of the staging queue. No thread leads: any that is free takes the next task."""

from typing import Generic, NamedTuple

from llvmlite import ir

from headrace.kernels.cpu.assembly import BYTE, Code, Size, native
from headrace.kernels.cpu.records import Word
from headrace.kernels.staging import EXPERTS, LAYER, SLICES, TASKS_LEFT

CACHE_LINE = 64


class Queue(NamedTuple, Generic[Word]):
    """Addresses on the host."""

    header: Word
    experts: Word
    ready: Word
    done: Word  # [experts]: tasks finished for each entry of the request, until it is ready
    buffer: Word
    layers: Word  # of each one's `Layer`


class Layer(NamedTuple, Generic[Word]):
    expert_bytes: Word
    tensors: Word
    parts: Word  # the address of each tensor's `Part`


class Part(NamedTuple, Generic[Word]):
    """One expert's share of a tensor."""

    sources: Word  # [experts]: their addresses
    nbytes: Word
    offset: Word  # within the staged expert


@native
def stage_experts(code: Code, address: Size) -> Size:
    """Takes tasks until none is left, and returns how many. The request cannot change while one is held."""
    queue, done = address.record(Queue[Size]), code.words(1)
    with code.as_long_as(lambda: queue.header.acquire(TASKS_LEFT) > 0):
        left = queue.header.increase(TASKS_LEFT, -1)
        with code.when(left > 0):
            layer = queue.layers[queue.header[LAYER]].record(Layer[Size])
            each = layer.tensors * SLICES
            task = queue.header[EXPERTS] * each - left
            entry, part = task // each, layer.parts[task % each // SLICES].record(Part[Size])
            size = (part.nbytes // (SLICES * CACHE_LINE) + 1) * CACHE_LINE
            start = (task % SLICES * size).at_most(part.nbytes)
            source = part.sources[queue.experts[entry]] + start
            target = queue.buffer + entry * layer.expert_bytes + part.offset + start
            nbytes = size.at_most(part.nbytes - start)
            code.borrow("memcpy", ir.PointerType(BYTE), target.to(BYTE), source.to(BYTE), nbytes.value)
            with code.when(queue.done.increase(entry, 1) + 2 > each):  # it was the expert's last
                queue.done[entry] = 0
                queue.ready.release(entry, 1)
            done[0] += 1
    return done[0]
