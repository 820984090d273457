"""A worker: it computes the part of its model that a server assigns, for one server at a time."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

import torch
from torch import Tensor

from headrace.distributed.link import Link, Listener
from headrace.distributed.protocol import (
    KV_BYTES,
    SMALL_BYTES,
    Identity,
    Kind,
    from_json,
    pack,
    read_batch,
    to_json,
    unpack,
)
from headrace.distributed.stage import Assignment, Capacity, LocalStage
from headrace.errors import HeadraceError, WorkerError
from headrace.kernels.operands import NO_EXPERT
from headrace.kv_cache.storage import Move
from headrace.layers.moe import Routing
from headrace.layers.weights import Scope, State
from headrace.offload.cpu_workers import CpuTimeoutError
from headrace.planner.split_costs import Device
from headrace.progress import silent
from headrace.runner.batch import BatchEntry

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1  # between two looks for a server
BUSY_SECONDS = 1.0
# A layer that takes longer than this, and so much for each token, has hung: the server hears no more.
LAYER_SECONDS, TOKEN_SECONDS = 20.0, 0.05


class Worker:
    """What it has loaded stays between servers, so one that comes back with the same part starts at once."""

    def __init__(self, stage: LocalStage, device: Device) -> None:
        self._stage, self._device, self._identity = stage, device, Identity.of(stage.file)
        self._planned: tuple[Assignment, Capacity] | None = None
        self._rows = 0  # that the server may use of the KV arrays
        self._greeted = False  # by this server, with the same identity
        self._busy_until = 0.0

    def serve(self, listener: Listener, *, once: bool = False) -> None:
        """With `once`, returns when a server has said goodbye."""
        while True:
            try:
                if not (link := listener.accept()):
                    time.sleep(POLL_SECONDS)
                    continue
                self._serve(link)
                log.info("The server has left")
                if once:
                    return
            except WorkerError as error:
                log.warning("the server %s", error)

    def _serve(self, link: Link) -> None:
        self._greeted = False
        with self._reporting(link) as sending:
            while True:
                kind, arrays = link.receive(self._limit())
                self._allow(0)
                try:
                    outcome, reply = Kind.DONE, self._handle(Kind(kind), arrays)
                except Exception as error:
                    log.error("A request failed: %s", error, exc_info=not isinstance(error, HeadraceError))
                    outcome, reply = Kind.FAILED, [to_json(str(error))]
                self._busy_until = 0
                with sending:
                    link.send(outcome, *reply)
                if kind == Kind.GOODBYE:
                    return

    @contextmanager
    def _reporting(self, link: Link) -> Iterator[threading.Lock]:
        """Tells the server each second that its request is coming along. Yields the lock on sending."""
        sending, done = threading.Lock(), threading.Event()

        def report() -> None:
            with suppress(WorkerError):
                while not done.wait(BUSY_SECONDS):
                    with sending:
                        if time.monotonic() < self._busy_until:
                            link.send(Kind.BUSY)

        (thread := threading.Thread(target=report, name="headrace-busy", daemon=True)).start()
        try:
            yield sending
        finally:
            done.set()
            thread.join()
            link.close()

    def _allow(self, tokens: float) -> None:
        """Gives the next layer its time."""
        self._busy_until = time.monotonic() + LAYER_SECONDS + tokens * TOKEN_SECONDS

    def _limit(self) -> int:
        """The most bytes that any request needs."""
        if not (self._greeted and self._planned and self._stage.runner):
            return SMALL_BYTES
        row = 4 * math.prod(self._stage.model.hidden_shape) + 5 * 8  # with its token and positions
        states = sum(state.nbytes for state in self._stage.store.states)
        return SMALL_BYTES + max(self._planned[1].longest_pass * row, KV_BYTES + states)

    def _handle(self, kind: Kind, arrays: Sequence[Tensor]) -> Sequence[Tensor]:
        if kind is Kind.HELLO:
            self._greeted = from_json(Identity, arrays[0]) == self._identity
            log.info("A server has connected%s", "" if self._greeted else ", with another model or version")
            return [to_json(self._identity), *[to_json(self._device)] * self._greeted]
        if kind in (Kind.PING, Kind.GOODBYE):
            return []
        _require(self._greeted, "a request came before the models were compared")
        if kind is Kind.PLAN:
            return [to_json(self._plan(from_json(Assignment, arrays[0])))]
        if kind is Kind.START:
            return [self._start()]
        _require(self._stage.runner is not None, "nothing is loaded")
        where = arrays[0][0].tolist()
        if kind is Kind.LAYERS:
            return [_twice_if_timed_out(partial(self._layers, where[0], *arrays[1:]))]
        if kind is Kind.EXPERTS:
            return [_twice_if_timed_out(partial(self._experts, where[0], Routing(*arrays[1:])))]
        return self._access_state(kind, where, arrays[1:])

    def _plan(self, assignment: Assignment) -> Capacity:
        self._allow(math.inf)
        if not (self._planned and self._planned[0] == assignment and self._stage.runner):
            self._planned = None
            self._planned = assignment, self._stage.plan(assignment)
        return self._planned[1]

    def _start(self) -> Tensor:
        if not self._planned:
            raise HeadraceError("nothing is planned")
        (assignment, capacity), stage = self._planned, self._stage
        self._allow(math.inf)
        if not stage.runner:
            stage.start(capacity, silent)
        share = assignment.share
        log.info(
            "Computing %s %d layers", "experts of" if share.experts else "all of", len(stage.model.layers)
        )
        self._rows = 0
        return to_json(stage.store.sizes)

    def _layers(self, block: int, x: Tensor, *batch: Tensor) -> Tensor:
        stage, (sequences, states, *_) = self._stage, batch
        for kv_start, past, _, tokens, drafts in sequences.tolist():
            self._check_rows(kv_start, kv_start + past + tokens)
            _require(past >= 0 and 0 <= drafts < tokens, "a sequence is malformed")
        for index in states[:, 2].tolist():
            self._check_state(index)
        _require(int(batch[2][0].max()) < stage.model.vocabulary_size, "a token is outside the vocabulary")
        self._check_pass(int(sequences[:, 3].sum()))
        self._allow(len(x))
        with stage.open(*read_batch(batch), block) as own:
            for rows, chunk in own.chunks(incoming=True):
                chunk.copy_(x[rows].view(chunk.shape))
            for _ in own.run(block):
                self._allow(len(x))
            out = torch.empty_like(x)
            for rows, chunk in own.chunks():
                out[rows].view(chunk.shape).copy_(chunk)
        return out

    def _experts(self, layer: int, routing: Routing) -> Tensor:
        count, out = self._stage.model.experts[layer].count, torch.zeros(routing.inputs.shape)
        _require(
            NO_EXPERT <= int(routing.experts.min()) <= int(routing.experts.max()) < count, "no such expert"
        )
        self._check_pass(len(out))
        self._allow(len(out))
        with self._stage.open([BatchEntry.stateless(len(out))], block=layer) as own:
            own.submit(layer, routing)
            own.collect(out)
        return out

    def _access_state(self, kind: Kind, where: list[int], arrays: Sequence[Tensor]) -> list[Tensor]:
        store, kv, recurrent = self._stage.store, self._states("token"), self._states("sequence")
        if kind is Kind.REARRANGE:
            moves = [Move(*move) for move in arrays[0].tolist()]
            _require(0 <= where[0] <= store.sizes.context, "the KV cache cannot be so long")
            for move in moves:
                self._check_rows(move.source, move.source + move.entries)
                _require(0 <= move.target <= where[0] - move.entries, "a move ends outside the KV cache")
            store.rearrange(where[0], moves)
            self._rows = where[0]
        elif kind is Kind.COPY_KV:
            for start in where[:2]:
                self._check_rows(start, start + where[2])
            store.copy_kv(Move(*where))
        elif kind in (Kind.READ_KV, Kind.WRITE_KV):
            self._check_rows(*where)
            if kind is Kind.READ_KV:
                return [pack(kv, store.read_kv(slice(*where)), where[1] - where[0])]
            store.write_kv(slice(*where), unpack(kv, arrays[0]))
        elif kind in (Kind.READ_STATE, Kind.WRITE_STATE):
            self._check_state(*where)
            if kind is Kind.READ_STATE:
                return [pack(recurrent, store.read_state(*where), 1)]
            store.write_state(
                where[0], {state: rows[0] for state, rows in unpack(recurrent, arrays[0]).items()}
            )
        else:
            raise HeadraceError(f"{kind.name} is no request")
        return []

    def _states(self, per: Scope) -> list[State]:
        return [state for state in self._stage.store.states if state.per == per]

    def _check_rows(self, start: int, stop: int) -> None:
        _require(0 <= start <= stop <= self._rows, "some rows are outside the KV cache")

    def _check_state(self, index: int) -> None:
        count = self._stage.store.sizes.state_count
        _require(0 <= index < count or not count, "there is no such recurrent state")

    def _check_pass(self, tokens: int) -> None:
        _require(
            self._planned is not None and 0 < tokens <= self._planned[1].longest_pass, "the pass is too long"
        )


def _twice_if_timed_out(compute: Callable[[], Tensor]) -> Tensor:
    """Such a pass has left no trace, and a failure would cost the server all its conversations."""
    try:
        return compute()
    except CpuTimeoutError:
        return compute()


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise HeadraceError(problem)
