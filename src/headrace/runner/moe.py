"""A layer's question to its experts: submitted, then collected.

The host is needed only between the two, and only when it is the one to fetch what the router chose.
"""

from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from headrace.kernels.operands import Stack, Tiling, Window
from headrace.layers.experts import Experts
from headrace.layers.ops import Ops
from headrace.layers.router import Routing
from headrace.layers.scratch import Scratch
from headrace.offload.lane import Lane
from headrace.planner.footprint import Bank
from headrace.planner.passes import PassPlan, expands, most_tiles, tile_rows


class Supply(Protocol):
    def send_ahead(self, layers: Iterable[int]) -> None: ...

    def ask(self, layer: int, tiling: Tiling) -> None: ...

    def take(self, layer: int) -> Iterator[tuple[range, list[Stack]]]: ...


class ExpertCall:
    def __init__(
        self, ops: Ops, feed: Supply, plan: PassPlan, layer: int, bank: Bank, lane: Lane | None = None
    ) -> None:
        self._lane = lane if lane and layer in lane.desk.layers else None
        self._ops, self._feed, self._plan, self._layer, self._bank = ops, feed, plan, layer, bank
        self._rounds = bank.rounded_bytes > 0 and expands(bank, plan.tokens)

    def submit(self, experts: Experts, routing: Routing) -> None:
        """Sort the tokens by expert, and send for the experts unless they are on their way."""
        bank, tokens = self._bank, self._plan.tokens
        self._experts, self._routing = experts, routing
        self._tiling = empty_tiling(self._ops.scratch, bank, tokens)
        self._ops.kernels.sort(routing.experts, self._tiling)
        if self._lane:
            self._lane.delegate(self._ops.kernels, self._layer, routing, self._tiling.counts)
            self._ops.kernels.sort(routing.experts, self._tiling)  # what it has left
        self._feed.ask(self._layer, self._tiling)

    def collect(self, out: Tensor) -> None:
        """Each token's weighted sum of its experts' answers, as the groups arrive."""
        ops, kernels, tiling, routing = self._ops, self._ops.kernels, self._tiling, self._routing
        tiles, activation = self._plan.window_tiles(self._bank), self._experts.activation
        hidden = ops.scratch.take(ops.wide, tiles * tiling.tile_rows, self._experts.hidden)
        answers = ops.scratch.take(ops.wide, tiles * tiling.tile_rows, self._experts.width)
        inputs, rounded = routing.inputs, None
        if self._rounds:
            kernels.round_rows(routing.inputs, inputs := ops.room_for_integers(routing.inputs))
            rounded = ops.room_for_integers(hidden)
        for experts, stacks in self._feed.take(self._layer):
            *gate, up, down = self._ready(experts, stacks)
            for skip in range(0, most_tiles(self._bank, self._plan.tokens, len(experts)), tiles):
                window = Window(tiling, experts, skip, tiles)
                kernels.expert_up(inputs, activation, gate[0] if gate else None, up, window, hidden)
                if rounded is not None:
                    kernels.round_rows(hidden, rounded, window)
                kernels.expert_down(hidden if rounded is None else rounded, down, window, answers)
                kernels.combine(answers, routing.weights, window, out)
        if self._lane:
            self._lane.collect(kernels, routing, out)

    def _ready(self, experts: range, stacks: list[Stack]) -> list[Stack]:
        """With their scales and biases and, in a long pass, in the format of the activations they meet."""
        ops = self._ops
        if expands(self._bank, self._plan.tokens):
            assert ops.expansion is not None
            dtypes = (
                [torch.int8] * len(stacks) if self._rounds else [ops.narrow] * (len(stacks) - 1) + [ops.wide]
            )
            stacks = ops.expansion.experts(stacks, dtypes, self._tiling.counts[experts.start : experts.stop])
        parts = zip(stacks, self._experts.projections, strict=True)
        return [stack._replace(affine=projection.affine(ops)) for stack, projection in parts]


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
