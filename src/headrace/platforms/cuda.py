"""The CUDA driver, called directly: a refusal through PyTorch's runtime would fail the next launch."""

import ctypes
import platform

import numpy as np
import torch

from headrace.errors import HeadraceError

DEVICE_MAP, READ_ONLY = 0x02, 0x08  # CU_MEMHOSTREGISTER_*
KILOHERTZ, KERNEL_TIMEOUT, MEMORY_KILOHERTZ, MEMORY_BITS = 13, 17, 36, 37  # CU_DEVICE_ATTRIBUTE_*


class PinError(HeadraceError):
    """Host memory could not be pinned. The message says why."""


class Driver:
    def __init__(self) -> None:
        self._cuda, self._libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)

    def register(self, memory: np.ndarray) -> int:
        """Pins the memory. Returns its address for kernels, which under WSL2 is not the host's."""
        host, size = _words(memory.ctypes.data, memory.nbytes)
        flags, address = DEVICE_MAP | (0 if memory.flags.writeable else READ_ONLY), ctypes.c_uint64()
        if status := self._cuda.cuMemHostRegister_v2(host, size, flags):
            raise PinError(f"the driver answers {self._error_name(status)}")
        if status := self._cuda.cuMemHostGetDevicePointer_v2(ctypes.byref(address), host, 0):
            self.unregister(memory)
            raise PinError(f"the driver answers {self._error_name(status)}")
        return address.value

    def unregister(self, memory: np.ndarray) -> None:
        self._cuda.cuMemHostUnregister(*_words(memory.ctypes.data))

    def attribute(self, device: torch.device, number: int) -> int:
        answer = ctypes.c_int()
        self._cuda.cuDeviceGetAttribute(ctypes.byref(answer), number, device.index)
        return answer.value

    def upload(self, source: int, target: int, nbytes: int, stream: torch.cuda.Stream) -> None:
        """Queues a copy, at a fraction of what PyTorch's would cost the host. Unpinned bytes are read now."""
        self._check(self._cuda.cuMemcpyHtoDAsync_v2(*_words(target, source, nbytes, stream.cuda_stream)))

    def download(self, source: int, target: int, nbytes: int, stream: torch.cuda.Stream) -> None:
        self._check(self._cuda.cuMemcpyDtoHAsync_v2(*_words(target, source, nbytes, stream.cuda_stream)))

    def move(self, source: int, target: int, nbytes: int, stream: torch.cuda.Stream) -> None:
        """Queues a copy within the GPU."""
        self._check(self._cuda.cuMemcpyDtoDAsync_v2(*_words(target, source, nbytes, stream.cuda_stream)))

    def sleep(self, seconds: float, stream: torch.cuda.Stream) -> None:
        """Queues a pause. The driver's own thread calls C's `usleep`, and needs no lock of Python's."""
        handle, microseconds = _words(stream.cuda_stream, round(seconds * 1e6))
        self._check(self._cuda.cuLaunchHostFunc(handle, self._libc.usleep, microseconds))

    def _check(self, status: int) -> None:
        if status:
            raise RuntimeError(f"a copy to or from the GPU failed with {self._error_name(status)}")

    def _error_name(self, status: int) -> str:
        name = ctypes.c_char_p()
        self._cuda.cuGetErrorName(status, ctypes.byref(name))
        return name.value.decode() if name.value else f"CUDA error {status}"


def is_wsl() -> bool:
    return "microsoft" in platform.release().lower()


def has_watchdog(device: torch.device) -> bool:
    """Whether the system resets the GPU under a long kernel. It does so for a display, and on Windows."""
    return device.type == "cuda" and (is_wsl() or bool(Driver().attribute(device, KERNEL_TIMEOUT)))


def kernel_timeout(device: torch.device) -> float:
    """Seconds that a kernel may wait for the CPU. Windows resets a GPU that it cannot interrupt for 2 s."""
    return 1.0 if has_watchdog(device) else 5.0


def _words(*values: int) -> list[ctypes.c_uint64]:
    return list(map(ctypes.c_uint64, values))
