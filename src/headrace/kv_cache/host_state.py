"""Copies a sequence's whole state to the host, and restores sequences from it. No pass may be running."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from headrace.kv_cache.manager import KVCacheManager, Sequence
from headrace.kv_cache.recurrent_state import RecurrentState
from headrace.kv_cache.storage import Move
from headrace.layers.weights import State
from headrace.vision.tokens import position_delta

SLOT_FILE_STATES = 2  # a slot file holds the latest recurrent state and one checkpoint


@dataclass(frozen=True)
class HostState:
    tokens: list[int]
    kv: Mapping[State, Tensor]  # [tokens, *state.shape]
    recurrent_states: Mapping[int, RecurrentState]  # the latest and the checkpoints, by sequence length

    @classmethod
    def of(cls, tokens: list[int], arrays: Mapping[State, Tensor]) -> "HostState":
        """Wraps an array for each of the model's states. If any is recurrent, it cannot be rewound."""
        kv = {state: array for state, array in arrays.items() if state.per == "token"}
        recurrent = {state: array for state, array in arrays.items() if state.per == "sequence"}
        latest = RecurrentState(len(tokens) if recurrent else 0, host_arrays=recurrent)
        return cls(tokens, kv, {len(tokens): latest})

    @property
    def arrays(self) -> dict[State, Tensor]:
        """The KV entries and the latest state. A sliding-window cache has token i in row i % its length."""
        return {**self.kv, **self.recurrent_states[len(self.tokens)].host_arrays}


def to_host_state(manager: KVCacheManager, sequence: Sequence, max_states: int | None = None) -> HostState:
    """Copies the KV entries and the last `max_states` recurrent states."""
    latest = sorted(sequence.recurrent_states.keys() - {0}, reverse=True)[:max_states]
    kv = manager.store.read_kv(sequence.kv_rows)
    states = {at: manager.state_pool.copy(sequence.recurrent_states[at]) for at in reversed(latest)}
    return HostState(list(sequence.tokens), kv, states)


def restore_sequence(
    manager: KVCacheManager, source: HostState | Sequence, length: int | None = None, capacity: int = 0
) -> Sequence:
    """A new sequence that copies `source`, rewound to `length`, with room to grow to `capacity` tokens."""
    sequence = manager.open()
    sequence.tokens, sequence.position_delta = list(source.tokens), position_delta(source.tokens)
    sequence.recurrent_states |= source.recurrent_states
    sequence.checkpoints |= source.recurrent_states.keys() - {len(source.tokens)}
    length = manager.rewind(sequence, len(source.tokens) if length is None else length)
    shared = sequence.recurrent_states
    sequence.recurrent_states = {at: manager.state_pool.copy(state) for at, state in shared.items()}
    sequence.reserved = 0  # it has no KV range yet
    manager.reserve({sequence: max(length, capacity)})
    sequence.reserved = length
    if isinstance(source, HostState):  # from a slot file, it lacks an MTP head's arrays
        manager.store.write_kv(sequence.kv_rows, {state: kv[:length] for state, kv in source.kv.items()})
    else:
        manager.store.copy_kv(Move(source.kv_start, sequence.kv_start, length))
    return sequence
