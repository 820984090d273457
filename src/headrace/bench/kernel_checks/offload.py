"""Problems for the expert cache that the device keeps, and for its side of the CPU lane."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels import staging
from headrace.kernels import task_queue as words
from headrace.kernels.operands import LOCKED, NEVER_USED, NO_EXPERT, DeviceLayerCache
from headrace.kernels.staging import StagingQueue
from headrace.kernels.task_queue import TRANSFER_COST, TaskQueue


def fetch(rig: Rig, tokens: int, staged: bool) -> Result:
    """Three steps of two groups each, over slots that are full, empty and barred.

    `staged` ones are said to be ready, but for those of the last step, which time out.
    """
    count, sizes, expert_bytes = 12, (20000, 48), 20480
    sources = [rig.tensor(rig.random.integers(0, 256, count * size), torch.uint8) for size in sizes]
    pinned = [
        source.data_ptr() + size * np.arange(count)[::-1] for source, size in zip(sources, sizes, strict=True)
    ]
    books = [7, NO_EXPERT, 2, 9, 4], [5, NEVER_USED, 3, LOCKED, 3], [0, 0, 0]
    owners, used, totals = (rig.tensor(np.array(values), torch.int32) for values in books)
    places = expert_bytes * np.arange(1, 6), [0, 10000, 20224], [(sizes[0], 0), (sizes[1], 20224)], pinned
    addresses, offsets, parts, origins = (rig.tensor(np.array(values), torch.int64) for values in places)
    shelf = DeviceLayerCache(owners, used, totals, addresses, offsets, parts, origins, expert_bytes)
    buffer = rig.tensor(rig.random.integers(0, 256, count * expert_bytes), torch.uint8)
    header, asked, ready, progress = (
        rig.tensor(np.zeros(size), torch.int64) for size in (staging.HEADER_WORDS, count, count, 2)
    )
    queue = StagingQueue(header, asked, ready, progress, buffer.data_ptr(), 1e-3) if staged else None
    store = rig.tensor(np.zeros(14 * expert_bytes), torch.uint8)
    table, orders = (rig.tensor(np.zeros(shape), torch.int64) for shape in ((count, 3), 1 + 2 * count))
    seen = []
    for step in range(3):
        tiling = rig.tiling(rig.routing(tokens, count, 3), count)
        for group in (range(8), range(8, count)):
            rig.kernels.update_lru(tiling, group, shelf, 6 * expert_bytes, table, orders)
            if queue:
                rig.kernels.request_staging(step, orders, shelf, queue)
                seen += [part.double() for part in (header, asked, ready)]
                ready.fill_(step < 2)
            rig.kernels.fetch(orders, shelf, store, None, queue)
            seen += [
                part.flatten().double()
                for part in (owners, used, totals[::2], table, store, progress[staging.GAVE_UP])
            ]
    return torch.cat(seen), None


def delegate(rig: Rig, tokens: int) -> Result:
    """Letters at several prices, which are answered beforehand with small whole numbers, but for the last."""
    count, top_k, width = 20, 3, 96
    pairs = tokens * top_k

    def numbers(dtype: torch.dtype, *shape: int) -> Tensor:
        return rig.tensor(rig.random.integers(-8, 8, shape), dtype)

    header, asked, counters, turn = (
        rig.tensor(np.zeros(size), torch.int64)
        for size in (words.HEADER_WORDS, pairs, words.COUNTER_WORDS, 1)
    )
    inputs, outputs = (numbers(torch.float32, rows * width) for rows in (tokens, pairs))
    taken, pair_on_cpu = (rig.tensor(np.zeros(size), torch.int32) for size in (count, pairs))
    box = TaskQueue(header, asked, inputs, outputs, counters, taken, pair_on_cpu)
    owners, seen = rig.tensor(np.array([7, NO_EXPERT, 2, 9, 4]), torch.int32), []
    turn += words.REFRESH_PERIOD - 2
    counters[words.SAVED_NS], counters[words.CREDIT] = 2**40, 1
    prices = [(TRANSFER_COST // 2, 0), (0, 0), (99 * TRANSFER_COST, 0), (TRANSFER_COST // 8, 0)]
    prices += [
        (TRANSFER_COST // 2, other)
        for other in (TRANSFER_COST // 3, TRANSFER_COST * 3 // 4, 2 * TRANSFER_COST)
    ]
    for layer, (price, staging_price) in enumerate([*prices, (0, 0), (0, 0)]):
        counters[words.FIRST_TOKEN_COST], counters[words.EXTRA_TOKEN_COST] = price, price // 4
        counters[words.STAGING_COST] = staging_price or TRANSFER_COST
        experts, x = rig.routing(tokens, count, top_k), numbers(rig.dtype, tokens, width)
        experts[1:2] = NO_EXPERT
        weights, out = (numbers(torch.float32, tokens, size) for size in (top_k, width))
        rig.kernels.assign_cpu_experts(
            rig.tiling(experts, count).counts, owners, 3, staging_price > 0, turn, box
        )
        rig.kernels.submit_cpu_request(layer, x, experts, box)
        if layer < len(prices):
            header[words.REPLY_ID] = header[words.REQUEST_ID]
        rig.kernels.wait_cpu_reply(box, 1e-3)
        rig.kernels.add_cpu_outputs(weights, box, out)
        parts = header, asked, inputs, counters[: words.WAIT_NS], counters[words.CREDIT], turn, experts, out
        seen += [part.flatten().double().clone() for part in parts]
    return torch.cat(seen), None
