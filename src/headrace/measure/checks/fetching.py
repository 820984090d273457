"""Problems for the expert cache that the device keeps, and for its side of the CPU lane."""

import numpy as np
import torch
from torch import Tensor

from headrace.kernels import mailbox as words
from headrace.kernels.mailbox import CROSSING, Mailbox
from headrace.kernels.operands import BARRED, NEVER, NOBODY, Shelving
from headrace.measure.checks.rig import Result, Rig


def fetch(rig: Rig, tokens: int) -> Result:
    """Three steps of two groups each, over slots that are full, empty and barred."""
    count, sizes, expert_bytes = 12, (20000, 48), 20480
    sources = [rig.given(rig.random.integers(0, 256, count * size), torch.uint8) for size in sizes]
    parts = [(sources[0].data_ptr(), sizes[0], 0), (sources[1].data_ptr(), sizes[1], 20224)]
    books = [7, NOBODY, 2, 9, 4], [5, NEVER, 3, BARRED, 3], [0, 0, 0]
    owners, used, totals = (rig.given(np.array(values), torch.int32) for values in books)
    places = expert_bytes * np.arange(1, 6), [0, 10000, 20224], parts
    addresses, offsets, origins = (rig.given(np.array(values), torch.int64) for values in places)
    shelf = Shelving(owners, used, totals, addresses, offsets, origins, expert_bytes)
    store = rig.given(np.zeros(14 * expert_bytes), torch.uint8)
    table, orders = (rig.given(np.zeros(shape), torch.int64) for shape in ((count, 3), 1 + 2 * count))
    seen = []
    for _ in range(3):
        tiling = rig.tiling(rig.choices(tokens, count, 3), count)
        for group in (range(8), range(8, count)):
            rig.kernels.admit(tiling, group, shelf, 6 * expert_bytes, table, orders)
            rig.kernels.fetch(orders, shelf, store, None)
            seen += [part.flatten().double() for part in (owners, used, totals[::2], table, store)]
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
    for layer, price in enumerate((CROSSING // 2, 0, 99 * CROSSING, CROSSING // 8, 0, 0)):
        notes[words.FIRST_PRICE], notes[words.NEXT_PRICE] = price, price // 4
        experts, x = rig.choices(tokens, count, chosen), numbers(rig.narrow, tokens, width)
        experts[1:2] = NOBODY
        weights, out = (numbers(torch.float32, tokens, size) for size in (chosen, width))
        rig.kernels.apportion(rig.tiling(experts, count).counts, owners, 3, turn, box)
        rig.kernels.post(layer, x, experts, box)
        if layer < 4:
            header[words.REPLIED] = header[words.POSTED]
        rig.kernels.await_reply(box, 1e-3)
        rig.kernels.add_reply(weights, box, out)
        parts = header, asked, inputs, notes[: words.WAITED], turn, experts, out
        seen += [part.flatten().double().clone() for part in parts]
    return torch.cat(seen), None
