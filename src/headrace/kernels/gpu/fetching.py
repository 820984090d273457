"""The expert cache, kept by the card itself, which reads what it lacks from pinned memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.language.extra.cuda import globaltimer

from headrace.kernels import operands
from headrace.kernels.gpu.kernel import INTERPRETED, kernel, lanes, take_turn
from headrace.kernels.operands import Shelving, Tiling
from headrace.kernels.reference import FetchingKernels

BARRED = tl.constexpr(operands.BARRED)
READERS, STEP = 16, 4096  # programs for each tensor, and the words that each reads at once: they fill a link


class CardFetching(FetchingKernels):
    def admit(
        self, tiling: Tiling, experts: range, shelf: Shelving, ring: int, table: Tensor, orders: Tensor
    ) -> None:
        slots, matrices = shelf.owners.numel(), shelf.offsets.numel()
        admit[(1,)](
            tiling.counts, tiling.first_tile, tiling.expert_of_tile, experts.start, experts.stop,
            *shelf[:5], shelf.expert_bytes, ring, table, orders, slots, lanes(slots), matrices, warps=1,
        )  # fmt: skip

    def fetch(self, orders: Tensor, shelf: Shelving, store: Tensor, limit: int | None) -> None:
        pace = 1e9 * shelf.expert_bytes / limit if limit else 0.0
        fetch[READERS, shelf.parts.shape[0]](orders, shelf.parts, store, shelf.totals, pace, STEP, warps=8)


@kernel(
    varying=["first", "last", "expert_bytes", "slots"],
    unaligned=["owners", "times", "totals", "addresses", "table"],
)
def admit(
    counts: tensor, first_tile: tensor, expert_of_tile: tensor, first: tensor, last: tensor,
    owners: tensor, times: tensor, totals: tensor, addresses: tensor, offsets: tensor, expert_bytes: tensor,
    ring: tl.int64, table: tensor, orders: tensor, slots: tensor, LANES: constexpr, MATRICES: constexpr,
) -> None:  # fmt: skip
    """Grid: one program, which holds the shelf in registers."""
    take_turn()
    slot, matrix = tl.arange(0, LANES), tl.arange(0, 4)
    owner, used = tl.load(owners + slot, slot < slots, -1), tl.load(times + slot, slot < slots, BARRED)
    address, offset = tl.load(addresses + slot, slot < slots, 0), tl.load(offsets + matrix, matrix < MATRICES)
    now = 1 + tl.max(tl.where(used == BARRED, 0, tl.maximum(used, 0)), 0)
    used = tl.where((tl.load(counts + owner, owner >= 0, 0) > 0) & (used != BARRED), now, used)
    wanted, absent, previous, spare = 0, 0, -1, ring.to(tl.int64)
    for tile in range(tl.load(first_tile + first), tl.load(first_tile + last)):
        expert = tl.load(expert_of_tile + tile)
        if expert != previous:
            wanted += 1
            place = tl.max(tl.where(owner == expert, address, -1), 0)
            if place < 0:
                oldest, victim = tl.min(used, 0, return_indices=True)
                taken = (slot == victim) & (oldest < now)
                owner, used = tl.where(taken, expert, owner), tl.where(taken, now, used)
                place = tl.where(oldest < now, tl.max(tl.where(taken, address, -1), 0), spare)
                spare += tl.where(oldest < now, 0, expert_bytes)
                tl.store(orders + 1 + 2 * absent, expert)
                tl.store(orders + 2 + 2 * absent, place)
                absent += 1
            tl.store(table + expert * MATRICES + matrix, place + offset, matrix < MATRICES)
        previous = expert
    tl.debug_barrier()
    tl.store(owners + slot, owner, slot < slots)
    tl.store(times + slot, used, slot < slots)
    tl.store(orders, absent)
    tl.store(totals, tl.load(totals) + absent)
    tl.store(totals + 2, tl.load(totals + 2) + wanted - absent)


@triton.jit
def words_at(address: tensor) -> tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)


@kernel(unaligned=["totals"])
def fetch(
    orders: tensor, parts: tensor, store: tensor, totals: tensor, pace: tensor, STEP: constexpr
) -> None:
    """Grid: any size, tensors. An expert takes at least `pace` nanoseconds."""
    take_turn()
    began = 0 if INTERPRETED else globaltimer()
    count, part = tl.load(orders), parts + 3 * tl.program_id(1)
    source, size, offset = tl.load(part), tl.load(part + 1), tl.load(part + 2)
    words = (size // 16 * 4).to(tl.int32)
    steps = tl.cdiv(words, STEP)
    for work in range(tl.program_id(0), count.to(tl.int32) * steps, tl.num_programs(0)):
        order, word = orders + 1 + 2 * (work // steps), work % steps * STEP + tl.arange(0, STEP)
        values = tl.load(words_at(source + tl.load(order) * size) + word, word < words)
        tl.store(words_at(store + tl.load(order + 1) + offset) + word, values, word < words)
    if not INTERPRETED:  # noqa: SIM102 (one condition is the compiler's)
        if (tl.program_id(0) == 0) & (tl.program_id(1) == tl.num_programs(1) - 1):  # the last is the largest
            ended = globaltimer()
            while ended - began < count * pace:
                ended = globaltimer()
            tl.atomic_add(totals + 1, ((ended - began) // 1000).to(tl.int32))
