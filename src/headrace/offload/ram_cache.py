"""RAM as a victim cache between the device and the disk. It keeps the tables; callers move the bytes.

An expert from disk goes to the device first, and is written back to RAM when it leaves there. So RAM holds
what the device does not, and one stream orders all that reads and writes it.
"""

from collections.abc import Sequence

import numpy as np

from headrace.formats.gguf import StoredTensor
from headrace.kernels import eviction
from headrace.kernels.operands import NO_EXPERT
from headrace.offload.host_experts import ON_DISK, HostExperts


class RamCache:
    """One layer's experts in RAM. It begins with those from the `first` to the last, in their own places."""

    def __init__(self, ram: HostExperts, tensors: Sequence[StoredTensor], count: int, first: int) -> None:
        self._owners, self._first = np.arange(first, count), first  # by cache index
        self._places = np.concatenate([np.full(first, ON_DISK), self._owners])  # by expert
        self._unconfirmed = np.zeros(count - first, bool)
        tables = [ram.host_addresses(tensor, count) for tensor in tensors]
        self._addresses = [(table, table[first:].copy()) for table in tables]  # by expert, and by cache index
        for table in tables:
            table[:first] = table[-1]  # CPU experts are timed on any entry, which must not lead to the disk
        ram.places |= dict.fromkeys((tensor.name for tensor in tensors), self._places)

    @property
    def present(self) -> np.ndarray:
        return np.asarray(self._places != ON_DISK)

    def admit(
        self, experts: np.ndarray, uses: np.ndarray, on_device: np.ndarray, busy: np.ndarray
    ) -> np.ndarray:
        """Enters those of `experts` that it lacks and that are worth their room, and returns them.

        Copies of what is `on_device` go first, and then the least used, unless they are `busy`.
        """
        lacking: np.ndarray = experts[self._places[experts] == ON_DISK]
        if not len(lacking):
            return lacking
        worth, unlocked = np.where(on_device, -1, uses), np.zeros_like(self._owners)
        entering, indices = eviction.replacements(self._owners, unlocked, worth, busy & ~on_device, lacking)
        self._unconfirmed[indices] = True
        self._drop(indices)
        self._owners[indices], self._places[entering] = entering, self._first + indices
        for by_expert, by_index in self._addresses:
            by_expert[entering] = by_index[indices]
        return entering

    def confirm(self) -> None:
        """The copies of all that it has admitted were made."""
        self._unconfirmed.fill(False)

    def drop_unconfirmed(self) -> None:
        self._drop(np.flatnonzero(self._unconfirmed))

    def _drop(self, indices: np.ndarray) -> None:
        owners = self._owners[indices]
        self._places[owners[owners != NO_EXPERT]], self._owners[indices] = ON_DISK, NO_EXPERT
