"""Predicts prefill time, with the device, host, PCIe and disk overlapped as in the engine."""

import math
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from headrace.planner.execution import Capabilities, GraphMode, TransferMode, plan_execution
from headrace.planner.footprint import MoESpec
from headrace.planner.kernel_costs import KernelCost, LayerCosts, routed_share
from headrace.planner.machine import FETCH_RATE, Machine
from headrace.planner.memory import MemoryPlan
from headrace.planner.placement import place_experts
from headrace.planner.workspace import DEFAULT_UNIT, WorkspacePlan, plan_workspace

COPY_SECONDS = 2e-6  # PCIe time lost on each copy

# The host's other work, in units of one kernel launch.
GROUP_LAUNCHES = 8  # to request a group of experts, and wait for it
ROUTER_LAUNCHES = 12  # to read the routing back, and find the cache entries
COPY_LAUNCHES = 0.4


class Prediction(NamedTuple):
    seconds: float
    busy: dict[str, float]  # the seconds that each would need alone: compute, host, link, disk
    passes: int
    moved_bytes: int  # of experts, over PCIe
    read_bytes: int  # of those, from disk

    @property
    def limit(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)


class Phases(NamedTuple):
    """One layer's time on the device or on the host."""

    independent: float  # seconds that need no offloaded expert
    dependent: float = 0  # seconds that do
    parts: float = 1  # that the experts arrive in: the first is waited for, and the last is computed after


class LayerTimes(NamedTuple):
    device: Phases
    host: Phases
    compute: float = 0  # seconds, with nothing to wait for
    moved: float = 0  # bytes
    read: float = 0
    transfer: float = 0  # seconds of PCIe
    buffer: float = math.inf  # bytes per stream buffer; 0 if nothing is prefetched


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


class CostModel:
    def __init__(self, costs: LayerCosts, machine: Machine) -> None:
        """The machine's PCIe and disk rates may differ from those that `costs` was made with."""
        self._model, self._machine, self._costs = costs.model, machine, costs

    def __call__(self, plan: MemoryPlan, room: int, tokens: int, past: int = 0) -> Prediction:
        """Predict a prefill of `tokens` after `past`, with `room` bytes of RAM for experts."""
        passes, rate = plan.passes(tokens), self._machine.rate
        size = math.ceil(tokens / passes)
        layers = self._pass(plan, room, size, past + (tokens - size) // 2)  # the middle one stands for all
        moved, read = sum(layer.moved for layer in layers), sum(layer.read for layer in layers)
        sources = {"link": [layer.transfer for layer in layers]}
        if read:
            sources["disk"] = [layer.read / rate("disk") for layer in layers]
        busy = {
            "compute": sum(layer.compute for layer in layers),
            "host": sum(layer.host.independent + layer.host.dependent for layer in layers),
            **{name: sum(sources.get(name, ())) for name in ("link", "disk")},
        }
        buffers = _default_workspace(plan, size).stream_buffers * min(layer.buffer for layer in layers)
        seconds = max(  # the slower of device and host sets the pace, with the slower source
            overlapped(phases, source, buffers / rate(name))
            for phases in ([layer.device for layer in layers], [layer.host for layer in layers])
            for name, source in sources.items()
        )
        busy = {name: passes * share for name, share in busy.items()}
        return Prediction(passes * seconds, busy, passes, round(passes * moved), round(passes * read))

    def _pass(self, memory: MemoryPlan, room: int, tokens: int, past: int) -> list[LayerTimes]:
        """Time each layer of one pass. The embeddings and the LM head count as layers."""
        placement, moe_specs = place_experts(memory, room, tokens), memory.footprint.moe_specs
        rate, gpu = self._machine.rate, bool(self._machine.gpu)
        cpu = self._machine.cpu_rates if placement.diskless else None
        machine = Capabilities(gpu, gpu and placement.diskless, False, sys.maxsize if cpu else 0, cpu)
        execution = plan_execution(memory, machine, _default_workspace(memory, tokens))
        plan, fetches = execution.workspace, execution.transfer is TransferMode.DEVICE_ON_DEMAND
        replayed = gpu and execution.graph is GraphMode.FULL  # a graph needs no launches
        launch = 0 if replayed else 1 / rate("launches")

        @cache
        def layer(index: int, on_gpu: int, first_in_ram: int) -> LayerTimes:
            spec, mixer = moe_specs[index], self._costs.mixer(index, range(past, past + plan.tokens))
            offloaded, on_disk = spec.count - on_gpu, max(0, first_in_ram - on_gpu)
            share = 1 if plan.prefetch else routed_share(spec, tokens)  # padding is routed nowhere
            if cpu and fetches and not spec.dense:
                share *= 1 - cpu.share(spec, tokens)
            sent = self._layer(index, spec, plan, mixer, share, offloaded, on_disk, launch)
            if plan.activation_offload:
                sent = self._with_activation_offload(sent, plan.tokens * memory.footprint.offloadable)
            return self._device_driven(sent) if fetches else sent

        row_bytes = sum(table.layout.row_bytes for table in self._model.embeddings)
        lookup = plan.tokens * row_bytes / rate("lookup")
        head = Phases(self._costs.head.seconds)
        return [
            LayerTimes(Phases(lookup), Phases(lookup)),
            *map(layer, self._costs.first_alike, placement.on_gpu, placement.first_in_ram),
            LayerTimes(head, Phases(0), head.independent),
        ]

    def _layer(
        self,
        index: int,
        spec: MoESpec,
        plan: WorkspacePlan,
        mixer: KernelCost,
        share: float,
        offloaded: int,
        on_disk: int,
        launch: float,
    ) -> LayerTimes:
        per_buffer = min(plan.buffer_bytes // spec.expert_bytes, plan.group_size(spec))
        groups = max(1, share * offloaded / per_buffer, spec.count / plan.group_size(spec))
        experts = self._costs.experts(index, spec, plan, groups)
        # Adjacent experts are copied together: one copy of each matrix for each buffer and each gap.
        matrices = len(self._model.layers[index].experts.matrices)
        copies = matrices * share * offloaded * (1 / per_buffer + 1 - share)
        launches = experts.launches + groups * GROUP_LAUNCHES + copies * COPY_LAUNCHES
        device, host = (mixer.seconds, experts.seconds), (launch * mixer.launches, launch * launches)
        if not self._machine.gpu:  # the host is the device
            device = device[0] + host[0], device[1] + host[1]
        compute, sent = sum(device), share * spec.expert_bytes
        if not offloaded:
            return LayerTimes(Phases(compute), Phases(sum(host)), compute)
        if plan.prefetch:
            buffer, late = per_buffer * spec.expert_bytes, offloaded / spec.count
        else:  # nothing is copied until the host has read the routing, so neither can run ahead
            buffer, late = 0, 1
            device = max(device[0], host[0]) + launch * ROUTER_LAUNCHES, max(device[1], host[1])
        parts = max(1, sent * offloaded / max(DEFAULT_UNIT / 3, spec.expert_bytes))  # of the largest buffers
        on_device, on_host = (Phases(a + (1 - late) * b, late * b, parts) for a, b in (device, host))
        transfer = sent * offloaded / self._machine.rate("link") + copies * COPY_SECONDS
        return LayerTimes(on_device, on_host, compute, sent * offloaded, sent * on_disk, transfer, buffer)

    def _with_activation_offload(self, layer: LayerTimes, nbytes: int) -> LayerTimes:
        """Each of the two buffers copies a chunk in, has it computed and copies it out, in turn."""
        copy, independent = nbytes / self._machine.rate("link"), layer.device.independent
        device = layer.device._replace(independent=max(independent, copy + independent / 2))
        return layer._replace(device=device, transfer=layer.transfer + copy)

    def _device_driven(self, layer: LayerTimes) -> LayerTimes:
        """A kernel fetches the experts, and no other runs meanwhile."""
        transfer = layer.moved / min(FETCH_RATE, self._machine.rate("link"))
        return LayerTimes(Phases(layer.compute), Phases(0), layer.compute, layer.moved, 0, transfer, buffer=0)


def _default_workspace(memory: MemoryPlan, tokens: int) -> WorkspacePlan:
    """Ignores the gain of a larger unit, up to 6%: a model that only just fits does without it."""
    unit = min(memory.unit, DEFAULT_UNIT)
    return plan_workspace(memory.footprint, tokens, unit, memory.offloads_activations(tokens))
