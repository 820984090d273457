"""The card's side of the CPU lane's mailbox. The host reads and writes it while these kernels run."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.language.extra.cuda import globaltimer

from headrace.kernels import task_queue as words
from headrace.kernels.gpu.launcher import INTERPRETED, blocks, kernel, lanes, take_turn
from headrace.kernels.reference import DelegatingKernels
from headrace.kernels.task_queue import TaskQueue

REQUEST_ID, LAYER, TOKENS, REPLY_ID = map(
    constexpr, (words.REQUEST_ID, words.LAYER, words.TOKENS, words.REPLY_ID)
)
(
    SENT,
    ASSIGNED,
    ARRIVED,
    TIMED_OUT,
    WAIT_NS,
    FIRST_TOKEN_COST,
    EXTRA_TOKEN_COST,
    STAGING_COST,
    SAVED_NS,
    CREDIT,
) = map(constexpr, range(words.COUNTER_WORDS))
TRANSFER_COST, STRIDE, NO_RANK = map(constexpr, (words.TRANSFER_COST, words.STRIDE, 2**31 - 1))
REFRESH_PERIOD, STAGED_REFRESH_PERIOD, MAX_CREDIT = map(
    constexpr, (words.REFRESH_PERIOD, words.STAGED_REFRESH_PERIOD, words.MAX_CREDIT)
)


class CardDelegating(DelegatingKernels):
    def assign_cpu_experts(
        self, counts: Tensor, owners: Tensor, first_in_ram: int, staged: bool, turn: Tensor, box: TaskQueue
    ) -> None:
        experts, slots = counts.numel(), owners.numel()
        apportion[(1,)](
            counts, owners, slots, first_in_ram, int(staged), turn, box.counters, box.expert_on_cpu, experts,
            lanes(max(experts, slots)), warps=1,
        )  # fmt: skip

    def submit_cpu_request(self, layer: int, inputs: Tensor, experts: Tensor, box: TaskQueue) -> None:
        (tokens, width), top_k = inputs.shape, experts.shape[1]
        post[(tokens,)](
            inputs, experts, layer, box.header, box.experts, box.inputs, box.counters, box.expert_on_cpu, box.pair_on_cpu,
            width, lanes(width), top_k, lanes(top_k),
        )  # fmt: skip

    def wait_cpu_reply(self, box: TaskQueue, seconds: float) -> None:
        await_reply[(1,)](box.header, box.counters, 1e9 * seconds, warps=1)

    def add_cpu_outputs(self, weights: Tensor, box: TaskQueue, out: Tensor) -> None:
        (tokens, width), step = out.shape, 512
        add_reply[tokens, blocks(width, step)](
            box.outputs, weights, out, box.counters, box.pair_on_cpu, width, weights.shape[1], step
        )


@triton.jit
def fence() -> None:
    """Whoever sees what this thread does next, the host included, sees all that it has done or seen."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@kernel(varying=["slots", "first_in_ram", "staged"], unaligned=["owners", "turn"])
def apportion(
    counts: tensor, owners: tensor, slots: tensor, first_in_ram: tensor, staged: tensor, turn: tensor,
    counters: tensor, taken: tensor,
    EXPERTS: constexpr, LANES: constexpr,
) -> None:  # fmt: skip
    """Grid: one program. `taken` first holds the tokens of each absent expert."""
    take_turn()
    expert = tl.arange(0, LANES)
    real, owner = expert < EXPERTS, tl.load(owners + expert, expert < slots, -1)
    tl.store(taken + expert, tl.load(counts + expert, real), real)
    tl.debug_barrier()
    tl.store(taken + owner, 0, owner >= 0)
    tl.debug_barrier()
    tokens, now = tl.load(taken + expert, real, 0), tl.load(turn) + 1
    start = (now * STRIDE % EXPERTS).to(tl.int32)
    kept = (now % tl.where(staged > 0, STAGED_REFRESH_PERIOD, REFRESH_PERIOD) == 0).to(tl.int64)
    working = (tl.load(counters + TIMED_OUT) == 0) & (tl.load(counters + CREDIT) > 0)
    eligible = (tokens > 0) & (expert >= first_in_ram) & working
    rank = tl.where(eligible, tokens * EXPERTS + (expert + start) % EXPERTS, NO_RANK)
    first_price, next_price = tl.load(counters + FIRST_TOKEN_COST), tl.load(counters + EXTRA_TOKEN_COST)
    staging = staged * tl.load(counters + STAGING_COST)
    left, least = tl.sum((tokens > 0).to(tl.int64), 0), tl.min(rank, 0)
    price = first_price + next_price * (least // EXPERTS - 1)
    lane = price
    while (
        (least < NO_RANK)
        & ((price < staging) | (lane + staging * (left - 1) < TRANSFER_COST * left))
        & (left > kept)
    ):
        least = tl.min(tl.where(rank > least, rank, NO_RANK), 0)
        price = first_price + next_price * (least // EXPERTS - 1)
        lane += price
        left -= 1
    tl.debug_barrier()
    tl.store(taken + expert, (rank < least).to(tl.int32), real)
    tl.store(turn, now)
    tl.store(counters + ASSIGNED, tl.sum((rank < least).to(tl.int64), 0))


@kernel(varying=["layer"])
def post(
    x: tensor, experts: tensor, layer: tensor, header: tensor, asked: tensor, inputs: tensor,
    counters: tensor, taken: tensor, pair_on_cpu: tensor,
    WIDTH: constexpr, COLUMNS: constexpr, TOP_K: constexpr, CHOICES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. The last program to finish its part posts the letter's number."""
    take_turn()
    if tl.load(counters + ASSIGNED) > 0:
        token, column, choice = tl.program_id(0), tl.arange(0, COLUMNS), tl.arange(0, CHOICES)
        values = tl.load(x + token * WIDTH + column, column < WIDTH)
        tl.store(inputs + token * WIDTH + column, values.to(tl.float32), column < WIDTH)
        pair, number = token * TOP_K + choice, tl.load(counters + SENT) + 1
        expert = tl.load(experts + pair, choice < TOP_K, -1)
        leaves = tl.load(taken + expert, expert >= 0, 0)
        tl.store(asked + pair, tl.where(leaves > 0, expert, -1), choice < TOP_K)
        tl.store(pair_on_cpu + pair, leaves, choice < TOP_K)
        tl.store(header + LAYER, layer, token == 0)
        tl.store(header + TOKENS, tl.num_programs(0), token == 0)
        fence()
        tl.debug_barrier()
        tl.store(experts + pair, -1, leaves > 0)
        if tl.atomic_add(counters + ARRIVED, 1, sem="acq_rel") == tl.num_programs(0) - 1:
            fence()
            tl.store(header + REQUEST_ID, number)
            tl.store(counters + SENT, number)
            tl.store(counters + ARRIVED, 0)


@kernel()
def await_reply(header: tensor, counters: tensor, patience: tensor) -> None:
    """Grid: one warp. `patience` is in nanoseconds; the interpreter, which has no clock, looks twice."""
    take_turn()
    if tl.load(counters + ASSIGNED) > 0:
        began = tl.zeros((), tl.int64) if INTERPRETED else globaltimer()
        now, number, replied = began, tl.load(counters + SENT), tl.load(header + REPLY_ID, volatile=True)
        while (replied != number) & (now - began < patience):
            now = now + 2**33 if INTERPRETED else globaltimer()
            replied = tl.load(header + REPLY_ID, volatile=True)
        fence()
        tl.store(counters + TIMED_OUT, 1, replied != number)
        tl.atomic_add(counters + WAIT_NS, now - began)
        credit = (
            tl.load(counters + CREDIT)
            + tl.load(counters + ASSIGNED) * tl.load(counters + SAVED_NS)
            - (now - began)
        )
        tl.store(counters + CREDIT, tl.minimum(credit, MAX_CREDIT))


@kernel()
def add_reply(
    outputs: tensor, weights: tensor, out: tensor, counters: tensor, pair_on_cpu: tensor,
    WIDTH: constexpr, TOP_K: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks."""
    take_turn()
    if (tl.load(counters + ASSIGNED) > 0) & (tl.load(counters + TIMED_OUT) == 0):
        token, column = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
        total = tl.load(out + token * WIDTH + column, column < WIDTH)
        for choice in tl.static_range(TOP_K):
            pair = token * TOP_K + choice
            wanted = (column < WIDTH) & (tl.load(pair_on_cpu + pair) > 0)
            answer = tl.load(outputs + pair * WIDTH + column, wanted, 0.0, volatile=True)
            total = tl.fma(answer, tl.load(weights + pair), total)
        tl.store(out + token * WIDTH + column, total, column < WIDTH)
