"""Rotary position embedding, with linear, YaRN and per-frequency scaling; and attention temperature."""

import copy
import math
from dataclasses import dataclass
from typing import Literal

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
        halved: bool = False,  # rotates half as many elements as the file says
        mrope: Literal["interleaved", "in_runs"]
        | None = None,  # how a file's sections are dealt to the pairs
        base_key: str = "rope.freq_base",
        default_base: float = 10000.0,
    ) -> None:
        suffix = "_swa" if local else ""
        stated = loader.count(f"rope.dimension_count{suffix}", 0)
        stated = stated or loader.count("rope.dimension_count", head_size)
        size = stated // 2 if halved else stated
        if size % 2 or size > head_size:
            loader.refuse(f"{size} elements of a head of {head_size} cannot be rotated")
        scaling = "none" if local or not scaled else loader.text("rope.scaling.type", "linear")
        if scaling not in ("none", "linear", "yarn"):
            loader.refuse(f"RoPE scaling of type {scaling!r} is not implemented")
        factor = loader.real("rope.scaling.factor", loader.real("rope.scale_linear", 1.0))
        base = loader.real(base_key + suffix, default_base)
        if base <= 1:
            loader.refuse(f"the RoPE base is {base}, and must be above 1")
        has_divisors = loader.has("rope_freqs.weight") and not local
        divisors = loader.raw_vector("rope_freqs.weight", stated // 2) if has_divisors else None

        self.size, self.base, self.interleaved, self.at_end = size, base, interleaved, at_end
        self.log_factor = math.log(max(factor, 1)) if scaling == "yarn" else 0.0
        self.mscale = loader.real("rope.scaling.attn_factor", 1.0) * (1 + 0.1 * self.log_factor * yarn_mscale)
        # Some files repeat YaRN's own magnitude correction in this key, which llama.cpp never reads.
        repeated = loader.real("rope.scaling.yarn_attn_factor", 1.0) if scaling == "yarn" else 1
        if repeated != 1 and not math.isclose(repeated, 1 + 0.1 * self.log_factor, rel_tol=1e-3):
            loader.refuse(f"rope.scaling.yarn_attn_factor = {repeated:g} is not implemented")
        # Pairs below `start` keep their frequency, those from `end` on are scaled, and the rest blend.
        start, end = _yarn_ramp(loader, size, base) if scaling == "yarn" else (-2.0, -1.0)

        def frequencies() -> np.ndarray:
            pair = np.arange(size // 2)
            ramp = np.interp(pair, (start, end), (0, 1)) * (scaling != "none")
            values = base ** (-2 * pair / size) * (1 - ramp + ramp / factor)
            return np.asarray(values / (divisors.read()[: size // 2] if divisors else 1))

        self.frequencies = loader.add_vector(Vector(size // 2, frequencies))
        self.by_axis: list[
            Vector
        ] = []  # for M-RoPE: each axis's frequencies, with zeros for the others' pairs
        if mrope and loader.has_key("rope.dimension_sections"):
            axes = _mrope_axes(loader, size // 2, in_runs=mrope == "in_runs")
            self.by_axis = [loader.add_vector(self.frequencies.map((axes == n).__mul__)) for n in range(3)]

    def __call__(self, ops: Ops, x: Tensor, batch: Batch) -> None:
        x = x[..., -self.size :] if self.at_end else x
        if not batch.mrope:
            ops.kernels.rope(x, batch.positions, ops[self.frequencies], self.mscale, self.interleaved)
            return
        for positions, own, gain in zip(
            batch.mrope.values, self.by_axis, (self.mscale, 1.0, 1.0), strict=True
        ):
            ops.kernels.rope(x, positions, ops[own], gain, self.interleaved)

    def inverse(self, loader: WeightLoader) -> "Rope":
        other = copy.copy(self)
        other.frequencies = loader.add_vector(self.frequencies.map(np.negative))
        return other


def window_rope(loader: WeightLoader, head_size: int, *, interleaved: bool) -> Rope:
    """For sliding-window layers that keep the model's RoPE scaling, but may have a base of their own."""
    key = "rope.freq_base_swa" if loader.has_key("rope.freq_base_swa") else "rope.freq_base"
    return Rope(loader, head_size, interleaved=interleaved, base_key=key)


@dataclass(frozen=True)
class Temperature:
    """Scales queries up with their position (temperature tuning), so long contexts do not blur attention."""

    period: int
    gain: float
    offset: int = 0

    @staticmethod
    def load(loader: WeightLoader) -> "Temperature | None":
        """Reads Mistral's, which rises with each multiple of the context before YaRN."""
        if not (gain := loader.real("attention.temperature_scale", 0.0)):
            return None
        return Temperature(loader.count("attention.temperature_length", _original_context(loader)), gain)

    def __call__(self, ops: Ops, q: Tensor, batch: Batch) -> None:
        ops.kernels.scale_by_position(q, batch.positions, self.period, self.gain, self.offset)


def _mrope_axes(loader: WeightLoader, pairs: int, *, in_runs: bool) -> np.ndarray:
    """The axis that turns each pair."""
    sections, pair = np.append(loader.integers("rope.dimension_sections"), [0] * 3)[:3], np.arange(pairs)
    if in_runs:
        return np.asarray(np.searchsorted(sections.cumsum(), pair, "right") % 3)
    return np.where(pair < 3 * sections[pair % 3], pair % 3, 0)


def _original_context(loader: WeightLoader) -> int:
    return loader.count("rope.scaling.original_context_length", loader.count("context_length"))


def _yarn_ramp(loader: WeightLoader, size: int, base: float) -> tuple[float, float]:
    trained = _original_context(loader)

    def correction_dim(rotations: float) -> float:
        return size * math.log(trained / (rotations * 2 * math.pi)) / (2 * math.log(base))

    start = correction_dim(loader.real("rope.scaling.yarn_beta_fast", 32.0))
    end = correction_dim(loader.real("rope.scaling.yarn_beta_slow", 1.0))
    if loader.flag("rope.scaling.yarn_truncate", True):
        start, end = math.floor(start), math.ceil(end)
    return max(0, start), max(min(size - 1, end), max(0, start) + 0.001)
