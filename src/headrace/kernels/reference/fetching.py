"""The expert cache, kept by the device itself."""

import ctypes
import time

from torch import Tensor

from headrace.kernels import staging as words
from headrace.kernels.operands import BARRED, Shelving, Tiling
from headrace.kernels.staging import StagingQueue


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

    def request_staging(self, layer: int, orders: Tensor, shelf: Shelving, queue: StagingQueue) -> None:
        """Ask the CPU to copy what `admit` ordered into pinned memory."""
        if (count := int(orders[0])) and not queue.progress[words.GAVE_UP]:
            queue.experts[:count], queue.ready[:count] = orders[1 : 1 + 2 * count : 2], 0
            queue.header[words.LAYER], queue.header[words.EXPERTS] = layer, count
            queue.header[words.TASKS_LEFT] = count * len(shelf.parts) * words.SLICES

    def fetch(
        self, orders: Tensor, shelf: Shelving, store: Tensor, limit: int | None, queue: StagingQueue | None
    ) -> None:
        """Copy from the host what `admit` ordered: from the `queue`'s buffer, if there is one.

        A card takes no more than `limit` bytes a second.
        """
        for entry, (expert, place) in enumerate(orders[1 : 1 + 2 * int(orders[0])].view(-1, 2).tolist()):
            deadline = time.monotonic() + (queue.timeout if queue else 0)
            while queue and not (queue.ready[entry] or queue.progress[words.GAVE_UP]):
                if time.monotonic() > deadline:
                    queue.progress[words.GAVE_UP] = queue.header[words.TIMED_OUT] = 1
                time.sleep(0)
            for (size, offset), pinned in zip(shelf.parts.tolist(), shelf.sources[:, expert], strict=True):
                source = queue.buffer + entry * shelf.expert_bytes + offset if queue else int(pinned)
                ctypes.memmove(store.data_ptr() + place + offset, source, size)
