"""Leaving some absent experts to the CPU lane, and taking in its answers."""

import time

import torch
from torch import Tensor

from headrace.kernels import mailbox as words
from headrace.kernels.mailbox import CROSSING, MOST_CREDIT, RENEWAL, STAGED_RENEWAL, STRIDE, Mailbox
from headrace.kernels.operands import NOBODY


class DelegatingKernels:
    def apportion(
        self, counts: Tensor, owners: Tensor, first_in_ram: int, staged: bool, turn: Tensor, box: Mailbox
    ) -> None:
        """The lane takes the absent experts with the fewest tokens, while that shortens the longer wait.

        If they must be `staged`, the CPU spends time on those that it leaves, too.
        `turn` counts the layer's calls. Ties go another way with each, so that any expert may get a slot.
        """
        notes, tokens, now = box.notes.tolist(), counts.tolist(), int(turn.add_(1))
        absent = {expert for expert, count in enumerate(tokens) if count} - set(owners.tolist())
        staging, kept = (
            staged * notes[words.STAGING_PRICE],
            now % (STAGED_RENEWAL if staged else RENEWAL) == 0,
        )
        left, lane, taken = len(absent), 0, []
        for expert in sorted(absent, key=lambda e: (tokens[e], (e + STRIDE * now) % len(tokens))):
            if expert >= first_in_ram and not notes[words.LATE] and notes[words.CREDIT] > 0:
                lane += (price := notes[words.FIRST_PRICE] + notes[words.NEXT_PRICE] * (tokens[expert] - 1))
                gains = price < staging or lane + staging * (left - 1) < CROSSING * left
                if not gains or left <= kept:
                    break
                left -= 1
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
            waited, notes = time.monotonic_ns() - began, box.notes
            notes[words.WAITED] += waited
            credit = notes[words.CREDIT] + notes[words.TAKEN] * notes[words.SAVING] - waited
            notes[words.CREDIT] = credit.clamp(max=MOST_CREDIT)

    def add_reply(self, weights: Tensor, box: Mailbox, out: Tensor) -> None:
        """Add each of the lane's answers, weighted, to its token in `out`."""
        if box.notes[words.TAKEN] and not box.notes[words.LATE]:
            tokens, choices = torch.nonzero(box.away[: weights.numel()].view_as(weights), as_tuple=True)
            answers = box.answers[: weights.numel() * out.shape[1]].view(*weights.shape, -1)
            out.index_add_(0, tokens, answers[tokens, choices] * weights[tokens, choices, None])
