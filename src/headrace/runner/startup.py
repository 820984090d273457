"""Takes a device's memory for a planned model, fills it, and warms the runner up."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing

from headrace.config import OffloadConfig
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import Backend
from headrace.kv_cache.manager import KVCacheManager
from headrace.models.model import Model
from headrace.offload.arena import Arena
from headrace.offload.cpu_workers import CpuWorkers
from headrace.offload.disk import Drives
from headrace.offload.streamer import WeightStreamer
from headrace.offload.transfer import CudaTransferQueue, TransferQueue
from headrace.planner.memory import MemoryPlan
from headrace.planner.placement import Placement
from headrace.progress import Progress
from headrace.runner.graphs import CudaGraphs
from headrace.runner.model_runner import ModelRunner
from headrace.runner.warmup import capture_graphs, compile_kernels
from headrace.sizes import format_rate, format_size

log = logging.getLogger(__name__)

MakeRunner = Callable[[Model, Backend, Arena, WeightStreamer, CpuWorkers], ModelRunner]


def open_drives(file: GgufFile, offload: OffloadConfig, on_failure: ExitStack, progress: Progress) -> Drives:
    return on_failure.enter_context(
        closing(Drives(file.shards, offload.mirrors, offload.disk_limit, progress))
    )


def start_runner(
    model: Model, plan: MemoryPlan, placement: Placement, backend: Backend, drives: Drives,
    offload: OffloadConfig, on_failure: ExitStack, progress: Progress, make: MakeRunner = ModelRunner,
) -> ModelRunner:  # fmt: skip
    backend.activate()
    drives.add({weight.tensor.shard.path for weight in model.loader.matrices})
    arena, on_gpu = Arena(model, plan, backend.device), backend.device.type == "cuda"
    transfers = (CudaTransferQueue if on_gpu else TransferQueue)(arena.memory, drives, offload)
    on_failure.callback(transfers.close)
    workers = CpuWorkers(model, arena, transfers, placement, offload, backend.cpu_int8)
    on_failure.callback(workers.close)
    runner = make(model, backend, arena, WeightStreamer(arena, transfers, placement), workers)
    _warm_up(runner, progress)
    return runner


def log_offload(
    plan: MemoryPlan, placement: Placement, drives: Drives, offload: OffloadConfig, backend: Backend
) -> None:
    if plan.offloads and not placement.diskless:
        sizes = map(format_size, (placement.ram_bytes, placement.disk_bytes))
        log.info("RAM holds %s of experts, and a long prompt reads %s from disk", *sizes)
        if backend.device.type == "cuda":
            lacking = format_size(plan.footprint.expert_bytes - plan.kept_bytes - placement.ram_bytes)
            log.info("With %s more of RAM, decode would need no disk, and be much faster", lacking)
        for folder in dict.fromkeys(file.path.parent for file in drives.files if not file.is_direct):
            log.warning("the file system of %s has no O_DIRECT, so reads go through the page cache", folder)
    for name, limit in (("a link", offload.link_limit), ("drives", offload.disk_limit)):
        if limit:
            log.warning("speeds are emulated: those of %s of %s", name, format_rate(limit))


def _warm_up(runner: ModelRunner, progress: Progress) -> None:
    """Kernels compile while other threads fill RAM."""
    streamer, graphs, kv_cache = runner.streamer, runner.graphs, KVCacheManager(runner.store)
    runner.arena.offloaded.load(streamer.transfers.drives, streamer.transfers.pinner)
    streamer.start_loading()
    runner.arena.load_weights(streamer.transfers)
    if runner.backend.device.type == "cuda":
        compile_kernels(runner, kv_cache, progress)
    streamer.finish_loading(runner.backend.kernels, progress)
    if streamer.fetch and streamer.fetch.stager:
        runner.workers.add_stager(streamer.fetch.stager)
    if isinstance(graphs, CudaGraphs):
        capture_graphs(runner, graphs, kv_cache, progress)
    runner.workers.calibrate()
