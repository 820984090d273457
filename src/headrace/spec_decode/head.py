"""A draft head's step: one token through its one layer, in the memory of short passes."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import Matrix, Span, Spans, Stack, Tiling
from headrace.layers.draft_head import DraftHead
from headrace.layers.ops import Batch, Ops
from headrace.layers.router import Routing
from headrace.planner.footprint import bank_of
from headrace.runner.model_runner import Walker
from headrace.runner.moe import ExpertCall


class HeadStep:
    def __init__(self, walker: Walker, head: DraftHead) -> None:
        self._walker, self._head, self._plan = walker, head, walker.store.plan.for_pass(1)
        self._bank, self._feed = bank_of(head.experts, walker.backend), _Resident(walker, head)
        self._table, device = walker.model.tables[0], walker.backend.device
        # The token's id, position and cell, its span, and its embedding: all that changes from step to step.
        sizes = [32, 32, self._table.layout.row_bytes]
        self._sent = torch.zeros(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._received = torch.zeros_like(self._sent, device=device)
        self._on_host = [part.numpy() for part in self._sent.split(sizes)]
        self._on_card = self._received.split(sizes)
        self._best = torch.zeros(2, device=device)
        self._graph: torch.cuda.CUDAGraph | None = None
        if device.type == "cuda":
            self(0, 0, 0)  # to compile its kernels, while no sequence has cells
            self._graph = walker.graphs.capture(self._launch)

    def __call__(self, token: int, position: int, first_cell: int) -> tuple[int, float]:
        """What is likeliest to follow the token, and its probability. The cell before must be written."""
        place, span, embedding = self._on_host
        place.view(np.int64)[:3] = token, position, first_cell + position
        span.view(np.int32)[: len(Span._fields)] = Span(0, 1, first_cell, position, 0, 0)
        self._walker.store.link.drives.rows(self._table.tensor, np.array([token]), embedding[None])
        self._walker.backend.activate()
        self._received.copy_(self._sent, non_blocking=True)
        if self._graph:
            self._graph.replay()
        else:
            self._launch()
        guess, probability = self._best.tolist()
        return int(guess), probability

    def _logits(self, ops: Ops) -> Tensor:
        model, head, take = self._walker.model, self._head, ops.scratch.take
        place, span, embedding = self._on_card
        spans = Spans(span.view(torch.int32)[None, : len(Span._fields)], 1)
        ids, positions, cells = place.view(torch.int64)[:3, None]
        batch, x = Batch(ids, positions, cells, spans, spans), take(torch.float32, 1, *model.carried_shape)
        routing, answer = Routing.empty(ops, 1, head.experts), take(torch.float32, 1, head.experts.width)
        model.embed(ops, [Matrix(self._table.layout._replace(rows=1), embedding)], x)
        head.mix(ops, x, batch)
        head.route(ops, x, batch, routing)
        call = ExpertCall(ops, self._feed, self._plan, 0, self._bank)
        call.submit(head.experts, routing)
        call.collect(answer)
        head.finish(ops, x, batch, answer)
        return head.logits(ops, x)[0]

    def _launch(self) -> None:
        walker = self._walker
        with walker.workspaces.occupy(self._plan) as workspace:
            logits = self._logits(Ops(walker.backend, walker.store.places, workspace.scratch, None))
            peak, guess = logits.max(0)
            self._best[0], self._best[1] = guess, 1 / logits.sub_(peak).exp_().sum()


class _Resident:
    """A feed of experts that never leave the card."""

    def __init__(self, walker: Walker, head: DraftHead) -> None:
        store, count = walker.store, head.experts.count
        self._experts, self._stacks = range(count), []
        for weight in head.experts.matrices:
            data = store.places.matrices[head.stacks[weight.tensor.name]].data
            first = store.address(data) + weight.first_row * weight.layout.row_bytes
            addresses = first + len(data) // count * torch.arange(count, device=data.device)
            self._stacks.append(Stack(weight.layout, store.arena, addresses))

    def send_ahead(self, layers: Iterable[int]) -> None:
        """There is nothing to send for."""

    def ask(self, layer: int, tiling: Tiling) -> None:
        """Nor once the router has spoken."""

    def take(self, layer: int) -> Iterator[tuple[range, list[Stack]]]:
        yield self._experts, self._stacks
