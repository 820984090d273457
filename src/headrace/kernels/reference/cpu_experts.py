"""Leaving some absent experts to the CPU lane, and taking in its answers."""

import time

import torch
from torch import Tensor

from headrace.kernels import task_queue as words
from headrace.kernels.operands import NO_EXPERT
from headrace.kernels.task_queue import (
    MAX_CREDIT,
    REFRESH_PERIOD,
    STAGED_REFRESH_PERIOD,
    STRIDE,
    TRANSFER_COST,
    TaskQueue,
)


class DelegatingKernels:
    def assign_cpu_experts(
        self, counts: Tensor, owners: Tensor, first_in_ram: int, staged: bool, turn: Tensor, box: TaskQueue
    ) -> None:
        """The lane takes the absent experts with the fewest tokens, while that shortens the longer wait.

        If they must be `staged`, the CPU spends time on those that it leaves, too.
        `turn` counts the layer's calls. Ties go another way with each, so that any expert may get a slot.
        """
        counters, tokens, now = box.counters.tolist(), counts.tolist(), int(turn.add_(1))
        absent = {expert for expert, count in enumerate(tokens) if count} - set(owners.tolist())
        staging, kept = (
            staged * counters[words.STAGING_COST],
            now % (STAGED_REFRESH_PERIOD if staged else REFRESH_PERIOD) == 0,
        )
        left, lane, taken = len(absent), 0, []
        for expert in sorted(absent, key=lambda e: (tokens[e], (e + STRIDE * now) % len(tokens))):
            if expert >= first_in_ram and not counters[words.TIMED_OUT] and counters[words.CREDIT] > 0:
                lane += (
                    price := counters[words.FIRST_TOKEN_COST]
                    + counters[words.EXTRA_TOKEN_COST] * (tokens[expert] - 1)
                )
                gains = price < staging or lane + staging * (left - 1) < TRANSFER_COST * left
                if not gains or left <= kept:
                    break
                left -= 1
                taken.append(expert)
        box.expert_on_cpu[: len(tokens)].zero_()[taken] = 1
        box.counters[words.ASSIGNED] = len(taken)

    def submit_cpu_request(self, layer: int, inputs: Tensor, experts: Tensor, box: TaskQueue) -> None:
        """Send the lane its pairs, if it has any, and strike them from `experts` [tokens, top_k]."""
        if box.counters[words.ASSIGNED]:
            pairs = experts.view(-1)
            box.pair_on_cpu[: len(pairs)] = pair_on_cpu = (pairs != NO_EXPERT) & (
                box.expert_on_cpu[pairs] > 0
            )
            box.experts[: len(pairs)] = pairs.where(pair_on_cpu, NO_EXPERT)
            box.inputs[: inputs.numel()] = inputs.flatten()
            pairs[pair_on_cpu] = NO_EXPERT
            box.counters[words.SENT] += 1
            box.header[words.LAYER], box.header[words.TOKENS] = layer, len(inputs)
            box.header[words.REQUEST_ID] = box.counters[words.SENT]

    def wait_cpu_reply(self, box: TaskQueue, seconds: float) -> None:
        """After so long, note that it is late."""
        if box.counters[words.ASSIGNED]:
            began = time.monotonic_ns()
            while (
                box.header[words.REPLY_ID] != box.counters[words.SENT] and not box.counters[words.TIMED_OUT]
            ):
                box.counters[words.TIMED_OUT] = time.monotonic_ns() - began > 1e9 * seconds
                time.sleep(0)
            waited, counters = time.monotonic_ns() - began, box.counters
            counters[words.WAIT_NS] += waited
            credit = counters[words.CREDIT] + counters[words.ASSIGNED] * counters[words.SAVED_NS] - waited
            counters[words.CREDIT] = credit.clamp(max=MAX_CREDIT)

    def add_cpu_outputs(self, weights: Tensor, box: TaskQueue, out: Tensor) -> None:
        """Add each of the lane's answers, weighted, to its token in `out`."""
        if box.counters[words.ASSIGNED] and not box.counters[words.TIMED_OUT]:
            tokens, choices = torch.nonzero(
                box.pair_on_cpu[: weights.numel()].view_as(weights), as_tuple=True
            )
            outputs = box.outputs[: weights.numel() * out.shape[1]].view(*weights.shape, -1)
            out.index_add_(0, tokens, outputs[tokens, choices] * weights[tokens, choices, None])
