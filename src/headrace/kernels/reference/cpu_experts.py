"""The device's side of CPU experts: it assigns some missed experts to the CPU, and adds their outputs."""

import time

from torch import Tensor

from headrace.kernels import task_queue as words
from headrace.kernels.operands import NO_EXPERT
from headrace.kernels.task_queue import (
    MAX_CREDIT,
    NO_SLOWDOWN,
    REFRESH_PERIOD,
    STAGED_REFRESH_PERIOD,
    TIE_BREAK_STRIDE,
    TRANSFER_COST,
    TaskQueue,
)

CPU_COSTS = words.FIRST_TOKEN_COST, words.EXTRA_TOKEN_COST


class CpuExpertKernels:
    def assign_cpu_experts(
        self, counts: Tensor, owners: Tensor, first_in_ram: int, staged: bool, calls: Tensor,
        slowdown: Tensor, queue: TaskQueue,
    ) -> None:  # fmt: skip
        """Gives the CPU the missed experts with the fewest tokens, while that shortens the layer's time.

        Meanwhile the device fetches and computes the others. If the layer is `staged`, the CPU also spends
        time copying those. `calls` counts the layer's calls, and rotates the order that
        breaks ties, so that every expert can enter the cache. A `slowdown` wears off a little with each call,
        or a CPU that gets no experts could never show that it has recovered.
        """
        counters, tokens, now = queue.counters.tolist(), counts.tolist(), int(calls.add_(1))
        missed = {expert for expert, count in enumerate(tokens) if count} - set(owners.tolist())
        staging = staged * counters[words.STAGING_COST]
        min_transfers = now % (STAGED_REFRESH_PERIOD if staged else REFRESH_PERIOD) == 0
        computing = counters[words.COMPUTE_COST] * sum(map(bool, tokens))
        remaining, cpu_cost, assigned = len(missed), -computing, []
        factor = int(slowdown.sub_(int(slowdown > NO_SLOWDOWN)))
        first, extra = (counters[word] * factor // NO_SLOWDOWN for word in CPU_COSTS)
        for expert in sorted(missed, key=lambda e: (tokens[e], (e + TIE_BREAK_STRIDE * now) % len(tokens))):
            if expert >= first_in_ram and not counters[words.TIMED_OUT] and counters[words.CREDIT] > 0:
                cost = first + extra * (tokens[expert] - 1)
                busy = cpu_cost + cost + staging * (remaining - 1)
                if not (cost < staging or busy < TRANSFER_COST * remaining) or remaining <= min_transfers:
                    break
                remaining, cpu_cost = remaining - 1, cpu_cost + cost
                assigned.append(expert)
        late = max(0, cpu_cost + (staging - TRANSFER_COST) * remaining)
        queue.counters[words.EXPECTED_WAIT_NS] = late * counters[words.TRANSFER_NS] // TRANSFER_COST
        queue.expert_on_cpu[: len(tokens)].zero_()[assigned] = 1
        queue.counters[words.ASSIGNED] = len(assigned)

    def submit_cpu_request(self, layer: int, inputs: Tensor, experts: Tensor, queue: TaskQueue) -> None:
        """Sends the CPU its (token, expert) pairs, if any, and masks them in `experts` [tokens, top_k]."""
        if queue.counters[words.ASSIGNED]:
            pairs = experts.view(-1)
            on_cpu = (pairs != NO_EXPERT) & (queue.expert_on_cpu[pairs] > 0)
            queue.pair_on_cpu[: len(pairs)] = on_cpu
            queue.experts[: len(pairs)] = pairs.where(on_cpu, NO_EXPERT)
            queue.inputs[: inputs.numel()] = inputs.flatten()
            pairs[on_cpu] = NO_EXPERT
            queue.counters[words.SENT] += 1
            queue.header[words.LAYER], queue.header[words.TOKENS] = layer, len(inputs)
            queue.header[words.REQUEST_ID] = queue.counters[words.SENT]

    def wait_cpu_reply(self, queue: TaskQueue, slowdown: Tensor, seconds: float) -> None:
        """Waits for the reply, and updates the credit and `slowdown`. Sets `TIMED_OUT` after `seconds`."""
        if queue.counters[words.ASSIGNED]:
            began, waited, counters = time.monotonic_ns(), 0, queue.counters
            while queue.header[words.REPLY_ID] != counters[words.SENT] and not counters[words.TIMED_OUT]:
                time.sleep(0)
                waited = time.monotonic_ns() - began
                counters[words.TIMED_OUT] = waited > 1e9 * seconds
            if counters[words.TRANSFER_NS]:
                slowdown += (waited - counters[words.EXPECTED_WAIT_NS]).sign() * (
                    slowdown // words.SLOWDOWN_STEPS
                )
                slowdown.clamp_(words.MIN_SLOWDOWN, words.MAX_SLOWDOWN)
            counters[words.WAIT_NS] += waited
            credit = counters[words.CREDIT] + counters[words.ASSIGNED] * counters[words.SAVED_NS] - waited
            counters[words.CREDIT] = credit.clamp(max=MAX_CREDIT)

    def add_cpu_outputs(self, weights: Tensor, queue: TaskQueue, out: Tensor) -> None:
        """Adds the CPU's expert outputs, times their routing weights, to their tokens in `out`."""
        if queue.counters[words.ASSIGNED] and not queue.counters[words.TIMED_OUT]:
            tokens, choices = queue.pair_on_cpu[: weights.numel()].view_as(weights).nonzero(as_tuple=True)
            outputs = queue.outputs[: weights.numel() * out.shape[1]].view(*weights.shape, -1)
            out.index_add_(0, tokens, outputs[tokens, choices] * weights[tokens, choices, None])
