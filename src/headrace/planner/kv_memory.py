"""The sizes of a model's KV arrays, and which of them fit on the device."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate

from headrace.layers.scratch import ALIGNMENT, aligned
from headrace.layers.weights import State

KV_PAGE = 1024  # KV entries by which the arrays grow and shrink


def kv_arrays(states: Iterable[State]) -> list[State]:
    """In the order of their claim to the device.

    An MTP head's never leave it. The narrow ones are next: an indexer's keys, which every step reads whole.
    """
    arrays = (state for state in states if state.per == "token")
    return sorted(arrays, key=lambda state: (not state.of_mtp_head, state.nbytes))


@dataclass(frozen=True)
class KVSpec:
    row_bytes: tuple[int, ...] = ()  # of an entry, in each of `kv_arrays`
    fixed: int = 0  # so many of the first cannot be offloaded
    layers: tuple[tuple[int, ...], ...] = ()  # the other arrays that each layer uses

    def nbytes(self, rows: int, arrays: slice = slice(None)) -> int:
        return sum(aligned(rows * each) for each in self.row_bytes[arrays])

    def staging_bytes(self, rows: int) -> int:
        """Of a buffer for any one layer's arrays."""
        sizes = (sum(rows * self.row_bytes[index] + ALIGNMENT for index in own) for own in self.layers)
        return max(sizes, default=0)

    def resident(self, rows: int, room: int, *, staged: bool) -> int | None:
        """How many arrays of `rows` entries fit in `room` bytes, or None if too few do.

        If some do not fit, a `staged` pass needs a buffer for them too.
        """
        ends = list(accumulate(aligned(rows * each) for each in self.row_bytes))
        if not ends or ends[-1] <= room:
            return len(ends)
        room -= self.staging_bytes(rows) if staged else 0
        return count if room >= 0 and (count := bisect_right(ends, room)) >= self.fixed else None
