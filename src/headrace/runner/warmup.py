"""Compiling every kernel and recording every graph at load, so that no request waits for one."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.kernels.backend import card_of
from headrace.kernels.gpu.prefix import KEY_BLOCKS, QUERIES
from headrace.kernels.gpu.tiles import MANY_TOKENS, Card, of_linear
from headrace.kernels.operands import LEADERS, Layout
from headrace.kv_cache.recurrent_state import Carry
from headrace.layers.expansion import worth_expanding
from headrace.planner.footprint import GRAPH_BYTES, PROMPT_GRAPHS
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.planner.passes import HEAD_ROWS, PIECE_TOKENS, expands, padded, tile_rows
from headrace.progress import Progress
from headrace.runner.batch import Entry
from headrace.runner.forward import Pass
from headrace.runner.logits import Logits
from headrace.runner.model_runner import Walker


def compile_kernels(walker: Walker, progress: Progress) -> None:
    """Take a prompt of each length that has kernels of its own through one layer of each kind."""
    from headrace.kernels.gpu.kernel import only_compiling  # Triton is only there where a card may be

    plan, layouts = walker.store.plan, {weight.layout for weight in walker.model.source.matrices}
    lengths = _distinct_lengths(plan, layouts, card_of(walker.backend.device))
    layers, shapes = plan.footprint.distinct_layers, [(0, length) for length in lengths]
    if plan.longest_pass >= QUERIES:
        shapes += [(past, QUERIES) for past in KEY_BLOCKS if past + QUERIES <= plan.context]
    with only_compiling(walker.backend.activate, progress):
        for past, length in shapes:
            with _dummy_pass(walker, past, [length]) as current:
                list(current.run(walker.intake, layers))
                current.write_logits(Logits.empty(min(length, HEAD_ROWS), walker.model.vocabulary_size))
                if length == 1 and walker.model.vocabulary_size >= LEADERS:
                    current.write_logits(Logits.leading(1))


def record_graphs(walker: Walker, progress: Progress) -> None:
    """Decoding first, and then the shortest prompts, as far as the memory goes. The cache must be full."""
    plan, layers = walker.store.plan, range(len(walker.model.layers))
    lengths = {padded(length): length for length in range(min(PIECE_TOKENS, plan.context), 1, -1)}
    steps = [[1] * count for count in range(1, min(plan.footprint.step_graphs, plan.context) + 1)]
    batches = steps + [[length] for length in sorted(lengths.values())]
    batches = [batch for batch in batches if _recordable(walker, batch)]
    batches = batches[: len(steps) + PROMPT_GRAPHS + plan.spare_bytes // (GRAPH_BYTES * len(layers))]
    gc.collect()  # an old engine's finalisers call the driver, which would spoil a recording
    for done, batch in enumerate(batches, 1):
        if batch in ([1], [SHORT_PASS + 1]):  # the first to use each table of addresses fills it
            with _dummy_pass(walker, 0, batch, guest=True) as current:
                list(current.run(walker.intake, layers))
        with _dummy_pass(walker, 0, batch) as current:
            walker.graphs.record(current, layers, cut=walker.needs_host(current.plan))
        progress("Recording graphs", done, len(batches))


def _recordable(walker: Walker, batch: list[int]) -> bool:
    """If the host sends experts, only a step, whose launches do not depend on how many are absent."""
    plan = walker.store.plan.for_pass(sum(batch))
    whole = max(batch) == 1 and all(map(plan.takes_at_once, walker.store.plan.footprint.banks))
    return whole or not walker.needs_host(plan)


@contextmanager
def _dummy_pass(walker: Walker, past: int, lengths: list[int], *, guest: bool = False) -> Iterator[Pass]:
    pool = walker.pool
    entries = [Entry(pool.open(), [0] * length, outputs=min(length, HEAD_ROWS)) for length in lengths]
    if len(lengths) > walker.model.source.options.slots:  # only guesses make so many spans
        entries = [Entry(pool.open(), [0] * len(lengths), guesses=len(lengths) - 1)]
    for entry in entries:
        pool.reserve({entry.sequence: past})
        pool.commit(entry.sequence, [0] * past, {past: Carry()}, set())  # with whatever the cells hold
    with walker.begin(entries, guest=guest) as current:
        yield current
    for entry in entries:
        pool.rewind(entry.sequence, 0)


def _distinct_lengths(plan: MemoryPlan, layouts: set[Layout], card: Card) -> list[int]:
    """`layouts` are those of the matrices that stay on the card."""
    banks, longest = set(plan.footprint.banks), min(plan.longest_pass, plan.context)
    lengths = [*range(1, min(longest, PIECE_TOKENS)), *range(longest, 0, -1024)]
    first_of_kind = dict[object, int]()
    for tokens in sorted(set(map(padded, lengths))):
        piece = min(tokens, PIECE_TOKENS)
        experts = tuple((tile_rows(bank, tokens), expands(bank, tokens)) for bank in banks)
        dense = tuple(of_linear(card, layout, worth_expanding(layout, piece), piece) for layout in layouts)
        # The other kernels switch by the tokens alone, at these.
        switches = min(tokens, 48), tokens > 64, tokens > MANY_TOKENS
        first_of_kind.setdefault((experts, dense, switches), min(tokens, longest))
    return list(first_of_kind.values())
