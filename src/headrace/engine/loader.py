"""From a file to an engine. Everything that can be refused is refused before memory is taken."""

import logging
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from headrace.config import PLAIN, Transport
from headrace.engine.engine import Engine
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import Backend
from headrace.layers.blueprint import ModelOptions
from headrace.models.families import build
from headrace.models.model import Model
from headrace.offload.budgets import budgets, ram_budget
from headrace.offload.desk import desk_bytes
from headrace.offload.drives import Drives
from headrace.offload.store import Store
from headrace.planner.fitting import fit
from headrace.planner.memory import MemoryPlan
from headrace.planner.split import ram_beside_experts, ram_for_experts, split_experts
from headrace.platforms.cores import usable_cores
from headrace.progress import Progress
from headrace.runner.model_runner import Walker
from headrace.runner.warmup import compile_kernels, record_graphs
from headrace.sizes import format_size
from headrace.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def load_engine(
    path: Path,
    backend: Backend,
    options: ModelOptions,
    vram: int | None,
    ram: int | None,
    progress: Progress,
    transport: Transport = PLAIN,
) -> Engine:
    with ExitStack() as on_failure:
        file = on_failure.enter_context(GgufFile(path))
        model, tokenizer = build(file, options), Tokenizer(file.metadata)
        if tokenizer.size != model.vocabulary_size:
            model.source.refuse(f"it has {tokenizer.size} tokens but embeddings for {model.vocabulary_size}")
        shards = sorted({tensor.shard.path for tensor in file.tensors.values()})
        drives = on_failure.enter_context(
            closing(Drives(shards, transport.mirrors, transport.disk_limit, progress))
        )
        backend.activate()
        torch.set_num_threads(transport.threads or min(torch.get_num_threads(), usable_cores()))
        model, plan = fit(model, backend, partial(budgets, backend.device, vram, ram))
        _announce(model, backend, plan)
        drives.add({weight.tensor.shard.path for weight in model.source.matrices})

        on_card = backend.device.type == "cuda"
        budget = ram_budget(backend.device, ram, desk_bytes(model, plan) * transport.has_lane(on_card))
        split = split_experts(plan, ram_for_experts(model, plan, budget.weights, on_card=on_card))
        used = split.ram_bytes + ram_beside_experts(model, plan) + (0 if on_card else plan.arena_bytes)
        store = Store(model, backend.device, plan, split, drives, transport)
        on_failure.callback(store.close)
        store.announce()
        store.load()
        walker = Walker(model, backend, store)
        if on_card:
            compile_kernels(walker, progress)
        store.fill_cache(progress)
        if on_card:
            record_graphs(walker, progress)
        store.open_for_requests()
        engine = Engine(walker, tokenizer, budget.left_after(used))
        on_failure.pop_all()
    return engine


def _announce(model: Model, backend: Backend, plan: MemoryPlan) -> None:
    resident = min(1, plan.pool_bytes / plan.footprint.expert_bytes)
    log.info(
        "%s on %s%s: a context of %d in %s, with room for %d%% of the experts",
        model.source.architecture,
        backend.device,
        " with int8 products" if backend.integers else "",
        plan.context,
        format_size(plan.arena_bytes),
        100 * resident,
    )
    if model.draft_head:
        log.info("The draft head is loaded, for steps of up to %d tokens", plan.footprint.draft_tokens)
    if plan.context > model.trained_context:
        log.warning("the model was trained on a context of only %d tokens", model.trained_context)
    if plan.longest_pass < plan.context:
        log.warning(
            "memory is tight: prompts are read %d tokens at a time, and experts move again for each part",
            plan.longest_pass,
        )
