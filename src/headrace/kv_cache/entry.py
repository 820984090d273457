"""The prefix cache's metadata, which the server can import without torch."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Imported(NamedTuple):
    """Marks restored state that may be another model's, and all that was computed on top of it.

    It is reused only by the slot that imported it, and is never written to the disk cache.
    """

    slot: int | None  # None: it came from the decode server, and only hand-offs reuse it
    length: int  # tokens that were imported


@dataclass(frozen=True, eq=False)
class CacheEntry:
    """Describes a cached conversation, whichever tier holds its state."""

    tokens: np.ndarray
    min_lengths: Mapping[int, int]  # `RecurrentState.min_length` of each state, by its sequence length
    stable_length: int  # a prompt that shares this many tokens is a later turn, and may replace the rest
    last_used: float = field(default_factory=time.time)
    imported: Imported | None = None

    def reusable(self, shared: int) -> int:
        """The longest prefix of at most `shared` tokens that a recurrent state can be rewound to."""
        return max((min(at, shared) for at, low in self.min_lengths.items() if low <= shared), default=0)


def common_prefix_length(a: ArrayLike, b: ArrayLike) -> int:
    """Images match whole or not at all, even if the hashes in their first ids should collide."""
    a, b = np.asarray(a), np.asarray(b)
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    if differs.any():
        length = int(differs.argmax())
        while length and a[length - 1] < 0 and min(a[length], b[length]) < 0:
            length -= 1
    return length
