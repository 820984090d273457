"""Choosing the few blocks of earlier tokens that each query attends to."""

import torch
from torch import Tensor

from headrace.kernels.operands import MAX_GEMV_TOKENS, SCORE_ALIGNMENT, CompressedKV, Shortlist
from headrace.layers.basic import Linear
from headrace.layers.blueprint import Blueprint
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope

MOST_HEADS, LARGEST_HEAD, LARGEST_BLOCK, MOST_CHOSEN = 64, 128, 16, 8192
SCORES_EACH = 8192  # room for each token. In a longer context, tokens take turns
PARTS = 32  # of its cells, for a query that would otherwise leave the card idle


def list_length(source: Blueprint, whole_block: int = 1) -> int:
    """The most cells that a query sees. Whole blocks are followed by the unfinished one."""
    budget = source.count("attention.indexer.top_k")
    if whole_block > LARGEST_BLOCK or budget > MOST_CHOSEN or budget % whole_block:
        source.refuse(f"choosing {budget} tokens in blocks of {whole_block} is not implemented")
    return budget + whole_block - 1


def room_for_parts(ops: Ops, out: Tensor) -> tuple[Tensor, Tensor] | None:
    """For attention over a list, whose answer is to go to `out`."""
    if len(out) > MAX_GEMV_TOKENS:
        return None
    shape = MAX_GEMV_TOKENS, out.shape[1], PARTS
    return ops.scratch.take(out.dtype, *shape, out.shape[2]), ops.scratch.take(torch.float32, *shape)


class Chooser:
    """Lists a block's entry or, if `whole`, its tokens."""

    def __init__(self, source: Blueprint, rope: Rope | None, *, whole: bool) -> None:
        heads, size = (
            source.count("attention.indexer.head_count"),
            source.count("attention.indexer.key_length"),
        )
        rotated = rope.size if rope else 0
        if heads > MOST_HEADS or not rotated <= size <= LARGEST_HEAD or size % 2:
            source.refuse(f"an indexer with {heads} heads of {size}, {rotated} rotated, is not implemented")
        self.heads, self.size, self.whole = heads, size, whole
        self.context = source.options.context or source.count("context_length")

    def __call__(
        self, ops: Ops, q: Tensor, weights: Tensor | None, keys: CompressedKV, batch: Batch, out: Tensor,
        shortlist: Shortlist | None = None,
    ) -> None:  # fmt: skip
        scores = MAX_GEMV_TOKENS * (self.context // keys.block + SCORE_ALIGNMENT) + len(q) * SCORES_EACH
        room = ops.scratch.take(torch.int32, scores)
        ops.kernels.select_blocks(q, weights, keys, self.whole, shortlist, batch.spans, room, out)


class Indexer:
    """DeepSeek's: its queries come from attention's `narrowed` input, and each token weighs their heads."""

    def __init__(self, source: Blueprint, rope: Rope | None, *, whole: bool) -> None:
        self.rope, self.choose = rope, Chooser(source, rope, whole=whole)
        self.size, heads = self.choose.size, self.choose.heads
        self.query = Linear.load(
            source, "indexer.attn_q_b", heads * self.size, source.count("attention.q_lora_rank")
        )
        self.weights = Linear.load(source, "indexer.proj", heads, source.count("embedding_length"))

    def __call__(
        self, ops: Ops, x: Tensor, narrowed: Tensor, keys: CompressedKV, batch: Batch, out: Tensor,
        shortlist: Shortlist | None = None,
    ) -> None:  # fmt: skip
        with ops.scratch.scope():
            q = self.query(ops, narrowed, ops.dtype).view(len(x), -1, self.size)
            if self.rope:
                self.rope(ops, q, batch)
            self.choose(ops, q, self.weights(ops, x), keys, batch, out, shortlist)
