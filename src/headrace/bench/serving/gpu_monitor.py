"""Watches a card through NVML, which needs no CUDA context and so takes none of its memory."""

import threading
from collections.abc import Callable, Collection
from typing import Any, NamedTuple, Self

import pynvml

SECONDS_BETWEEN_SAMPLES = 0.05

_THROTTLES = {0x04: "power cap", 0x08: "slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class Reading(NamedTuple):
    """The highest of each over some time: an idle card cools, and slows its link. Zero is not reported."""

    used_bytes: int = 0
    celsius: int = 0
    generation: int = 0
    lanes: int = 0
    replays: int = 0  # packets that the link has had to send again
    throttles: frozenset[str] = frozenset()

    def join(self, other: "Reading") -> "Reading":
        highest = [max(pair) for pair in zip(self[:-1], other[:-1], strict=True)]
        return Reading._make([*highest, self.throttles | other.throttles])


class Card:
    """Samples on a thread while it is entered. With no such card, its name is None and it reads zeros.

    Beside a timing it should ask for `only_memory`, to disturb the driver as little as it can.
    """

    def __init__(self, index: int | None, *, only_memory: bool = False) -> None:
        self.name: str | None = None
        self._only_memory = only_memory
        self._highest, self._lock, self._left = Reading(), threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="card", daemon=True)
        try:
            if index is not None:
                pynvml.nvmlInit()
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                self.name = pynvml.nvmlDeviceGetName(self._handle)
        except pynvml.NVMLError:
            pass

    def now(self) -> Reading:
        if self.name is None:
            return Reading()
        used = self._read(lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).used)
        if self._only_memory:
            return Reading(used)
        reasons = self._read(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons)
        return Reading(
            used,
            self._read(lambda handle: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU)),
            self._read(pynvml.nvmlDeviceGetCurrPcieLinkGeneration),
            self._read(pynvml.nvmlDeviceGetCurrPcieLinkWidth),
            self._read(pynvml.nvmlDeviceGetPcieReplayCounter),
            frozenset(name for bit, name in _THROTTLES.items() if reasons & bit),
        )

    def take(self) -> Reading:
        """The highest since the last call."""
        with self._lock:
            highest, self._highest = self._highest, Reading()
        return highest.join(self.now())

    def held_by(self, pids: Collection[int]) -> int:
        """Bytes; 0 where processes are hidden, or listed under ids from outside a container."""

        def query(handle: Any) -> int:
            listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            return sum(each.usedGpuMemory or 0 for each in listed if each.pid in pids)

        return self._read(query) if self.name else 0

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._left.set()
        self._thread.join()

    def _watch(self) -> None:
        while self.name and not self._left.wait(SECONDS_BETWEEN_SAMPLES):
            reading = self.now()
            with self._lock:
                self._highest = self._highest.join(reading)

    def _read(self, query: Callable[[Any], int]) -> int:
        try:
            return int(query(self._handle))
        except pynvml.NVMLError:  # WSL2 and containers hide some
            return 0
