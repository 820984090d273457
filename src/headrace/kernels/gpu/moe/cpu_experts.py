"""The GPU's side of the CPU experts' task queue, which the host reads and writes while these kernels run."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.language.extra.cuda import globaltimer

from headrace.kernels import task_queue as words
from headrace.kernels.gpu.launcher import INTERPRETED, cdiv, kernel, next_pow2, pdl_wait
from headrace.kernels.task_queue import TaskQueue

REQUEST_ID, REPLY_ID = map(constexpr, (words.REQUEST_ID, words.REPLY_ID))
LAYER, TOKENS, SENT, ASSIGNED = map(constexpr, (words.LAYER, words.TOKENS, words.SENT, words.ASSIGNED))
ARRIVED, TIMED_OUT, WAIT_NS = map(constexpr, (words.ARRIVED, words.TIMED_OUT, words.WAIT_NS))
SAVED_NS, CREDIT, MAX_CREDIT = map(constexpr, (words.SAVED_NS, words.CREDIT, words.MAX_CREDIT))
FIRST_TOKEN_COST, EXTRA_TOKEN_COST = map(constexpr, (words.FIRST_TOKEN_COST, words.EXTRA_TOKEN_COST))
STAGING_COST, TRANSFER_COST = map(constexpr, (words.STAGING_COST, words.TRANSFER_COST))
COMPUTE_COST, TRANSFER_NS = map(constexpr, (words.COMPUTE_COST, words.TRANSFER_NS))
EXPECTED_WAIT_NS, NO_SLOWDOWN = map(constexpr, (words.EXPECTED_WAIT_NS, words.NO_SLOWDOWN))
MIN_SLOWDOWN, MAX_SLOWDOWN = map(constexpr, (words.MIN_SLOWDOWN, words.MAX_SLOWDOWN))
SLOWDOWN_STEPS = constexpr(words.SLOWDOWN_STEPS)
REFRESH_PERIOD, STAGED_REFRESH_PERIOD = map(constexpr, (words.REFRESH_PERIOD, words.STAGED_REFRESH_PERIOD))
TIE_BREAK_STRIDE, NO_RANK = map(constexpr, (words.TIE_BREAK_STRIDE, 2**31 - 1))


def assign_cpu_experts(
    counts: Tensor, owners: Tensor, first_in_ram: int, staged: bool, calls: Tensor, slowdown: Tensor,
    queue: TaskQueue,
) -> None:  # fmt: skip
    experts, entries = counts.numel(), owners.numel()
    assign_kernel[(1,)](
        counts, owners, entries, first_in_ram, int(staged), calls, slowdown, queue.counters,
        queue.expert_on_cpu, experts, next_pow2(max(experts, entries)), warps=1,
    )  # fmt: skip


def submit_cpu_request(layer: int, inputs: Tensor, experts: Tensor, queue: TaskQueue) -> None:
    (tokens, width), top_k = inputs.shape, experts.shape[1]
    submit_kernel[(tokens,)](
        inputs, experts, layer, queue.header, queue.experts, queue.inputs, queue.counters,
        queue.expert_on_cpu, queue.pair_on_cpu, width, next_pow2(width), top_k, next_pow2(top_k),
    )  # fmt: skip


def wait_cpu_reply(queue: TaskQueue, slowdown: Tensor, seconds: float) -> None:
    wait_reply_kernel[(1,)](queue.header, queue.counters, slowdown, 1e9 * seconds, warps=1)


def add_cpu_outputs(weights: Tensor, queue: TaskQueue, out: Tensor) -> None:
    (tokens, width), step = out.shape, 512
    add_outputs_kernel[tokens, cdiv(width, step)](
        queue.outputs, weights, out, queue.counters, queue.pair_on_cpu, width, weights.shape[1], step
    )


@triton.jit
def fence() -> None:
    """A system-wide fence: orders this thread's accesses for all observers, including the host."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@kernel(varying=["entries", "first_in_ram", "staged"], unaligned=["owners", "calls", "slowdown"])
def assign_kernel(
    counts: tensor, owners: tensor, entries: tensor, first_in_ram: tensor, staged: tensor, calls: tensor,
    slowdown: tensor, counters: tensor, expert_on_cpu: tensor,
    EXPERTS: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: one program. `expert_on_cpu` first serves as scratch for each missed expert's token count."""
    pdl_wait()
    expert = tl.arange(0, LANES)
    valid, owner = expert < EXPERTS, tl.load(owners + expert, expert < entries, -1)
    routed = tl.load(counts + expert, valid, 0)
    tl.store(expert_on_cpu + expert, routed, valid)
    tl.debug_barrier()
    tl.store(expert_on_cpu + owner, 0, owner >= 0)
    tl.debug_barrier()
    tokens, now = tl.load(expert_on_cpu + expert, valid, 0), tl.load(calls) + 1
    start = (now * TIE_BREAK_STRIDE % EXPERTS).to(tl.int32)
    min_transfers = (now % tl.where(staged > 0, STAGED_REFRESH_PERIOD, REFRESH_PERIOD) == 0).to(tl.int64)
    working = (tl.load(counters + TIMED_OUT) == 0) & (tl.load(counters + CREDIT) > 0)
    eligible = (tokens > 0) & (expert >= first_in_ram) & working
    rank = tl.where(eligible, tokens * EXPERTS + (expert + start) % EXPERTS, NO_RANK)
    factor = tl.load(slowdown)
    factor -= (factor > NO_SLOWDOWN).to(tl.int64)
    first_cost = tl.load(counters + FIRST_TOKEN_COST) * factor // NO_SLOWDOWN
    extra_cost = tl.load(counters + EXTRA_TOKEN_COST) * factor // NO_SLOWDOWN
    staging = staged * tl.load(counters + STAGING_COST)
    remaining, least = tl.sum((tokens > 0).to(tl.int64), 0), tl.min(rank, 0)
    cost = first_cost + extra_cost * (least // EXPERTS - 1)
    cpu_cost = cost - tl.load(counters + COMPUTE_COST) * tl.sum((routed > 0).to(tl.int32), 0)
    while (
        (least < NO_RANK)
        & ((cost < staging) | (cpu_cost + staging * (remaining - 1) < TRANSFER_COST * remaining))
        & (remaining > min_transfers)
    ):
        least = tl.min(tl.where(rank > least, rank, NO_RANK), 0)
        cost = first_cost + extra_cost * (least // EXPERTS - 1)
        cpu_cost += cost
        remaining -= 1
    tl.debug_barrier()
    tl.store(expert_on_cpu + expert, (rank < least).to(tl.int32), valid)
    tl.store(calls, now)
    tl.store(slowdown, factor)
    late = tl.maximum(cpu_cost - cost + (staging - TRANSFER_COST) * remaining, 0)
    tl.store(counters + EXPECTED_WAIT_NS, late * tl.load(counters + TRANSFER_NS) // TRANSFER_COST)
    tl.store(counters + ASSIGNED, tl.sum((rank < least).to(tl.int64), 0))


@kernel(varying=["layer"])
def submit_kernel(
    x: tensor, experts: tensor, layer: tensor, header: tensor, requested: tensor, inputs: tensor,
    counters: tensor, expert_on_cpu: tensor, pair_on_cpu: tensor,
    WIDTH: constexpr, COLUMNS: constexpr, TOP_K: constexpr, CHOICES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. The last program to finish publishes the request's id."""
    pdl_wait()
    if tl.load(counters + ASSIGNED) > 0:
        token, column, choice = tl.program_id(0), tl.arange(0, COLUMNS), tl.arange(0, CHOICES)
        values = tl.load(x + token * WIDTH + column, column < WIDTH)
        tl.store(inputs + token * WIDTH + column, values.to(tl.float32), column < WIDTH)
        pair, request_id = token * TOP_K + choice, tl.load(counters + SENT) + 1
        expert = tl.load(experts + pair, choice < TOP_K, -1)
        on_cpu = tl.load(expert_on_cpu + expert, expert >= 0, 0)
        tl.store(requested + pair, tl.where(on_cpu > 0, expert, -1), choice < TOP_K)
        tl.store(pair_on_cpu + pair, on_cpu, choice < TOP_K)
        tl.store(header + LAYER, layer, token == 0)
        tl.store(header + TOKENS, tl.num_programs(0), token == 0)
        fence()
        tl.debug_barrier()
        tl.store(experts + pair, -1, on_cpu > 0)
        if tl.atomic_add(counters + ARRIVED, 1, sem="acq_rel") == tl.num_programs(0) - 1:
            fence()
            tl.store(header + REQUEST_ID, request_id)
            tl.store(counters + SENT, request_id)
            tl.store(counters + ARRIVED, 0)


@kernel(unaligned=["slowdown"])
def wait_reply_kernel(header: tensor, counters: tensor, slowdown: tensor, timeout: tensor) -> None:
    """Grid: one warp. `timeout` is in nanoseconds; the interpreter has no clock, and polls twice."""
    pdl_wait()
    if tl.load(counters + ASSIGNED) > 0:
        began = tl.zeros((), tl.int64) if INTERPRETED else globaltimer()
        now, request_id, reply_id = began, tl.load(counters + SENT), tl.load(header + REPLY_ID, volatile=True)
        while (reply_id != request_id) & (now - began < timeout):
            now = now + 2**33 if INTERPRETED else globaltimer()
            reply_id = tl.load(header + REPLY_ID, volatile=True)
        fence()
        tl.store(counters + TIMED_OUT, 1, reply_id != request_id)
        tl.atomic_add(counters + WAIT_NS, now - began)
        credit = tl.load(counters + CREDIT) + tl.load(counters + ASSIGNED) * tl.load(counters + SAVED_NS)
        credit -= now - began
        tl.store(counters + CREDIT, tl.minimum(credit, MAX_CREDIT))
        factor, surprise = tl.load(slowdown), now - began - tl.load(counters + EXPECTED_WAIT_NS)
        factor += tl.minimum(tl.maximum(surprise, -1), 1) * (factor // SLOWDOWN_STEPS)
        factor = tl.minimum(tl.maximum(factor, MIN_SLOWDOWN), MAX_SLOWDOWN)
        tl.store(slowdown, factor, tl.load(counters + TRANSFER_NS) > 0)


@kernel()
def add_outputs_kernel(
    outputs: tensor, weights: tensor, out: tensor, counters: tensor, pair_on_cpu: tensor,
    WIDTH: constexpr, TOP_K: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks."""
    pdl_wait()
    if (tl.load(counters + ASSIGNED) > 0) & (tl.load(counters + TIMED_OUT) == 0):
        token, column = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
        total = tl.load(out + token * WIDTH + column, column < WIDTH)
        for choice in tl.static_range(TOP_K):
            pair = token * TOP_K + choice
            wanted = (column < WIDTH) & (tl.load(pair_on_cpu + pair) > 0)
            output = tl.load(outputs + pair * WIDTH + column, wanted, 0.0, volatile=True)
            total = tl.fma(output, tl.load(weights + pair), total)
        tl.store(out + token * WIDTH + column, total, column < WIDTH)
