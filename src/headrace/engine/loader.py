"""From a model's name to an engine. Everything that can be refused is refused before memory is taken."""

import logging
import os
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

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
from headrace.offload.budgets import budgets, host_memory
from headrace.planner.draft_model import DraftModel, open_draft_model, plan_draft_model
from headrace.planner.fit import fit
from headrace.planner.memory import MemoryPlan
from headrace.planner.placement import place_experts
from headrace.platforms.cpu import usable_cores
from headrace.progress import Progress
from headrace.runner.image_encoder import ImageEncoder
from headrace.runner.model_runner import ModelRunner
from headrace.runner.startup import log_offload, open_drives, start_runner
from headrace.sizes import format_size
from headrace.spec_decode.draft_model import ModelDrafter
from headrace.spec_decode.drafter import Drafter
from headrace.spec_decode.mtp import MtpDrafter
from headrace.spec_decode.proposer import Proposer
from headrace.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from headrace.distributed.cluster import Cluster

log = logging.getLogger(__name__)


def load_engine(name: str | os.PathLike[str], config: EngineConfig, progress: Progress) -> Engine:
    backend = open_backend(config.device, config.products)
    return load_file(resolve(name, progress, mmproj=config.vision.mmproj is True), backend, config, progress)


def load_file(path: Path, backend: Backend, config: EngineConfig, progress: Progress) -> Engine:
    offload, device = config.offload, backend.device
    threads = thread_count(offload)
    with ExitStack() as on_failure, torch_threads(threads):
        file = on_failure.enter_context(GgufFile(path))
        model, tokenizer = build(file, config.model), Tokenizer(file.metadata)
        if tokenizer.size != model.vocabulary_size:
            model.loader.refuse(f"it has {tokenizer.size} tokens but embeddings for {model.vocabulary_size}")
        drives = open_drives(file, offload, on_failure, progress)

        backend.activate()
        if cluster := _open_cluster(model, backend, config, on_failure):
            (model, plan), offload, host = cluster.fit(), cluster.offload, cluster.host
        else:
            host = host_memory(device, offload)
            model, plan = fit(model, backend, partial(budgets, device, offload.vram, offload.ram), host)
        plan, vision = plan_vision(model, tokenizer, plan, backend, config.vision, on_failure)
        placement, spare_ram = host(model, plan)
        _log_plan(model, backend, plan, config)
        log_offload(plan, placement, drives, offload, backend)

        drafter: Drafter | None = None
        if draft_file := open_draft_model(model.loader):
            draft = plan_draft_model(draft_file, model.loader.options, plan.context, backend)
            drafter = ModelDrafter(
                *_start_draft(draft, backend, offload, on_failure, progress), model.vocabulary_size
            )
            plan = draft.taken_from(plan)
        make = cluster.start(progress) if cluster else ModelRunner
        runner = start_runner(model, plan, placement, backend, drives, offload, on_failure, progress, make)
        kv_cache = KVCacheManager(runner.whole_store())
        if vision:
            drives.add(vision.processor.projector.loader.file.shards)
            runner.image_encoder = ImageEncoder(*vision, runner.arena, runner.kv, runner.streamer.transfers)
        if model.mtp_head:
            drafter = MtpDrafter(runner, model.mtp_head, kv_cache.state_pool)
        proposer = Proposer(config.model.speculation, plan.footprint.draft_tokens, drafter)
        for cache in (own.arena.cache for own in runner.local_runners):
            cache.hits = cache.misses = cache.bytes_moved = 0
        engine = Engine(runner, kv_cache, proposer, tokenizer, threads, spare_ram - plan.host_kv_bytes)
        on_failure.pop_all()
    return engine


def thread_count(offload: OffloadConfig) -> int:
    return offload.threads or min(torch.get_num_threads(), usable_cores())


def _open_cluster(
    model: Model, backend: Backend, config: EngineConfig, on_failure: ExitStack
) -> "Cluster | None":
    if not (config.split.devices or config.split.workers):
        return None
    from headrace.distributed.cluster import Cluster  # which one device should not have to wait for

    return Cluster(model, backend, config, on_failure)


def _start_draft(
    draft: DraftModel, backend: Backend, offload: OffloadConfig, on_failure: ExitStack, progress: Progress
) -> tuple[ModelRunner, KVCacheManager]:
    model, plan = draft
    log.info("The draft model %s takes %s", model.loader.file.path.name, format_size(plan.arena_bytes))
    drives = open_drives(model.loader.file, OffloadConfig(), on_failure, progress)
    runner = start_runner(model, plan, place_experts(plan, 0), backend, drives, offload, on_failure, progress)
    runner.streamer.transfers.pinner.close()  # none of its weights will move, so the target may pin it all
    return runner, KVCacheManager(runner.store)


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
