"""Peak rates of PCIe, GEMM, disks, staging and CPU experts, and the timer that calibration uses."""

import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type
from headrace.kernels.cpu.int8 import InputFormat
from headrace.kernels.cpu.microkernels import vec_dot
from headrace.kernels.operands import Layout
from headrace.offload.cpu_experts import MANY_TOKENS, rates_from
from headrace.offload.staging import measure_drive
from headrace.platforms.cpu import WORKER_SHARE, usable_cores
from headrace.sizes import MIB

T = TypeVar("T")
CPU = torch.device("cpu")


class PeakRates(NamedTuple):
    pcie: float  # bytes per second
    flops: float  # float16 on a GPU, float32 on a CPU
    int8_ops: float


def time_calls(work: Callable[[], object], device: torch.device, calls: int = 1, rounds: int = 1) -> float:
    """Seconds per call, in the fastest of `rounds` streams of `calls` calls."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times) / calls


def run_isolated(measure: Callable[[torch.device], T], device: torch.device) -> T:
    """Measure a GPU in another process, so that the code that it loads stays out of this one's `--vram`."""
    if device.type == "cpu":
        return measure(device)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        return other.submit(measure, device).result()


def measure_peak_rates(device: torch.device) -> PeakRates:
    return run_isolated(_peak_rates, device)


def measure_disk_rate(
    file: GgufFile, mirrors: Iterable[Path], limit: int | None, seconds: float = 0.5
) -> float:
    """Bytes per second from the model's disk and its mirrors together, each capped at `limit`."""
    shard = max((tensor.shard for tensor in file.tensors.values()), key=lambda shard: len(shard.bytes)).path
    copies = {shard, *(folder / shard.name for folder in mirrors)}
    return sum(min(measure_drive(copy, seconds), limit or math.inf) for copy in copies)


def cpu_rates_of(threads: int | None) -> dict[str, float]:
    """A `Machine`'s rates that depend on the threads which serve a GPU."""
    first, further = cpu_expert_rates(threads := threads or usable_cores(WORKER_SHARE))
    return {"lane": first, "lane_further": further, "staging": _staging_rate(threads)}


def _staging_rate(threads: int) -> float:
    """Bytes per second that the CPU copies from RAM into staging buffers."""
    sources, targets = np.ones((2, threads, 32 * MIB), np.uint8)
    with ThreadPoolExecutor(threads) as pool:
        seconds = time_calls(lambda: list(pool.map(np.copyto, targets, sources)), CPU, rounds=3)
    return float(sources.nbytes / seconds)


def _peak_rates(device: torch.device) -> PeakRates:
    on_gpu = device.type == "cuda"
    dtype, size, nbytes = (torch.float16, 4096, 256 * MIB) if on_gpu else (torch.float32, 512, 16 * MIB)
    timed = partial(time_calls, device=device, calls=8 if on_gpu else 1, rounds=4)
    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=on_gpu)
    target = torch.empty_like(source, device=device)
    floats = torch.randn(size, size, dtype=dtype, device=device)
    integers = (32 * floats).to(torch.int8)
    pcie = nbytes / timed(lambda: target.copy_(source, non_blocking=True))
    flops = 2 * size**3 / timed(lambda: floats @ floats.T)
    int8_ops = 2 * size**3 / timed(lambda: torch._int_mm(integers, integers.T)) if on_gpu else flops
    return PeakRates(pcie, flops, int8_ops)


def cpu_expert_rates(threads: int) -> tuple[float, float]:
    """Time the `first` and `further` of `CpuRates` without a model: each thread multiplies its own matrix."""
    layout, x_format = Layout(Type.Q4_K, 16384, 2048), InputFormat.of(2048, 1)
    matrices = np.full((threads, layout.nbytes), 0x21, np.uint8)
    x, out = np.zeros(x_format.nbytes(layout.width), np.uint8), np.zeros((threads, layout.rows), np.float32)

    def seconds_per_byte(tokens: int) -> float:
        kernel = vec_dot(layout.type, x_format, tokens).call

        def work(own: int) -> None:
            inputs, outputs = np.array([[x.ctypes.data] * tokens, [out[own].ctypes.data] * tokens])
            kernel(
                matrices[own].ctypes.data, layout.rows, layout.width, inputs.ctypes.data, outputs.ctypes.data
            )

        times = [time_calls(lambda: list(pool.map(work, range(threads))), CPU) for _ in range(9)]
        return statistics.median(times) / matrices.nbytes

    with ThreadPoolExecutor(threads) as pool:
        return rates_from(seconds_per_byte(1), seconds_per_byte(MANY_TOKENS))
