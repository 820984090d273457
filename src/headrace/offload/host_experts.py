"""The experts that RAM holds: in the file's own pages if they can be pinned and stay, or else in a copy.

Either way RAM holds them once, since the page cache gives up whatever is copied.
"""

import ctypes
import logging
import mmap
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch

from headrace.formats.gguf import Shard, StoredTensor
from headrace.offload.disk import Drives
from headrace.offload.pinning import Pinner, anonymous_memory
from headrace.platforms.cuda import PinError
from headrace.progress import Progress
from headrace.sizes import GIB, MIB, format_size

log = logging.getLogger(__name__)

THREADS = 4
LARGEST_REGION = 1 * GIB  # of a copy; Linux 6.11 cannot pin over 2 GiB at once
READ_BYTES = 32 * MIB  # that are in RAM twice for a moment, for each thread
ASKED_TO_COPY, IS_A_CACHE = "of --pin copy", "RAM is a cache of the experts on disk"
ON_DISK = -1  # the place of an expert that RAM lacks
MADV_POPULATE_READ = 22  # since Linux 5.14; before it, the driver faults the pages in by itself


class HeldTensor(NamedTuple):
    """A tensor of experts, which RAM holds from the `first` to the last."""

    tensor: StoredTensor
    experts: int
    first: int

    @property
    def stride(self) -> int:
        return self.tensor.nbytes // self.experts

    @property
    def start(self) -> int:
        return self.first * self.stride


class Region(NamedTuple):
    """Whole experts of a tensor that are contiguous in RAM. No copy to the GPU may span two regions."""

    start: int  # bytes into the tensor
    stop: int
    host: int  # the address of `start`
    device: int  # the same for kernels; 0 if the region is not pinned
    copied: bool


class Pinning(NamedTuple):
    """Bytes of experts by how they are held, and why not all are in the file's pages."""

    in_file: int = 0
    copied: int = 0
    unpinned: int = 0
    why_copied: str = ""
    why_unpinned: str = ""

    def describe(self) -> str:
        parts = [
            (self.in_file, "pinned in the file's own pages"),
            (self.copied, f"pinned in a copy, because {self.why_copied}"),
            (self.unpinned, f"not pinned, because {self.why_unpinned}, so the CPU stages them for the GPU"),
        ]
        return "; ".join(f"{format_size(nbytes)} {how}" for nbytes, how in parts if nbytes)


@dataclass
class Run:
    """Bytes of a file from the start of a page. The driver refuses to pin any page twice."""

    shard: Shard
    start: int
    stop: int
    tensors: list[HeldTensor]


class HostExperts:
    """Until `start`, which a CPU may skip, they are left to the page cache, and have no regions."""

    def __init__(
        self, drives: Drives, pinner: Pinner, copy: bool, on_thread: Callable[[], None] | None
    ) -> None:
        self.regions: dict[str, list[Region]] = {}  # by tensor, once loading has finished
        # By tensor, if RAM is a cache: for each expert, the one that was loaded where it now lies.
        self.places: dict[str, np.ndarray] = {}
        self.pinning = Pinning()
        self._drives, self._pinner = drives, pinner
        self._why_copied, self._why_unpinned = ASKED_TO_COPY if copy else "", ""
        self._always_copies = copy
        self._threads = ThreadPoolExecutor(THREADS, "headrace-pinner", on_thread)
        self._jobs: list[tuple[Run, Future[dict[str, list[Region]]]]] = []
        self._copies: list[np.ndarray] = []
        self._host_addresses: dict[str, np.ndarray] = {}

    def start(self, tensors: Sequence[HeldTensor], *, writable: bool) -> None:
        """Other threads read and pin them, in the file's order, while loading goes on."""
        if writable:
            self._always_copies, self._why_copied = True, IS_A_CACHE
        self._jobs = [(run, self._threads.submit(self._load, run)) for run in runs_of(tensors)]

    def finish(self, progress: Progress) -> None:
        for done, (run, job) in enumerate(self._jobs, 1):
            self.regions |= job.result()
            for tensor, experts, _ in run.tensors:
                _enter(self.host_addresses(tensor, experts), tensor, self.regions[tensor.name], "host")
            progress("Pinning experts", done, len(self._jobs))
        sizes = Counter[tuple[bool, bool]]()
        for region in chain(*self.regions.values()):
            sizes[region.copied, bool(region.device)] += region.stop - region.start
        self.pinning = Pinning(
            sizes[False, True], sizes[True, True], sizes[True, False], self._why_copied, self._why_unpinned
        )

    def evict_copied(self) -> None:
        """Drops from the page cache what reading ahead, and the rest of loading, have brought back."""
        for run, _ in self._jobs:
            if self.regions[run.tensors[0].tensor.name][0].copied:
                self._drives.evict(run.shard.path, run.start, run.stop - run.start)

    def host_addresses(self, tensor: StoredTensor, experts: int) -> np.ndarray:
        """int64 [experts]. Native code keeps the table, so `finish` updates it in place."""
        if tensor.name not in self._host_addresses:
            mapped = tensor.bytes.ctypes.data + tensor.nbytes // experts * np.arange(experts)
            self._host_addresses[tensor.name] = mapped
        return self._host_addresses[tensor.name]

    def device_addresses(self, tensor: StoredTensor, experts: int) -> np.ndarray:
        """int64 [experts]: where kernels find those that are pinned."""
        addresses = self.host_addresses(tensor, experts).copy()
        _enter(addresses, tensor, self.regions.get(tensor.name, ()), "device")
        return addresses

    def are_pinned(self, tensors: Iterable[StoredTensor]) -> bool:
        return all(region.device for tensor in tensors for region in self.regions.get(tensor.name, ()))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _load(self, run: Run) -> dict[str, list[Region]]:
        if not self._always_copies:
            try:
                return _pin_in_place(self._pinner, run)
            except PinError as error:
                self._why_copied = _refusal(error)
        return {held.tensor.name: list(self._copy(held)) for held in run.tensors}

    def _copy(self, held: HeldTensor) -> Iterator[Region]:
        tensor, size = held.tensor, max(1, LARGEST_REGION // held.stride) * held.stride
        for start in range(held.start, tensor.nbytes, size):
            self._copies.append(memory := anonymous_memory(min(size, tensor.nbytes - start)))
            for at in range(0, len(memory), READ_BYTES):
                part, offset = memory[at : at + READ_BYTES], tensor.offset + start + at
                self._drives.read_cached(tensor.shard.path, offset, len(part), part.data)
                self._drives.evict(tensor.shard.path, offset, len(part))
            try:
                device = self._pinner.pin(memory)
            except PinError as error:
                device, self._why_unpinned = 0, str(error)
            yield Region(start, start + len(memory), memory.ctypes.data, device, copied=True)


def try_pinning(shard: Shard, device: torch.device) -> str:
    """Why the file's pages cannot be pinned, or nothing if one of them can."""
    torch.cuda.synchronize(device)  # which makes the device's context this thread's
    with closing(Pinner(device)) as pinner:
        try:
            pinner.pin(shard.bytes[: mmap.PAGESIZE])
        except PinError as error:
            return _refusal(error)
    return ""


def runs_of(tensors: Iterable[HeldTensor]) -> list[Run]:
    runs: list[Run] = []
    for held in sorted(tensors, key=lambda held: (held.tensor.shard.path, held.tensor.offset)):
        tensor = held.tensor
        if held.start < tensor.nbytes:
            start = (tensor.offset + held.start) // mmap.PAGESIZE * mmap.PAGESIZE
            if not (runs and runs[-1].shard is tensor.shard and start < runs[-1].stop):
                runs.append(Run(tensor.shard, start, start, []))
            runs[-1].stop = tensor.offset + tensor.nbytes
            runs[-1].tensors.append(held)
    return runs


def _pin_in_place(pinner: Pinner, run: Run) -> dict[str, list[Region]]:
    """The pages are mapped first, which threads can do side by side, and without the driver's locks."""
    pages = run.shard.bytes[run.start : run.stop]
    _advise(pages, MADV_POPULATE_READ)
    try:
        shift = pinner.pin(pages) - pages.ctypes.data
    except PinError:
        _advise(pages, mmap.MADV_DONTNEED)  # the page cache keeps whatever is mapped
        raise
    regions = {}
    for held in run.tensors:
        host = held.tensor.bytes.ctypes.data + held.start
        regions[held.tensor.name] = [Region(held.start, held.tensor.nbytes, host, host + shift, copied=False)]
    return regions


def _refusal(error: PinError) -> str:
    return f"the file cannot be pinned ({error})"


def _advise(pages: np.ndarray, advice: int) -> None:
    ctypes.CDLL(None).madvise(ctypes.c_void_p(pages.ctypes.data), ctypes.c_size_t(pages.nbytes), advice)


def _enter(table: np.ndarray, tensor: StoredTensor, regions: Iterable[Region], side: str) -> None:
    stride = tensor.nbytes // len(table)
    for region in regions:
        entries = table[region.start // stride : region.stop // stride]
        entries[:] = getattr(region, side) + stride * np.arange(len(entries))
