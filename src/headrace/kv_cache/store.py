"""Where a model's state lies, and copies of it to and from the host. No pass may be running during one."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from torch import Tensor

from headrace.kv_cache.storage import ElasticStorage, KVStorage, Move
from headrace.layers.weights import State
from headrace.offload.copier import Copier

Arrays = dict[State, Tensor]


class StoreSizes(NamedTuple):
    context: int  # the most KV entries
    idle_limit: int  # idle conversations leave the device once more entries are in use
    elastic: bool  # the KV arrays should be no longer than they need to be
    state_count: int  # rows for recurrent states, or 0 if the model has none


class StateStore(Protocol):
    """KV arrays with a row for each token, and arrays with a row for each recurrent state."""

    states: Sequence[State]  # in the model's order
    sizes: StoreSizes

    @property
    def reachable(self) -> bool:
        """Any thread may ask."""
        return True

    def recover(self) -> Exception | None:
        """Returns the cause, once, after the contents have been lost. Raises while it is not `reachable`."""
        return None

    def rearrange(self, rows: int, moves: Sequence[Move]) -> None:
        """Resizes the KV arrays, and keeps only the entries of `moves`, which must not change their order."""

    def read_kv(self, rows: slice) -> Arrays: ...

    def write_kv(self, rows: slice, arrays: Mapping[State, Tensor]) -> None:
        """Writes zeros for any array that is not given."""

    def copy_kv(self, move: Move) -> None:
        """The source and the target do not overlap."""

    def read_state(self, index: int) -> Arrays: ...

    def read_state_later(self, index: int) -> Future[Arrays] | None:
        """As `read_state`, beside the computation that follows. None if that would gain nothing."""
        return None

    def write_state(self, index: int, arrays: Mapping[State, Tensor]) -> None:
        """Leaves any array that is not given as it is."""


class DeviceStore(StateStore):
    """That of one device. `arrays` has every state of the model."""

    def __init__(self, storage: KVStorage, arrays: Mapping[State, Tensor], copier: Copier) -> None:
        self.states, self._storage, self._copier = list(arrays), storage, copier
        self._recurrent = {state: array for state, array in arrays.items() if state.per == "sequence"}
        count = min(map(len, self._recurrent.values()), default=0)
        self.sizes = StoreSizes(
            storage.context, storage.idle_limit, isinstance(storage, ElasticStorage), count
        )

    def rearrange(self, rows: int, moves: Sequence[Move]) -> None:
        self._storage.rearrange(rows, moves)

    def read_kv(self, rows: slice) -> Arrays:
        return self._copier.download(self._storage.views(rows))

    def write_kv(self, rows: slice, arrays: Mapping[State, Tensor]) -> None:
        views = self._storage.views(rows)
        self._copier.copy((arrays[state], view) for state, view in views.items() if state in arrays)
        for state in views.keys() - arrays.keys():
            views[state].zero_()

    def copy_kv(self, move: Move) -> None:
        sources, targets = (self._storage.views(slice(at, at + move.entries)) for at in move[:2])
        self._copier.copy(zip(sources.values(), targets.values(), strict=True))

    def read_state(self, index: int) -> Arrays:
        return self._copier.download(self._row(index))

    def read_state_later(self, index: int) -> Future[Arrays] | None:
        return self._copier.download_later(self._row(index))

    def write_state(self, index: int, arrays: Mapping[State, Tensor]) -> None:
        self._copier.copy((array, self._recurrent[state][index]) for state, array in arrays.items())

    def _row(self, index: int) -> Arrays:
        return {state: array[index] for state, array in self._recurrent.items()}
