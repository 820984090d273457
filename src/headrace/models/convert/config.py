"""Converts a checkpoint's config.json to GGUF keys, and refuses settings that the keys cannot express."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from headrace.errors import ModelError
from headrace.formats.checkpoint import read_json
from headrace.formats.gguf_writer import Value
from headrace.formats.metadata import Metadata
from headrace.models.convert.recipes import RECIPES, Recipe

MAX_COUNT = 1 << 24
GENERATION_CONFIG = "generation_config.json"

_INTEGERS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "vocab_size": "vocab_size",
}
_SAMPLING = {
    "temperature": "temp",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
_SYNONYMS = {"num_experts": "num_local_experts", "rope_scaling": "rope_parameters", "type": "rope_type"}
_REQUIRES = {"hidden_act": "silu", "mlp_bias": False, "partial_rotary_factor": 1, "is_causal": True}
_PLAIN_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "truncate": True,
    "attention_factor": None,
    "mscale": None,
    "mscale_all_dim": None,
}


class Config:
    """A parsed config.json. Constructing one raises if the architecture or a setting is not supported."""

    def __init__(self, path: Path) -> None:
        values = _standard_names(read_json(path))
        self.path = path
        self.recipe = _find_recipe(Metadata(path, values))
        values = {**self.recipe.defaults, **values}
        rope = values.get("rope_parameters") or {}
        if not isinstance(rope, dict):
            raise ModelError(f"{path}: the RoPE settings should be a JSON object, not {rope!r}")
        values |= _standard_names(rope)
        self.settings = Metadata(path, {key: value for key, value in values.items() if value is not None})

        self._check_supported()
        heads = self.count("num_attention_heads")
        self.kv_heads = self.count("num_key_value_heads", heads)
        self.head_size = self.count("head_dim", self.count("hidden_size") // heads)
        self.rope_type = self.settings.text("rope_type", "default")
        self.rope_base = self.positive("rope_theta", 10000.0)
        self.keys = {f"{self.recipe.architecture}.{key}": value for key, value in self._keys().items()}
        self.rope_divisors = self._llama3_divisors() if self.rope_type == "llama3" else None

    def count(self, key: str, default: int | None = None) -> int:
        value = self.settings.integer(key) if default is None else self.settings.integer(key, default)
        if not 0 < value <= MAX_COUNT:
            raise ModelError(f"{self.path}: {key} is {value}, outside 1 to {MAX_COUNT:,}")
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.settings.real(key) if default is None else self.settings.real(key, default)
        if not 0 < value <= float(np.finfo(np.float32).max):
            raise ModelError(f"{self.path}: {key} is {value}, but should be a positive 32-bit number")
        return value

    def _check_supported(self) -> None:
        if "quantization_config" in self.settings:
            raise ModelError(
                f"{self.path} has a quantization_config, and quantized checkpoints are not supported; "
                "use the unquantized checkpoint or a GGUF of it"
            )
        self._require({**_REQUIRES, **self.recipe.requires})
        context = self.count("max_position_embeddings")
        window = self.settings.integer("sliding_window", context)
        if window < context and self.settings.flag("use_sliding_window", True):
            raise self._unsupported("sliding_window")

    def _require(self, implemented: Mapping[str, object]) -> None:
        for key, value in implemented.items():
            if key in self.settings and self.settings.raw(key) != value:
                raise self._unsupported(key)

    def _unsupported(self, key: str) -> ModelError:
        value = json.dumps(self.settings.raw(key))
        return ModelError(f"{self.path} sets {key} to {value}, which is not supported")

    def _keys(self) -> dict[str, Value]:
        integers = {**_INTEGERS, **self.recipe.integers}
        for setting, key in self.recipe.optional_integers.items():
            if self.settings.integer(setting, 0):
                integers[setting] = key
        return {
            **{key: self.count(setting) for setting, key in integers.items()},
            **{key: self.positive(setting) for setting, key in self.recipe.reals.items()},
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.positive("rms_norm_eps"),
            "rope.dimension_count": self.head_size,
            "rope.freq_base": self.rope_base,
            **self._rope_scaling_keys(),
        }

    def _rope_scaling_keys(self) -> dict[str, Value]:
        match self.rope_type:
            case "default":
                return {}
            case "llama3" if self.recipe.interleaved_rope:  # only these architectures have `rope_freqs`
                return {}
            case "linear":
                return {"rope.scaling.type": "linear", "rope.scaling.factor": self.positive("factor")}
            case "yarn":
                self._require(_PLAIN_YARN)
                return {
                    "rope.scaling.type": "yarn",
                    "rope.scaling.factor": self.positive("factor"),
                    "rope.scaling.original_context_length": self._original_context(),
                }
        raise self._unsupported("rope_type")

    def _original_context(self) -> int:
        return self.count("original_max_position_embeddings", self.count("max_position_embeddings"))

    def _llama3_divisors(self) -> np.ndarray:
        """Computes Llama 3's RoPE divisors, which go from 1 at high frequencies to `factor` at low ones."""
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = frequencies * self._original_context() / (2 * np.pi)
        band = (self.positive("low_freq_factor"), self.positive("high_freq_factor"))
        speeds = np.interp(turns, band, (1 / self.positive("factor"), 1))
        return np.asarray(1 / speeds, np.float32)


def sampling_keys(folder: Path) -> dict[str, Value]:
    """The sampling settings that the model's makers suggest, which become its defaults."""
    if not (path := folder / GENERATION_CONFIG).exists():
        return {}
    settings = Metadata(path, {key: value for key, value in read_json(path).items() if value is not None})
    keys: dict[str, Value] = {key: settings.real(name) for name, key in _SAMPLING.items() if name in settings}
    keys |= {"top_k": settings.integer("top_k")} if "top_k" in settings else {}
    return {f"general.sampling.{key}": value for key, value in keys.items()}


def _standard_names(values: Mapping[str, object]) -> dict[str, object]:
    return {**values, **{new: values[old] for old, new in _SYNONYMS.items() if values.get(old)}}


def _find_recipe(settings: Metadata) -> Recipe:
    model_type = settings.text("model_type")
    if model_type not in RECIPES:
        raise ModelError(
            f"{settings.path} is for the model type {model_type!r}, which is not supported as a checkpoint; "
            f"use a GGUF of it. Checkpoints may be {', '.join(sorted(RECIPES))}"
        )
    return RECIPES[model_type]
