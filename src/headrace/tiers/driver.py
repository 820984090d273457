"""The card's driver, called directly: a refusal through PyTorch's runtime would fail the next launch."""

import ctypes

import numpy as np
import torch

READ_ONLY = 0x08  # CU_MEMHOSTREGISTER_READ_ONLY
SAME_ADDRESSES = 91  # CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
KILOHERTZ, MEMORY_KILOHERTZ, MEMORY_BITS = (
    13,
    36,
    37,
)  # more of a device's attributes


class Driver:
    def __init__(self) -> None:
        self._cuda, self._libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
        self._pinned: list[np.ndarray] = []  # keeps each mapping alive until it is unpinned

    def pin(self, memory: np.ndarray) -> bool:
        flags = 0 if memory.flags.writeable else READ_ONLY
        if self._cuda.cuMemHostRegister_v2(*_words(memory.ctypes.data, memory.nbytes), flags):
            return False
        self._pinned.append(memory)
        return True

    def shares_addresses(self, device: torch.device) -> bool:
        """Whether kernels find pinned memory where the host does."""
        return bool(self.attribute(device, SAME_ADDRESSES))

    def attribute(self, device: torch.device, number: int) -> int:
        answer = ctypes.c_int()
        self._cuda.cuDeviceGetAttribute(ctypes.byref(answer), number, device.index)
        return answer.value

    def unpin_all(self) -> None:
        while self._pinned:
            self._cuda.cuMemHostUnregister(*_words(self._pinned.pop().ctypes.data))

    def upload(self, source: int, target: int, nbytes: int, stream: torch.cuda.Stream) -> None:
        """Queue a copy, at a fraction of what PyTorch's would cost the host. Unpinned bytes are read now."""
        _check(self._cuda.cuMemcpyHtoDAsync_v2(*_words(target, source, nbytes, stream.cuda_stream)))

    def sleep(self, seconds: float, stream: torch.cuda.Stream) -> None:
        """Queue a pause. The driver's own thread calls C's `usleep`, and needs no lock of Python's."""
        handle, microseconds = _words(stream.cuda_stream, round(seconds * 1e6))
        _check(self._cuda.cuLaunchHostFunc(handle, self._libc.usleep, microseconds))


def _words(*values: int) -> list[ctypes.c_uint64]:
    return list(map(ctypes.c_uint64, values))


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"a copy to the card failed with CUDA error {status}")
