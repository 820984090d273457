"""A sequence's whole state on the host, and sequences made from it. No pass may be under way."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from headrace.kv_cache.manager import Sequence, StatePool
from headrace.kv_cache.recurrent_state import Carry, on_host
from headrace.layers.weights import State

SLOT_FILE_CARRIES = 2  # the latest, and a snapshot to be its checkpoint


@dataclass(frozen=True)
class Frozen:
    tokens: list[int]
    cells: Mapping[State, Tensor]  # [tokens, *state.shape]
    carries: Mapping[int, Carry]  # parked, by the count of tokens taken in: the latest, and the snapshots

    @classmethod
    def of(cls, tokens: list[int], arrays: Mapping[State, Tensor]) -> "Frozen":
        """From an array for each of the model's states. With a carry among them, it cannot be rewound."""
        cells = {state: array for state, array in arrays.items() if state.per == "token"}
        carried = {state: array for state, array in arrays.items() if state.per == "sequence"}
        return cls(tokens, cells, {len(tokens): Carry(len(tokens) if carried else 0, parked=carried)})

    @property
    def arrays(self) -> dict[State, Tensor]:
        """The cells, and the latest carry. A ring has each token at its position modulo the length."""
        return {**self.cells, **self.carries[len(self.tokens)].parked}


def freeze(pool: StatePool, sequence: Sequence, most_carries: int | None = None) -> Frozen:
    latest = sorted(sequence.carries.keys() - {0}, reverse=True)[:most_carries]
    cells = {state: on_host(own.shape, own.dtype).copy_(own) for state, own in pool.cells(sequence).items()}
    carries = {length: pool.slots.copy(sequence.carries[length]) for length in reversed(latest)}
    return Frozen(list(sequence.tokens), cells, carries)


def thaw(pool: StatePool, source: Frozen | Sequence, length: int | None = None, room: int = 0) -> Sequence:
    """A new sequence with the source's first `length` tokens, or as many as a carry allows.

    It is placed where it can grow to `room` tokens.
    """
    sequence = pool.open()
    sequence.tokens = list(source.tokens)
    sequence.carries |= source.carries
    sequence.snapshots |= source.carries.keys() - {len(source.tokens)}
    length = pool.rewind(sequence, len(source.tokens) if length is None else length)
    sequence.carries = {position: pool.slots.copy(carry) for position, carry in sequence.carries.items()}
    sequence.reserved = 0  # it has no place yet
    pool.reserve({sequence: max(length, room)})
    sequence.reserved = length
    cells = source.cells if isinstance(source, Frozen) else pool.cells(source)
    for state, own in pool.cells(sequence).items():
        if state in cells:
            own.copy_(cells[state][:length])
        else:  # a draft head's, which slot files leave out
            own.zero_()
    return sequence
