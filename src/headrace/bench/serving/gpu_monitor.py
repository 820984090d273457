"""Samples a GPU's state through NVML, which needs no CUDA context and so takes none of its memory."""

import threading
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple, Self

import pynvml

SECONDS_BETWEEN_SAMPLES = 0.05

_THROTTLES = {0x04: "power cap", 0x08: "slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class GpuSample(NamedTuple):
    """A GPU's state, or the peak of each field over some time. Zero means not reported.

    Peaks are what matters, since an idle GPU cools and lowers its PCIe generation.
    """

    used_bytes: int = 0
    celsius: int = 0
    generation: int = 0  # of PCIe
    lanes: int = 0
    replays: int = 0  # PCIe packets that had to be sent again
    throttles: frozenset[str] = frozenset()

    def join(self, other: "GpuSample") -> "GpuSample":
        peak = [max(pair) for pair in zip(self[:-1], other[:-1], strict=True)]
        return GpuSample._make([*peak, self.throttles | other.throttles])


class GpuMonitor:
    """Samples on a thread inside its `with` block. Without such a GPU, `name` is None and samples are zeros.

    Use `only_memory` during a timing, to disturb the driver as little as possible.
    """

    def __init__(self, index: int | None, *, only_memory: bool = False) -> None:
        self.name: str | None = None
        self._only_memory = only_memory
        self._peak, self._lock, self._stopped = GpuSample(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="gpu-monitor", daemon=True)
        if index is not None:
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                self.name = pynvml.nvmlDeviceGetName(self._handle)

    def now(self) -> GpuSample:
        if self.name is None:
            return GpuSample()
        used = self._read(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used)
        if self._only_memory:
            return GpuSample(used)
        reasons = self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return GpuSample(
            used,
            self._read(lambda handle: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)),
            self._read(pynvml.nvmlDeviceGetCurrPcieLinkGeneration),
            self._read(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            self._read(pynvml.nvmlDeviceGetPcieReplayCounter),
            frozenset(name for bit, name in _THROTTLES.items() if reasons & bit),
        )

    def take_peak(self) -> GpuSample:
        """Returns the peak since the last call."""
        with self._lock:
            peak, self._peak = self._peak, GpuSample()
        return peak.join(self.now())

    def used_by(self, pids: Collection[int]) -> int:
        """The bytes that these processes use; 0 if NVML hides them or lists another namespace's ids."""

        def query(handle: Any) -> int:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            return sum(each.usedGpuMemory or 0 for each in listed if each.pid in pids)

        return self._read(query) if self.name else 0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()

    def _watch(self) -> None:
        while self.name and not self._stopped.wait(SECONDS_BETWEEN_SAMPLES):
            sample = self.now()
            with self._lock:
                self._peak = self._peak.join(sample)

    def _read(self, query: Callable[[Any], int]) -> int:
        try:
            return int(query(self._handle))
        except pynvml.NVMLError:  # WSL2 and containers hide some
            return 0
