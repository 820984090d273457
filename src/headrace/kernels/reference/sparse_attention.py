"""Sparse attention: an indexer lists a few cells for each query, and the query sees only those.

A sequence is cut into blocks of tokens, which are chosen whole.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.kernels.operands import NO_INDEX, CompressedKV, KVTensor, Shortlist, SliceTable
from headrace.kernels.reference.attention import read_cells, spans_of
from headrace.kernels.reference.elementwise import precise


class SparseKernels:
    def pool_keys(
        self, keys: Tensor, biases: Tensor | None, block: int, spans: SliceTable, out: Tensor, starts: Tensor
    ) -> None:
        """For a token that ends a block, the mean of that block's `keys` [context, size]; for others, zeros.

        With `biases` [block, size], each key is followed by its logits, and the mean is under a softmax of
        their sums. `starts` gets the position at which each token's block starts.
        """
        for row, cell, position in tokens_of(spans):
            starts[row] = start = position - position % block
            own = precise(keys[cell + start :][:block], out)
            if position != start + block - 1:
                out[row] = 0
            elif biases is None:
                out[row] = own.mean(0)
            else:
                values, logits = own.chunk(2, 1)
                out[row] = (values * (logits + biases).softmax(0)).sum(0)

    def select_blocks(
        self,
        q: Tensor,
        weights: Tensor | None,
        keys: CompressedKV,
        whole: bool,
        shortlist: Shortlist | None,
        spans: SliceTable,
        room: Tensor,
        out: Tensor,
    ) -> None:
        """List the first cell of each query's best finished blocks in ascending order, and then NOWHERE.

        A block scores the sum over q's heads of weight * max(q . key, 0), and ties go to the earlier. `whole`
        lists all its cells, and at the end those of the unfinished block. `out` is int32 with evenly spaced
        rows, and its width says how many to choose. A new shortlist gets the latest group and those with the
        best blocks. `room` is int32, for a kernel's own use, with an element for each block of the context.
        """
        block, members = keys.block, keys.block if whole else 1
        for row, cell, position in tokens_of(spans):
            blocks = torch.arange((position + 1) // block)
            if shortlist and not shortlist.new:
                blocks = blocks[torch.isin(blocks // shortlist.size, shortlist.groups[row])]
            by_head = (precise(keys.values[cell + blocks * block], q) @ precise(q[row], q).T).relu()
            scores = (by_head if weights is None else by_head * weights[row]).sum(1)
            if shortlist and shortlist.new:
                padded = F.pad(scores, (0, -len(scores) % shortlist.size), value=torch.inf)
                peaks = padded.view(-1, shortlist.size).amax(1)
                peaks[-1:] = torch.inf
                _list(_best(peaks, shortlist.groups.shape[1]), shortlist.groups[row])
            firsts = blocks[_best(scores, out.shape[1] // members)] * block
            unfinished = torch.arange(position + 1 - (position + 1) % members, position + 1)
            _list(
                cell + torch.cat([(firsts[:, None] + torch.arange(members)).flatten(), unfinished]), out[row]
            )

    def attend_sparse(
        self,
        q: Tensor,
        keys: KVTensor,
        values: KVTensor | None,
        chosen: Tensor,
        spans: SliceTable,
        scale: float,
        parts: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        """q [tokens, heads, size] over the cells that `choose` listed.

        Without `values`, a key begins with its own. `parts` is room to share a query's cells out between
        processors: [tokens, heads, parts, size] like `out`, and float32 [tokens, heads, parts].
        """
        for row, _, _ in tokens_of(spans):
            own = chosen[row][chosen[row] != NO_INDEX]
            k = read_cells(keys, own, out).transpose(0, 1)
            v = read_cells(values, own, out).transpose(0, 1) if values else k[..., : out.shape[2]]
            scores = precise(q[row], out).unflatten(0, (len(k), -1)) @ k.mT
            out[row] = ((scores * scale).softmax(-1) @ v).flatten(0, 1)


def tokens_of(spans: SliceTable) -> Iterator[tuple[int, int, int]]:
    """Each one's row, the first cell of its sequence, and its position."""
    for span in spans_of(spans):
        yield from ((span.row + index, span.kv_start, span.past + index) for index in range(span.tokens))


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:count].sort().values


def _list(values: Tensor, out: Tensor) -> None:
    out.fill_(NO_INDEX)[: len(values)] = values
