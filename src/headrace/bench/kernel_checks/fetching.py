"""Problems for the expert cache that the device keeps, and for its side of the CPU lane."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.kernels import mailbox as words
from headrace.kernels import staging
from headrace.kernels.mailbox import CROSSING, Mailbox
from headrace.kernels.operands import BARRED, NEVER, NOBODY, Shelving
from headrace.kernels.staging import StagingQueue


def fetch(rig: Rig, tokens: int, staged: bool) -> Result:
    """Three steps of two groups each, over slots that are full, empty and barred.

    `staged` ones are said to be ready, but for those of the last step, which time out.
    """
    count, sizes, expert_bytes = 12, (20000, 48), 20480
    sources = [rig.given(rig.random.integers(0, 256, count * size), torch.uint8) for size in sizes]
    pinned = [
        source.data_ptr() + size * np.arange(count)[::-1] for source, size in zip(sources, sizes, strict=True)
    ]
    books = [7, NOBODY, 2, 9, 4], [5, NEVER, 3, BARRED, 3], [0, 0, 0]
    owners, used, totals = (rig.given(np.array(values), torch.int32) for values in books)
    places = expert_bytes * np.arange(1, 6), [0, 10000, 20224], [(sizes[0], 0), (sizes[1], 20224)], pinned
    addresses, offsets, parts, origins = (rig.given(np.array(values), torch.int64) for values in places)
    shelf = Shelving(owners, used, totals, addresses, offsets, parts, origins, expert_bytes)
    buffer = rig.given(rig.random.integers(0, 256, count * expert_bytes), torch.uint8)
    header, asked, ready, progress = (
        rig.given(np.zeros(size), torch.int64) for size in (staging.HEADER_WORDS, count, count, 2)
    )
    queue = StagingQueue(header, asked, ready, progress, buffer.data_ptr(), 1e-3) if staged else None
    store = rig.given(np.zeros(14 * expert_bytes), torch.uint8)
    table, orders = (rig.given(np.zeros(shape), torch.int64) for shape in ((count, 3), 1 + 2 * count))
    seen = []
    for step in range(3):
        tiling = rig.tiling(rig.choices(tokens, count, 3), count)
        for group in (range(8), range(8, count)):
            rig.kernels.admit(tiling, group, shelf, 6 * expert_bytes, table, orders)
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
    count, chosen, width = 20, 3, 96
    pairs = tokens * chosen

    def numbers(dtype: torch.dtype, *shape: int) -> Tensor:
        return rig.given(rig.random.integers(-8, 8, shape), dtype)

    header, asked, notes, turn = (
        rig.given(np.zeros(size), torch.int64) for size in (words.HEADER_WORDS, pairs, words.NOTE_WORDS, 1)
    )
    inputs, answers = (numbers(torch.float32, rows * width) for rows in (tokens, pairs))
    taken, away = (rig.given(np.zeros(size), torch.int32) for size in (count, pairs))
    box = Mailbox(header, asked, inputs, answers, notes, taken, away)
    owners, seen = rig.given(np.array([7, NOBODY, 2, 9, 4]), torch.int32), []
    turn += words.RENEWAL - 2
    notes[words.SAVING], notes[words.CREDIT] = 2**40, 1
    prices = [(CROSSING // 2, 0), (0, 0), (99 * CROSSING, 0), (CROSSING // 8, 0)]
    prices += [(CROSSING // 2, other) for other in (CROSSING // 3, CROSSING * 3 // 4, 2 * CROSSING)]
    for layer, (price, staging_price) in enumerate([*prices, (0, 0), (0, 0)]):
        notes[words.FIRST_PRICE], notes[words.NEXT_PRICE] = price, price // 4
        notes[words.STAGING_PRICE] = staging_price or CROSSING
        experts, x = rig.choices(tokens, count, chosen), numbers(rig.narrow, tokens, width)
        experts[1:2] = NOBODY
        weights, out = (numbers(torch.float32, tokens, size) for size in (chosen, width))
        rig.kernels.apportion(rig.tiling(experts, count).counts, owners, 3, staging_price > 0, turn, box)
        rig.kernels.post(layer, x, experts, box)
        if layer < len(prices):
            header[words.REPLIED] = header[words.POSTED]
        rig.kernels.await_reply(box, 1e-3)
        rig.kernels.add_reply(weights, box, out)
        parts = header, asked, inputs, notes[: words.WAITED], notes[words.CREDIT], turn, experts, out
        seen += [part.flatten().double().clone() for part in parts]
    return torch.cat(seen), None
