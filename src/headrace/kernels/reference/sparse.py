"""Sparse attention: an indexer lists a few cells for each query, and the query sees only those.

A sequence is cut into blocks of tokens, which are chosen whole.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from headrace.kernels.operands import NOWHERE, Cells, Spans
from headrace.kernels.reference.attention import read_cells, spans_of
from headrace.kernels.reference.rows import precise


class SparseKernels:
    def pool(self, keys: Tensor, block: int, spans: Spans, out: Tensor, starts: Tensor) -> None:
        """For a token that ends a block, the mean of that block's `keys` [context, size]; for others, zeros.

        `starts` gets the position at which each token's block starts.
        """
        for row, cell, position in tokens_of(spans):
            starts[row] = start = position - position % block
            whole = position == start + block - 1
            out[row] = precise(keys[cell + start :][:block], out).mean(0) if whole else 0

    def choose(self, q: Tensor, keys: Tensor, block: int, spans: Spans, room: Tensor, out: Tensor) -> None:
        """List the cells of each query's best whole blocks, then those of its unfinished one, then NOWHERE.

        A block's key is in its last cell, and it scores the sum over q's heads of max(q . key, 0). Ties go to
        the earlier. `out` is int32 [tokens, most blocks * block + block - 1], and each row ascends. `room` is
        int32, for a kernel's own use, and has at least an element for each block of the context.
        """
        for row, cell, position in tokens_of(spans):
            own = torch.arange(cell, cell + position + 1)
            blocks = own[: len(own) // block * block].view(-1, block)
            scores = (precise(keys[blocks[:, -1]], q) @ precise(q[row], q).T).relu().sum(1)
            best = scores.argsort(descending=True, stable=True)[: out.shape[1] // block].sort().values
            chosen = torch.cat([blocks[best].flatten(), own[blocks.numel() :]])
            out[row] = NOWHERE
            out[row, : len(chosen)] = chosen

    def attend_chosen(
        self,
        q: Tensor,
        keys: Cells,
        values: Cells,
        chosen: Tensor,
        spans: Spans,
        scale: float,
        parts: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        """q [tokens, heads, size] over the cells that `choose` listed.

        `parts` is room to share a query's cells out between processors: [tokens, heads, parts, size] like
        `out`, and float32 [tokens, heads, parts].
        """
        for row, _, _ in tokens_of(spans):
            own = chosen[row][chosen[row] != NOWHERE]
            k, v = (read_cells(cells, own, out).transpose(0, 1) for cells in (keys, values))
            scores = precise(q[row], out).unflatten(0, (len(k), -1)) @ k.mT
            out[row] = ((scores * scale).softmax(-1) @ v).flatten(0, 1)


def tokens_of(spans: Spans) -> Iterator[tuple[int, int, int]]:
    """Each one's row, the first cell of its sequence, and its position."""
    for span in spans_of(spans):
        yield from ((span.row + index, span.cell, span.past + index) for index in range(span.tokens))
