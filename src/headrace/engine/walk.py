"""The one walk: every token of a ragged batch goes through a layer before any goes through the next.

Prefill, decode and the checking of drafts differ only in their entries.
"""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

import numpy as np
import torch
from torch import Tensor

from headrace.blocks.ops import Ops
from headrace.blocks.router import Routing
from headrace.blocks.weights import State, Weight
from headrace.engine.batching import Entry, cut
from headrace.engine.expert_call import ExpertCall
from headrace.engine.state import StatePool
from headrace.errors import HeadraceError
from headrace.kernels.backend import Backend
from headrace.kernels.operands import Matrix
from headrace.models.model import Model
from headrace.plan.passes import HEAD_ROWS, PIECE_TOKENS, PassPlan
from headrace.tiers.feed import Feed
from headrace.tiers.link import Marker
from headrace.tiers.store import Store
from headrace.tiers.workspace import Workspace, Workspaces

LAYERS_AHEAD = 3  # of the card: enough to hide the host's hiccups, and few enough for a prompt cancel


class Walker:
    """A model on a device."""

    def __init__(self, model: Model, backend: Backend, store: Store) -> None:
        self.model, self.backend, self.store = model, backend, store
        states = {key: array for key, array in store.places.arrays.items() if isinstance(key, State)}
        self.pool = StatePool(store.plan.context, states)
        self._workspaces = Workspaces(store)

    def walk(self, entries: Sequence[Entry], out: Tensor) -> Generator[int, None, None]:
        """Yield the count of layers done, then write the entries' logits to `out` on the host, and commit.

        Closed early or failing, it leaves every sequence as it was.
        """
        with self.begin(entries) as current:
            marks: deque[Marker] = deque()
            for done in current.layers(range(len(self.model.layers))):
                marks.append(self.store.link.mark())
                if len(marks) > LAYERS_AHEAD and (mark := marks.popleft()):
                    mark.synchronize()
                yield done
            current.write_logits(out)
            if not out.sum().isfinite():
                path = self.model.source.file.path
                raise HeadraceError(f"{path} gave logits that are not finite; its weights may be damaged")
            for entry in entries:
                self.pool.commit(entry.sequence, entry.tokens, entry.carries, entry.own_snapshots)

    @contextmanager
    def begin(self, entries: Sequence[Entry]) -> Iterator["Pass"]:
        """A pass with its memory, and its tokens embedded."""
        self.backend.activate()
        plan = self.store.plan.for_pass(sum(len(entry.tokens) for entry in entries))
        guest = self._workspaces.on_loan
        with self._workspaces.occupy(plan) as workspace:
            self.pool.reserve({entry.sequence: entry.positions.stop for entry in entries})
            try:
                with self._carrying(entries), closing(Feed(self.store, plan, workspace, guest=guest)) as feed:
                    yield Pass(self, entries, plan, workspace, feed)
            finally:
                for entry in entries:
                    entry.sequence.reserved = len(entry.sequence.tokens)

    def _carrying(self, entries: Sequence[Entry]) -> AbstractContextManager[None]:
        """Slots for the carries that the entries read and write. A new sequence reads none."""
        carries = [
            entry.sequence.carries[entry.positions.start] for entry in entries if entry.sequence.tokens
        ]
        for entry in entries:
            entry.carries.update(
                self.pool.carries_for(entry.sequence, {*entry.own_snapshots, entry.positions.stop})
            )
            carries += entry.carries.values()
        return self.pool.slots.seated(carries)


class Pass:
    def __init__(
        self, walker: Walker, entries: Sequence[Entry], plan: PassPlan, workspace: Workspace, feed: Feed
    ) -> None:
        self._model, self._store = walker.model, walker.store
        self._entries, self._plan, self._feed = entries, plan, feed
        scratch = self._scratch = workspace.scratch
        expansion = scratch.take(torch.uint8, plan.expansion_bytes) if plan.expansion_bytes else None
        self._ops = Ops(walker.backend, walker.store.places, scratch, expansion)
        self.pieces = cut(entries, PIECE_TOKENS, scratch)
        self.x = scratch.take(torch.float32, plan.tokens, *self._model.carried_shape)
        self._embed()

    def layers(self, indices: Iterable[int]) -> Iterator[int]:
        indices = list(indices)
        if self._plan.ahead:
            for index in indices:
                self._feed.request(index)
        for done, index in enumerate(indices, 1):
            with self._scratch.scope():
                self._layer(index)
            yield done

    def write_logits(self, out: Tensor) -> None:
        ends = np.cumsum([len(entry.tokens) for entry in self._entries])
        rows = np.concatenate(
            [np.arange(end - e.outputs, end) for e, end in zip(self._entries, ends, strict=True)]
        )
        for first in range(0, len(rows), HEAD_ROWS):
            chosen = torch.from_numpy(rows[first : first + HEAD_ROWS]).to(self.x.device)
            with self._scratch.scope():
                x = self._scratch.take(torch.float32, len(chosen), *self.x.shape[1:])
                torch.index_select(self.x, 0, chosen, out=x)
                out[first : first + HEAD_ROWS] = self._model.logits(self._ops, x)

    def _embed(self) -> None:
        ids = np.concatenate([entry.tokens for entry in self._entries])
        for piece in self.pieces:
            with self._scratch.scope():
                rows = [self._look_up(table, ids[piece.rows]) for table in self._model.tables]
                self._model.embed(self._ops, rows, self.x[piece.rows])

    def _look_up(self, table: Weight, ids: np.ndarray) -> Matrix:
        layout, rows = table.layout._replace(rows=len(ids)), table.tensor.bytes.reshape(table.rows, -1)[ids]
        data = self._scratch.take(torch.uint8, layout.nbytes)
        return Matrix(layout, data.copy_(torch.from_numpy(rows).flatten(), non_blocking=True))

    def _layer(self, index: int) -> None:
        ops, scratch, x, layer = self._ops, self._scratch, self.x, self._model.layers[index]
        tokens, width, chosen = len(x), layer.experts.width, layer.experts.chosen
        routing = Routing(
            scratch.take(ops.narrow, tokens, width),
            scratch.take(torch.int32, tokens, chosen),
            scratch.take(torch.float32, tokens, chosen),
        )
        answer = scratch.take(torch.float32, tokens, width)
        for piece in self.pieces:
            with scratch.scope():
                layer.mix(ops, x[piece.rows], piece.batch)
            with scratch.scope():
                layer.route(ops, x[piece.rows], piece.batch, routing[piece.rows])
        with scratch.scope():
            call = ExpertCall(ops, self._feed, self._plan, index, self._store.plan.footprint.banks[index])
            call.submit(layer.experts, routing)
            call.collect(answer)
        for piece in self.pieces:
            with scratch.scope():
                layer.finish(ops, x[piece.rows], piece.batch, answer[piece.rows])
