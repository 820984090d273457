"""The expert cache, kept by the device itself."""

import ctypes
import time

from torch import Tensor

from headrace.kernels import eviction
from headrace.kernels import staging as words
from headrace.kernels.operands import DeviceLayerCache, ExpertTiling
from headrace.kernels.staging import StagingQueue


class FetchingKernels:
    def update_cache(
        self,
        tiling: ExpertTiling,
        counts: Tensor,
        experts: range,
        cache: DeviceLayerCache,
        buffer: int,
        table: Tensor,
        misses: Tensor,
    ) -> None:
        """Finds a place for each of the `experts` that has tokens, and enters it in the layer's `table`.

        A miss takes the cache index of the least used expert that the layer does not want now, or else the
        next place from `buffer` on. `misses` gets their count, and then each one's number and place.
        The first group adds `counts` to the uses. Unlike the tiling's, they include the CPU's experts.
        """
        owners, uses, wanted = cache.owners.numpy(), cache.uses.numpy(), tiling.counts.numpy() > 0
        if experts.start == 0:
            eviction.count_uses(uses, counts.numpy(), len(tiling.row_of_pair))
        routed = [expert for expert in experts if wanted[expert]]
        missed = [expert for expert in routed if expert not in owners]
        indices = eviction.victims(owners, cache.locked.numpy(), uses, wanted, len(missed))
        owners[indices] = missed[: len(indices)]
        places = dict(zip(owners.tolist(), cache.addresses.tolist(), strict=True))
        places |= {expert: buffer + n * cache.expert_bytes for n, expert in enumerate(missed[len(indices) :])}
        for expert in routed:
            table[expert] = places[expert] + cache.offsets
        pairs = [word for expert in missed for word in (expert, places[expert])]
        misses[: 1 + len(pairs)] = misses.new_tensor([len(missed), *pairs])
        cache.totals[0] += len(missed)
        cache.totals[2] += len(routed) - len(missed)

    def request_staging(
        self, layer: int, misses: Tensor, cache: DeviceLayerCache, queue: StagingQueue
    ) -> None:
        """Asks the CPU to copy what `update_cache` ordered into pinned memory."""
        if (count := int(misses[0])) and not queue.progress[words.GAVE_UP]:
            queue.experts[:count], queue.ready[:count] = misses[1 : 1 + 2 * count : 2], 0
            queue.header[words.LAYER], queue.header[words.EXPERTS] = layer, count
            queue.header[words.TASKS_LEFT] = count * len(cache.parts) * words.SLICES

    def fetch(
        self,
        misses: Tensor,
        cache: DeviceLayerCache,
        store: Tensor,
        limit: int | None,
        queue: StagingQueue | None,
    ) -> None:
        """Copies from the host what `update_cache` ordered: from the `queue`'s buffer, if there is one.

        A GPU takes no more than `limit` bytes a second.
        """
        for entry, (expert, place) in enumerate(misses[1 : 1 + 2 * int(misses[0])].view(-1, 2).tolist()):
            deadline = time.monotonic() + (queue.timeout if queue else 0)
            while queue and not (queue.ready[entry] or queue.progress[words.GAVE_UP]):
                if time.monotonic() > deadline:
                    queue.progress[words.GAVE_UP] = queue.header[words.TIMED_OUT] = 1
                time.sleep(0)
            for (size, offset), pinned in zip(cache.parts.tolist(), cache.sources[:, expert], strict=True):
                source = queue.buffer + entry * cache.expert_bytes + offset if queue else int(pinned)
                ctypes.memmove(store.data_ptr() + place + offset, source, size)
