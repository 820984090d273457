"""The device's side of CPU experts: it assigns some missed experts to the CPU, and adds their outputs."""

import time

from torch import Tensor

from headrace.kernels import task_queue as words
from headrace.kernels.operands import NO_EXPERT
from headrace.kernels.task_queue import (
    MAX_CREDIT,
    REFRESH_PERIOD,
    STAGED_REFRESH_PERIOD,
    TIE_BREAK_STRIDE,
    TRANSFER_COST,
    TaskQueue,
)


class CpuExpertKernels:
    def assign_cpu_experts(
        self, counts: Tensor, owners: Tensor, first_in_ram: int, staged: bool, calls: Tensor, queue: TaskQueue
    ) -> None:
        """Gives the CPU the missed experts with the fewest tokens, while that shortens the layer's time.

        Meanwhile the device fetches and computes the others. If the layer is `staged`, the CPU also spends
        time copying those. `calls` counts the layer's calls, and rotates the order that
        breaks ties, so that every expert can enter the cache.
        """
        counters, tokens, now = queue.counters.tolist(), counts.tolist(), int(calls.add_(1))
        missed = {expert for expert, count in enumerate(tokens) if count} - set(owners.tolist())
        staging = staged * counters[words.STAGING_COST]
        min_transfers = now % (STAGED_REFRESH_PERIOD if staged else REFRESH_PERIOD) == 0
        computing = counters[words.COMPUTE_COST] * sum(map(bool, tokens))
        remaining, cpu_cost, assigned = len(missed), -computing, []
        for expert in sorted(missed, key=lambda e: (tokens[e], (e + TIE_BREAK_STRIDE * now) % len(tokens))):
            if expert >= first_in_ram and not counters[words.TIMED_OUT] and counters[words.CREDIT] > 0:
                extra_tokens = tokens[expert] - 1
                cost = counters[words.FIRST_TOKEN_COST] + counters[words.EXTRA_TOKEN_COST] * extra_tokens
                cpu_cost += cost
                faster = cost < staging or cpu_cost + staging * (remaining - 1) < TRANSFER_COST * remaining
                if not faster or remaining <= min_transfers:
                    break
                remaining -= 1
                assigned.append(expert)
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

    def wait_cpu_reply(self, queue: TaskQueue, seconds: float) -> None:
        """Waits for the reply, and updates the CPU's credit. Sets `TIMED_OUT` after `seconds`."""
        if queue.counters[words.ASSIGNED]:
            began, counters = time.monotonic_ns(), queue.counters
            while queue.header[words.REPLY_ID] != counters[words.SENT] and not counters[words.TIMED_OUT]:
                counters[words.TIMED_OUT] = time.monotonic_ns() - began > 1e9 * seconds
                time.sleep(0)
            waited = time.monotonic_ns() - began
            counters[words.WAIT_NS] += waited
            credit = counters[words.CREDIT] + counters[words.ASSIGNED] * counters[words.SAVED_NS] - waited
            counters[words.CREDIT] = credit.clamp(max=MAX_CREDIT)

    def add_cpu_outputs(self, weights: Tensor, queue: TaskQueue, out: Tensor) -> None:
        """Adds the CPU's expert outputs, times their routing weights, to their tokens in `out`."""
        if queue.counters[words.ASSIGNED] and not queue.counters[words.TIMED_OUT]:
            tokens, choices = queue.pair_on_cpu[: weights.numel()].view_as(weights).nonzero(as_tuple=True)
            outputs = queue.outputs[: weights.numel() * out.shape[1]].view(*weights.shape, -1)
            out.index_add_(0, tokens, outputs[tokens, choices] * weights[tokens, choices, None])
