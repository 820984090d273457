"""Reading the table of a ragged batch.

A span may read the slot that its sequence's span before it wrote, or write the one it reads. So in kernels
that carry state, each part of it belongs to one program, which takes those spans in order, barriers between.
"""

import triton
import triton.language as tl
from triton.language import tensor

from headrace.kernels.operands import MAX_GEMV_TOKENS, SequenceSlice, SliceTable

FIELDS, CELL = tl.constexpr(len(SequenceSlice._fields)), tl.constexpr(SequenceSlice._fields.index("kv_start"))


def crews(spans: SliceTable) -> int:
    """The grid's third size. In a step, one sequence is too little work to fill a card."""
    return spans.table.shape[0] if spans.longest <= MAX_GEMV_TOKENS else 1


@triton.jit
def own_spans(spans: tensor, count: tensor) -> tuple[tensor, tensor]:
    """A lone crew takes them all. Of many, that of a sequence's first span takes all of the sequence's."""
    first, stop = tl.program_id(2), count
    if tl.num_programs(2) > 1:
        cell, stop = tl.load(spans + first * FIELDS + CELL), first
        if tl.load(spans + (first - 1) * FIELDS + CELL, first > 0, -1) != cell:
            while tl.load(spans + stop * FIELDS + CELL, stop < count, -1) == cell:
                stop += 1
    return first, stop


@triton.jit
def read_span(spans: tensor, index: tensor) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor]:
    """The fields of a `SequenceSlice`. Those that lead to addresses have 64 bits."""
    span = spans + index * FIELDS
    row, cell = tl.load(span).to(tl.int64), tl.load(span + CELL).to(tl.int64)
    source, target = tl.load(span + 4).to(tl.int64), tl.load(span + 5).to(tl.int64)
    return row, tl.load(span + 1), cell, tl.load(span + 3), source, target
