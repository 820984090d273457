"""A sequence's whole state on the host, and sequences made from it. No pass may be under way."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from headrace.kv_cache.manager import KVCacheManager, Sequence
from headrace.kv_cache.recurrent_state import RecurrentState, host_zeros
from headrace.layers.weights import State

SLOT_FILE_STATES = 2  # the latest, and a snapshot to be its checkpoint


@dataclass(frozen=True)
class HostState:
    tokens: list[int]
    kv: Mapping[State, Tensor]  # [tokens, *state.shape]
    recurrent_states: Mapping[
        int, RecurrentState
    ]  # parked, by the count of tokens taken in: the latest, and the snapshots

    @classmethod
    def of(cls, tokens: list[int], arrays: Mapping[State, Tensor]) -> "HostState":
        """From an array for each of the model's states. With a carry among them, it cannot be rewound."""
        cells = {state: array for state, array in arrays.items() if state.per == "token"}
        carried = {state: array for state, array in arrays.items() if state.per == "sequence"}
        return cls(
            tokens, cells, {len(tokens): RecurrentState(len(tokens) if carried else 0, host_arrays=carried)}
        )

    @property
    def arrays(self) -> dict[State, Tensor]:
        """The cells, and the latest carry. A ring has each token at its position modulo the length."""
        return {**self.kv, **self.recurrent_states[len(self.tokens)].host_arrays}


def to_host_state(pool: KVCacheManager, sequence: Sequence, most_carries: int | None = None) -> HostState:
    latest = sorted(sequence.recurrent_states.keys() - {0}, reverse=True)[:most_carries]
    cells = {
        state: host_zeros(own.shape, own.dtype).copy_(own) for state, own in pool.kv_views(sequence).items()
    }
    recurrent_states = {
        length: pool.state_pool.copy(sequence.recurrent_states[length]) for length in reversed(latest)
    }
    return HostState(list(sequence.tokens), cells, recurrent_states)


def restore_sequence(
    pool: KVCacheManager, source: HostState | Sequence, length: int | None = None, room: int = 0
) -> Sequence:
    """A new sequence with the source's first `length` tokens, or as many as a carry allows.

    It is placed where it can grow to `room` tokens.
    """
    sequence = pool.open()
    sequence.tokens = list(source.tokens)
    sequence.recurrent_states |= source.recurrent_states
    sequence.checkpoints |= source.recurrent_states.keys() - {len(source.tokens)}
    length = pool.rewind(sequence, len(source.tokens) if length is None else length)
    sequence.recurrent_states = {
        position: pool.state_pool.copy(carry) for position, carry in sequence.recurrent_states.items()
    }
    sequence.reserved = 0  # it has no place yet
    pool.reserve({sequence: max(length, room)})
    sequence.reserved = length
    cells = source.kv if isinstance(source, HostState) else pool.kv_views(source)
    for state, own in pool.kv_views(sequence).items():
        if state in cells:
            own.copy_(cells[state][:length])
        else:  # a draft head's, which slot files leave out
            own.zero_()
    return sequence
