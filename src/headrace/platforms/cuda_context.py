"""Creates the CUDA context while PyTorch is imported: both are slow, and only one needs the GIL."""

import ctypes
import re
import sys
import threading

LAZY_LOADING_FROM = 12030  # an older driver loads all of PyTorch's kernels, unless PyTorch starts it


def create_context_early(device: str) -> None:
    """Returns at once. PyTorch will find the context, or meet any failure again and report it."""
    if "torch" not in sys.modules and (match := re.fullmatch(r"auto|cuda(?::([0-9]{1,3}))?", device)):
        threading.Thread(target=_retain_context, args=[int(match[1] or 0)], name="headrace-context").start()


def _retain_context(index: int) -> None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return
    version = ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if version.value >= LAZY_LOADING_FROM and not cuda.cuInit(0):
        cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), index)
