"""Compiles every kernel at load, so that no request waits for one, and captures the CUDA graphs."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from headrace.kernels.backend import gpu_spec
from headrace.kernels.gpu.attention.prefix import KEY_BLOCKS, QUERY_BLOCK
from headrace.kernels.gpu.tiles import MANY_TOKENS, GpuSpec, linear_tile
from headrace.kernels.operands import TOP_LOGITS, Layout
from headrace.kv_cache.manager import KVCacheManager
from headrace.kv_cache.recurrent_state import RecurrentState
from headrace.layers.ops import should_dequantize
from headrace.planner.execution import GraphMode
from headrace.planner.footprint import GRAPH_BYTES, PREFILL_GRAPHS
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.planner.workspace import CHUNK_TOKENS, HEAD_ROWS, dequantizes, padded, tile_rows
from headrace.progress import Progress
from headrace.runner.allocation import Allocation
from headrace.runner.batch import BatchEntry, ForwardBatch
from headrace.runner.forward import Block, ForwardPass
from headrace.runner.graphs import CudaGraphs
from headrace.runner.model_runner import ModelRunner


def compile_kernels(runner: ModelRunner, kv_cache: KVCacheManager, progress: Progress) -> None:
    """Takes a prompt of each length that has kernels of its own through one layer of each kind."""
    from headrace.kernels.gpu.launcher import compile_only

    plan, layouts = runner.memory_plan, {weight.layout for weight in runner.model.loader.matrices}
    shapes = [(0, length) for length in _distinct_lengths(plan, layouts, gpu_spec(runner.backend.device))]
    if plan.longest_pass >= QUERY_BLOCK:
        shapes += [(past, QUERY_BLOCK) for past in KEY_BLOCKS if past + QUERY_BLOCK <= plan.context]
    with compile_only(progress):
        for past, length in shapes:
            with _dummy_pass(runner, kv_cache, _dummy_entries(runner, kv_cache, [length]), past) as forward:
                _launch(runner, forward, plan.footprint.distinct_layers)
                if not runner.model.embeddings:  # so it has no output head either
                    continue
                forward.logits()
                if length == 1 and runner.model.vocabulary_size >= TOP_LOGITS:
                    forward.logits(top_k_only=True)


def capture_graphs(
    runner: ModelRunner, graphs: CudaGraphs, kv_cache: KVCacheManager, progress: Progress
) -> None:
    """Decode steps first, then the shortest prompts, as far as memory goes. The cache must be full.

    A resident model has room for so many prompts' graphs that they would double the time to start, so those
    are deferred. With offloading, a capture depends on the state of the expert cache and the CPU's threads.
    """
    plan, layers = runner.memory_plan, runner.layers
    prompts = {padded(length): length for length in range(min(CHUNK_TOKENS, plan.context), 1, -1)}
    steps = [[1] * count for count in range(1, min(plan.footprint.decode_graphs, plan.context) + 1)]
    shapes = steps + [[length] for length in sorted(prompts.values())]
    batches = [_dummy_entries(runner, kv_cache, lengths) for lengths in shapes]
    batches = [entries for entries in batches if runner.plan(entries).graph is not GraphMode.EAGER]
    del batches[len(steps) + PREFILL_GRAPHS + plan.spare_bytes // (GRAPH_BYTES * len(layers)) :]
    if not plan.offloads:
        for entries in batches[len(steps) :]:
            _defer(graphs, runner, len(entries[0].tokens))
        del batches[len(steps) :]
    for done, entries in enumerate(batches, 1):
        # Some kernels compile at their first launch, which must not be inside a capture.
        if (lengths := [len(entry.tokens) for entry in entries]) in ([1], [SHORT_PASS + 1]):
            eager = _dummy_entries(runner, kv_cache, lengths)
            with _dummy_pass(runner, kv_cache, eager, read_only=True) as forward:
                _launch(runner, forward, layers)
        with _dummy_pass(runner, kv_cache, entries) as forward:
            if forward.plan.graph is not GraphMode.EAGER:  # as it is if KV entries are staged
                graphs.capture(forward)
        progress("Capturing graphs", done, len(batches))


def capture_deferred_graph(runner: ModelRunner) -> bool:
    """Captures one, between passes. Returns False if none is left."""
    graphs = runner.graphs
    if not (isinstance(graphs, CudaGraphs) and graphs.deferred):
        return False
    with runner.backend.current(), runner.open(next(iter(graphs.deferred.values()))) as forward:
        graphs.capture_deferred(forward)
    return True


def _launch(runner: ModelRunner, forward: ForwardPass, layers: Iterable[int]) -> None:
    for x in () if runner.model.embeddings else forward.residual(incoming=True):
        x.view(torch.int32).fill_(runner.model.blank_word)
    forward.weights.prefetch(layers := tuple(layers))
    deque(forward.start(Block(layers)), 0)


def _defer(graphs: CudaGraphs, runner: ModelRunner, tokens: int) -> None:
    """A capture writes nothing, so its sequence has no place in the KV cache, which may be full by then."""
    entries = [BatchEntry.stateless(tokens)]
    graphs.deferred[ForwardBatch(entries, runner.plan(entries).workspace.tokens, padded=True).shape] = entries


def _dummy_entries(runner: ModelRunner, kv_cache: KVCacheManager, lengths: list[int]) -> list[BatchEntry]:
    if len(lengths) > runner.model.loader.options.slots:  # only draft tokens make so many slices
        return [BatchEntry(kv_cache.open(), [0] * len(lengths), num_drafts=len(lengths) - 1)]
    return [BatchEntry(kv_cache.open(), [0] * length, outputs=min(length, HEAD_ROWS)) for length in lengths]


@contextmanager
def _dummy_pass(
    runner: ModelRunner,
    kv_cache: KVCacheManager,
    entries: list[BatchEntry],
    past: int = 0,
    *,
    read_only: bool = False,
) -> Iterator[ForwardPass]:
    """The `past` tokens are whatever the KV cache holds."""
    for entry in entries:
        kv_cache.reserve({entry.sequence: past})
        kv_cache.commit(entry.sequence, [0] * past, {past: RecurrentState()}, set())
    allocation = Allocation(kv_cache, entries)
    with runner.open(entries, read_only_cache=read_only) as forward:
        yield forward
    allocation.release()
    for entry in entries:
        kv_cache.rewind(entry.sequence, 0)
        entry.recurrent_states.clear()  # or the next passes would move them to the host, and keep them there
    kv_cache.reserve({})  # which gives their memory back


def _distinct_lengths(plan: MemoryPlan, layouts: set[Layout], gpu: GpuSpec) -> list[int]:
    """`layouts` are those of the resident matrices."""
    specs, longest = set(plan.footprint.moe_specs), min(plan.longest_pass, plan.context)
    lengths = [*range(1, min(longest, CHUNK_TOKENS)), *range(longest, 0, -1024)]
    first_of_kind = dict[object, int]()
    for tokens in sorted(set(map(padded, lengths))):
        chunk = min(tokens, CHUNK_TOKENS)
        experts = tuple((tile_rows(spec, tokens), dequantizes(spec, tokens)) for spec in specs)
        dense = tuple(linear_tile(gpu, layout, should_dequantize(layout, chunk), chunk) for layout in layouts)
        # The other kernels switch by the tokens alone, at these.
        switches = min(tokens, 48), tokens > 64, tokens > MANY_TOKENS
        first_of_kind.setdefault((experts, dense, switches), min(tokens, longest))
    return list(first_of_kind.values())
