"""Leaving some absent experts to the CPU lane, and taking in its answers."""

import time

import torch
from torch import Tensor

from headrace.kernels import mailbox as words
from headrace.kernels.mailbox import CROSSING, RENEWAL, STRIDE, Mailbox
from headrace.kernels.operands import NOBODY


class DelegatingKernels:
    def apportion(
        self, counts: Tensor, owners: Tensor, first_in_ram: int, turn: Tensor, box: Mailbox
    ) -> None:
        """The lane takes the absent experts with the fewest tokens, while that shortens the longer wait.

        `turn` counts the layer's calls. Ties go another way with each, so that any expert may get a slot.
        """
        notes, tokens, now = box.notes.tolist(), counts.tolist(), int(turn.add_(1))
        absent = {expert for expert, count in enumerate(tokens) if count} - set(owners.tolist())
        link, lane, taken = CROSSING * len(absent), 0, []
        for expert in sorted(absent, key=lambda e: (tokens[e], (e + STRIDE * now) % len(tokens))):
            if expert >= first_in_ram and not notes[words.LATE]:
                lane += notes[words.FIRST_PRICE] + notes[words.NEXT_PRICE] * (tokens[expert] - 1)
                if lane >= link or (link == CROSSING and now % RENEWAL == 0):
                    break
                link -= CROSSING
                taken.append(expert)
        box.taken[: len(tokens)].zero_()[taken] = 1
        box.notes[words.TAKEN] = len(taken)

    def post(self, layer: int, inputs: Tensor, experts: Tensor, box: Mailbox) -> None:
        """Send the lane its pairs, if it has any, and strike them from `experts` [tokens, chosen]."""
        if box.notes[words.TAKEN]:
            pairs = experts.view(-1)
            box.away[: len(pairs)] = away = (pairs != NOBODY) & (box.taken[pairs] > 0)
            box.experts[: len(pairs)] = pairs.where(away, NOBODY)
            box.inputs[: inputs.numel()] = inputs.flatten()
            pairs[away] = NOBODY
            box.notes[words.SENT] += 1
            box.header[words.LAYER], box.header[words.TOKENS] = layer, len(inputs)
            box.header[words.POSTED] = box.notes[words.SENT]

    def await_reply(self, box: Mailbox, seconds: float) -> None:
        """After so long, note that it is late."""
        if box.notes[words.TAKEN]:
            began = time.monotonic_ns()
            while box.header[words.REPLIED] != box.notes[words.SENT] and not box.notes[words.LATE]:
                box.notes[words.LATE] = time.monotonic_ns() - began > 1e9 * seconds
                time.sleep(0)
            box.notes[words.WAITED] += time.monotonic_ns() - began

    def add_reply(self, weights: Tensor, box: Mailbox, out: Tensor) -> None:
        """Add each of the lane's answers, weighted, to its token in `out`."""
        if box.notes[words.TAKEN] and not box.notes[words.LATE]:
            tokens, choices = torch.nonzero(box.away[: weights.numel()].view_as(weights), as_tuple=True)
            answers = box.answers[: weights.numel() * out.shape[1]].view(*weights.shape, -1)
            out.index_add_(0, tokens, answers[tokens, choices] * weights[tokens, choices, None])
