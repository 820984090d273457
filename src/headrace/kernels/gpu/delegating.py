"""The card's side of the CPU lane's mailbox. The host reads and writes it while these kernels run."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.language.extra.cuda import globaltimer

from headrace.kernels import mailbox as words
from headrace.kernels.gpu.kernel import INTERPRETED, blocks, kernel, lanes, take_turn
from headrace.kernels.mailbox import Mailbox
from headrace.kernels.reference import DelegatingKernels

POSTED, LAYER, TOKENS, REPLIED = map(constexpr, (words.POSTED, words.LAYER, words.TOKENS, words.REPLIED))
SENT, TAKEN, ARRIVED, LATE, WAITED, FIRST_PRICE, NEXT_PRICE, STAGING_PRICE, SAVING, CREDIT = map(
    constexpr, range(words.NOTE_WORDS)
)
CROSSING, STRIDE, NO_RANK = map(constexpr, (words.CROSSING, words.STRIDE, 2**31 - 1))
RENEWAL, STAGED_RENEWAL, MOST_CREDIT = map(
    constexpr, (words.RENEWAL, words.STAGED_RENEWAL, words.MOST_CREDIT)
)


class CardDelegating(DelegatingKernels):
    def apportion(
        self, counts: Tensor, owners: Tensor, first_in_ram: int, staged: bool, turn: Tensor, box: Mailbox
    ) -> None:
        experts, slots = counts.numel(), owners.numel()
        apportion[(1,)](
            counts, owners, slots, first_in_ram, int(staged), turn, box.notes, box.taken, experts,
            lanes(max(experts, slots)), warps=1,
        )  # fmt: skip

    def post(self, layer: int, inputs: Tensor, experts: Tensor, box: Mailbox) -> None:
        (tokens, width), chosen = inputs.shape, experts.shape[1]
        post[(tokens,)](
            inputs, experts, layer, box.header, box.experts, box.inputs, box.notes, box.taken, box.away,
            width, lanes(width), chosen, lanes(chosen),
        )  # fmt: skip

    def await_reply(self, box: Mailbox, seconds: float) -> None:
        await_reply[(1,)](box.header, box.notes, 1e9 * seconds, warps=1)

    def add_reply(self, weights: Tensor, box: Mailbox, out: Tensor) -> None:
        (tokens, width), step = out.shape, 512
        add_reply[tokens, blocks(width, step)](
            box.answers, weights, out, box.notes, box.away, width, weights.shape[1], step
        )


@triton.jit
def fence() -> None:
    """Whoever sees what this thread does next, the host included, sees all that it has done or seen."""
    if not INTERPRETED:
        tl.inline_asm_elementwise("fence.acq_rel.sys; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)


@kernel(varying=["slots", "first_in_ram", "staged"], unaligned=["owners", "turn"])
def apportion(
    counts: tensor, owners: tensor, slots: tensor, first_in_ram: tensor, staged: tensor, turn: tensor,
    notes: tensor, taken: tensor,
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
    kept = (now % tl.where(staged > 0, STAGED_RENEWAL, RENEWAL) == 0).to(tl.int64)
    working = (tl.load(notes + LATE) == 0) & (tl.load(notes + CREDIT) > 0)
    eligible = (tokens > 0) & (expert >= first_in_ram) & working
    rank = tl.where(eligible, tokens * EXPERTS + (expert + start) % EXPERTS, NO_RANK)
    first_price, next_price = tl.load(notes + FIRST_PRICE), tl.load(notes + NEXT_PRICE)
    staging = staged * tl.load(notes + STAGING_PRICE)
    left, least = tl.sum((tokens > 0).to(tl.int64), 0), tl.min(rank, 0)
    price = first_price + next_price * (least // EXPERTS - 1)
    lane = price
    while (
        (least < NO_RANK)
        & ((price < staging) | (lane + staging * (left - 1) < CROSSING * left))
        & (left > kept)
    ):
        least = tl.min(tl.where(rank > least, rank, NO_RANK), 0)
        price = first_price + next_price * (least // EXPERTS - 1)
        lane += price
        left -= 1
    tl.debug_barrier()
    tl.store(taken + expert, (rank < least).to(tl.int32), real)
    tl.store(turn, now)
    tl.store(notes + TAKEN, tl.sum((rank < least).to(tl.int64), 0))


@kernel(varying=["layer"])
def post(
    x: tensor, experts: tensor, layer: tensor, header: tensor, asked: tensor, inputs: tensor,
    notes: tensor, taken: tensor, away: tensor,
    WIDTH: constexpr, COLUMNS: constexpr, CHOSEN: constexpr, CHOICES: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens. The last program to finish its part posts the letter's number."""
    take_turn()
    if tl.load(notes + TAKEN) > 0:
        token, column, choice = tl.program_id(0), tl.arange(0, COLUMNS), tl.arange(0, CHOICES)
        values = tl.load(x + token * WIDTH + column, column < WIDTH)
        tl.store(inputs + token * WIDTH + column, values.to(tl.float32), column < WIDTH)
        pair, number = token * CHOSEN + choice, tl.load(notes + SENT) + 1
        expert = tl.load(experts + pair, choice < CHOSEN, -1)
        leaves = tl.load(taken + expert, expert >= 0, 0)
        tl.store(asked + pair, tl.where(leaves > 0, expert, -1), choice < CHOSEN)
        tl.store(away + pair, leaves, choice < CHOSEN)
        tl.store(header + LAYER, layer, token == 0)
        tl.store(header + TOKENS, tl.num_programs(0), token == 0)
        fence()
        tl.debug_barrier()
        tl.store(experts + pair, -1, leaves > 0)
        if tl.atomic_add(notes + ARRIVED, 1, sem="acq_rel") == tl.num_programs(0) - 1:
            fence()
            tl.store(header + POSTED, number)
            tl.store(notes + SENT, number)
            tl.store(notes + ARRIVED, 0)


@kernel()
def await_reply(header: tensor, notes: tensor, patience: tensor) -> None:
    """Grid: one warp. `patience` is in nanoseconds; the interpreter, which has no clock, looks twice."""
    take_turn()
    if tl.load(notes + TAKEN) > 0:
        began = tl.zeros((), tl.int64) if INTERPRETED else globaltimer()
        now, number, replied = began, tl.load(notes + SENT), tl.load(header + REPLIED, volatile=True)
        while (replied != number) & (now - began < patience):
            now = now + 2**33 if INTERPRETED else globaltimer()
            replied = tl.load(header + REPLIED, volatile=True)
        fence()
        tl.store(notes + LATE, 1, replied != number)
        tl.atomic_add(notes + WAITED, now - began)
        credit = tl.load(notes + CREDIT) + tl.load(notes + TAKEN) * tl.load(notes + SAVING) - (now - began)
        tl.store(notes + CREDIT, tl.minimum(credit, MOST_CREDIT))


@kernel()
def add_reply(
    answers: tensor, weights: tensor, out: tensor, notes: tensor, away: tensor,
    WIDTH: constexpr, CHOSEN: constexpr, STEP: constexpr,
) -> None:  # fmt: skip
    """Grid: tokens, column blocks."""
    take_turn()
    if (tl.load(notes + TAKEN) > 0) & (tl.load(notes + LATE) == 0):
        token, column = tl.program_id(0), tl.program_id(1) * STEP + tl.arange(0, STEP)
        total = tl.load(out + token * WIDTH + column, column < WIDTH)
        for choice in tl.static_range(CHOSEN):
            pair = token * CHOSEN + choice
            wanted = (column < WIDTH) & (tl.load(away + pair) > 0)
            answer = tl.load(answers + pair * WIDTH + column, wanted, 0.0, volatile=True)
            total = tl.fma(answer, tl.load(weights + pair), total)
        tl.store(out + token * WIDTH + column, total, column < WIDTH)
