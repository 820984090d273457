"""How long a prompt takes: device, host, link and drives, overlapped as in the engine."""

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
from headrace.planner.workspace import USUAL_UNIT, WorkspacePlan, plan_workspace

COPY_SECONDS = 2e-6  # that the link loses to each copy

# The host's other work, in the time of one launch.
GROUP_LAUNCHES = 8  # to send for a group of experts, and wait for it
ROUTER_LAUNCHES = 12  # to read a router's choices, and find the slots
COPY_LAUNCHES = 0.4


class Prediction(NamedTuple):
    seconds: float
    busy: dict[str, float]  # the seconds that each would need alone: compute, host, link, disk
    passes: int
    moved_bytes: int  # of experts, over the link
    read_bytes: int  # of those, from the drives

    @property
    def limit(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)


class Phases(NamedTuple):
    """The seconds of one layer."""

    alone: float  # in which no absent expert is needed
    fed: float = 0  # in which they are
    parts: float = 1  # that they arrive in: the first must be waited for, and the last computed after


class Layer(NamedTuple):
    device: Phases
    host: Phases
    compute: float = 0  # seconds, with nothing to wait for
    moved: float = 0  # bytes
    read: float = 0
    crossing: float = 0  # seconds of the link
    slot: float = math.inf  # bytes of it in a slot of the ring, if they can arrive before they are needed


def overlapped(layers: Sequence[Phases], supply: Sequence[float], most_ahead: float) -> float:
    """A supply takes so many seconds for each layer, and stops when it is `most_ahead`: its ring is full."""
    total = ahead = 0.0
    for layer, needed in zip(layers, supply, strict=True):
        ahead = min(most_ahead, ahead + layer.alone)
        first, last = needed / layer.parts, layer.fed / layer.parts
        fed = max(layer.fed, first - ahead + layer.fed, needed - ahead + last)
        total, ahead = total + layer.alone + fed, ahead + fed - needed
    return total


class CostModel:
    def __init__(self, steps: LayerCosts, machine: Machine) -> None:
        """The machine's link and disk may differ from those that the steps were made for."""
        self._model, self._machine, self._steps = steps.model, machine, steps

    def __call__(self, plan: MemoryPlan, room: int, tokens: int, past: int = 0) -> Prediction:
        """To read `tokens` after `past`, with `room` bytes of RAM for experts."""
        passes, rate = plan.passes(tokens), self._machine.rate
        size = math.ceil(tokens / passes)
        layers = self._pass(plan, room, size, past + (tokens - size) // 2)  # the middle one stands for all
        moved, read = sum(layer.moved for layer in layers), sum(layer.read for layer in layers)
        supplies = {"link": [layer.crossing for layer in layers]}
        if read:
            supplies["disk"] = [layer.read / rate("disk") for layer in layers]
        busy = {
            "compute": sum(layer.compute for layer in layers),
            "host": sum(layer.host.alone + layer.host.fed for layer in layers),
            **{name: sum(supplies.get(name, ())) for name in ("link", "disk")},
        }
        ring = _usual(plan, size).stream_buffers * min(layer.slot for layer in layers)
        seconds = max(  # the slower of device and host sets the pace, with the slower supply
            overlapped(phases, supply, ring / rate(name))
            for phases in ([layer.device for layer in layers], [layer.host for layer in layers])
            for name, supply in supplies.items()
        )
        busy = {name: passes * share for name, share in busy.items()}
        return Prediction(passes * seconds, busy, passes, round(passes * moved), round(passes * read))

    def _pass(self, memory: MemoryPlan, room: int, tokens: int, past: int) -> list[Layer]:
        """The embeddings and the head count as layers."""
        split, rate, moe_specs = (
            place_experts(memory, room, tokens),
            self._machine.rate,
            memory.footprint.moe_specs,
        )
        gpu, lane = bool(self._machine.gpu), self._machine.lane if split.diskless else None
        machine = Capabilities(gpu, gpu and split.diskless, False, sys.maxsize if lane else 0, lane)
        execution = plan_execution(memory, machine, _usual(memory, tokens))
        plan, fetches = execution.workspace, execution.transfer is TransferMode.DEVICE_ON_DEMAND
        replayed = gpu and execution.graph is GraphMode.FULL  # a graph needs no launches
        launch = 0 if replayed else 1 / rate("launches")

        @cache
        def layer(like: int, on_gpu: int, first_in_ram: int) -> Layer:
            spec, mixer = moe_specs[like], self._steps.mixer(like, range(past, past + plan.tokens))
            absent, on_disk = spec.count - on_gpu, max(0, first_in_ram - on_gpu)
            share = 1 if plan.prefetch else routed_share(spec, tokens)  # padding is routed nowhere
            if lane and fetches and spec.top_k < spec.count:
                share *= 1 - lane.share(spec, tokens)
            sent = self._layer(like, spec, plan, mixer, share, absent, on_disk, launch)
            if plan.activation_offload:
                sent = self._parked(sent, plan.tokens * memory.footprint.offloadable)
            return self._fetched(sent) if fetches else sent

        lookup = (
            plan.tokens * sum(table.layout.row_bytes for table in self._model.embeddings) / rate("lookup")
        )
        head = Phases(self._steps.head.seconds)
        return [
            Layer(Phases(lookup), Phases(lookup)),
            *map(layer, self._steps.likes, split.on_gpu, split.first_in_ram),
            Layer(head, Phases(0), head.alone),
        ]

    def _layer(
        self,
        like: int,
        spec: MoESpec,
        plan: WorkspacePlan,
        mixer: KernelCost,
        share: float,
        absent: int,
        on_disk: int,
        launch: float,
    ) -> Layer:
        per_slot = min(plan.buffer_bytes // spec.expert_bytes, plan.group_size(spec))
        groups = max(1, share * absent / per_slot, spec.count / plan.group_size(spec))
        experts = self._steps.experts(like, spec, plan, groups)
        # Neighbours travel together, so there is a copy of each matrix for each slot and each gap.
        copies = len(self._model.layers[like].experts.matrices) * share * absent * (1 / per_slot + 1 - share)
        launches = experts.launches + groups * GROUP_LAUNCHES + copies * COPY_LAUNCHES
        device, host = (mixer.seconds, experts.seconds), (launch * mixer.launches, launch * launches)
        if not self._machine.gpu:  # the host is the device
            device = device[0] + host[0], device[1] + host[1]
        compute, sent = sum(device), share * spec.expert_bytes
        if not absent:
            return Layer(Phases(compute), Phases(sum(host)), compute)
        if plan.prefetch:
            slot, late = per_slot * spec.expert_bytes, absent / spec.count
        else:  # nothing is sent until the host has heard the router, so neither can run ahead of the other
            slot, late = 0, 1
            device = max(device[0], host[0]) + launch * ROUTER_LAUNCHES, max(device[1], host[1])
        parts = max(1, sent * absent / max(USUAL_UNIT / 3, spec.expert_bytes))  # of the largest slots
        on_device, on_host = (Phases(a + (1 - late) * b, late * b, parts) for a, b in (device, host))
        crossing = sent * absent / self._machine.rate("link") + copies * COPY_SECONDS
        return Layer(on_device, on_host, compute, sent * absent, sent * on_disk, crossing, slot)

    def _parked(self, layer: Layer, nbytes: int) -> Layer:
        """A seat's piece comes, is worked on and goes, while the other seat's does the same."""
        trip, alone = nbytes / self._machine.rate("link"), layer.device.alone
        device = layer.device._replace(alone=max(alone, trip + alone / 2))
        return layer._replace(device=device, crossing=layer.crossing + trip)

    def _fetched(self, layer: Layer) -> Layer:
        """By a kernel, while no other runs."""
        crossing = layer.moved / min(FETCH_RATE, self._machine.rate("link"))
        return Layer(Phases(layer.compute), Phases(0), layer.compute, layer.moved, crossing=crossing, slot=0)


def _usual(memory: MemoryPlan, tokens: int) -> WorkspacePlan:
    """A larger unit gains up to 6%, which is left out: a model that just fits has to do without."""
    return plan_workspace(memory.footprint, tokens, min(memory.unit, USUAL_UNIT), memory.parks(tokens))
