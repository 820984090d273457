"""The experts on the card: for each layer, a shelf of slots, reused least recently used first."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from torch import Tensor

from headrace.kernels.operands import BARRED, NEVER, NOBODY
from headrace.planner.footprint import Bank
from headrace.planner.split import line_up

TOTALS = 3
Books = TypeVar("Books", np.ndarray, Tensor)


class Shelf:
    """One layer's slots. Bookkeeping only: the caller moves the bytes."""

    def __init__(self, bank: Bank, addresses: Sequence[int], owners: np.ndarray, used: np.ndarray) -> None:
        self.addresses = np.array(addresses, np.int64)  # [slots], ascending
        self._owners, self._used = owners[: len(addresses)], used[: len(addresses)]
        self._count = bank.count

    @property
    def present(self) -> np.ndarray:
        return np.asarray(np.bincount(self._owners - NOBODY, minlength=self._count + 1)[1:] > 0)

    def homes(self, experts: range) -> np.ndarray:
        """The address of each one's slot; 0 for an absent one, which no kernel will look for."""
        homes = np.zeros(self._count + 1, np.int64)  # the last is NOBODY's
        homes[self._owners] = self.addresses
        return homes[experts.start : experts.stop]

    def touch(self, wanted: np.ndarray) -> None:
        self._used[self._holding(wanted) & (self._used != BARRED)] = self._latest() + 1

    def vacate(self, wanted: np.ndarray) -> np.ndarray:
        """Slots for as many absent experts of the mask `wanted` as may be had without evicting one of it."""
        needed = np.count_nonzero(wanted & ~self.present)
        idle = np.flatnonzero(~self._holding(wanted) & (self._used != BARRED))
        slots = idle[np.argsort(self._used[idle], kind="stable")][:needed]
        self._owners[slots], self._used[slots] = NOBODY, NEVER
        return slots

    def put(self, experts: np.ndarray, slots: np.ndarray) -> None:
        self._owners[slots], self._used[slots] = experts, self._latest()

    def _holding(self, wanted: np.ndarray) -> np.ndarray:
        return np.asarray(wanted[self._owners] & (self._owners != NOBODY))

    def _latest(self) -> int:
        return int(self._used.max(initial=0, where=self._used != BARRED))


class Cache:
    """All the shelves, whose books are one array, so that the card can take them over for a pass."""

    def __init__(self, banks: Sequence[Bank], pool: range) -> None:
        places = _deal(banks, pool)
        slots = max(2, *map(len, places))
        self.addresses = np.array(
            [own + [pool.stop] * (slots - len(own)) for own in places]
        )  # [layers, slots]
        self.expert_bytes = np.array([bank.expert_bytes for bank in banks])
        self.books = np.zeros((len(banks), 2 * slots + TOTALS), np.int32)
        self.owners, self.used, _ = self.columns(self.books)
        self.shelves = list(map(Shelf, banks, places, self.owners, self.used))
        self.kept = np.zeros_like(self.owners, bool)
        self.clear()
        self.end_at(pool.stop)

    def columns(self, books: Books) -> tuple[Books, Books, Books]:
        """The `owners`, `used` and `totals` of each layer's `Shelving`."""
        slots = self.addresses.shape[1]
        return books[:, :slots], books[:, slots:-TOTALS], books[:, -TOTALS:]

    def keep(self, counts: Sequence[int]) -> None:
        """From now on, so many of each shelf's first slots hold what they do. No loan may reach them."""
        self.kept = np.arange(self.owners.shape[1]) < np.array(counts)[:, None]
        self.used[self.kept] = BARRED

    def clear(self) -> None:
        """Forget all that a pass could have written."""
        self.owners[~self.kept] = NOBODY
        self.used[self.used != BARRED] = NEVER

    def end_at(self, address: int) -> None:
        """Use only the slots below `address`, and forget what the others held."""
        barred = self.addresses + self.expert_bytes[:, None] > address
        self.used[(self.used == BARRED) & ~self.kept] = NEVER
        self.owners[barred], self.used[barred] = NOBODY, BARRED


def _deal(banks: Sequence[Bank], pool: range) -> list[list[int]]:
    """Deal the pool's addresses out to the layers in turn, so that a loan from its end costs each alike."""
    addresses: list[list[int]] = [[] for _ in banks]
    address = pool.start
    for layer in line_up(tuple(banks)):
        if address + banks[layer].expert_bytes <= pool.stop:
            addresses[layer].append(address)
            address += banks[layer].expert_bytes
    return addresses
