"""Compiles kernels into the cache in other processes: Triton's front end is Python, so threads take turns."""

import io
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import triton
from torch import Tensor
from triton.backends.nvidia.compiler import CUDABackend

from headrace.platforms.cpu import available_ram, usable_processors
from headrace.progress import Progress
from headrace.sizes import MIB

STAGE = "Compiling kernels"
WORKER_BYTES = 512 * MIB


class _Pickler(pickle.Pickler):
    """Reduces tensors and Triton's functions to what selects a binary. `compile_worker` restores them."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Tensor):
            return value.dtype, value.data_ptr() % 16 == 0
        return (value.__module__, value.__name__) if isinstance(value, triton.JITFunction) else None


def compile_in_processes(jobs: Sequence[object], progress: Progress) -> None:
    """A job that fails is left out of the cache, for the caller to compile and see the error."""
    if CUDABackend.make_cubin.__module__ != CUDABackend.__module__:
        return  # a tool has replaced it in this process alone, as to run one GPU's code on another
    workers = max(1, min(len(jobs), usable_processors(), available_ram() // WORKER_BYTES))
    target, request = triton.runtime.driver.active.get_current_target(), io.BytesIO()
    _Pickler(request).dump((target, workers, jobs))
    progress(STAGE, 0, len(jobs))
    # `multiprocessing` would run the user's script again, or fork a process that has pinned memory.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "headrace.kernels.gpu.compile_worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ
        | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": triton.knobs.cache.dir},
        process_group=0,
    ) as pool:
        assert pool.stdin and pool.stdout
        try:
            with suppress(BrokenPipeError), pool.stdin:
                pool.stdin.write(request.getvalue())
            for done, _ in zip(range(1, len(jobs) + 1), pool.stdout, strict=False):
                progress(STAGE, done, len(jobs))
        finally:
            os.killpg(pool.pid, signal.SIGKILL)
