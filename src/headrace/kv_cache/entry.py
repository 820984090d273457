"""What is known of a cached conversation without touching its state."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike


class Imported(NamedTuple):
    """Marks state that may be another model's, and all that was computed on top of it.

    It serves only whoever brought it, and is never written to the cache's folder.
    """

    slot: int | None  # that it was restored into. None: it is the decode server's, and serves only hand-overs
    length: int  # of what was brought, in tokens


@dataclass(frozen=True, eq=False)
class CacheEntry:
    tokens: np.ndarray
    reaches: Mapping[int, int]  # for each carry's position, the shortest length that it serves
    settled: int  # a prompt that shares this many tokens is the same conversation, and may replace the rest
    used: float = field(default_factory=time.time)
    imported: Imported | None = None

    def reusable(self, shared: int) -> int:
        """The longest beginning of the first `shared` tokens that can be gone on from."""
        reached = (min(at, shared) for at, min_length in self.reaches.items() if min_length <= shared)
        return max(reached, default=0)


class TierUsage(NamedTuple):
    """What one tier has."""

    conversations: int
    tokens: int
    nbytes: int


def common_prefix_length(one: ArrayLike, other: ArrayLike) -> int:
    one, other = np.asarray(one), np.asarray(other)
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
