"""How fast this machine can move bytes to the device, and multiply there."""

import math
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from headrace.formats.gguf import GgufFile
from headrace.formats.types import Type
from headrace.kernels.cpu.experts import TILE_TOKENS
from headrace.kernels.cpu.microkernels import InputFormat, vec_dot
from headrace.kernels.operands import Layout
from headrace.offload.cpu_experts import MANY_TOKENS, rates_from
from headrace.offload.staging import measure_drive
from headrace.platforms.cpu import WORKER_SHARE, usable_cores
from headrace.sizes import MIB


class PeakRates(NamedTuple):
    pcie: float  # bytes a second
    flops: float  # operations a second: float16 on a card, float32 on a CPU
    int8_ops: float


def measure_peak_rates(device: torch.device) -> PeakRates:
    """A card is measured by another process, so that cuBLAS's code stays out of this one's `--vram`."""
    if device.type == "cpu":
        return _measure(device, torch.float32, 512, 16 * MIB)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        return other.submit(_measure, device, torch.float16, 4096, 256 * MIB).result()


def measure_disk_rate(
    file: GgufFile, mirrors: Iterable[Path], limit: int | None, seconds: float = 0.5
) -> float:
    """Bytes a second from the model's own drive and its mirrors together, each paced to `limit`."""
    shard = max((tensor.shard for tensor in file.tensors.values()), key=lambda shard: len(shard.bytes)).path
    copies = {shard, *(folder / shard.name for folder in mirrors)}
    return sum(min(measure_drive(copy, seconds), limit or math.inf) for copy in copies)


def measure_staging_rate(threads: int | None) -> float:
    """Bytes a second that the CPU copies from RAM into staging buffers."""
    threads = threads or usable_cores(WORKER_SHARE)
    sources, targets = np.ones((2, threads, 32 * MIB), np.uint8)
    times = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(np.copyto, targets, sources))
            times.append(time.perf_counter() - start)
    return float(sources.nbytes / min(times))


def _measure(device: torch.device, dtype: torch.dtype, size: int, nbytes: int) -> PeakRates:
    on_card = device.type == "cuda"

    def rate(amount: int, work: Callable[[], object]) -> float:
        """The best of several runs of several."""
        times = []
        for _ in range(4):
            start = time.perf_counter()
            for _ in range(repeats := 8 if on_card else 1):
                work()
            if on_card:
                torch.cuda.synchronize(device)
            times.append((time.perf_counter() - start) / repeats)
        return amount / min(times)

    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=on_card)
    target, floats = (
        torch.empty_like(source, device=device),
        torch.randn(size, size, dtype=dtype, device=device),
    )
    integers = (32 * floats).to(torch.int8)
    pcie = rate(nbytes, lambda: target.copy_(source, non_blocking=True))
    float_rate = rate(2 * size**3, lambda: floats @ floats.T)
    return PeakRates(
        pcie,
        float_rate,
        rate(2 * size**3, lambda: torch._int_mm(integers, integers.T)) if on_card else float_rate,
    )


def cpu_expert_rates(threads: int) -> tuple[float, float]:
    """Its first and further rates, without a model: each thread multiplies a matrix of its own."""
    layout, rounding = Layout(Type.Q4_K, 16384, 2048), InputFormat.of(2048, 1)
    matrices = np.full((threads, layout.nbytes), 0x21, np.uint8)
    x, out = np.zeros(rounding.nbytes(layout.width), np.uint8), np.zeros((threads, layout.rows), np.float32)

    def seconds_for_a_byte(tokens: int) -> float:
        product, times = vec_dot(layout.type, rounding, tokens).call, []

        def work(own: int) -> None:
            places = np.array([[x.ctypes.data] * tokens, [out[own].ctypes.data] * tokens])
            product(
                matrices[own].ctypes.data, layout.rows, layout.width, *(row.ctypes.data for row in places)
            )

        for _ in range(9):
            start = time.perf_counter()
            list(pool.map(work, range(threads)))
            times.append(time.perf_counter() - start)
        return statistics.median(times) / matrices.nbytes

    with ThreadPoolExecutor(threads) as pool:
        return rates_from(seconds_for_a_byte(1), seconds_for_a_byte(TILE_TOKENS) * MANY_TOKENS / TILE_TOKENS)
