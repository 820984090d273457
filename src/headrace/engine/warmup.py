"""Compiling every kernel at load, so that no request waits for one."""

import torch

from headrace.blocks.expansion import EXPAND_FROM
from headrace.engine.batching import Entry
from headrace.engine.carries import Carry
from headrace.engine.walk import Walker
from headrace.kernels.gpu.prefix import KEY_BLOCKS, QUERIES
from headrace.plan.passes import HEAD_ROWS, expands, tile_rows
from headrace.progress import Progress


def warm_up(walker: Walker, progress: Progress) -> None:
    """Take a prompt of each length that has kernels of its own through one layer of each kind."""
    pool, plan = walker.pool, walker.store.plan
    layers = plan.footprint.distinct_layers
    shapes = [(0, length) for length in _distinct_lengths(walker)]
    if plan.longest_pass >= QUERIES:
        shapes += [(past, QUERIES) for past in KEY_BLOCKS if past + QUERIES <= plan.context]
    for number, (past, length) in enumerate(shapes):
        entry = Entry(pool.open(), [0] * length, outputs=min(length, HEAD_ROWS))
        pool.reserve({entry.sequence: past})
        pool.commit(entry.sequence, [0] * past, {past: Carry()}, set())  # with whatever the cells hold
        with walker.begin([entry]) as current:
            for done in current.layers(layers):
                progress("Compiling kernels", number * len(layers) + done, len(shapes) * len(layers))
            current.write_logits(torch.empty(entry.outputs, walker.model.vocabulary_size))
        pool.rewind(entry.sequence, 0)


def _distinct_lengths(walker: Walker) -> list[int]:
    plan = walker.store.plan
    banks, longest = set(plan.footprint.banks), min(plan.longest_pass, plan.context)
    first_of_kind: dict[object, int] = {}
    for tokens in range(1, min(longest, 1 << 14) + 1):
        kind = tuple((tile_rows(bank, tokens), expands(bank, tokens)) for bank in banks)
        first_of_kind.setdefault(kind, tokens)
    # Dense products and attention switch by the tokens alone, the last time at EXPAND_FROM.
    return sorted({*first_of_kind.values(), *(min(n, longest) for n in (EXPAND_FROM - 1, EXPAND_FROM))})
