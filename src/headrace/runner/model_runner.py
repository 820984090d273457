"""The one walk: every token of a ragged batch goes through a layer before any goes through the next.

Prefill, decode and the checking of drafts differ only in their entries.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial

import torch

from headrace.errors import HeadraceError
from headrace.kernels.backend import Backend
from headrace.kv_cache.manager import StatePool
from headrace.layers.weights import State
from headrace.models.model import Model
from headrace.offload.card_feed import CardFeed, Keeper
from headrace.offload.feed import Feed
from headrace.offload.link import Marker
from headrace.offload.pinning import transfer_buffer
from headrace.offload.store import Store
from headrace.offload.workers import CpuTimeoutError
from headrace.offload.workspace import Workspace, Workspaces
from headrace.planner.passes import PassPlan
from headrace.runner.batch import Entry
from headrace.runner.cpu_graphs import Tapes
from headrace.runner.forward import Pass
from headrace.runner.graphs import Graphs
from headrace.runner.inputs import Intake
from headrace.runner.logits import Logits

LAYERS_AHEAD = 3  # of the card: enough to hide the host's hiccups, and few enough for a prompt cancel


class Walker:
    """A model on a device."""

    def __init__(self, model: Model, backend: Backend, store: Store) -> None:
        self.model, self.backend, self.store = model, backend, store
        states = {key: array for key, array in store.places.arrays.items() if isinstance(key, State)}
        self.pool = StatePool(store.plan.context, states)
        self.graphs = Graphs(model, store.link.drives)
        self.tapes = Tapes(backend, streams=store.plan.streams)
        room = partial(transfer_buffer, dtype=torch.uint8, pinned=store.arena.is_cuda)
        self.intake = Intake(model, store.link.drives, room)
        self.keeper = Keeper(store, backend.kernels)
        self.workspaces = Workspaces(store)

    def walk(self, entries: Sequence[Entry], out: Logits) -> Generator[int, None, None]:
        """Yield the count of layers done, then write the entries' logits to `out`, and commit.

        Closed early or failing, it leaves every sequence as it was.
        """
        try:
            yield from self._walk(entries, out)
        except CpuTimeoutError:  # as after Ctrl-Z, or on a machine that swaps
            yield from self._walk(entries, out)

    def _walk(self, entries: Sequence[Entry], out: Logits) -> Generator[int, None, None]:
        layers = range(len(self.model.layers))
        with self.begin(entries) as current:
            if self.graphs.replay(current, cut=self.needs_host(current.plan)):
                yield len(layers)
            else:
                yield from self._paced(self.tapes.through(current.manifest, current.run(self.intake, layers)))
            current.write_logits(out)
            self.store.workers.check(current.plan)
            if not out.finite:
                path = self.model.source.file.path
                raise HeadraceError(f"{path} gave logits that are not finite; its weights may be damaged")
            for entry in entries:
                self.pool.commit(
                    entry.sequence, entry.tokens, entry.carries, entry.own_snapshots, entry.guesses
                )

    @contextmanager
    def begin(self, entries: Sequence[Entry], *, guest: bool = False) -> Iterator[Pass]:
        """A pass with its memory. A `guest`, as one inside another is, leaves the expert cache as it is."""
        self.backend.activate()
        guest |= self.workspaces.on_loan
        self.store.check_files(idle=not guest)
        if not guest:
            self.store.workers.review()
        plan = self.store.plan_for(sum(len(entry.tokens) for entry in entries))
        with (
            self.backend.passing(plan.tokens),
            self.store.workers.serving(plan),
            self.workspaces.occupy(plan) as workspace,
        ):
            self.pool.reserve({entry.sequence: entry.positions.stop for entry in entries})
            try:
                with self._carrying(entries), self._feed(plan, workspace, guest) as feed:
                    backend = self.tapes.backend_for(plan.tokens)
                    current = Pass(self.model, backend, self.store, entries, plan, workspace.scratch, feed)
                    with closing(current):
                        yield current
            finally:
                for entry in entries:
                    entry.sequence.reserved = len(entry.sequence.tokens)

    def needs_host(self, plan: PassPlan) -> bool:
        """Whether the pass has experts that the host must send, and so cannot be one graph."""
        return self.store.plan.streams and not self.keeper.serves(plan)

    def _feed(self, plan: PassPlan, space: Workspace, guest: bool) -> AbstractContextManager[Feed | CardFeed]:
        if self.keeper.serves(plan):
            return self.keeper.feed(plan, space, guest=guest)
        return closing(Feed(self.store, plan, space, guest=guest))

    def _paced(self, steps: Iterator[int]) -> Iterator[int]:
        marks: deque[Marker] = deque()
        for done in steps:
            marks.append(self.store.link.mark())
            if len(marks) > LAYERS_AHEAD and (mark := marks.popleft()):
                mark.synchronize()
            yield done

    def _carrying(self, entries: Sequence[Entry]) -> AbstractContextManager[None]:
        """Slots for the carries that the entries read and write. A new sequence reads none."""
        carries = [
            entry.sequence.carries[entry.positions.start] for entry in entries if entry.sequence.tokens
        ]
        for entry in entries:
            lengths = {*entry.own_snapshots, entry.positions.stop}
            entry.carries.update(self.pool.carries_for(entry.sequence, lengths, entry.guesses))
            carries += entry.carries.values()
        return self.pool.slots.seated(carries)
