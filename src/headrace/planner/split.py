"""Divides a model's layers or its experts among devices. The first device is the one that samples."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from headrace.kernels.backend import Backend
from headrace.models.model import Model
from headrace.planner.parts import with_experts, with_layers


class Share(NamedTuple):
    """What one device computes."""

    layers: tuple[int, ...] = ()  # whole ones
    experts: tuple[tuple[int, int, int], ...] = ()  # a layer, and the start and stop of some of its experts

    @property
    def is_empty(self) -> bool:
        return not (self.layers or self.experts)

    @property
    def expert_ranges(self) -> dict[int, range]:
        return {layer: range(start, stop) for layer, start, stop in self.experts}

    def of(self, model: Model, backend: Backend) -> Model:
        if self.experts:
            return with_experts(model, self.expert_ranges)
        return model if len(self.layers) == len(model.layers) else with_layers(model, self.layers, backend)


class Split(NamedTuple):
    """With `expert`, the first device has every layer, and can do without the others in any pass."""

    mode: Literal["none", "layer", "expert"]
    shares: tuple[Share, ...]  # by device; an empty one leaves its device out

    @staticmethod
    def none(layers: int, devices: int) -> "Split":
        return Split("none", (Share(tuple(range(layers))), *[Share()] * (devices - 1)))


def split_layers(groups: Sequence[set[int]], weights: Sequence[float], in_turn: Sequence[bool]) -> Split:
    """Deal `layer_groups` in proportion to the `weights`.

    Devices that take layers `in_turn` load their next while another computes. Any other gets one range, so
    that the hidden states come and go only once.
    """
    total = sum(map(len, groups))
    owed = [total * weight / sum(weights) for weight in weights]
    dealt, rest = [set(groups[0]), *(set[int]() for _ in weights[1:])], list(groups[1:])
    for device in (device for device in range(1, len(weights)) if not in_turn[device]):
        while rest and len(dealt[device]) + len(rest[0]) / 2 <= owed[device]:
            dealt[device] |= rest.pop(0)
    takers = [0, *(device for device in range(1, len(weights)) if in_turn[device])]

    def progress(device: int) -> float:
        """The first device's last layer is dealt already, but comes after all these."""
        return (len(dealt[device]) - (device == 0) + 0.5) / owed[device] if owed[device] else math.inf

    for group in rest:
        dealt[min(takers, key=progress)] |= group
    shares = tuple(Share(tuple(sorted(layers))) for layers in dealt)
    return Split("layer" if len(dealt[0]) < total else "none", shares)


def split_experts(model: Model, weights: Sequence[float], kept: Sequence[int]) -> Split:
    """Divide each layer's routed experts in proportion to the `weights`.

    The others' come right after those that the first device would have `kept` in its cache. So they begin
    with those that it would read from disk.
    """
    experts: list[list[tuple[int, int, int]]] = [[] for _ in weights[1:]]
    for layer, own in enumerate(model.experts[: len(model.layers)]):
        ends = [round(own.count * end / sum(weights)) for end in accumulate(weights[1:], initial=0)]
        first = min(kept[layer], own.count - ends[-1])
        for device, (start, stop) in enumerate(pairwise(ends)):
            if start < stop and own.top_k < own.count:
                experts[device].append((layer, first + start, first + stop))
    shares = Share(tuple(range(len(model.layers)))), *(Share(experts=tuple(own)) for own in experts)
    return Split("expert" if any(experts) else "none", shares)


def runs(layers: Sequence[int]) -> list[range]:
    """The places in `layers` of each run of consecutive ones."""
    starts = [place for place, layer in enumerate(layers) if not place or layers[place - 1] != layer - 1]
    return [range(start, stop) for start, stop in pairwise([*starts, len(layers)])]
