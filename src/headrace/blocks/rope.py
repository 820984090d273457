"""Rotary position embedding, with linear, YaRN and per-frequency scaling."""

import math

import numpy as np
from torch import Tensor

from headrace.blocks.blueprint import Blueprint
from headrace.blocks.ops import Batch, Ops
from headrace.blocks.weights import Vector
from headrace.formats.types import dequantize


class Rope:
    """One for all the layers. `adjacent` pairs elements (2i, 2i + 1), as against the two halves."""

    def __init__(self, source: Blueprint, head_size: int, *, adjacent: bool) -> None:
        size = source.count("rope.dimension_count", head_size)
        if size % 2 or size > head_size:
            source.refuse(f"{size} elements of a head of {head_size} cannot be rotated")
        scaling = source.text("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            source.refuse(f"RoPE scaling of type {scaling!r} is not implemented")
        stretch = source.real("rope.scaling.factor", source.real("rope.scale_linear", 1.0))
        base = source.real("rope.freq_base", 10000.0)
        if base <= 1:
            source.refuse(f"the RoPE base is {base}, and must be above 1")
        divisors = source.tensor("rope_freqs.weight", size // 2) if source.has("rope_freqs.weight") else None

        self.adjacent = adjacent
        self.gain = source.real("rope.scaling.attn_factor", 1.0)
        # Pairs below `start` keep their frequency, those from `end` on are stretched, and the rest blend.
        start, end = -2.0, -1.0
        if scaling == "yarn":
            start, end = _yarn_ramp(source, size, base)
            self.gain *= 1 + 0.1 * math.log(max(stretch, 1))

        def frequencies() -> np.ndarray:
            pair = np.arange(size // 2)
            stretched = np.interp(pair, (start, end), (0, 1)) * (scaling != "none")
            values = base ** (-2 * pair / size) * (1 - stretched + stretched / stretch)
            return np.asarray(values / (dequantize(divisors.bytes, divisors.type) if divisors else 1))

        self.frequencies = source.computed(Vector(size // 2, frequencies))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        ops.kernels.rotate(x, batch.positions, ops[self.frequencies], self.gain, self.adjacent)


def _yarn_ramp(source: Blueprint, size: int, base: float) -> tuple[float, float]:
    trained = source.count("rope.scaling.original_context_length", source.count("context_length"))

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(base))

    start = max(0, math.floor(pair_that_turns(source.real("rope.scaling.yarn_beta_fast", 32.0))))
    end = min(size - 1, math.ceil(pair_that_turns(source.real("rope.scaling.yarn_beta_slow", 1.0))))
    return start, max(end, start + 0.001)
