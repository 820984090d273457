"""Reading the table of a ragged batch.

A span may read the slot that the span before it wrote, or write the one it reads. So in kernels that carry
state, each part of it belongs to one program, which takes the spans in order, with barriers between.
"""

import triton
import triton.language as tl
from triton.language import tensor

from headrace.kernels.operands import Span

FIELDS = tl.constexpr(len(Span._fields))


@triton.jit
def read_span(spans: tensor, index: tensor) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor]:
    """The fields of a `Span`. Those that lead to addresses have 64 bits."""
    span = spans + index * FIELDS
    row, cell = tl.load(span).to(tl.int64), tl.load(span + 2).to(tl.int64)
    source, target = tl.load(span + 4).to(tl.int64), tl.load(span + 5).to(tl.int64)
    return row, tl.load(span + 1), cell, tl.load(span + 3), source, target
