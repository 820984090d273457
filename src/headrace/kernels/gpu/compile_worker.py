"""The program that `compile_pool` runs. It reads jobs, and prints a line as each ends. It needs no GPU."""

import gc
import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib import import_module
from types import SimpleNamespace
from typing import Any

gc.disable()  # collections would slow the imports, and make each worker copy its parent's pages

import torch  # noqa: E402
import triton  # noqa: E402
from triton.runtime.cache import triton_key  # noqa: E402

from headrace.kernels import quant  # noqa: E402
from headrace.kernels.gpu.context import QUANT_FUNCTIONS  # noqa: E402


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, reduced: Any) -> object:
        match reduced:
            case torch.dtype() as dtype, aligned:
                return torch.empty(2, dtype=dtype)[0 if aligned else 1 :]
            case quant.__name__, name:
                return QUANT_FUNCTIONS[name]
        return getattr(import_module(reduced[0]), reduced[1])


def _compile(index: int) -> None:
    jobs[index].compile()


if __name__ == "__main__":
    target, workers, jobs = _Unpickler(sys.stdin.buffer).load()
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
        )
    )
    triton_key()  # once, for all the workers
    gc.freeze()
    gc.enable()
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"))
    try:
        for _ in as_completed([pool.submit(_compile, index) for index in range(len(jobs))]):
            print(flush=True)
    finally:  # as when the reader has been killed
        pool.shutdown(cancel_futures=True)
