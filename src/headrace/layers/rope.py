"""Rotary position embedding, with linear, YaRN and per-frequency scaling."""

import copy
import math

import numpy as np
from torch import Tensor

from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import Vector


class Rope:
    """One for all the layers. `adjacent` pairs elements (2i, 2i + 1), as against the two halves.

    `local` is the kind that window layers have to themselves, which nothing scales. Without `yarn_gain`,
    YaRN's larger magnitude is left to the caller. `at_end` rotates the end of a head, and not its start.
    """

    def __init__(
        self,
        loader: WeightLoader,
        head_size: int,
        *,
        adjacent: bool,
        local: bool = False,
        yarn_gain: bool = True,
        scaled: bool = True,
        at_end: bool = False,
        base_key: str = "rope.freq_base",
    ) -> None:
        suffix = "_swa" if local else ""
        size = loader.count(f"rope.dimension_count{suffix}", head_size)
        if size % 2 or size > head_size:
            loader.refuse(f"{size} elements of a head of {head_size} cannot be rotated")
        scaling = "none" if local or not scaled else loader.text("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            loader.refuse(f"RoPE scaling of type {scaling!r} is not implemented")
        stretch = loader.real("rope.scaling.factor", loader.real("rope.scale_linear", 1.0))
        base = loader.real(base_key + suffix, 10000.0)
        if base <= 1:
            loader.refuse(f"the RoPE base is {base}, and must be above 1")
        divided = loader.has("rope_freqs.weight") and not local
        divisors = loader.stored_vector("rope_freqs.weight", size // 2) if divided else None

        self.size, self.adjacent, self.at_end = size, adjacent, at_end
        self.log_stretch = math.log(max(stretch, 1)) if scaling == "yarn" else 0.0
        self.gain = loader.real("rope.scaling.attn_factor", 1.0) * (1 + 0.1 * self.log_stretch * yarn_gain)
        # Pairs below `start` keep their frequency, those from `end` on are stretched, and the rest blend.
        start, end = _yarn_ramp(loader, size, base) if scaling == "yarn" else (-2.0, -1.0)

        def frequencies() -> np.ndarray:
            pair = np.arange(size // 2)
            stretched = np.interp(pair, (start, end), (0, 1)) * (scaling != "none")
            values = base ** (-2 * pair / size) * (1 - stretched + stretched / stretch)
            return np.asarray(values / (divisors.read() if divisors else 1))

        self.frequencies = loader.computed(Vector(size // 2, frequencies))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        x = x[..., -self.size :] if self.at_end else x
        ops.kernels.rope(x, batch.positions, ops[self.frequencies], self.gain, self.adjacent)

    def backwards(self, loader: WeightLoader) -> "Rope":
        other = copy.copy(self)
        other.frequencies = loader.computed(self.frequencies.mapped(np.negative))
        return other


def _yarn_ramp(loader: WeightLoader, size: int, base: float) -> tuple[float, float]:
    trained = loader.count("rope.scaling.original_context_length", loader.count("context_length"))

    def pair_that_turns(times: float) -> float:
        return size * math.log(trained / (times * 2 * math.pi)) / (2 * math.log(base))

    start = pair_that_turns(loader.real("rope.scaling.yarn_beta_fast", 32.0))
    end = pair_that_turns(loader.real("rope.scaling.yarn_beta_slow", 1.0))
    if loader.flag("rope.scaling.yarn_truncate", True):
        start, end = math.floor(start), math.ceil(end)
    return max(0, start), max(min(size - 1, end), max(0, start) + 0.001)
