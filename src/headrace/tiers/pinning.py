"""Pinning the file's own pages, so that the card can read them with no second copy in RAM."""

import ctypes
import mmap
from collections.abc import Iterable

import numpy as np
import torch

from headrace.formats.gguf import Shard, StoredTensor
from headrace.progress import Progress

READ_ONLY = 0x08  # CU_MEMHOSTREGISTER_READ_ONLY


class Pins:
    """Calls the driver itself: a refusal through PyTorch's runtime would fail the next kernel launch."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._pinned: list[np.ndarray] = []  # keeps each mapping alive until it is unpinned

    def pin(self, memory: np.ndarray, flags: int = 0) -> bool:
        address, size = ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(memory.nbytes)
        if self._driver.cuMemHostRegister_v2(address, size, flags):
            return False
        self._pinned.append(memory)
        return True

    def pin_tensors(self, tensors: Iterable[StoredTensor], limit: int, progress: Progress) -> set[str]:
        """Pin in file order until the limit is reached or the system refuses; name those pinned."""
        runs = _runs(tensors, limit)
        names: set[str] = set()
        for done, (pages, members) in enumerate(runs, 1):
            if not self.pin(pages, READ_ONLY):
                break
            names.update(members)
            progress("Pinning experts", done, len(runs))
        return names

    def upload(self, source: int, target: int, nbytes: int, stream: torch.cuda.Stream) -> None:
        """Queue a copy to the card, at a fraction of what PyTorch's would cost the host."""
        words = map(ctypes.c_uint64, (target, source, nbytes, stream.cuda_stream))
        if status := self._driver.cuMemcpyHtoDAsync_v2(*words):
            raise RuntimeError(f"a copy to the card failed with CUDA error {status}")

    def release(self) -> None:
        while self._pinned:
            self._driver.cuMemHostUnregister(ctypes.c_void_p(self._pinned.pop().ctypes.data))


def _runs(tensors: Iterable[StoredTensor], limit: int) -> list[tuple[np.ndarray, list[str]]]:
    """Whole pages around the tensors. Neighbours that share a page are pinned as one."""
    runs: list[tuple[Shard, int, int, list[str]]] = []
    for tensor in sorted(tensors, key=lambda tensor: (tensor.shard.path, tensor.offset)):
        limit -= tensor.nbytes
        if limit < 0:
            break
        start = tensor.offset // mmap.PAGESIZE * mmap.PAGESIZE
        names: list[str] = []
        if runs and runs[-1][0] is tensor.shard and start < runs[-1][2]:
            _, start, _, names = runs.pop()
        runs.append((tensor.shard, start, tensor.offset + tensor.nbytes, [*names, tensor.name]))
    return [(shard.bytes[start:stop], names) for shard, start, stop, names in runs]
