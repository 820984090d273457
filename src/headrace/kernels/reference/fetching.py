"""The expert cache, kept by the device itself."""

import ctypes

from torch import Tensor

from headrace.kernels.operands import BARRED, Shelving, Tiling


class FetchingKernels:
    def admit(
        self, tiling: Tiling, experts: range, shelf: Shelving, ring: int, table: Tensor, orders: Tensor
    ) -> None:
        """Find a place for each of the `experts` that has tokens, and enter it in the layer's `table`.

        An absent one takes the least recently used slot that the layer does not want now, or else the next
        place from `ring` on. `orders` gets their count, and then each one's number and place.
        """
        owners, used, open = shelf.owners, shelf.used, shelf.used != BARRED
        now, absent = 1 + max([0, *used[open].tolist()]), []
        used[open & (owners >= 0) & (tiling.counts[owners] > 0)] = now
        for expert in filter(tiling.counts.__getitem__, experts):
            present = expert in owners
            shelf.totals[2] += present
            if not present and used.min() < now:
                owners[used.argmin()], used[used.argmin()] = expert, now
            if expert in owners:
                place = int(shelf.addresses[owners == expert])
            else:
                place, ring = ring, ring + shelf.expert_bytes
            table[expert] = place + shelf.offsets
            absent += [] if present else [expert, place]
        orders[: 1 + len(absent)] = orders.new_tensor([len(absent) // 2, *absent])
        shelf.totals[0] += len(absent) // 2

    def fetch(self, orders: Tensor, shelf: Shelving, store: Tensor, limit: int | None) -> None:
        """Copy from the host what `admit` ordered. A card takes no more than `limit` bytes a second."""
        for expert, place in orders[1 : 1 + 2 * int(orders[0])].view(-1, 2).tolist():
            for source, size, offset in shelf.parts.tolist():
                ctypes.memmove(store.data_ptr() + place + offset, source + expert * size, size)
