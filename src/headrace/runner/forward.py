"""The work of one pass, in the memory that it has been given."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.backend import Backend
from headrace.kernels.operands import Layout, Matrix
from headrace.layers.decoder import Layer
from headrace.layers.ops import Ops
from headrace.layers.router import Routing
from headrace.layers.scratch import Scratch
from headrace.models.model import Model
from headrace.offload.parking import Shuttle
from headrace.offload.store import Store
from headrace.planner.passes import HEAD_ROWS, PIECE_TOKENS, SEATS, PassPlan
from headrace.runner.batch import Entry, Manifest, Piece
from headrace.runner.inputs import Intake
from headrace.runner.logits import Logits
from headrace.runner.moe import ExpertCall, Supply


class Pass:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        store: Store,
        entries: Sequence[Entry],
        plan: PassPlan,
        scratch: Scratch,
        feed: Supply,
    ) -> None:
        self._model, self._store, self._entries, self.feed = model, store, entries, feed
        self.plan, self._scratch = plan, scratch
        expansion = scratch.take(torch.uint8, plan.expansion_bytes) if plan.expansion_bytes else None
        self._ops = Ops(backend, store.places, scratch, expansion)
        rows = (SEATS, PIECE_TOKENS) if plan.parked else (plan.tokens,)
        self._x = scratch.take(torch.float32, *rows, *model.carried_shape)
        self._answers = scratch.take(torch.float32, plan.tokens * model.expert_width)
        self._padded = store.plan.footprint.pads and 2 < plan.tokens <= PIECE_TOKENS
        self.manifest = Manifest(entries, plan.tokens, padded=self._padded)
        self._data = scratch.take(torch.uint8, len(self.manifest.data))

    @cached_property
    def pieces(self) -> list[Piece]:
        return self.manifest.pieces(self._data)

    @cached_property
    def _shuttle(self) -> Shuttle:
        return Shuttle(self._store.parking, self._x, [piece.rows for piece in self.pieces])

    def close(self) -> None:
        """No copy may be under way once its memory goes back."""
        if self.plan.parked:
            self._store.parking.settle()

    def run(self, intake: Intake, indices: Sequence[int]) -> Iterator[int]:
        """Embed the tokens now, while the first experts travel. The layers run as the result is consumed."""
        self.feed.send_ahead(indices)
        self._data.copy_(intake.data(self.manifest), non_blocking=True)
        for (_, x), found in zip(self._sweep(), intake.embeddings(self.manifest), strict=True):
            with self._scratch.scope():
                self._model.embed(self._ops, [self._upload(*each) for each in found], x)
        return self.layers(indices)

    def layers(self, indices: Iterable[int]) -> Iterator[int]:
        """A layer is finished as the next begins, so a parked piece comes to the card once for both."""
        previous = None
        for done, index in enumerate(indices, 1):
            with self._scratch.scope():
                self._layer(index, previous)
            previous = self._model.layers[index]
            yield done
        for piece, x in self._sweep():
            self._finish(previous, piece, x)

    def write_logits(self, out: Logits) -> None:
        ends = zip(self._entries, accumulate(len(entry.tokens) for entry in self._entries), strict=True)
        rows = np.concatenate([np.arange(end - entry.outputs, end) for entry, end in ends])
        for first in range(0, len(rows), HEAD_ROWS):
            chosen = torch.from_numpy(rows[first : first + HEAD_ROWS])
            with self._scratch.scope():
                x = self._scratch.take(torch.float32, len(chosen), *self._model.carried_shape)
                if self.plan.parked:
                    self._shuttle.select(chosen, x)
                else:
                    torch.index_select(self._x, 0, chosen.to(x.device, non_blocking=True), out=x)
                out[first : first + HEAD_ROWS].take(self._ops.kernels, self._model.logits(self._ops, x))

    def _upload(self, layout: Layout, rows: Tensor) -> Matrix:
        data = self._scratch.take(torch.uint8, rows.numel()).copy_(rows.flatten(), non_blocking=True)
        return Matrix(layout._replace(rows=len(rows)), data)

    def _sweep(self) -> Iterator[tuple[Piece, Tensor]]:
        """Each piece with its residual on the device."""
        residuals = self._shuttle.sweep() if self.plan.parked else (self._x[p.rows] for p in self.pieces)
        return zip(self.pieces, residuals, strict=True)

    def _layer(self, index: int, previous: Layer | None) -> None:
        ops, scratch, layer = self._ops, self._scratch, self._model.layers[index]
        routing = Routing.empty(ops, self.plan.tokens, layer.experts)
        for piece, x in self._sweep():
            self._finish(previous, piece, x)
            with scratch.scope():
                layer.mix(ops, x, piece.batch)
            with scratch.scope():
                layer.route(ops, x, piece.batch, routing[piece.rows])
        if self._padded:
            ops.kernels.dismiss(routing.experts[self.pieces[-1].rows], self.pieces[-1].batch.cells)
        with scratch.scope():
            bank, lane = self._store.plan.footprint.banks[index], self._store.workers.lane_for(self.plan)
            call = ExpertCall(ops, self.feed, self.plan, index, bank, lane)
            call.submit(layer.experts, routing)
            call.collect(self._answer(layer))

    def _finish(self, layer: Layer | None, piece: Piece, x: Tensor) -> None:
        if layer:
            with self._scratch.scope():
                layer.finish(self._ops, x, piece.batch, self._answer(layer)[piece.rows])

    def _answer(self, layer: Layer) -> Tensor:
        return self._answers[: self.plan.tokens * layer.experts.width].view(self.plan.tokens, -1)
