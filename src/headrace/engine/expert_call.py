"""A layer's question to its experts: submitted, then collected.

The host is needed only between the two, and only when it must see the routing to know what to fetch.
"""

import torch
from torch import Tensor

from headrace.blocks.experts import Routing
from headrace.blocks.ops import Ops
from headrace.blocks.scratch import Scratch
from headrace.kernels.operands import Stack, Tiling, Window
from headrace.plan.footprint import Bank
from headrace.plan.passes import PassPlan, expands, most_tiles, tile_rows
from headrace.tiers.feed import Feed


class ExpertCall:
    def __init__(self, ops: Ops, feed: Feed, plan: PassPlan, layer: int, bank: Bank) -> None:
        self._ops, self._feed, self._plan, self._layer, self._bank = ops, feed, plan, layer, bank

    def submit(self, routing: Routing) -> None:
        """Sort the tokens by expert, and send for the experts unless they are on their way."""
        bank, tokens = self._bank, self._plan.tokens
        self._routing = routing
        self._tiling = empty_tiling(self._ops.scratch, bank, tokens)
        self._ops.kernels.sort(routing.experts, self._tiling)
        if self._plan.ahead:
            return
        if bank.chosen == bank.count or self._feed.is_resident(self._layer):
            self._feed.request(self._layer)
        else:
            self._feed.request(self._layer, self._tiling.counts.cpu().numpy() > 0)

    def collect(self, out: Tensor) -> None:
        """Each token's weighted sum of its experts' answers, as the groups arrive."""
        ops, kernels, tiling, routing = self._ops, self._ops.kernels, self._tiling, self._routing
        tiles = self._plan.window_tiles(self._bank)
        out.zero_()
        for experts, stacks in self._feed.take(self._layer):
            gate, up, down = self._expand(experts, stacks) if expands(self._bank, len(out)) else stacks
            with ops.scratch.scope():
                hidden = ops.scratch.take(ops.wide, tiles * tiling.tile_rows, up.layout.rows)
                answers = ops.scratch.take(ops.wide, tiles * tiling.tile_rows, down.layout.rows)
                for skip in range(0, most_tiles(self._bank, len(out), len(experts)), tiles):
                    window = Window(tiling, experts, skip, tiles)
                    kernels.expert_up(routing.inputs, gate, up, window, hidden)
                    kernels.expert_down(hidden, down, window, answers)
                    kernels.combine(answers, routing.weights, window, out)

    def _expand(self, experts: range, stacks: list[Stack]) -> list[Stack]:
        """The group as 16-bit values, each matrix in the format of the activations that it meets."""
        ops, counts = self._ops, self._tiling.counts[experts.start : experts.stop]
        assert ops.expansion is not None
        return ops.expansion.experts(stacks, [ops.narrow, ops.narrow, ops.wide], counts)


def empty_tiling(scratch: Scratch, bank: Bank, tokens: int) -> Tiling:
    rows, tiles = tile_rows(bank, tokens), most_tiles(bank, tokens, bank.count)
    return Tiling(
        rows,
        first_tile=scratch.take(torch.int32, bank.count + 1),
        counts=scratch.take(torch.int32, bank.count),
        expert_of_tile=scratch.take(torch.int32, tiles),
        token_of_row=scratch.take(torch.int32, tiles * rows),
        row_of_pair=scratch.take(torch.int32, tokens, bank.chosen),
    )
