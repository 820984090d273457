"""Loads a kernel's binary and launches it through the CUDA driver.

Triton would build a C module for each signature, which takes as long as compiling a small kernel.
"""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache

from headrace.errors import HeadraceError

MAX_PARAMETERS, SLOT_BYTES = 512, 8
DEFAULT_SHARED_BYTES = 48 << 10  # a kernel must ask for more
MAX_SHARED_OPT_IN = 97  # CU_DEVICE_ATTRIBUTE_*
STATIC_SHARED, MAX_DYNAMIC_SHARED = 1, 8  # CU_FUNC_ATTRIBUTE_*
PREFER_SHARED = 1  # CU_FUNC_CACHE_*

_CONFIG = "<7I4xQQI4x"  # CUlaunchConfig: grid, block, shared memory, stream, attributes and their count
_PDL = ctypes.create_string_buffer(struct.pack("<I4xi60x", 6, 1))  # PROGRAMMATIC_STREAM_SERIALIZATION


class CudaFunction:
    """`formats` has a character of `struct` for each parameter. Any further ones are zero."""

    def __init__(
        self, device: int, cubin: bytes, name: str, formats: str, threads: int, shared: int, *, pdl: bool
    ) -> None:
        self._name, self._thread = name, _thread_state(device)
        self._handle, module = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuModuleLoadData", ctypes.byref(module), cubin)
        self._call("cuModuleGetFunction", ctypes.byref(self._handle), module, name.encode())
        if shared > DEFAULT_SHARED_BYTES:
            self._allow_shared(device, shared)
        slots = "".join(f"{own}{SLOT_BYTES - struct.calcsize(own)}x" for own in formats)
        self._pack = struct.Struct(f"{_CONFIG}{slots}{4 * SLOT_BYTES}x").pack_into
        self._block, self._attributes = (threads, 1, 1, shared), (ctypes.addressof(_PDL), pdl)
        self._launch = _driver().cuLaunchKernelEx

    def launch(self, grid: Sequence[int], stream: int, parameters: Sequence[object]) -> None:
        if all(grid):
            config, pointers = self._thread.buffers
            self._pack(config, 0, *grid, *self._block, stream, *self._attributes, *parameters)
            if status := self._launch(config, self._handle, pointers, None):
                self._fail(status)

    def _allow_shared(self, device: int, nbytes: int) -> None:
        most, static = ctypes.c_int(), ctypes.c_int()
        self._call("cuDeviceGetAttribute", ctypes.byref(most), MAX_SHARED_OPT_IN, device)
        if nbytes > most.value:
            raise HeadraceError(f"{self._name} needs {nbytes} bytes of shared memory, of {most.value}")
        self._call("cuFuncGetAttribute", ctypes.byref(static), STATIC_SHARED, self._handle)
        self._call("cuFuncSetCacheConfig", self._handle, PREFER_SHARED)
        self._call("cuFuncSetAttribute", self._handle, MAX_DYNAMIC_SHARED, most.value - static.value)

    def _call(self, function: str, *arguments: object) -> None:
        self._thread.buffers  # noqa: B018 (a thread gets its context with them)
        if status := getattr(_driver(), function)(*arguments):
            self._fail(status)

    def _fail(self, status: int) -> None:
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RuntimeError(f"CUDA error {status} in {self._name}: {(text.value or b'').decode()}")


class _ThreadState(threading.local):
    """A launch's configuration and parameters, which the driver reads after the GIL is released."""

    def __init__(self, device: int) -> None:
        context, start = ctypes.c_void_p(), struct.calcsize(_CONFIG)
        _driver().cuCtxGetCurrent(ctypes.byref(context))
        if not context:
            _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            _driver().cuCtxSetCurrent(context)
        config = ctypes.create_string_buffer(start + MAX_PARAMETERS * SLOT_BYTES)
        slots = range(ctypes.addressof(config) + start, ctypes.addressof(config) + len(config), SLOT_BYTES)
        self.buffers = config, (ctypes.c_void_p * MAX_PARAMETERS)(*slots)


_thread_state = cache(_ThreadState)


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
