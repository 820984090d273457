"""A worker, as a stage of the server's engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor

from headrace.distributed.connection import Call, Connection
from headrace.distributed.protocol import (
    KV_BYTES,
    Kind,
    batch_arrays,
    from_json,
    integers,
    numbers,
    pack,
    to_json,
    unpack,
)
from headrace.distributed.stage import Assignment, Capacity, ExpertsPass, LayersPass, Stage, pieces
from headrace.errors import WorkerError
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import Backend
from headrace.kernels.operands import NO_EXPERT
from headrace.kv_cache.storage import Move
from headrace.kv_cache.store import Arrays, StateStore, StoreSizes
from headrace.layers.moe import Routing
from headrace.layers.weights import State
from headrace.planner.split import runs
from headrace.progress import Progress
from headrace.runner.forward import ForwardPass


class RemoteStage(Stage):
    """The server builds the same part from its own `file`, to know the shapes."""

    store: "RemoteStore"

    def __init__(self, connection: Connection, file: GgufFile, backend: Backend) -> None:
        self.name, self.connection, self._file, self._backend = connection.name, connection, file, backend
        self._assignment: Assignment

    def has_answered_since(self, moment: float) -> bool:
        return self.connection.link is not None and self.connection.answered_at > moment

    def plan(self, assignment: Assignment) -> Capacity:
        self._assignment, self.model = assignment, assignment.model(self._file, self._backend)
        return from_json(Capacity, self.connection.call(Kind.PLAN, to_json(assignment))[0])

    def start(self, needed: Capacity, progress: Progress) -> None:
        progress(f"Loading on {self.name}", 0, 1)
        sizes = from_json(StoreSizes, self.connection.call(Kind.START)[0])
        progress(f"Loading on {self.name}", 1, 1)
        self.store = RemoteStore(self.connection, self.model.loader.states, sizes)

        def restore(call: Call) -> None:
            capacity = from_json(Capacity, call(Kind.PLAN, to_json(self._assignment))[0])
            if any(now < before for now, before in zip(capacity, needed, strict=True)):
                raise WorkerError("has less memory than before; free some, or restart the server")
            call(Kind.START)

        self.connection.restore = restore

    @contextmanager
    def open_layers(self, forward: ForwardPass) -> Iterator[LayersPass]:
        yield _RemoteLayers(self, forward)

    @contextmanager
    def open_experts(self, tokens: int) -> Iterator[ExpertsPass]:
        own = _RemoteExperts(self.connection)
        try:
            yield own
        finally:
            own.discard()

    def close(self) -> None:
        self.connection.close()


class _RemoteLayers(LayersPass):
    """A block is one request. The hidden states wait in RAM before it and after it."""

    def __init__(self, stage: RemoteStage, forward: ForwardPass) -> None:
        self._stage, self._batch, self._images = stage, forward.batch, forward.images
        self._x = torch.empty(forward.batch.tokens, *stage.model.hidden_shape)

    def residual(self, *, incoming: bool = False) -> Iterator[Tensor]:
        return (self._x[rows] for rows in self._batch.chunk_rows)

    def run(self, block: int) -> Iterator[int]:
        stage, x, batch = self._stage, self._x.flatten(1), batch_arrays(self._batch.entries, self._images)
        reply = stage.store.call(Kind.LAYERS, numbers(block), x, *batch, limit=x.nbytes)
        self._x = _shaped(reply, x, stage.name).view_as(self._x)
        yield len(runs(stage.model.layer_indices)[block])


class _RemoteExperts(ExpertsPass):
    """Only the tokens that have an expert there are sent. If none has, there is no trip."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._request = connection, ExitStack()
        self._reply: Callable[[int], Sequence[Tensor]] | None = None
        self._rows, self._expected = torch.empty(0), torch.empty(0)

    def submit(self, layer: int, routing: Routing) -> None:
        experts = routing.experts.cpu()
        if len(rows := (experts != NO_EXPERT).any(1).nonzero()[:, 0]):
            inputs, weights = routing.inputs.cpu()[rows], routing.weights.cpu()[rows]
            request = self._connection.request(Kind.EXPERTS, numbers(layer), inputs, experts[rows], weights)
            self._rows, self._expected = rows, torch.empty(inputs.shape, device="meta")
            self._reply = self._request.enter_context(request)

    def collect(self, out: Tensor) -> None:
        if self._reply:
            outputs = _shaped(self._wait(), self._expected, self._connection.name)
            for part in pieces(outputs):
                out.index_add_(0, self._rows[part].to(out.device), outputs[part].to(out.device))

    def discard(self) -> None:
        """Takes the reply that a failed pass has left, so that the link lasts."""
        if self._reply:
            with suppress(WorkerError):
                self._wait()

    def _wait(self) -> Sequence[Tensor]:
        reply, self._reply = self._reply, None
        assert reply
        with self._request:
            return reply(self._expected.nbytes)


class RemoteStore(StateStore):
    """After the link is lost it refuses everything until `recover`, since the worker may have restarted."""

    def __init__(self, connection: Connection, states: Sequence[State], sizes: StoreSizes) -> None:
        self.states, self.sizes, self._connection, self._losses = states, sizes, connection, connection.losses
        self._kv, self._recurrent = (
            [own for own in states if own.per == per] for per in ("token", "sequence")
        )

    @property
    def reachable(self) -> bool:
        return self._connection.link is not None

    def recover(self) -> Exception | None:
        if not self.reachable:
            raise self._connection.error()
        lost, self._losses = self._losses != (losses := self._connection.losses), losses
        return self._loss() if lost else None

    def call(self, kind: Kind, *arrays: Tensor, limit: int = 0) -> Sequence[Tensor]:
        """A request that relies on the worker's state."""
        if self._losses == self._connection.losses:
            reply = self._connection.call(kind, *arrays, limit=limit)
            if self._losses == self._connection.losses:
                return reply
        raise self._loss() if self.reachable else self._connection.error()

    def rearrange(self, rows: int, moves: Sequence[Move]) -> None:
        self.call(Kind.REARRANGE, numbers(rows), integers(moves, 3))

    def read_kv(self, rows: slice) -> Arrays:
        out = {own: torch.empty(rows.stop - rows.start, *own.shape, dtype=own.dtype) for own in self._kv}
        for start, stop in self._pieces(rows):
            data = self._read(Kind.READ_KV, numbers(start, stop), self._kv, stop - start)
            for state, part in data.items():
                out[state][start - rows.start : stop - rows.start] = part
        return out

    def write_kv(self, rows: slice, arrays: Mapping[State, Tensor]) -> None:
        for start, stop in self._pieces(rows):
            part = {state: array[start - rows.start : stop - rows.start] for state, array in arrays.items()}
            self.call(Kind.WRITE_KV, numbers(start, stop), pack(self._kv, part, stop - start))

    def copy_kv(self, move: Move) -> None:
        self.call(Kind.COPY_KV, numbers(*move))

    def read_state(self, index: int) -> Arrays:
        arrays = self._read(Kind.READ_STATE, numbers(index), self._recurrent, 1) if self._recurrent else {}
        return {state: array[0] for state, array in arrays.items()}

    def write_state(self, index: int, arrays: Mapping[State, Tensor]) -> None:
        if arrays:
            self.call(Kind.WRITE_STATE, numbers(index), pack(self._recurrent, dict(arrays), 1))

    def _loss(self) -> WorkerError:
        return WorkerError(f"the worker {self._connection.name} was lost, and with it some state")

    def _pieces(self, rows: slice) -> list[tuple[int, int]]:
        if not self._kv:
            return []
        step = max(1, KV_BYTES // sum(state.nbytes for state in self._kv))
        return [(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step)]

    def _read(self, kind: Kind, where: Tensor, states: Sequence[State], rows: int) -> Arrays:
        like = torch.empty(rows, sum(state.nbytes for state in states), dtype=torch.uint8, device="meta")
        return unpack(states, _shaped(self.call(kind, where, limit=like.nbytes), like, self._connection.name))


def _shaped(reply: Sequence[Tensor], like: Tensor, name: str) -> Tensor:
    if [(array.dtype, array.shape) for array in reply] != [(like.dtype, like.shape)]:
        raise WorkerError(f"the worker {name} sent a reply of the wrong shape")
    return reply[0]
