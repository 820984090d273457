"""The expert cache, kept by the card itself, which reads what it lacks from pinned memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.language.extra.cuda import globaltimer

from headrace.kernels import operands, staging
from headrace.kernels.gpu.launcher import INTERPRETED, kernel, lanes, take_turn
from headrace.kernels.gpu.moe.cpu_experts import fence
from headrace.kernels.operands import DeviceLayerCache, ExpertTiling
from headrace.kernels.reference import FetchingKernels
from headrace.kernels.staging import StagingQueue

LOCKED = tl.constexpr(operands.LOCKED)
TASKS_LEFT, LAYER, EXPERTS, TIMED_OUT = map(
    constexpr, (staging.TASKS_LEFT, staging.LAYER, staging.EXPERTS, staging.TIMED_OUT)
)
STAGED, GAVE_UP, LOOKAHEAD = map(constexpr, (staging.STAGED, staging.GAVE_UP, 32))
READERS, STEP = 16, 4096  # programs for each tensor, and the words that each reads at once: they fill a link


class CardFetching(FetchingKernels):
    def update_lru(
        self,
        tiling: ExpertTiling,
        experts: range,
        cache: DeviceLayerCache,
        buffer: int,
        table: Tensor,
        misses: Tensor,
    ) -> None:
        slots, matrices = cache.owners.numel(), cache.offsets.numel()
        admit[(1,)](
            tiling.counts, tiling.first_tile, tiling.expert_of_tile, experts.start, experts.stop,
            *cache[:5], cache.expert_bytes, buffer, table, misses, slots, lanes(slots), matrices, warps=1,
        )  # fmt: skip

    def request_staging(
        self, layer: int, misses: Tensor, cache: DeviceLayerCache, queue: StagingQueue
    ) -> None:
        tasks = cache.parts.shape[0] * staging.SLICES
        request_staging[(1,)](layer, misses, *queue[:4], tasks, lanes(queue.experts.numel()), warps=1)

    def fetch(
        self,
        misses: Tensor,
        cache: DeviceLayerCache,
        store: Tensor,
        limit: int | None,
        queue: StagingQueue | None,
    ) -> None:
        pace = 1e9 * cache.expert_bytes / limit if limit else 0.0
        tensors, common = cache.parts.shape[0], (misses, cache.parts, store, cache.totals, pace)
        if queue:
            fetch_staged[READERS + 1, tensors](
                *common, queue.header, queue.ready, queue.progress, queue.buffer, cache.expert_bytes,
                1e9 * queue.timeout, STEP, warps=8,
            )  # fmt: skip
        else:
            fetch[READERS, tensors](*common, cache.sources, cache.sources.shape[1], STEP, warps=8)


@kernel(
    varying=["first", "last", "expert_bytes", "slots"],
    unaligned=["owners", "times", "totals", "addresses", "table"],
)
def admit(
    counts: tensor, first_tile: tensor, expert_of_tile: tensor, first: tensor, last: tensor,
    owners: tensor, times: tensor, totals: tensor, addresses: tensor, offsets: tensor, expert_bytes: tensor,
    buffer: tl.int64, table: tensor, misses: tensor, slots: tensor, LANES: constexpr, MATRICES: constexpr,
) -> None:  # fmt: skip
    """Grid: one program, which holds the shelf in registers."""
    take_turn()
    slot, matrix = tl.arange(0, LANES), tl.arange(0, 4)
    owner, used = tl.load(owners + slot, slot < slots, -1), tl.load(times + slot, slot < slots, LOCKED)
    address, offset = tl.load(addresses + slot, slot < slots, 0), tl.load(offsets + matrix, matrix < MATRICES)
    now = 1 + tl.max(tl.where(used == LOCKED, 0, tl.maximum(used, 0)), 0)
    used = tl.where((tl.load(counts + owner, owner >= 0, 0) > 0) & (used != LOCKED), now, used)
    wanted, absent, previous, spare = 0, 0, -1, buffer.to(tl.int64)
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
                tl.store(misses + 1 + 2 * absent, expert)
                tl.store(misses + 2 + 2 * absent, place)
                absent += 1
            tl.store(table + expert * MATRICES + matrix, place + offset, matrix < MATRICES)
        previous = expert
    tl.debug_barrier()
    tl.store(owners + slot, owner, slot < slots)
    tl.store(times + slot, used, slot < slots)
    tl.store(misses, absent)
    tl.store(totals, tl.load(totals) + absent)
    tl.store(totals + 2, tl.load(totals + 2) + wanted - absent)


@triton.jit
def words_at(address: tensor) -> tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def acquire(word: tensor) -> tensor:
    """Reads an int64 that another program writes, and with it sees all that its writer did before."""
    if INTERPRETED:
        return tl.load(word)
    else:
        address = word.to(tl.int64)
        return tl.inline_asm_elementwise(
            "ld.acquire.gpu.b64 $0, [$1];", "=l,l", [address], tl.int64, False, 1
        )


@triton.jit
def end_fetch(began: tensor, least: tensor, totals: tensor) -> None:
    """A program of the last tensor, which is the largest, takes `least` nanoseconds and counts the time."""
    if not INTERPRETED:  # noqa: SIM102 (one condition is the compiler's)
        if (tl.program_id(0) == 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
            ended = globaltimer()
            while ended - began < least:
                ended = globaltimer()
            tl.atomic_add(totals + 1, ((ended - began) // 1000).to(tl.int32))


@kernel(varying=["experts"], unaligned=["totals"])
def fetch(
    misses: tensor, parts: tensor, store: tensor, totals: tensor, pace: tensor,
    sources: tensor, experts: tensor, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size, tensors. An expert takes at least `pace` nanoseconds."""
    take_turn()
    began = 0 if INTERPRETED else globaltimer()
    count, part = tl.load(misses), parts + 2 * tl.program_id(1)
    words, offset = (tl.load(part) // 16 * 4).to(tl.int32), tl.load(part + 1)
    steps = tl.cdiv(words, STEP)
    for work in range(tl.program_id(0), count.to(tl.int32) * steps, tl.num_programs(0)):
        order, word = misses + 1 + 2 * (work // steps), work % steps * STEP + tl.arange(0, STEP)
        source = tl.load(sources + tl.program_id(1) * experts + tl.load(order))
        values = tl.load(words_at(source) + word, word < words)
        tl.store(words_at(store + tl.load(order + 1) + offset) + word, values, word < words)
    end_fetch(began, count * pace, totals)


@kernel(varying=["layer", "tasks"])
def request_staging(
    layer: tensor, misses: tensor, header: tensor, experts: tensor, ready: tensor, progress: tensor,
    tasks: tensor, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: one warp. An expert makes so many `tasks`."""
    take_turn()
    count, entry = tl.load(misses), tl.arange(0, LANES)
    tl.store(progress + STAGED, 0)
    if (count > 0) & (tl.load(progress + GAVE_UP) == 0):
        tl.store(experts + entry, tl.load(misses + 1 + 2 * entry, entry < count), entry < count)
        tl.store(ready + entry, 0, entry < count)
        tl.store(header + LAYER, layer)
        tl.store(header + EXPERTS, count)
        fence()
        tl.debug_barrier()
        tl.store(header + TASKS_LEFT, count * tasks)


@triton.jit
def latest_time(lanes: tensor) -> tensor:
    """One reading of the clock for all warps, so that they leave a loop together."""
    return tl.max(
        tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l,r", [lanes], tl.int64, False, 1), 0
    )


@triton.jit
def watch_staging(count: tensor, header: tensor, ready: tensor, progress: tensor, timeout: tensor) -> None:
    """Counts in `progress` the experts that are staged. After `timeout` nanoseconds it lets all through."""
    lane = tl.arange(0, 256)  # one for each thread
    began = tl.zeros((), tl.int64) if INTERPRETED else latest_time(lane)
    now, staged = began, tl.where(tl.load(progress + GAVE_UP) > 0, count, 0)
    while (staged < count) & (now - began < timeout):
        entry = staged + lane
        there = tl.load(ready + entry, (lane < LOOKAHEAD) & (entry < count), 0, volatile=True)
        first_missing = tl.min(tl.where(there > 0, count, entry), 0)
        if first_missing > staged:
            fence()
            tl.atomic_xchg(progress + STAGED, first_missing, sem="release")
            staged = first_missing
        now = now + 2**33 if INTERPRETED else latest_time(lane)
    if staged < count:
        tl.store(progress + GAVE_UP, 1)
        tl.store(header + TIMED_OUT, 1)
    tl.atomic_xchg(progress + STAGED, count, sem="release")


@kernel(varying=["buffer", "expert_bytes"], unaligned=["totals"])
def fetch_staged(
    misses: tensor, parts: tensor, store: tensor, totals: tensor, pace: tensor,
    header: tensor, ready: tensor, progress: tensor, buffer: tl.int64, expert_bytes: tensor, timeout: tensor,
    STEP: constexpr,
) -> None:  # fmt: skip
    """As `fetch`, with one more row of programs, of which the first tells the others when to read.

    Reads of one word on the host take turns, at a microsecond each, so they cannot all watch for themselves.
    """
    take_turn()
    began = 0 if INTERPRETED else globaltimer()
    count, part, reader = tl.load(misses), parts + 2 * tl.program_id(1), tl.program_id(0) - 1
    if reader >= 0:
        words, offset = (tl.load(part) // 16 * 4).to(tl.int32), tl.load(part + 1)
        steps, staged = tl.cdiv(words, STEP), tl.zeros((), tl.int64)
        for work in range(reader, count.to(tl.int32) * steps, tl.num_programs(0) - 1):
            entry, word = work // steps, work % steps * STEP + tl.arange(0, STEP)
            while staged <= entry:
                staged = acquire(progress + STAGED)
            values = tl.load(
                words_at(buffer + entry * expert_bytes.to(tl.int64) + offset) + word, word < words
            )
            tl.store(words_at(store + tl.load(misses + 2 + 2 * entry) + offset) + word, values, word < words)
        end_fetch(began, count * pace, totals)
    elif tl.program_id(1) == 0:
        watch_staging(count, header, ready, progress, timeout)
