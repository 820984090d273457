"""Compressed history: each block of tokens leaves one entry, and only the latest tokens are kept whole.

A span's own tokens are in `x` [tokens, width], and those before it in a `ring` [slots, length, width].
"""

import torch
from torch import Tensor

from headrace.kernels.operands import (
    NO_INDEX,
    AttentionParams,
    CompressedKV,
    NormRope,
    SequenceSlice,
    SliceTable,
)
from headrace.kernels.reference.attention import spans_of
from headrace.kernels.reference.elementwise import RowKernels, precise


class CompressionKernels:
    def compress(
        self,
        x: Tensor,
        pooling: tuple[Tensor, Tensor] | None,
        finish: NormRope,
        spans: SliceTable,
        out: CompressedKV,
        unrotated: Tensor | None,
    ) -> None:
        """Write the entry of each block that a span finishes. Without `pooling`, it is the last token's row.

        That is a ring, and biases [block, width]. A token then has values and their logits, each of that
        width, and an entry is the values' mean under a softmax over the tokens of logit + bias. If the width
        is two entries', the block's tokens give their second halves, and the block before its first.
        `unrotated` [tokens, size] gets each entry too, in the row of its last token.
        """
        block, size, rows = out.block, out.values.shape[1], RowKernels()
        for span in spans_of(spans):
            for start in range(span.past - span.past % block, span.past + span.tokens - block + 1, block):
                row = span.row + start + block - 1 - span.past
                entry = precise(x[row], finish.weight).clone()
                if pooling:
                    ring, biases = pooling
                    first = max(0, start - block) if biases.shape[1] > size else start
                    tokens = precise(_recall(x, ring, span, range(first, start + block)), biases)
                    values, logits = tokens.view(-1, block, 2, biases.shape[1]).unbind(2)
                    values, logits = (
                        torch.cat([*y[:-1, :, :size], y[-1, :, -size:]]) for y in (values, logits + biases)
                    )
                    entry = (values * logits.softmax(0)).sum(0)
                rows.rms_norm(entry, finish.weight, finish.epsilon, entry)
                if unrotated is not None:
                    unrotated[row] = entry
                end = entry[None, None, -2 * len(finish.frequencies) :]
                rows.rope(end, torch.tensor([start]), finish.frequencies, 1.0, adjacent=True)
                out.values[span.kv_start + start] = entry

    def attend_compressed(
        self,
        q: Tensor,
        x: Tensor,
        ring: Tensor,
        entries: CompressedKV | None,
        chosen: Tensor | None,
        spans: SliceTable,
        sight: AttentionParams,
        parts: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        """q over a window of tokens, and the `chosen` entries or else all finished ones. Keys are values too.

        `parts` is as for `attend_chosen`. `out` may be q.
        """
        assert sight.sinks is not None
        for span in spans_of(spans):
            for row, position in enumerate(range(span.past, span.past + span.tokens), span.row):
                seen = _recall(x, ring, span, range(max(0, position + 1 - sight.window), position + 1))
                if entries:
                    every = span.kv_start + entries.block * torch.arange((position + 1) // entries.block)
                    own = every if chosen is None else chosen[row][chosen[row] != NO_INDEX]
                    seen = torch.cat([seen, entries.values[own]])
                seen = precise(seen, out)
                scores = torch.cat([precise(q[row], out) @ seen.T * sight.scale, sight.sinks[:, None]], 1)
                out[row] = scores.softmax(1)[:, :-1] @ seen


def _recall(x: Tensor, ring: Tensor, span: SequenceSlice, positions: range) -> Tensor:
    earlier = torch.arange(min(positions.start, span.past), span.past) % ring.shape[1]
    own = x[span.row :][max(0, positions.start - span.past) : positions.stop - span.past]
    return torch.cat([ring[span.source, earlier], own.to(ring.dtype)])
