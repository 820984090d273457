"""A model's settings, by their names without the architecture's prefix."""

import math
from typing import NoReturn

import numpy as np

from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile

# Settings that change the maths, with the values at which they do not. A family that reads one handles it.
NEUTRAL_SETTINGS: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.indexer.top_k": (0,),
    "attention.kv_source_map": (),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "hash_layer_count": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.freq_base_swa": (),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "ssm.norm_epsilon": (0,),
    "ssm.v_head_reordered": (True,),  # Ollama's files say so if they follow llama.cpp's order
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}
ROTATED_WEIGHTS = "prism.hadamard."
LARGEST_COUNT = 1 << 30


class Settings:
    """Records all that is asked for, so that loading can be strict."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = file.metadata.text("general.architecture")
        self.index: int | None = None  # of the layer, in a view of one
        self._asked: set[str] = set()

    def count(self, key: str, default: int | None = None) -> int:
        """A size, perhaps one for each layer. Zero is how files say that one with a default is unused."""
        key, metadata = self._name(key), self.file.metadata
        if self._is_by_layer(key):
            value = int(self._of_layer(key))
        else:
            value = metadata.integer(key) if default is None else metadata.integer(key, 0)
        if not 0 <= value <= LARGEST_COUNT or (value == 0 and default is None):
            self.refuse(f"{key} is {value}, and must be from 1 to {LARGEST_COUNT}")
        return value or default or 0

    def real(self, key: str, default: float | None = None) -> float:
        """A factor, perhaps one for each layer. Zero stands for the default here too."""
        key, metadata = self._name(key), self.file.metadata
        if self._is_by_layer(key):
            value = float(self._of_layer(key, "biuf"))
        else:
            value = metadata.real(key) if default is None else metadata.real(key, 0.0)
        if not 0 <= value < math.inf:
            self.refuse(f"{key} is {value}, and must be finite and not negative")
        return value or default or 0.0

    def flag(self, key: str, default: bool) -> bool:
        """A switch, which may differ by layer."""
        key = self._name(key)
        return bool(self._of_layer(key)) if self._is_by_layer(key) else self.file.metadata.flag(key, default)

    def text(self, key: str, default: str) -> str:
        return self.file.metadata.text(self._name(key), default)

    def integers(self, key: str, count: int | None = None) -> np.ndarray:
        """uint64 [count]"""
        values = self.file.metadata.numbers(key := self._name(key))
        if values.dtype.kind not in "iu" or count not in (None, len(values)) or (values < 0).any():
            self.refuse(f"{key} must list {count or 'only'} whole numbers, none negative")
        return values.astype(np.uint64)

    def says(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.file.metadata

    def follows(self, pattern: str, period: int) -> bool:
        """Whether this layer is of the common kind. `pattern` lists them, or gives the other's period."""
        assert self.index is not None
        if self._is_by_layer(self._name(pattern)):
            return self.flag(pattern, False)
        return (self.index + 1) % self.count(pattern, period) != 0

    def check_all_heeded(self) -> None:
        metadata = self.file.metadata
        for key in metadata:
            if key.startswith(ROTATED_WEIGHTS):
                self.refuse(f"{key} says that the weights are stored rotated, which is not implemented")
            neutral = NEUTRAL_SETTINGS.get(key.removeprefix(f"{self.architecture}."))
            if neutral is not None and key not in self._asked and not _is_among(metadata.raw(key), neutral):
                self.refuse(f"{key} = {metadata.raw(key)} is not implemented for {self.architecture}")

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.file.path}: {reason}")

    def _name(self, key: str) -> str:
        key = f"{self.architecture}.{key}"
        self._asked.add(key)
        return key

    def _is_by_layer(self, key: str) -> bool:
        metadata = self.file.metadata
        return self.index is not None and key in metadata and isinstance(metadata.raw(key), np.ndarray)

    def _of_layer(self, key: str, kinds: str = "biu") -> float:
        assert self.index is not None
        values = self.file.metadata.numbers(key)
        if values.dtype.kind not in kinds or len(values) <= self.index:
            self.refuse(f"{key} has no {'' if 'f' in kinds else 'whole '}number for layer {self.index}")
        return float(values[self.index])


def _is_among(value: object, choices: tuple[object, ...]) -> bool:
    values = value.tolist() if isinstance(value, np.ndarray) else [value]
    return all(isinstance(one, int | float) and one in choices for one in values)
