"""The work of one pass, in the memory that it has been given."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from headrace.blocks.ops import Ops
from headrace.blocks.router import Routing
from headrace.blocks.scratch import Scratch
from headrace.engine.batching import Entry, Manifest, Piece
from headrace.engine.expert_call import ExpertCall
from headrace.engine.intake import Intake
from headrace.engine.logits import Logits
from headrace.kernels.backend import Backend
from headrace.kernels.operands import Layout, Matrix
from headrace.models.model import Model
from headrace.plan.passes import HEAD_ROWS, PIECE_TOKENS, PassPlan
from headrace.tiers.card_feed import CardFeed
from headrace.tiers.feed import Feed
from headrace.tiers.store import Store


class Pass:
    def __init__(
        self,
        model: Model,
        backend: Backend,
        store: Store,
        entries: Sequence[Entry],
        plan: PassPlan,
        scratch: Scratch,
        feed: Feed | CardFeed,
    ) -> None:
        self._model, self._store, self._entries, self.feed = model, store, entries, feed
        self.plan, self._scratch = plan, scratch
        expansion = scratch.take(torch.uint8, plan.expansion_bytes) if plan.expansion_bytes else None
        self._ops = Ops(backend, store.places, scratch, expansion)
        self.x = scratch.take(torch.float32, plan.tokens, *model.carried_shape)
        self._padded = store.plan.footprint.pads and 2 < plan.tokens <= PIECE_TOKENS
        self.manifest = Manifest(entries, plan.tokens, padded=self._padded)
        self._data = scratch.take(torch.uint8, len(self.manifest.data))

    @cached_property
    def pieces(self) -> list[Piece]:
        return self.manifest.pieces(self._data)

    def embed(self, intake: Intake) -> None:
        self._data.copy_(intake.data(self.manifest), non_blocking=True)
        for piece, found in zip(self.pieces, intake.embeddings(self.manifest), strict=True):
            with self._scratch.scope():
                self._model.embed(self._ops, [self._upload(*each) for each in found], self.x[piece.rows])

    def layers(self, indices: Iterable[int]) -> Iterator[int]:
        for done, index in enumerate(indices, 1):
            with self._scratch.scope():
                self._layer(index)
            yield done

    def write_logits(self, out: Logits) -> None:
        ends = zip(self._entries, accumulate(len(entry.tokens) for entry in self._entries), strict=True)
        rows = np.concatenate([np.arange(end - entry.outputs, end) for entry, end in ends])
        for first in range(0, len(rows), HEAD_ROWS):
            chosen = torch.from_numpy(rows[first : first + HEAD_ROWS]).to(self.x.device, non_blocking=True)
            with self._scratch.scope():
                x = self._scratch.take(torch.float32, len(chosen), *self.x.shape[1:])
                torch.index_select(self.x, 0, chosen, out=x)
                own, logits = out[first : first + HEAD_ROWS], self._model.logits(self._ops, x)
                self._ops.kernels.peaks(logits, peaks := logits.new_empty(own.peaks.shape))
                own.values.copy_(logits, non_blocking=True)
                own.peaks.copy_(peaks)  # this waits for both

    def _upload(self, layout: Layout, rows: Tensor) -> Matrix:
        data = self._scratch.take(torch.uint8, rows.numel()).copy_(rows.flatten(), non_blocking=True)
        return Matrix(layout._replace(rows=len(rows)), data)

    def _layer(self, index: int) -> None:
        ops, scratch, x, layer = self._ops, self._scratch, self.x, self._model.layers[index]
        routing = Routing.empty(ops, len(x), layer.experts)
        answer = scratch.take(torch.float32, len(x), layer.experts.width)
        for piece in self.pieces:
            with scratch.scope():
                layer.mix(ops, x[piece.rows], piece.batch)
            with scratch.scope():
                layer.route(ops, x[piece.rows], piece.batch, routing[piece.rows])
        if self._padded:
            ops.kernels.dismiss(routing.experts[self.pieces[-1].rows], self.pieces[-1].batch.cells)
        with scratch.scope():
            bank, lane = self._store.plan.footprint.banks[index], self._store.lane_for(self.plan)
            call = ExpertCall(ops, self.feed, self.plan, index, bank, lane)
            call.submit(layer.experts, routing)
            call.collect(answer)
        for piece in self.pieces:
            with scratch.scope():
                layer.finish(ops, x[piece.rows], piece.batch, answer[piece.rows])
