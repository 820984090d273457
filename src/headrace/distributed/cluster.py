"""The further devices of an engine that is being loaded: which are used, and what all can agree on."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cache, partial

from headrace.config import AUTO_SLOTS, EngineConfig, ModelConfig, OffloadConfig, SpeculativeConfig
from headrace.distributed.connection import Connection
from headrace.distributed.devices import describe
from headrace.distributed.expert_parallel import ExpertParallelRunner, ExpertStage
from headrace.distributed.pipeline import PipelineRunner
from headrace.distributed.protocol import Identity
from headrace.distributed.remote import RemoteStage
from headrace.distributed.stage import Assignment, Capacity, LocalStage, Stage
from headrace.kernels.backend import Backend, open_backend
from headrace.models.model import Model
from headrace.models.registry import rebuild
from headrace.offload.budgets import budgets, free_ram, host_memory
from headrace.offload.host_experts import try_pinning
from headrace.planner.fit import fit
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.planner.split_choice import PASSES, PROMPT, Choice, choose_split, tried_length
from headrace.planner.split_costs import Device, expert_bytes
from headrace.platforms.cpu import WORKER_SHARE, usable_cores
from headrace.progress import Progress
from headrace.runner.model_runner import ModelRunner
from headrace.runner.startup import MakeRunner

log = logging.getLogger(__name__)


class Cluster:
    """Its stages belong to `on_failure`, and then to the runner that it makes.

    `offload` and `host` are the first device's, which may share the RAM.
    """

    def __init__(self, model: Model, backend: Backend, config: EngineConfig, on_failure: ExitStack) -> None:
        self._model, self._backend, file = model, backend, model.loader.file
        opened = cache(lambda name: backend if name == config.device else open_backend(name, config.products))
        backends = [backend, *(opened(own.name) for own in config.split.devices)]
        backend.activate()
        connections = [
            on_failure.enter_context(closing(Connection(address, Identity.of(file))))
            for address in config.split.workers
        ]
        devices = list(map(describe, config.device_names, backends, config.offloads))
        devices += [connection.device() for connection in connections]
        self._choice = choose_split(model, devices, config.split, opened("cpu"))
        self.split = self._choice.best.split
        _log_choice(self._choice, devices)

        self._stages, self._capacities = dict[int, Stage](), dict[int, Capacity]()
        free, fractions = free_ram(), self._ram_fractions(devices, config.offload)
        for index, fraction in fractions.items():
            offload = _sharing(config.offloads[index], fraction, len(fractions))
            host = host_memory(backends[index].device, offload, free=int(free * fraction))
            if index == 0:
                self.offload, self.host = offload, host
            else:
                stage = LocalStage(devices[index].name, file.path, backends[index], offload, (backend, host))
                self._stages[index] = on_failure.enter_context(closing(stage))
        for index, connection in enumerate(connections, len(backends)):
            if self.split.shares[index].is_empty:
                connection.close()
            else:
                self._stages[index] = RemoteStage(connection, file, backend)

    def fit(self) -> tuple[Model, MemoryPlan]:
        """Plans every part, and returns the first device's."""
        options = self._model.loader.options
        if self.split.mode != "layer":
            model, plan = self._fit_first(options)
            passes = ModelConfig(max(plan.longest_pass, SHORT_PASS), experts_used=options.experts_used)
            self._plan_stages(passes)
            return model, plan
        if options.context is None or options.slots == AUTO_SLOTS:  # each says what it would choose
            self._plan_stages(replace(options, speculation=SpeculativeConfig()))
            least = Capacity.least([Capacity.of(*self._fit_first(options)), *self._capacities.values()])
            options = replace(options, context=least.context, slots=least.slots)
        model, plan = self._fit_first(options)
        self._plan_stages(
            options if plan.footprint.draft_tokens else replace(options, speculation=SpeculativeConfig())
        )
        least = Capacity.least([Capacity.of(model, plan), *self._capacities.values()])
        self._capacities = dict.fromkeys(self._capacities, least)
        return model, replace(
            plan,
            footprint=replace(plan.footprint, draft_tokens=least.draft_tokens),
            longest_pass=least.longest_pass,
            longest_resident=min(plan.longest_resident, least.longest_pass),
        )

    def start(self, progress: Progress) -> MakeRunner:
        """Loads the further devices, and returns the class of the first one's runner."""
        for index, stage in (stages := self._stages).items():
            stage.start(self._capacities[index], progress)
        if self.split.mode == "layer":
            return partial(PipelineRunner, stages=list(stages.values()))
        if self.split.mode == "none":
            return ModelRunner
        experts = [
            ExpertStage(stage, self.split.shares[n].expert_ranges, self._capacities[n].longest_pass)
            for n, stage in stages.items()
        ]
        return partial(ExpertParallelRunner, stages=experts, pays=self._pays())

    def _fit_first(self, options: ModelConfig) -> tuple[Model, MemoryPlan]:
        part, backend = self.split.shares[0].of(rebuild(self._model, options), self._backend), self._backend
        return fit(
            part, backend, partial(budgets, backend.device, self.offload.vram, self.offload.ram), self.host
        )

    def _plan_stages(self, options: ModelConfig) -> None:
        for index, stage in self._stages.items():
            self._capacities[index] = stage.plan(
                Assignment.of(self.split.shares[index], options, deterministic=self.offload.cpu_share == 0)
            )

    def _pays(self) -> Callable[[int], bool]:
        used = {tokens: self._choice.best.is_used(tokens) for tokens in PASSES}
        if left_out := [str(tokens) for tokens in PASSES if not used[tokens]]:
            log.info("Passes of about %s tokens are quicker on the first device alone", ", ".join(left_out))
        return lambda tokens: used[tried_length(tokens)]

    def _ram_fractions(self, devices: list[Device], offload: OffloadConfig) -> dict[int, float]:
        """By local device in use. The first has the divided experts too, at no cost in the file's pages."""
        model, split, first = self._model, self.split, self._backend.device
        local = [n for n, own in enumerate(devices) if not (own.network or split.shares[n].is_empty)]
        sizes = {n: max(1, expert_bytes(model, split, n)) for n in local}
        if split.mode == "expert":
            sizes[0] = sum(expert_bytes(model, split, n) for n in range(len(devices)))
            shard = model.embeddings[0].tensor.shard
            in_file = first.type == "cuda" and offload.pin != "copy" and not try_pinning(shard, first)
            if in_file and sizes[0] <= devices[0].ram:
                return dict.fromkeys(local, 1.0)
        return {n: size / sum(sizes.values()) for n, size in sizes.items()}


def _sharing(offload: OffloadConfig, fraction: float, devices: int) -> OffloadConfig:
    """With a `fraction` of the RAM, and an equal part of the threads that serve GPUs."""
    if devices == 1:
        return offload
    ram, pinned = (limit and int(limit * fraction) for limit in (offload.ram, offload.pin_limit))
    threads = max(1, (offload.threads or usable_cores(WORKER_SHARE)) // devices)
    return replace(offload, ram=ram, pin_limit=pinned, threads=threads)


def _log_choice(choice: Choice, devices: list[Device]) -> None:
    for device in devices:
        if device.network:
            rates = 1e3 * device.network.round_trip, device.network.rate / 1e6
            log.info("The worker %s is %.2f ms away, at %.0f MB/s", device.name, *rates)
    for own in choice.candidates:
        verdict = "Using" if own is choice.best else "Not using"
        if own.costs:
            rates = PROMPT / own.seconds(PROMPT), 1 / own.seconds(1, PROMPT)
            log.info(
                "%s %s; about %.0f tokens/s in prefill and %.0f in decode", verdict, own.description, *rates
            )
        else:
            log.info("%s %s; %s", verdict, own.description, own.problem)
