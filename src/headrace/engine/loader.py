"""From a model's name to an engine. Everything that can be refused is refused before memory is taken."""

import logging
import os
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from headrace.config import DEFAULT_CONTEXTS, EngineConfig, OffloadConfig
from headrace.engine.engine import Engine, torch_threads
from headrace.engine.vision import plan_vision
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import Backend, open_backend
from headrace.kv_cache.manager import KVCacheManager
from headrace.models.model import Model
from headrace.models.registry import build
from headrace.models.resolver import resolve
from headrace.offload.arena import Arena
from headrace.offload.budgets import budgets, host_memory
from headrace.offload.cpu_workers import CpuWorkers
from headrace.offload.disk import Drives
from headrace.offload.streamer import WeightStreamer
from headrace.offload.transfer import CudaTransferQueue, TransferQueue
from headrace.planner.draft_model import DraftModel, open_draft_model, plan_draft_model
from headrace.planner.fit import fit
from headrace.planner.memory import MemoryPlan
from headrace.planner.placement import Placement, place_experts
from headrace.platforms.cpu import usable_cores
from headrace.progress import Progress
from headrace.runner.graphs import CudaGraphs
from headrace.runner.image_encoder import ImageEncoder
from headrace.runner.model_runner import ModelRunner
from headrace.runner.warmup import capture_graphs, compile_kernels
from headrace.sizes import format_rate, format_size
from headrace.spec_decode.draft_model import ModelDrafter
from headrace.spec_decode.drafter import Drafter
from headrace.spec_decode.mtp import MtpDrafter
from headrace.spec_decode.proposer import Proposer
from headrace.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load_engine(name: str | os.PathLike[str], config: EngineConfig, progress: Progress) -> Engine:
    backend = open_backend(config.device, config.products)
    return load_file(resolve(name, progress, mmproj=config.vision.mmproj is True), backend, config, progress)


def load_file(path: Path, backend: Backend, config: EngineConfig, progress: Progress) -> Engine:
    offload, device, on_gpu = config.offload, backend.device, backend.device.type == "cuda"
    threads = offload.threads or min(torch.get_num_threads(), usable_cores())
    with ExitStack() as on_failure, torch_threads(threads):
        file = on_failure.enter_context(GgufFile(path))
        model, tokenizer = build(file, config.model), Tokenizer(file.metadata)
        if tokenizer.size != model.vocabulary_size:
            model.loader.refuse(f"it has {tokenizer.size} tokens but embeddings for {model.vocabulary_size}")
        drives = on_failure.enter_context(
            closing(Drives(_shards(file), offload.mirrors, offload.disk_limit, progress))
        )

        backend.activate()
        host = host_memory(device, offload)
        model, plan = fit(model, backend, partial(budgets, device, offload.vram, offload.ram), host)
        plan, vision = plan_vision(model, tokenizer, plan, backend, config.vision, on_failure)
        placement, spare_ram = host(model, plan)
        drives.add({weight.tensor.shard.path for weight in model.loader.matrices})
        _log_plan(model, backend, plan, config)
        _log_offload(plan, placement, drives, config, on_gpu)

        drafter: Drafter | None = None
        if draft_file := open_draft_model(model.loader):
            draft = plan_draft_model(draft_file, model.loader.options, plan.context, backend)
            drafter = ModelDrafter(
                *_start_draft(draft, backend, offload, on_failure, progress), model.vocabulary_size
            )
            plan = draft.taken_from(plan)
        runner, kv_cache = _start(model, plan, placement, backend, drives, offload, on_failure, progress)
        if vision:
            drives.add(set(_shards(vision.processor.projector.loader.file)))
            runner.image_encoder = ImageEncoder(*vision, runner.arena, runner.kv, runner.streamer.transfers)
        if model.mtp_head:
            drafter = MtpDrafter(runner, model.mtp_head, kv_cache.state_pool)
        proposer = Proposer(config.model.speculation, plan.footprint.draft_tokens, drafter)
        runner.arena.cache.hits = runner.arena.cache.misses = runner.arena.cache.bytes_moved = 0
        engine = Engine(runner, kv_cache, proposer, tokenizer, threads, spare_ram - plan.host_kv_bytes)
        on_failure.pop_all()
    return engine


def _start_draft(
    draft: DraftModel, backend: Backend, offload: OffloadConfig, on_failure: ExitStack, progress: Progress
) -> tuple[ModelRunner, KVCacheManager]:
    model, plan = draft
    log.info("The draft model %s takes %s", model.loader.file.path.name, format_size(plan.arena_bytes))
    drives = on_failure.enter_context(closing(Drives(_shards(model.loader.file))))
    runner, kv_cache = _start(
        model, plan, place_experts(plan, 0), backend, drives, offload, on_failure, progress
    )
    runner.streamer.transfers.pinner.close()  # none of its weights will move, so the target may pin it all
    return runner, kv_cache


def _start(
    model: Model, plan: MemoryPlan, placement: Placement, backend: Backend, drives: Drives,
    offload: OffloadConfig, on_failure: ExitStack, progress: Progress,
) -> tuple[ModelRunner, KVCacheManager]:  # fmt: skip
    """Takes the memory, and fills it."""
    arena, on_gpu = Arena(model, plan, backend.device), backend.device.type == "cuda"
    transfers = (CudaTransferQueue if on_gpu else TransferQueue)(arena.memory, drives, offload)
    on_failure.callback(transfers.close)
    workers = CpuWorkers(model, arena, transfers, placement, offload, backend.cpu_int8)
    on_failure.callback(workers.close)
    runner = ModelRunner(model, backend, arena, WeightStreamer(arena, transfers, placement), workers)
    arrays = {state: arena.places.arrays[state] for state in model.loader.states}
    kv_cache = KVCacheManager(runner.kv, arrays, runner.copier)
    _warm_up(runner, kv_cache, progress)
    return runner, kv_cache


def _shards(file: GgufFile) -> list[Path]:
    return sorted({tensor.shard.path for tensor in file.tensors.values()})


def _warm_up(runner: ModelRunner, kv_cache: KVCacheManager, progress: Progress) -> None:
    """Kernels compile while other threads fill RAM."""
    streamer, graphs = runner.streamer, runner.graphs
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


def _log_plan(model: Model, backend: Backend, plan: MemoryPlan, config: EngineConfig) -> None:
    options = model.loader.options
    log.info(
        "%s on %s%s: a context of %d%s in %s, with room for %d%% of the experts",
        model.loader.architecture,
        backend.device,
        " with int8 GEMMs" if backend.int8_gemm else "",
        plan.context,
        f" for {options.slots} slots" if options.slots > 1 else "",
        format_size(plan.arena_bytes),
        100 * min(1, plan.cache_bytes / plan.footprint.expert_bytes),
    )
    if plan.host_kv_bytes:
        on_device = min(plan.context, plan.kv_room // plan.footprint.state.slope)
        size = format_size(plan.host_kv_bytes)
        log.info(
            "Decode has room for the KV entries of %d tokens; long contexts take up to %s of RAM",
            on_device,
            size,
        )
    if plan.footprint.offloaded:
        size, count = format_size(plan.footprint.offloaded_bytes), len(plan.footprint.offloaded)
        log.info("The dense weights of %d layers stay in RAM, so each step moves %s more", count, size)
    if model.mtp_head:
        log.info("The draft head is loaded, for steps of up to %d tokens", plan.footprint.draft_tokens)
    if plan.context > model.trained_context:
        log.warning("the model was trained on a context of only %d tokens", model.trained_context)
    elif plan.context < model.trained_context and config.model.context is None:
        log.info(
            "Memory limits the context. The model was trained on %d tokens; see -c", model.trained_context
        )
    if plan.longest_pass < min(plan.context, DEFAULT_CONTEXTS[0]):
        log.warning(
            "memory is tight: prompts are prefilled %d tokens at a time, and experts move for each part",
            plan.longest_pass,
        )


def _log_offload(
    plan: MemoryPlan, placement: Placement, drives: Drives, config: EngineConfig, on_gpu: bool
) -> None:
    if plan.offloads and not placement.diskless:
        sizes = map(format_size, (placement.ram_bytes, placement.disk_bytes))
        log.info("RAM holds %s of experts, and a long prompt reads %s from disk", *sizes)
        if on_gpu:
            lacking = format_size(plan.footprint.expert_bytes - plan.kept_bytes - placement.ram_bytes)
            log.info("With %s more of RAM, decode would need no disk, and be much faster", lacking)
        for folder in dict.fromkeys(file.path.parent for file in drives.files if not file.is_direct):
            log.warning("the file system of %s has no O_DIRECT, so reads go through the page cache", folder)
    for name, limit in (("a link", config.offload.link_limit), ("drives", config.offload.disk_limit)):
        if limit:
            log.warning("speeds are emulated: those of %s of %s", name, format_rate(limit))
