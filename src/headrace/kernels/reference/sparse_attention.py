"""Sparse and compressed attention.

A sequence is divided into blocks of tokens. An indexer selects a few blocks for each query, which attends
only to those. With compression, each block leaves one KV entry, and only the latest tokens are kept whole: a
slice's own are in `x` [tokens, width], and earlier ones in a sliding-window `cache` [states, length, width].
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.kernels.operands import (
    NO_INDEX,
    AttentionParams,
    CompressedKV,
    KVTensor,
    NormRope,
    SequenceSlice,
    Shortlist,
    SliceTable,
)
from headrace.kernels.reference.attention import read_kv, slices_of
from headrace.kernels.reference.elementwise import ElementwiseKernels, precise


class SparseAttentionKernels:
    def pool_keys(
        self,
        keys: KVTensor,
        biases: Tensor | None,
        block: int,
        slices: SliceTable,
        positions: Tensor,
        out: Tensor,
        starts: Tensor,
    ) -> None:
        """Writes the mean of a block's `keys`, of one head, for its last token, and zeros for the others.

        With `biases` [block, size], each key is followed by its logits, and the mean is weighted by
        softmax(logits + biases). `starts` receives the position of each block's first token, counting
        back from the RoPE `positions`.
        """
        for row, kv_start, position in _tokens_of(slices):
            start, starts[row] = position - position % block, positions[row] - position % block
            block_keys = precise(keys.values[kv_start + start :][:block, 0], out)
            if position != start + block - 1:
                out[row] = 0
            elif biases is None:
                out[row] = block_keys.mean(0)
            else:
                values, logits = block_keys.chunk(2, 1)
                out[row] = (values * (logits + biases).softmax(0)).sum(0)

    def select_blocks(
        self,
        q: Tensor,
        weights: Tensor | None,
        keys: CompressedKV,
        whole: bool,
        shortlist: Shortlist | None,
        slices: SliceTable,
        workspace: Tensor,
        out: Tensor,
    ) -> None:
        """Lists the KV indices of each query's best complete blocks, ascending and padded with NO_INDEX.

        A block's score is the sum over q's heads of weight * max(q . key, 0); ties go to the earlier block. A
        block is listed by its first index or, with `whole`, by all of them, and then the partial block's
        follow. `out` is int32, may have strided rows, and its width sets how many are selected. A new
        shortlist receives the latest group and the groups with the best blocks. `workspace` is int32, with an
        element for each block of the context.
        """
        block, members = keys.block, keys.block if whole else 1
        for row, kv_start, position in _tokens_of(slices):
            blocks = torch.arange((position + 1) // block)
            if shortlist and not shortlist.new:
                blocks = blocks[torch.isin(blocks // shortlist.size, shortlist.groups[row])]
            by_head = (precise(keys.values[kv_start + blocks * block], q) @ precise(q[row], q).T).relu()
            scores = (by_head if weights is None else by_head * weights[row]).sum(1)
            if shortlist and shortlist.new:
                padded = F.pad(scores, (0, -len(scores) % shortlist.size), value=torch.inf)
                group_scores = padded.view(-1, shortlist.size).amax(1)
                group_scores[-1:] = torch.inf
                _write_padded(_top_indices(group_scores, shortlist.groups.shape[1]), shortlist.groups[row])
            firsts = blocks[_top_indices(scores, out.shape[1] // members)] * block
            partial_block = torch.arange(position + 1 - (position + 1) % members, position + 1)
            positions = torch.cat([(firsts[:, None] + torch.arange(members)).flatten(), partial_block])
            _write_padded(kv_start + positions, out[row])

    def select_by_head(
        self, q: Tensor, keys: KVTensor, local: int, slices: SliceTable, workspace: Tensor, out: Tensor
    ) -> None:
        """Lists the KV indices of each query head's best blocks, ascending and padded with NO_INDEX.

        A block's score is its largest q . key; ties go to the earlier block. The last `local` blocks, up to
        the query, always win. `out` is int32 [tokens, heads, top k, block], and `workspace` int32 [any number
        of tokens, heads, blocks of the context].
        """
        top_k, block = out.shape[2:]
        for row, kv_start, position in _tokens_of(slices):
            scored = max(0, position // block + 1 - local) * block
            scores = precise(q[row], q) @ precise(keys.values[kv_start : kv_start + scored, 0], q).T
            for head, maxima in enumerate(scores.unflatten(1, (scored // block, block)).amax(2)):
                best = _top_indices(maxima, top_k - local)[:, None] * block + torch.arange(block)
                positions = torch.cat([best.flatten(), torch.arange(scored, position + 1)])
                _write_padded(kv_start + positions, out[row, head].flatten())

    def attend_sparse(
        self,
        q: Tensor,
        keys: KVTensor,
        values: KVTensor | None,
        selected: Tensor,
        slices: SliceTable,
        params: AttentionParams,
        splits: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        """Attention of q [tokens, heads, size] to the KV entries that an indexer listed.

        `selected` is [tokens, length], or [tokens, KV heads, length]. Without `values`, a value is the start
        of its key. `splits` is workspace for split-KV: [tokens, heads, splits, size] in the dtype of `out`,
        and float32 [tokens, heads, splits].
        """
        heads = torch.arange(keys.values.shape[1])

        def gather(kv: KVTensor, indices: Tensor) -> Tensor:
            rows: Tensor = read_kv(kv, indices.flatten(), out).unflatten(0, indices.shape)
            return rows[heads % len(indices), :, heads]

        for row, _, _ in _tokens_of(slices):
            lists = torch.atleast_2d(selected[row])
            indices = lists[:, lists[0] != NO_INDEX]
            k = gather(keys, indices)
            v = gather(values, indices) if values else k[..., : out.shape[2]]
            scores = precise(q[row], out).unflatten(0, (len(k), -1)) @ k.mT * params.scale
            if params.sinks is not None:
                scores = torch.cat([scores, params.sinks.view(len(k), -1, 1)], 2)
            out[row] = (scores.softmax(-1)[..., : k.shape[1]] @ v).flatten(0, 1)

    def compress(
        self,
        x: Tensor,
        pooling: tuple[Tensor, Tensor] | None,
        norm_rope: NormRope,
        slices: SliceTable,
        out: CompressedKV,
        unrotated: Tensor | None,
    ) -> None:
        """Writes an entry for each block that a slice completes: without `pooling`, its last token's row.

        `pooling` is a cache and biases [block, width]. Each token then has `width` values followed by as many
        logits, and an entry is the mean of the values, weighted by a softmax over the tokens of logit + bias.
        If `width` is twice an entry's size, the block's tokens contribute their second halves, and the
        previous block's their first. `unrotated` [tokens, size] receives the entry before RoPE, in the row of
        its last token.
        """
        block, size, elementwise = out.block, out.values.shape[1], ElementwiseKernels()
        for seq in slices_of(slices):
            for start in range(seq.past - seq.past % block, seq.past + seq.tokens - block + 1, block):
                row = seq.row + start + block - 1 - seq.past
                entry = precise(x[row], norm_rope.weight).clone()
                if pooling:
                    cache, biases = pooling
                    first = max(0, start - block) if biases.shape[1] > size else start
                    tokens = precise(_recent_rows(x, cache, seq, range(first, start + block)), biases)
                    values, logits = tokens.view(-1, block, 2, biases.shape[1]).unbind(2)
                    values, logits = (
                        torch.cat([*y[:-1, :, :size], y[-1, :, -size:]]) for y in (values, logits + biases)
                    )
                    entry = (values * logits.softmax(0)).sum(0)
                elementwise.rms_norm(entry, norm_rope.weight, norm_rope.epsilon, entry)
                if unrotated is not None:
                    unrotated[row] = entry
                end = entry[None, None, -2 * len(norm_rope.frequencies) :]
                elementwise.rope(end, torch.tensor([start]), norm_rope.frequencies, 1.0, adjacent=True)
                out.values[seq.kv_start + start] = entry

    def attend_compressed(
        self,
        q: Tensor,
        x: Tensor,
        cache: Tensor,
        entries: CompressedKV | None,
        selected: Tensor | None,
        slices: SliceTable,
        params: AttentionParams,
        splits: tuple[Tensor, Tensor] | None,
        out: Tensor,
    ) -> None:
        """Attention to a sliding window and to the `selected` entries, or else to all complete ones.

        Keys also serve as values. `splits` is as in `attend_sparse`. `out` may be q.
        """
        assert params.sinks is not None
        for seq in slices_of(slices):
            for row, position in enumerate(range(seq.past, seq.past + seq.tokens), seq.row):
                seen = _recent_rows(x, cache, seq, range(max(0, position + 1 - params.window), position + 1))
                if entries:
                    complete = seq.kv_start + entries.block * torch.arange((position + 1) // entries.block)
                    indices = complete if selected is None else selected[row][selected[row] != NO_INDEX]
                    seen = torch.cat([seen, entries.values[indices]])
                seen = precise(seen, out)
                scores = torch.cat([precise(q[row], out) @ seen.T * params.scale, params.sinks[:, None]], 1)
                out[row] = scores.softmax(1)[:, :-1] @ seen


def _tokens_of(slices: SliceTable) -> Iterator[tuple[int, int, int]]:
    """Yields each token's batch row, its sequence's first KV index, and its position."""
    for seq in slices_of(slices):
        yield from ((seq.row + index, seq.kv_start, seq.past + index) for index in range(seq.tokens))


def _top_indices(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(descending=True, stable=True)[:count].sort().values


def _write_padded(values: Tensor, out: Tensor) -> None:
    out.fill_(NO_INDEX)[: len(values)] = values


def _recent_rows(x: Tensor, cache: Tensor, seq: SequenceSlice, positions: range) -> Tensor:
    """The tokens at `positions`, from the cache and then from the batch."""
    earlier = torch.arange(min(positions.start, seq.past), seq.past) % cache.shape[1]
    new = x[seq.row :][max(0, positions.start - seq.past) : positions.stop - seq.past]
    return torch.cat([cache[seq.source, earlier], new.to(cache.dtype)])
