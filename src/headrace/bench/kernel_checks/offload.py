"""Cases for the device-driven expert cache, and for the device's side of CPU experts."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels import staging
from headrace.kernels import task_queue as words
from headrace.kernels.operands import NO_EXPERT, DeviceLayerCache
from headrace.kernels.staging import StagingQueue
from headrace.kernels.task_queue import TRANSFER_COST, TaskQueue


def fetch(rig: Rig, tokens: int, staged: bool) -> Result:
    """Three steps of two groups each, over cache entries that are full, empty and locked.

    If `staged`, experts are marked ready, except those of the last step, which time out.
    """
    count, sizes, expert_bytes = 12, (20000, 48), 20480
    sources = [rig.tensor(rig.random.integers(0, 256, count * size), torch.uint8) for size in sizes]
    pinned = [
        source.data_ptr() + size * np.arange(count)[::-1] for source, size in zip(sources, sizes, strict=True)
    ]
    row = [7, NO_EXPERT, 2, 9, 4], [0, 0, 0, 1, 0], 9000 * rig.random.integers(3, size=count), [0, 0, 0]
    owners, locked, uses, totals = (rig.tensor(values, torch.int32) for values in row)
    places = expert_bytes * np.arange(1, 6), [0, 10000, 20224], [(sizes[0], 0), (sizes[1], 20224)], pinned
    addresses, offsets, parts, origins = (rig.tensor(values, torch.int64) for values in places)
    cache = DeviceLayerCache(owners, locked, uses, totals, addresses, offsets, parts, origins, expert_bytes)
    buffer = rig.tensor(rig.random.integers(0, 256, count * expert_bytes), torch.uint8)
    header, requested, ready, progress = rig.zeros(torch.int64, staging.HEADER_WORDS, count, count, 2)
    queue = StagingQueue(header, requested, ready, progress, buffer.data_ptr(), 1e-3) if staged else None
    store = rig.tensor(np.zeros(14 * expert_bytes), torch.uint8)
    table, misses = rig.zeros(torch.int64, (count, 3), 1 + 2 * count)
    seen = []
    for step in range(3):
        tiling = rig.tiling(rig.routing(tokens, count, 3), count)
        for group in (range(8), range(8, count)):
            rig.kernels.update_cache(tiling, tiling.counts + 1, group, cache, 6 * expert_bytes, table, misses)
            if queue:
                rig.kernels.request_staging(step, misses, cache, queue)
                seen += [part.double() for part in (header, requested, ready)]
                ready.fill_(step < 2)
            rig.kernels.fetch(misses, cache, store, None, queue)
            results = owners, uses, totals[::2], table, store, progress[staging.GAVE_UP]
            seen += [part.flatten().double() for part in results]
    return torch.cat(seen), None


def cpu_experts(rig: Rig, tokens: int) -> Result:
    """Requests at several costs. Replies of small integers are written in advance; the last times out."""
    count, top_k, width = 20, 3, 96
    pairs = tokens * top_k

    def numbers(dtype: torch.dtype, *shape: int) -> Tensor:
        return rig.tensor(rig.random.integers(-8, 8, shape), dtype)

    header, counters = rig.zeros(torch.int64, words.HEADER_WORDS, words.COUNTER_WORDS)
    requested, calls = rig.zeros(torch.int64, pairs, 1)
    inputs, outputs = (numbers(torch.float32, rows * width) for rows in (tokens, pairs))
    expert_on_cpu, pair_on_cpu = rig.zeros(torch.int32, count, pairs)
    queue = TaskQueue(header, requested, inputs, outputs, counters, expert_on_cpu, pair_on_cpu)
    owners, seen = rig.tensor([7, NO_EXPERT, 2, 9, 4], torch.int32), []
    calls += words.REFRESH_PERIOD - 2
    counters[words.SAVED_NS], counters[words.CREDIT], counters[words.TRANSFER_NS] = 2**40, 1, 5000
    slowdown = rig.tensor([words.NO_SLOWDOWN + 100], torch.int64)
    costs = [(TRANSFER_COST // 2, 0), (0, 0), (99 * TRANSFER_COST, 0), (TRANSFER_COST // 8, 0)]
    costs += [(TRANSFER_COST // 2, TRANSFER_COST * twelfths // 12) for twelfths in (4, 9, 24)]
    for layer, (cost, staging_cost) in enumerate([*costs, (0, 0), (0, 0)]):
        counters[words.FIRST_TOKEN_COST], counters[words.EXTRA_TOKEN_COST] = cost, cost // 4
        counters[words.COMPUTE_COST] = layer % 2 * TRANSFER_COST // 4
        counters[words.STAGING_COST] = staging_cost or TRANSFER_COST
        experts, x = rig.routing(tokens, count, top_k), numbers(rig.dtype, tokens, width)
        experts[1:2] = NO_EXPERT
        weights, out = (numbers(torch.float32, tokens, size) for size in (top_k, width))
        counts = rig.tiling(experts, count).counts
        rig.kernels.assign_cpu_experts(counts, owners, 3, staging_cost > 0, calls, slowdown, queue)
        rig.kernels.submit_cpu_request(layer, x, experts, queue)
        if layer < len(costs):
            header[words.REPLY_ID] = header[words.REQUEST_ID]
        rig.kernels.wait_cpu_reply(queue, slowdown, 1e-3)
        rig.kernels.add_cpu_outputs(weights, queue, out)
        untimed = counters[: words.WAIT_NS], counters[words.CREDIT :], slowdown
        results = header, requested, inputs, *untimed, calls, experts, out
        seen += [part.flatten().double().clone() for part in results]
    return torch.cat(seen), None
