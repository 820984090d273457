"""Predicts a pass's time under a split, from the cost model of each device's part.

Nothing here has been fitted to runs on several GPUs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from headrace.config import DEFAULT_CONTEXTS
from headrace.errors import BudgetError
from headrace.kernels.backend import Backend
from headrace.models.model import Model
from headrace.planner.cost_model import CostModel, Prediction
from headrace.planner.fit import with_dense_offloaded
from headrace.planner.footprint import MoESpec, measure
from headrace.planner.kernel_costs import LayerCosts, Slices
from headrace.planner.machine import Machine
from headrace.planner.memory import Budget, plan_default_context, plan_memory
from headrace.planner.placement import ram_for_experts
from headrace.planner.split import Split, runs

HANDOVER_LAUNCHES = 4  # the host's work to copy hidden states to a device, and start its graph
DISPATCH_LAUNCHES = 16  # and to divide a layer's routing, and add up the outputs


class Network(NamedTuple):
    round_trip: float  # seconds
    rate: float  # bytes a second


@dataclass(frozen=True)
class Device:
    """A GPU or CPU that could take a part."""

    name: str
    machine: Machine
    budgets: list[Budget]  # if nothing were needed outside the arena
    ram: int  # for weights. The devices without a `network` share the first one's
    network: Network | None = None  # if it is a worker's

    @property
    def arena_bytes(self) -> int:
        return max(0, min(budget.arena_bytes(0) for budget in self.budgets))

    def backend(self, cpu: Backend) -> Backend:
        """One that can plan for it, but not compute."""
        if not self.machine.gpu:
            return cpu
        return cpu.as_gpu(int8_gemm=self.machine.integers)


class Traffic(NamedTuple):
    """What a pass exchanges with one further device, both ways together."""

    trips: float
    nbytes: float


class SplitCosts:
    """Raises `BudgetError` if a part does not fit."""

    def __init__(self, model: Model, split: Split, devices: Sequence[Device], cpu: Backend) -> None:
        self.split, self._model, self._devices = split, model, devices
        self._input_bytes = devices[0].backend(cpu).dtype.itemsize
        parts = {n: share.of(model, cpu) for n, share in enumerate(split.shares) if not share.is_empty}
        self.parts = {n: self._cost_model(n, part, devices[n].backend(cpu)) for n, part in parts.items()}

    def seconds(self, tokens: int, past: int = 0) -> float:
        """Of a prompt, or of a decode step if it has one token."""
        alone = {n: _predict(part, tokens, past) for n, part in self.parts.items()}
        crossing = {n: self._crossing_seconds(n, tokens) for n in self.parts if n}
        if self.split.mode == "expert":
            return self._side_by_side(alone, crossing, tokens, past)
        # One computes at a time. Meanwhile the others fill their stream buffers, once for each block.
        waits = [max(0, _stall(own) - self._lead(n, tokens)) for n, own in alone.items()]
        in_turn = sum(own.seconds - _stall(own) for own in alone.values()) + sum(waits)
        return max(in_turn, *(own.seconds for own in alone.values())) + sum(crossing.values())

    def traffic(self, device: int, tokens: int) -> Traffic:
        share = self.split.shares[device]
        if share.layers:
            blocks = len(runs(share.layers))
            return Traffic(blocks, blocks * tokens * 2 * 4 * math.prod(self._model.hidden_shape))
        trips, nbytes = 0.0, 0.0
        for layer, own in share.expert_ranges.items():
            experts = self._model.experts[layer]
            stays, input_bytes = 0.0, 4
            if self._devices[device].network:  # a worker gets only the tokens that have an expert there
                stays = math.comb(experts.count - len(own), experts.top_k) / math.comb(
                    experts.count, experts.top_k
                )
                input_bytes = self._input_bytes
            each = experts.width * (input_bytes + 4) + 8 * experts.top_k
            trips, nbytes = trips + 1 - stays**tokens, nbytes + tokens * (1 - stays) * each
        return Traffic(trips, nbytes)

    def _side_by_side(
        self, alone: dict[int, Prediction], crossing: dict[int, float], tokens: int, past: int
    ) -> float:
        """The others work while the first computes its own experts, and wait while it does the rest."""
        costs, slices = self.parts[0].costs, Slices(range(past, past + tokens))
        mixers = sum(
            costs.mixer(costs.first_alike[n], slices).seconds for n in range(len(self._model.layers))
        )
        seconds = alone[0].seconds
        for device, own in crossing.items():
            ahead = 0 if self._devices[device].network else min(mixers, self._lead(device, tokens))
            seconds = max(seconds, mixers + own + alone[device].seconds - min(ahead, _stall(alone[device])))
        layers = sum(len(share.experts) for share in self.split.shares)
        return seconds + layers * DISPATCH_LAUNCHES / self._devices[0].machine.rate("launches")

    def _crossing_seconds(self, device: int, tokens: int) -> float:
        """Without peer-to-peer copies, each byte crosses both devices' links."""
        (trips, nbytes), first, own = self.traffic(device, tokens), self._devices[0], self._devices[device]
        seconds = 2 * trips * HANDOVER_LAUNCHES / first.machine.rate("launches")
        seconds += nbytes / first.machine.rate("link") + nbytes / own.machine.rate("link")
        return seconds + (trips * own.network.round_trip + nbytes / own.network.rate if own.network else 0)

    def _lead(self, device: int, tokens: int) -> float:
        """The seconds of transfers that a device can make while it waits for the others."""
        part, share = self.parts[device], self.split.shares[device]
        workspace = part.plan.workspace_for(min(tokens, part.plan.longest_pass))
        if len(self.parts) == 1 or self._devices[device].network or not workspace.prefetch:
            return 0
        waits = len(share.experts) or len(runs(share.layers)) - (not device)
        return waits * workspace.stream_buffers * workspace.buffer_bytes / part.machine.rate("link")

    def _cost_model(self, index: int, part: Model, backend: Backend) -> CostModel:
        device, footprint, shares = self._devices[index], measure(part, backend), self.split.shares
        if self.split.mode == "expert":
            taken = [share.expert_ranges for share in shares]
            counts = [
                spec.count if index else spec.count - sum(len(own.get(layer, ())) for own in taken)
                for layer, spec in zip(part.layer_indices, footprint.moe_specs, strict=True)
            ]
            wholes = (self._model.experts[layer].count for layer in part.layer_indices)
            footprint = replace(
                footprint, moe_specs=tuple(map(_narrowed, footprint.moe_specs, counts, wholes))
            )
        loose = footprint.outside_arena * bool(device.machine.gpu)
        budgets = [replace(budget, overhead=budget.overhead + loose) for budget in device.budgets]
        wanted = min(part.loader.options.context or part.trained_context, DEFAULT_CONTEXTS[0])
        if device.machine.gpu:
            footprint = with_dense_offloaded(footprint, wanted, partial(plan_memory, budgets=budgets))
        try:
            plan = plan_default_context(lambda context: plan_memory(footprint, context, budgets), wanted)
        except BudgetError as error:
            raise BudgetError(f"on {device.name}, {error}") from None
        local = [n for n, share in enumerate(shares) if not (share.is_empty or self._devices[n].network)]
        ram = device.ram * (1 if device.network else ram_fraction(self._model, self.split, index, local))
        room = ram_for_experts(part, plan, int(ram), on_gpu=bool(device.machine.gpu))
        machine = device.machine
        if machine.gpu and machine.cpu_rates and not device.network:  # the CPU's threads are divided too
            kinds = "lane", "lane_further", "staging"
            machine = machine.with_rates(**{kind: machine.rate(kind) / len(local) for kind in kinds})
        return CostModel(LayerCosts(part, backend, machine), machine, plan, room)


def expert_bytes(model: Model, split: Split, device: int) -> float:
    """Of the experts that a device computes."""
    sizes = [sum(weight.layout.nbytes for weight in own.matrices) for own in model.experts]
    ranges = [
        sum(sizes[layer] * (stop - start) for layer, start, stop in own.experts) for own in split.shares
    ]
    whole = sum(sizes[layer] * model.experts[layer].count for layer in split.shares[device].layers)
    return whole - sum(ranges) if device == 0 else whole + ranges[device]


def ram_fraction(model: Model, split: Split, device: int, local: Sequence[int]) -> float:
    """A device's part of the RAM that it shares with the other `local` ones."""
    return expert_bytes(model, split, device) / (sum(expert_bytes(model, split, n) for n in local) or 1)


def _narrowed(spec: MoESpec, count: int, whole: int) -> MoESpec:
    """A layer of fewer experts, with its part of each token's choices."""
    if count == whole:
        return spec
    top_k = max(1, round(spec.top_k * count / whole))
    return replace(spec, count=max(count, top_k + 1), top_k=top_k)


def _predict(model: CostModel, tokens: int, past: int) -> Prediction:
    return model.step(past) if tokens == 1 else model.prefill(tokens, past)


def _stall(prediction: Prediction) -> float:
    return max(0, prediction.seconds - max(prediction.busy["compute"], prediction.busy["host"]))
