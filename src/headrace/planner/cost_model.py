"""Predicts a pass's time, with the device, host, PCIe, disk and CPU experts overlapped as in the engine."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean
from typing import NamedTuple

import numpy as np

from headrace.planner import fitted
from headrace.planner.cpu_costs import IDLE, ExpertCosts
from headrace.planner.execution import Capabilities, ExecutionPlan, GraphMode, TransferMode, plan_execution
from headrace.planner.footprint import GRAPH_BYTES, PREFILL_GRAPHS, MoESpec
from headrace.planner.kernel_costs import KernelCost, LayerCosts, Slices
from headrace.planner.machine import FETCH_RATE, Machine
from headrace.planner.memory import MemoryPlan
from headrace.planner.placement import Placement, place_experts
from headrace.planner.routing import REPLY, Router, Traffic, decode_traffic, prompt_traffic
from headrace.planner.workspace import DEFAULT_UNIT, WorkspacePlan, padded, plan_workspace

COPY_SECONDS = 2e-6  # PCIe time lost on each copy
GROUP_LAUNCHES, COPY_LAUNCHES = 8, 0.4  # the host's time to request a group of experts, and for each copy


class Prediction(NamedTuple):
    seconds: float
    busy: dict[str, float]  # the seconds that each would need alone: compute, host, link, disk, cpu
    passes: int
    moved_bytes: int  # of experts, over PCIe
    read_bytes: int  # of those, from disk
    hit_rate: float  # of the expert cache, as `ExpertUses` counts it
    cpu_share: float  # of its misses

    @property
    def limit(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)


class Phases(NamedTuple):
    """One layer's time on the device or on the host."""

    independent: float  # seconds that need no prefetched expert
    dependent: float = 0  # seconds that do
    parts: float = 1  # that the experts arrive in: the first is waited for, and the last is computed after


class LayerTimes(NamedTuple):
    device: Phases
    host: Phases
    compute: float = 0  # seconds, with nothing to wait for
    link: float = 0
    disk: float = 0
    cpu: float = 0
    moved: float = 0  # bytes
    read: float = 0
    buffer: float = math.inf  # bytes per stream buffer
    used: float = 0  # experts, if they are sent on demand
    fetched: float = 0
    on_cpu: float = 0


def overlapped(layers: Sequence[Phases], source: Sequence[float], max_lead: float) -> float:
    """The total time of the layers, if a source of experts needs `source` seconds for each.

    The source stalls once it is `max_lead` seconds ahead, when the stream buffers are full.
    """
    total = lead = 0.0
    for layer, needed in zip(layers, source, strict=True):
        lead = min(max_lead, lead + layer.independent)
        first, last = needed / layer.parts, layer.dependent / layer.parts
        dependent = max(layer.dependent, first - lead + layer.dependent, needed - lead + last)
        total, lead = total + layer.independent + dependent, lead + dependent - needed
    return total


@dataclass(frozen=True)
class CostModel:
    costs: LayerCosts
    machine: Machine  # its PCIe, disk and CPU rates may differ from those that `costs` was made with
    plan: MemoryPlan
    room: int  # bytes of RAM for experts
    pinned: float = math.inf  # the most of those that can be pinned
    cpu_share: float | None = None  # if the user has fixed it

    def prefill(self, tokens: int, past: int = 0) -> Prediction:
        """Predict the time to the first token, for `tokens` after `past`."""
        passes = self.plan.passes(tokens)
        size = math.ceil(tokens / passes)
        middle = past + (tokens - size) // 2  # that pass stands for all
        one = _Pass(self, Slices(range(middle, middle + size)))
        return one.predict(one.layers(), passes)

    def step(self, past: int, sequences: int = 1, drafts: int = 0, reply: int = REPLY) -> Prediction:
        """Predict a decode step, in replies that change their topic after so many tokens."""
        one = _Pass(self, Slices(range(past, past + 1 + drafts), sequences), reply)
        return one.predict(one.layers())

    def mtp_step(self, past: int, reply: int = REPLY) -> Prediction:
        """Predict the MTP head's pass for one draft token."""
        one = _Pass(self, Slices(range(past, past + 1)), reply, with_cpu=False)
        return one.predict([one.layer(len(self.costs.model.layers)), one.lm_head()])


class _Pass:
    """Times each layer of one pass. It is a decode step if it has a `reply`'s length."""

    def __init__(self, model: CostModel, slices: Slices, reply: int = 0, *, with_cpu: bool = True) -> None:
        memory, machine, self._costs, self._rate = model.plan, model.machine, model.costs, model.machine.rate
        self._specs, self._offloadable = memory.footprint.moe_specs, memory.footprint.offloadable
        self._offloaded = memory.footprint.offloaded
        self._gpu, self._tokens, self._reply = bool(machine.gpu), slices.tokens, reply
        self._placement = placement = place_experts(memory, model.room, slices.tokens)
        self._unpinned = max(0, 1 - model.pinned / max(1, placement.ram_bytes))
        self._staging = fitted.STAGING / self._rate("staging")  # seconds for a byte
        self._cpu = cpu = machine.cpu_rates if with_cpu else None
        able = Capabilities(
            self._gpu,
            device_fetch=self._gpu and placement.diskless,
            staged=self._gpu and placement.diskless and self._unpinned > 0,
            cpu_expert_tokens=sys.maxsize if cpu else 0,
            cpu_rates=cpu if placement.diskless and not model.cpu_share else None,
        )
        execution = plan_execution(memory, able, _default_workspace(memory, slices.tokens), decode=reply > 0)
        self._plan, self._transfer = execution.workspace, execution.transfer
        self._cpu_costs = IDLE
        if cpu and execution.cpu_experts:
            staged = cpu._replace(staging=self._rate("staging") / self._unpinned) if self._unpinned else cpu
            self._cpu_costs = ExpertCosts.for_share(model.cpu_share) if model.cpu_share else staged.costs
        start = slices.positions.start
        self._slices = slices if reply else Slices(range(start, start + self._plan.tokens))
        replayed = execution.graph is not GraphMode.EAGER and (reply or self._is_captured(memory, execution))
        self._launch = 0 if replayed else 1 / self._rate("launches")

    def predict(self, layers: list[LayerTimes], passes: int = 1) -> Prediction:
        def total(name: str) -> float:
            return passes * float(sum(getattr(layer, name) for layer in layers))

        sides = [layer.device for layer in layers], [layer.host for layer in layers]
        seconds = max(sum(layer.independent + layer.dependent for layer in side) for side in sides)
        if self._transfer is TransferMode.PREFETCH:  # the slower side sets the pace, with the slower source
            buffers = self._plan.stream_buffers * min(layer.buffer for layer in layers)
            for name, nbytes in ("link", "moved"), ("disk", "read"):
                source = [getattr(layer, name) for layer in layers]
                lead = buffers * total(name) / total(nbytes) if total(nbytes) else 0
                seconds = max(seconds, *(overlapped(side, source, lead) for side in sides))
        between = fitted.STEP_LAUNCHES / self._rate("launches")  # the device waits meanwhile
        host = passes * (between + sum(layer.independent + layer.dependent for layer in sides[1]))
        busy = {"compute": total("compute"), "host": host} | {n: total(n) for n in ("link", "disk", "cpu")}
        missed = total("fetched") + total("on_cpu")
        shares = (1 - missed / total("used"), total("on_cpu") / missed) if missed else (1, 0)
        moved, read = round(total("moved")), round(total("read"))
        return Prediction(passes * (seconds + between), busy, passes, moved, read, *shares)

    def layers(self) -> list[LayerTimes]:
        """The embeddings and the LM head count as layers."""
        row_bytes = sum(table.layout.row_bytes for table in self._costs.model.embeddings)
        lookup, timed = Phases(self._plan.tokens * row_bytes / self._rate("lookup")), cache(self._layer)
        layers = (self.layer(index, timed) for index in range(len(self._costs.model.layers)))
        return [LayerTimes(lookup, lookup), *layers, self.lm_head()]

    def lm_head(self) -> LayerTimes:
        seconds = self._costs.head(self._tokens if self._reply else 1).seconds
        return LayerTimes(Phases(seconds), Phases(0), seconds)

    def layer(self, index: int, timed: Callable[[int, float, float], LayerTimes] | None = None) -> LayerTimes:
        spec = self._specs[index]
        alike = [index]
        if self._reply and not spec.dense:  # one replay of the cache serves all such layers
            alike = [other for other, own in enumerate(self._specs) if own.count == spec.count]
        on_gpu, on_disk = map(fmean, zip(*(_held(self._placement, other) for other in alike), strict=True))
        times = (timed or self._layer)(self._costs.first_alike[index], on_gpu, on_disk)
        copy = sum(layer.nbytes for layer in self._offloaded[index : index + 1]) / self._rate("link")
        device = times.device._replace(independent=times.device.independent + copy)  # of its dense weights
        return times._replace(device=device, link=times.link + copy)

    def _layer(self, index: int, on_gpu: float, on_disk: float) -> LayerTimes:
        spec, mixer = self._specs[index], self._costs.mixer(index, self._slices)
        if self._plan.prefetch or self._transfer is TransferMode.RESIDENT:
            times = self._prefetched(index, spec, mixer, spec.count - on_gpu, on_disk)
        else:
            times = self._on_demand(index, spec, mixer, on_gpu, on_disk)
        if not self._plan.activation_offload:
            return times
        # Each of the two buffers copies a chunk in, has it computed and copies it out, in turn.
        copy, before = self._plan.tokens * self._offloadable / self._rate("link"), times.device.independent
        device = times.device._replace(independent=max(before, copy + before / 2))
        return times._replace(device=device, link=times.link + copy)

    def _prefetched(
        self, index: int, spec: MoESpec, mixer: KernelCost, offloaded: float, on_disk: float
    ) -> LayerTimes:
        per_buffer = self._per_buffer(spec)
        groups = max(1, offloaded / per_buffer, spec.count / self._plan.group_size(spec))
        experts = self._costs.experts(index, spec, self._plan, groups, self._slices.sequences)
        copies = len(self._costs.model.experts[index].matrices) * offloaded / per_buffer
        launches = experts.launches + groups * GROUP_LAUNCHES + copies * COPY_LAUNCHES
        device, host = self._sides((mixer.seconds, experts.seconds), (mixer.launches, launches))
        if not offloaded:
            return LayerTimes(Phases(sum(device)), Phases(sum(host)), sum(device))
        moved, read, late = offloaded * spec.expert_bytes, on_disk * spec.expert_bytes, offloaded / spec.count
        phases = [Phases(a + (1 - late) * b, late * b, _parts(moved, spec)) for a, b in (device, host)]
        link = moved * self._per_byte(self._rate("link")) + copies * COPY_SECONDS
        disk, buffer = read and read / self._rate("disk"), per_buffer * spec.expert_bytes
        return LayerTimes(phases[0], phases[1], sum(device), link, disk, 0, moved, read, buffer)

    def _on_demand(
        self, index: int, spec: MoESpec, mixer: KernelCost, on_gpu: float, on_disk: float
    ) -> LayerTimes:
        """Nothing moves before the router has run. The CPU then works beside the transfers and the GEMMs."""
        plan, by_kernel = self._plan, self._transfer is TransferMode.DEVICE_ON_DEMAND
        traffic = self._traffic(spec, on_gpu, on_disk)
        used, fetched, from_disk, on_cpu, _ = (float(counts.mean()) for counts in traffic)
        moved, read = traffic.fetched * spec.expert_bytes, traffic.read * spec.expert_bytes
        if by_kernel:  # every group is launched, and takes all the buffers
            room = plan.stream_buffers * plan.buffer_bytes // spec.expert_bytes
            groups = 1.0 if plan.tokens * spec.top_k <= room else math.ceil(spec.count / room)
        else:
            groups = max(1, fetched / self._per_buffer(spec))
        groups = max(groups, spec.count / plan.group_size(spec))
        experts = self._costs.experts(index, spec, plan, groups, self._slices.sequences, 1 - on_cpu / used)
        small = by_kernel * groups * fitted.FETCH_KERNELS + (self._cpu_costs != IDLE) * fitted.CPU_KERNELS
        (before, gemms), (host_before, host_after) = self._sides(
            (mixer.seconds + small / self._rate("graph"), experts.seconds),
            (mixer.launches + small, experts.launches),
        )
        cpu, disk = self._cpu_seconds(spec, traffic), np.zeros(len(read))
        if by_kernel:  # no other kernel runs meanwhile
            link = moved * self._per_byte(min(FETCH_RATE / fitted.FETCH, self._rate("link")))
            device, host = before + np.maximum(link + gemms, cpu).mean(), host_before + host_after
        else:  # the device and the host wait for each other, so neither runs ahead
            launch = 1 / self._rate("launches")
            runs = fetched * (1 - fetched / max(1, spec.count - on_gpu)) + groups  # neighbors share a copy
            copies = len(self._costs.model.experts[index].matrices) * min(fetched, runs)
            link = moved * self._per_byte(self._rate("link")) + copies * COPY_SECONDS
            if from_disk:
                disk = fitted.DISK * read / self._rate("disk") + (read > 0) * fitted.READ_LAUNCHES * launch
            host_after += launch * (groups * GROUP_LAUNCHES + copies * COPY_LAUNCHES)
            source, after = np.maximum(link, disk), max(gemms, host_after)
            wait = np.maximum(source, after) + np.minimum(source, after) / _parts(moved.mean(), spec)
            device = max(before, host_before) + launch * fitted.ROUTER_LAUNCHES + np.maximum(wait, cpu).mean()
            host = host_before + launch * fitted.ROUTER_LAUNCHES + host_after
        link, disk, cpu, moved, read = (values.mean() for values in (link, disk, cpu, moved, read))
        times = LayerTimes(Phases(device), Phases(host), before + gemms, link, disk, cpu, moved, read)
        return times._replace(used=used, fetched=fetched, on_cpu=on_cpu)

    def _traffic(self, spec: MoESpec, on_gpu: float, on_disk: float) -> Traffic:
        router, costs = Router.of(spec), IDLE if spec.dense else self._cpu_costs
        if spec.dense or not self._reply:  # padding is routed nowhere
            return prompt_traffic(router, self._tokens, round(on_gpu), round(on_disk), costs)
        positions, sequences = self._slices
        return decode_traffic(router, len(positions), sequences, on_gpu, on_disk, costs, self._reply)

    def _cpu_seconds(self, spec: MoESpec, traffic: Traffic) -> np.ndarray:
        """The same threads stage what is unpinned."""
        per_byte = traffic.fetched * self._unpinned * self._staging
        if cpu := self._cpu:
            per_byte += fitted.CPU_EXPERTS * (traffic.on_cpu / cpu.first + traffic.further / cpu.further)
        return np.asarray(spec.expert_bytes * per_byte)

    def _per_byte(self, rate: float) -> float:
        """Unpinned experts transfer no faster than the CPU stages them."""
        return (1 - self._unpinned) / rate + self._unpinned * max(1 / rate, self._staging)

    def _per_buffer(self, spec: MoESpec) -> int:
        return min(self._plan.buffer_bytes // spec.expert_bytes, self._plan.group_size(spec))

    def _sides(self, seconds: Sequence[float], launches: Sequence[float]) -> tuple[list[float], list[float]]:
        """The device's and the host's times. Without a GPU, the host is the device."""
        host = [self._launch * count for count in launches]
        return [own + launch * (not self._gpu) for own, launch in zip(seconds, host, strict=True)], host

    def _is_captured(self, memory: MemoryPlan, execution: ExecutionPlan) -> bool:
        """Prompts have graphs from the shortest up, as far as memory goes."""
        sizes = len(set(map(padded, range(2, execution.workspace.tokens + 1))))
        return sizes <= PREFILL_GRAPHS + memory.spare_bytes // (GRAPH_BYTES * len(self._specs))


def _held(placement: Placement, layer: int) -> tuple[int, int]:
    """A layer's experts on the GPU, and those only on disk."""
    return placement.on_gpu[layer], max(0, placement.first_in_ram[layer] - placement.on_gpu[layer])


def _parts(nbytes: float, spec: MoESpec) -> float:
    return max(1, nbytes / max(DEFAULT_UNIT / 3, spec.expert_bytes))  # of the largest buffers


def _default_workspace(memory: MemoryPlan, tokens: int) -> WorkspacePlan:
    """Ignores the gain of a larger unit, up to 6%: a model that only just fits does without it."""
    unit = min(memory.unit, DEFAULT_UNIT)
    return plan_workspace(memory.footprint, tokens, unit, memory.offloads_activations(tokens))
