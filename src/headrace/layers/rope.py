"""Rotary position embedding, with linear, YaRN and per-frequency scaling."""

import copy
import math

import numpy as np
from torch import Tensor

from headrace.layers.loader import WeightLoader
from headrace.layers.ops import Batch, Ops
from headrace.layers.weights import Vector


class Rope:
    """Rotates queries or keys in place. Layers share one instance."""

    def __init__(
        self,
        loader: WeightLoader,
        head_size: int,
        *,
        interleaved: bool,  # pairs are (2i, 2i + 1) as in GPT-J, not the two halves as in GPT-NeoX
        local: bool = False,  # the unscaled RoPE of sliding-window layers, from the `_swa` keys
        yarn_mscale: bool = True,  # False leaves YaRN's magnitude correction to the caller
        scaled: bool = True,
        at_end: bool = False,  # rotates the last elements of a head, not the first
        base_key: str = "rope.freq_base",
    ) -> None:
        suffix = "_swa" if local else ""
        size = loader.count(f"rope.dimension_count{suffix}", head_size)
        if size % 2 or size > head_size:
            loader.refuse(f"{size} elements of a head of {head_size} cannot be rotated")
        scaling = "none" if local or not scaled else loader.text("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            loader.refuse(f"RoPE scaling of type {scaling!r} is not implemented")
        factor = loader.real("rope.scaling.factor", loader.real("rope.scale_linear", 1.0))
        base = loader.real(base_key + suffix, 10000.0)
        if base <= 1:
            loader.refuse(f"the RoPE base is {base}, and must be above 1")
        has_divisors = loader.has("rope_freqs.weight") and not local
        divisors = loader.raw_vector("rope_freqs.weight", size // 2) if has_divisors else None

        self.size, self.interleaved, self.at_end = size, interleaved, at_end
        self.log_factor = math.log(max(factor, 1)) if scaling == "yarn" else 0.0
        self.mscale = loader.real("rope.scaling.attn_factor", 1.0) * (1 + 0.1 * self.log_factor * yarn_mscale)
        # Pairs below `start` keep their frequency, those from `end` on are scaled, and the rest blend.
        start, end = _yarn_ramp(loader, size, base) if scaling == "yarn" else (-2.0, -1.0)

        def frequencies() -> np.ndarray:
            pair = np.arange(size // 2)
            ramp = np.interp(pair, (start, end), (0, 1)) * (scaling != "none")
            values = base ** (-2 * pair / size) * (1 - ramp + ramp / factor)
            return np.asarray(values / (divisors.read() if divisors else 1))

        self.frequencies = loader.add_vector(Vector(size // 2, frequencies))

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        x = x[..., -self.size :] if self.at_end else x
        ops.kernels.rope(x, batch.positions, ops[self.frequencies], self.mscale, self.interleaved)

    def inverse(self, loader: WeightLoader) -> "Rope":
        other = copy.copy(self)
        other.frequencies = loader.add_vector(self.frequencies.map(np.negative))
        return other


def _yarn_ramp(loader: WeightLoader, size: int, base: float) -> tuple[float, float]:
    trained = loader.count("rope.scaling.original_context_length", loader.count("context_length"))

    def correction_dim(rotations: float) -> float:
        return size * math.log(trained / (rotations * 2 * math.pi)) / (2 * math.log(base))

    start = correction_dim(loader.real("rope.scaling.yarn_beta_fast", 32.0))
    end = correction_dim(loader.real("rope.scaling.yarn_beta_slow", 1.0))
    if loader.flag("rope.scaling.yarn_truncate", True):
        start, end = math.floor(start), math.ceil(end)
    return max(0, start), max(min(size - 1, end), max(0, start) + 0.001)
