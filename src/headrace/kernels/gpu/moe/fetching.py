"""The device-driven expert cache: the GPU updates its table, and reads the misses from pinned memory."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.language.extra.cuda import globaltimer

from headrace.kernels import eviction, staging
from headrace.kernels.gpu.launcher import INTERPRETED, kernel, next_pow2, pdl_wait
from headrace.kernels.gpu.moe.cpu_experts import fence
from headrace.kernels.operands import DeviceLayerCache, ExpertTiling
from headrace.kernels.staging import StagingQueue

FRACTION_BITS, KEPT = map(constexpr, (eviction.FRACTION_BITS, 2**31 - 1))
TASKS_LEFT, TIMED_OUT = map(constexpr, (staging.TASKS_LEFT, staging.TIMED_OUT))
LAYER, EXPERTS = map(constexpr, (staging.LAYER, staging.EXPERTS))
STAGED, GAVE_UP, LOOKAHEAD = map(constexpr, (staging.STAGED, staging.GAVE_UP, 32))
READERS, STEP = 16, 4096  # programs per tensor, and int32s per load: enough to saturate PCIe


def update_cache(
    tiling: ExpertTiling,
    counts: Tensor,
    experts: range,
    cache: DeviceLayerCache,
    buffer: int,
    table: Tensor,
    misses: Tensor,
) -> None:
    size, count = len(cache.owners), len(counts)
    update_cache_kernel[(1,)](
        tiling.counts, tiling.first_tile, tiling.expert_of_tile, experts.start, experts.stop,
        counts, *eviction.decay(len(tiling.row_of_pair)), *cache[:6], cache.expert_bytes, buffer, table,
        misses, size, next_pow2(size), count, next_pow2(count), len(cache.offsets), warps=1,
    )  # fmt: skip


def request_staging(layer: int, misses: Tensor, cache: DeviceLayerCache, queue: StagingQueue) -> None:
    tasks = cache.parts.shape[0] * staging.SLICES
    request_staging_kernel[(1,)](layer, misses, *queue[:4], tasks, next_pow2(queue.experts.numel()), warps=1)


def fetch(
    misses: Tensor, cache: DeviceLayerCache, store: Tensor, limit: int | None, queue: StagingQueue | None
) -> None:
    min_ns = 1e9 * cache.expert_bytes / limit if limit else 0.0
    tensors, common = cache.parts.shape[0], (misses, cache.parts, store, cache.totals, min_ns)
    if queue:
        fetch_staged_kernel[READERS + 1, tensors](
            *common, queue.header, queue.ready, queue.progress, queue.buffer, cache.expert_bytes,
            1e9 * queue.timeout, STEP, warps=8,
        )  # fmt: skip
    else:
        fetch_kernel[READERS, tensors](*common, cache.sources, cache.sources.shape[1], STEP, warps=8)


@kernel(
    varying=["first", "last", "kept", "added", "expert_bytes", "size"],
    unaligned=["all_counts", "owners", "locks", "uses", "totals", "addresses", "table"],
)
def update_cache_kernel(
    counts: tensor, first_tile: tensor, expert_of_tile: tensor, first: tensor, last: tensor,
    all_counts: tensor, kept: tensor, added: tensor,
    owners: tensor, locks: tensor, uses: tensor, totals: tensor, addresses: tensor, offsets: tensor,
    expert_bytes: tensor, buffer: tl.int64, table: tensor, misses: tensor,
    size: tensor, LANES: constexpr, COUNT: constexpr, COUNT_LANES: constexpr, MATRICES: constexpr,
) -> None:  # fmt: skip
    """Grid: one warp, which holds the layer's entries in registers."""
    pdl_wait()
    if first == 0:
        each = tl.arange(0, COUNT_LANES)
        earlier = tl.load(uses + each, each < COUNT) * kept >> FRACTION_BITS
        tl.store(uses + each, earlier + tl.load(all_counts + each, each < COUNT) * added, each < COUNT)
    tl.debug_barrier()
    entry = tl.arange(0, LANES)
    owner, address = tl.load(owners + entry, entry < size, -1), tl.load(addresses + entry, entry < size, 0)
    wanted = tl.load(counts + owner, owner >= 0, 0) > 0
    rank = (tl.load(uses + owner, owner >= 0, -1) + 1) * LANES + entry  # the lowest is evicted first
    rank = tl.where(wanted | (tl.load(locks + entry, entry < size, 1) > 0), KEPT, rank)
    hit = wanted & (owner >= first) & (owner < last)
    for index in tl.static_range(MATRICES):
        tl.store(table + owner * MATRICES + index, address + tl.load(offsets + index), hit)

    missed, previous, next_buffer, matrix = 0, -1, buffer.to(tl.int64), tl.arange(0, 4)
    offset = tl.load(offsets + matrix, matrix < MATRICES)
    for tile in range(tl.load(first_tile + first), tl.load(first_tile + last)):
        expert = tl.load(expert_of_tile + tile)
        if (expert != previous) & (tl.max((owner == expert).to(tl.int32), 0) == 0):
            lowest = tl.min(rank, 0)
            evicted = (rank == lowest) & (lowest < KEPT)
            owner, rank = tl.where(evicted, expert, owner), tl.where(evicted, KEPT, rank)
            target = tl.load(addresses + (lowest & LANES - 1), lowest < KEPT, next_buffer)
            next_buffer += tl.where(lowest < KEPT, 0, expert_bytes)
            tl.store(misses + 1 + 2 * missed, expert)
            tl.store(misses + 2 + 2 * missed, target)
            tl.store(table + expert * MATRICES + matrix, target + offset, matrix < MATRICES)
            missed += 1
        previous = expert
    tl.debug_barrier()
    tl.store(owners + entry, owner, entry < size)
    tl.store(misses, missed)
    tl.store(totals, tl.load(totals) + missed)
    tl.store(totals + 2, tl.load(totals + 2) + tl.sum(hit.to(tl.int32), 0))


@triton.jit
def words_at(address: tensor) -> tensor:
    return tl.multiple_of(address.to(tl.pointer_type(tl.int32)), 16)


@triton.jit
def acquire(word: tensor) -> tensor:
    """Loads an int64 that another program writes, with acquire semantics."""
    if INTERPRETED:
        return tl.load(word)
    else:
        address = word.to(tl.int64)
        return tl.inline_asm_elementwise(
            "ld.acquire.gpu.b64 $0, [$1];", "=l,l", [address], tl.int64, False, 1
        )


@triton.jit
def end_fetch(began: tensor, min_ns: tensor, totals: tensor) -> None:
    """One program of the last and largest tensor waits until `min_ns` have passed, and records the time."""
    if not INTERPRETED:  # noqa: SIM102 (this condition is resolved at compile time)
        if (tl.program_id(0) == 1) & (tl.program_id(1) == tl.num_programs(1) - 1):
            ended = globaltimer()
            while ended - began < min_ns:
                ended = globaltimer()
            tl.atomic_add(totals + 1, ((ended - began) // 1000).to(tl.int32))


@kernel(varying=["experts"], unaligned=["totals"])
def fetch_kernel(
    misses: tensor, parts: tensor, store: tensor, totals: tensor, min_ns: tensor,
    sources: tensor, experts: tensor, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: any size, tensors. Each expert takes at least `min_ns`, to emulate a slower PCIe."""
    pdl_wait()
    began = 0 if INTERPRETED else globaltimer()
    count, part = tl.load(misses), parts + 2 * tl.program_id(1)
    words, offset = (tl.load(part) // 16 * 4).to(tl.int32), tl.load(part + 1)
    steps = tl.cdiv(words, STEP)
    for work in range(tl.program_id(0), count.to(tl.int32) * steps, tl.num_programs(0)):
        miss, word = misses + 1 + 2 * (work // steps), work % steps * STEP + tl.arange(0, STEP)
        source = tl.load(sources + tl.program_id(1) * experts + tl.load(miss))
        values = tl.load(words_at(source) + word, word < words)
        tl.store(words_at(store + tl.load(miss + 1) + offset) + word, values, word < words)
    end_fetch(began, count * min_ns, totals)


@kernel(varying=["layer", "tasks"])
def request_staging_kernel(
    layer: tensor, misses: tensor, header: tensor, experts: tensor, ready: tensor, progress: tensor,
    tasks: tensor, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: one warp. `tasks` is per expert."""
    pdl_wait()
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
    """One clock reading for all warps, so that they leave a loop together."""
    return tl.max(
        tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l,r", [lanes], tl.int64, False, 1), 0
    )


@triton.jit
def watch_staging(count: tensor, header: tensor, ready: tensor, progress: tensor, timeout: tensor) -> None:
    """Publishes in `progress` how many experts are staged. After `timeout` nanoseconds, releases them all."""
    lane = tl.arange(0, 256)  # one for each thread
    began = tl.zeros((), tl.int64) if INTERPRETED else latest_time(lane)
    now, staged = began, tl.where(tl.load(progress + GAVE_UP) > 0, count, 0)
    while (staged < count) & (now - began < timeout):
        entry = staged + lane
        is_ready = tl.load(ready + entry, (lane < LOOKAHEAD) & (entry < count), 0, volatile=True)
        first_missing = tl.min(tl.where(is_ready > 0, count, entry), 0)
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
def fetch_staged_kernel(
    misses: tensor, parts: tensor, store: tensor, totals: tensor, min_ns: tensor,
    header: tensor, ready: tensor, progress: tensor, buffer: tl.int64, expert_bytes: tensor, timeout: tensor,
    STEP: constexpr,
) -> None:  # fmt: skip
    """Like `fetch_kernel`, with an extra row of programs, whose first polls the host for the others.

    Reads of one host word are serialized, at a microsecond each, so the programs cannot all poll it.
    """
    pdl_wait()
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
        end_fetch(began, count * min_ns, totals)
    elif tl.program_id(1) == 0:
        watch_staging(count, header, ready, progress, timeout)
