"""Chooses how to split a model: it predicts a few candidates, and takes the quickest at an agent's turn."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from headrace.config import SplitConfig
from headrace.errors import BudgetError
from headrace.kernels.backend import Backend
from headrace.models.model import Model
from headrace.planner.parts import layer_groups
from headrace.planner.placement import place_experts
from headrace.planner.split import Split, runs, split_experts, split_layers
from headrace.planner.split_costs import Device, SplitCosts, expert_bytes

PROMPT, REPLY = 8192, 256  # tokens of the turn
PASSES = (1, 8, 64, 512, 2048, 8192, 32768)  # the lengths at which divided experts are tried
CACHE_SHARE = 0.75  # of an arena, that is taken to hold experts while the shares are worked out
# Of a split over the first device alone, or of leaving a device out. Less is within the predictions' error.
LEAST_GAIN = 1.05


def tried_length(tokens: int) -> int:
    """The one of `PASSES` that stands for a pass of so many tokens."""
    return next((length for length in PASSES if length >= tokens), PASSES[-1])


@dataclass(frozen=True)
class Candidate:
    split: Split
    description: str
    costs: SplitCosts | None  # unless it does not fit
    problem: str = ""
    without: SplitCosts | None = None  # the first device alone, if a pass may leave out the others

    def seconds(self, tokens: int, past: int = 0) -> float:
        """Of a prompt, or of a decode step if it has one token."""
        costs = self.costs if self.is_used(tokens) else self.without
        return costs.seconds(tokens, past) if costs else math.inf

    def is_used(self, tokens: int) -> bool:
        """Whether a pass of that length involves the further devices."""
        if not (self.costs and self.without):
            return True
        tried = tried_length(tokens)
        return self.costs.seconds(tried) < self.without.seconds(tried)

    @cached_property
    def turn_seconds(self) -> float:
        return self.seconds(PROMPT) + REPLY * self.seconds(1, PROMPT)


class Choice(NamedTuple):
    best: Candidate
    candidates: list[Candidate]  # the first is the first device alone


def choose_split(model: Model, devices: Sequence[Device], config: SplitConfig, cpu: Backend) -> Choice:
    """`cpu` is any CPU backend. The first device alone is chosen only if the user has asked for no split."""
    return _Chooser(model, devices, config, cpu).choose()


class _Chooser:
    def __init__(self, model: Model, devices: Sequence[Device], config: SplitConfig, cpu: Backend) -> None:
        self._model, self._devices, self._config, self._cpu = model, devices, config, cpu
        self._groups, self._tried = layer_groups(model, cpu), dict[Split, Candidate]()
        self._insists = config.mode != "auto" or bool(config.proportions)
        self._alone = self._candidate(Split.none(len(model.layers), len(devices)))
        self._on_gpu, self._on_disk = (0,) * len(model.layers), 0  # experts by layer, and bytes, if alone
        if self._alone.costs:
            placement = place_experts(self._alone.costs.parts[0].plan, self._alone.costs.parts[0].room)
            self._on_gpu, self._on_disk = placement.on_gpu, placement.disk_bytes

    def choose(self) -> Choice:
        """Starts from all devices, and leaves out the slowest for as long as that helps."""
        used, alone = list(range(len(self._devices))), self._alone
        best = last = self._best_on(used)
        while len(used) > 2 and not self._insists:
            used.remove(max(used[1:], key=self._slowness))
            if (fewer := self._best_on(used)).turn_seconds > last.turn_seconds:
                break
            best, last = fewer if LEAST_GAIN * fewer.turn_seconds < best.turn_seconds else best, fewer
        if not self._insists and alone.costs and alone.turn_seconds < LEAST_GAIN * best.turn_seconds:
            best = alone
        return Choice(best, list(self._tried.values()))

    def _best_on(self, used: list[int]) -> Candidate:
        return min(map(self._candidate, self._splits(used)), key=lambda candidate: candidate.turn_seconds)

    def _splits(self, used: list[int]) -> Iterator[Split]:
        mode, given, devices = self._config.mode, self._config.proportions, self._devices
        choices = [given or self._balanced(used)]
        if not given and self._on_disk and any(devices[n].network for n in used):
            choices.append(self._instead_of_disk(used))
        for weights in choices:
            if mode != "expert":
                yield split_layers(self._groups, weights, [False] * len(devices))
                yield split_layers(self._groups, weights, [not device.network for device in devices])
            if mode == "expert" or not self._insists:  # as in llama.cpp, -ts alone means layers
                yield split_experts(self._model, weights, self._on_gpu)

    def _balanced(self, used: list[int]) -> list[float]:
        """Each device gets what its memory holds. The rest goes by their links, to arrive together."""
        devices = self._devices
        held = [self._capacity(n) * (n in used) for n in range(len(devices))]
        links = [own.machine.rate("link") * (n in used and not own.network) for n, own in enumerate(devices)]
        seconds = max(0, self._expert_bytes - sum(held)) / sum(links)
        return [
            max(own + link * seconds, n == 0) for n, (own, link) in enumerate(zip(held, links, strict=True))
        ]

    def _instead_of_disk(self, used: list[int]) -> list[float]:
        """Workers get only as many experts as the first device would read from disk."""
        held = [self._capacity(n) * (n in used and bool(own.network)) for n, own in enumerate(self._devices)]
        taken = [own * min(1, self._on_disk / max(1, sum(held))) for own in held[1:]]
        return [self._expert_bytes - sum(taken), *taken]

    def _capacity(self, index: int) -> float:
        """The bytes of experts that it could hold. A worker's GPU has its own RAM behind it."""
        device = self._devices[index]
        behind = device.ram if device.network and device.machine.gpu else 0
        return min(self._expert_bytes, CACHE_SHARE * device.arena_bytes + behind)

    def _slowness(self, index: int) -> tuple[float, float]:
        device = self._devices[index]
        rate = device.network.rate if device.network else device.machine.rate("link")
        return -rate, -device.machine.rate("memory")

    @cached_property
    def _expert_bytes(self) -> float:
        return expert_bytes(self._model, Split.none(len(self._model.layers), 1), 0)

    def _candidate(self, split: Split) -> Candidate:
        if split not in self._tried:
            without = self._alone.costs if split.mode == "expert" and not self._insists else None
            try:
                costs, problem = SplitCosts(self._model, split, self._devices, self._cpu), ""
            except BudgetError as error:
                costs, problem = None, str(error)
            self._tried[split] = Candidate(split, self._describe(split), costs, problem, without)
        return self._tried[split]

    def _describe(self, split: Split) -> str:
        names = [device.name for device in self._devices]
        if split.mode == "none":
            return f"{names[0]} alone"
        if split.mode == "layer":
            counts = [len(share.layers) for share in split.shares]
            in_turn = any(len(runs(share.layers)) > 1 for share in split.shares[1:])
            listed = (f"{count} on {name}" for count, name in zip(counts, names, strict=True) if count)
            return f"layers {'in turn' if in_turn else 'in ranges'}: {', '.join(listed)}"
        sizes = [expert_bytes(self._model, split, n) / self._expert_bytes for n in range(len(names))]
        return "experts: " + ", ".join(
            f"{n:.0%} on {name}" for n, name in zip(sizes, names, strict=True) if n
        )
