"""Strict access to a GGUF file's hyperparameters and tensors, for the code that builds a model."""

import copy
import math
from collections.abc import Collection
from dataclasses import replace
from typing import NoReturn, Self

import numpy as np
import torch

from headrace.config import ModelConfig
from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile, StoredTensor
from headrace.formats.slot_file import Compression
from headrace.formats.types import Type
from headrace.kernels.quant import WEIGHT_TYPES
from headrace.kernels.quant.reference import dequantize
from headrace.layers.weights import Scope, SlotRecord, State, Vector, Weight

# Keys that change the math, with the values at which they do not. A family must read any that it implements.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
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
    "ssm.v_head_reordered": (True,),  # Ollama's files set it if they follow llama.cpp's order
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
}
ROTATED_WEIGHTS_PREFIX = "prism.hadamard."
BUNDLED_MODEL_PREFIXES = ("v.", "mm.", "a.", "mtp.")  # vision, audio and draft models
FP8_SCALE_SUFFIXES = (".input_scale", ".k_scale", ".v_scale")  # for engines with 8-bit activations
MAX_COUNT = 1 << 30


class Hyperparameters:
    """Reads keys by their names without the architecture's prefix, and records which were read.

    In a layer's view, a key that holds an array gives that layer's element.
    """

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = file.metadata.text("general.architecture")
        self.index, self._prefix = 0, ""  # in a layer's view, its index and "blk.N."
        self._read_keys: set[str] = set()

    @property
    def width(self) -> int:
        """The model's hidden size."""
        return self.count("embedding_length")

    def count(self, key: str, default: int | None = None) -> int:
        """Reads a size. Files store 0 for an optional key that is unused, so 0 gives the default."""
        key, metadata = self._use_key(key), self.file.metadata
        if self._is_per_layer(key):
            value = int(self._layer_value(key))
        else:
            value = metadata.integer(key) if default is None else metadata.integer(key, 0)
        if not 0 <= value <= MAX_COUNT or (value == 0 and default is None):
            self.refuse(f"{key} is {value}, and must be from 1 to {MAX_COUNT}")
        return value or default or 0

    def real(self, key: str, default: float | None = None) -> float:
        """Reads a non-negative float. Here too, 0 gives the default."""
        key, metadata = self._use_key(key), self.file.metadata
        if self._is_per_layer(key):
            value = self._layer_value(key, "biuf")
        else:
            value = metadata.real(key) if default is None else metadata.real(key, 0.0)
        if not 0 <= value < math.inf:
            self.refuse(f"{key} is {value}, and must be finite and not negative")
        return value or default or 0.0

    def flag(self, key: str, default: bool) -> bool:
        if self._is_per_layer(key := self._use_key(key)):
            return bool(self._layer_value(key))
        return self.file.metadata.flag(key, default)

    def text(self, key: str, default: str) -> str:
        return self.file.metadata.text(self._use_key(key), default)

    def integers(self, key: str, count: int | None = None) -> np.ndarray:
        """Reads a whole array, as uint64 [count]."""
        values = self.file.metadata.numbers(key := self._use_key(key))
        if values.dtype.kind not in "iu" or count not in (None, len(values)) or (values < 0).any():
            self.refuse(f"{key} must list {count or 'only'} whole numbers, none negative")
        return values.astype(np.uint64)

    def ignore_key(self, key: str) -> None:
        self._use_key(key)

    def has_key(self, key: str) -> bool:
        return f"{self.architecture}.{key}" in self.file.metadata

    def in_pattern(self, key: str, period: int, *, skip_first: bool = False) -> bool:
        """True for all but the last or first of every `period` layers. The key may give another, or flags."""
        if self._is_per_layer(self._use_key(key)):
            return self.flag(key, False)
        return (self.index + (not skip_first)) % self.count(key, period) != 0

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.file.path}: {reason}")

    def check_all_used(self) -> None:
        """Refuses a file with a key that nothing read, if ignoring it would change the logits."""
        metadata = self.file.metadata
        for key in metadata:
            if key.startswith(ROTATED_WEIGHTS_PREFIX):
                self.refuse(f"{key} says that the weights are stored rotated, which is not implemented")
            neutral = NEUTRAL_VALUES.get(key.removeprefix(f"{self.architecture}."))
            if neutral is not None and key not in self._read_keys and not _all_in(metadata.raw(key), neutral):
                self.refuse(f"{key} = {metadata.raw(key)} is not implemented for {self.architecture}")

    def _use_key(self, key: str) -> str:
        key = f"{self.architecture}.{key}"
        self._read_keys.add(key)
        return key

    def _is_per_layer(self, key: str) -> bool:
        metadata = self.file.metadata
        return bool(self._prefix) and key in metadata and isinstance(metadata.raw(key), np.ndarray)

    def _layer_value(self, key: str, kinds: str = "biu") -> float:
        values = self.file.metadata.numbers(key)
        if values.dtype.kind not in kinds or len(values) <= self.index:
            self.refuse(f"{key} has no {'' if 'f' in kinds else 'whole '}number for layer {self.index}")
        return float(values[self.index])


class WeightLoader(Hyperparameters):
    """Hands out weights by name and shape, and lists what the layers will need in memory.

    It reads only the header. The engine allocates and fills what is listed.
    """

    def __init__(self, file: GgufFile, options: ModelConfig, mtp_file: GgufFile | None = None) -> None:
        super().__init__(file)
        self.options = options
        self.mtp_file = mtp_file  # to load an MTP head from: the model's own file, or another
        self.matrices: list[Weight] = []  # always on the GPU, unlike routed experts
        self.vectors: list[Vector] = []
        self.states: list[State] = []  # stored conversations depend on their order
        self.records: list[SlotRecord] = []
        self.compressions: list[Compression] = []  # that a slot file lists, even if no layer uses one
        self._used: set[str] = set()
        self.is_mtp = False

    def layers(self, mtp_layers: int | None = None) -> list[Self]:
        """Returns a view of each layer, in which tensor names omit `blk.N.`. Skips the MTP layers."""
        stored = self.count("block_count")
        mtp_layers = self.count("nextn_predict_layers", 0) if mtp_layers is None else mtp_layers
        if stored > len(self.file.tensors):
            self.refuse(f"it claims {stored} layers but has only {len(self.file.tensors)} tensors")
        if mtp_layers >= stored:
            self.refuse(f"all of its {stored} layers are MTP layers")
        for index in range(stored - mtp_layers, stored):
            self.ignore_prefix(f"blk.{index}.")
        return [copy.copy(self)._select(index) for index in range(stored - mtp_layers)]

    def mtp_layer(self, file: GgufFile) -> Self | None:
        """Returns a view of the first MTP layer in `file`, if any. Slot files leave its state out."""
        view = copy.copy(self)
        view.file, view.records, view.is_mtp = file, [], True
        view._select(view.count("block_count", 0) - view.count("nextn_predict_layers", 0))
        return view if view.has("nextn.eh_proj.weight") else None

    def within(self, prefix: str) -> Self:
        """Returns a view in which tensor names omit this prefix."""
        view = copy.copy(self)
        view._prefix = prefix
        return view

    def has(self, name: str) -> bool:
        return self._prefix + name in self.file.tensors

    def tensor(self, name: str, *shape: int | None, types: Collection[Type] = WEIGHT_TYPES) -> StoredTensor:
        """Checks a tensor's type and shape. `None` matches any size, and axes of length 1 are ignored.

        The file may split an axis into several, such as rows into heads and their rows.
        """
        name = self._prefix + name
        if name not in self.file.tensors:
            self.refuse(f"tensor {name} is missing")
        tensor = self.file.tensors[name]
        if tensor.type not in types:
            self.refuse(f"tensor {name} has type {tensor.type.name}, which is not supported for it")
        got, wanted = [size for size in tensor.shape if size != 1], [size for size in shape if size != 1]
        got = _merge_axes(got, wanted)
        fits = (a and b in (None, a) for a, b in zip(got, wanted, strict=True))
        if len(got) != len(wanted) or not all(fits):
            self.refuse(f"tensor {name} has shape {list(tensor.shape)}, but should have {list(shape)}")
        self._used.add(name)
        return replace(tensor, shape=tuple(1 if size == 1 else got.pop(0) for size in shape))

    def table(self, name: str, rows: int | None, width: int) -> StoredTensor:
        """`tensor`, for embeddings. They are read a row at a time, so rows may not be interleaved."""
        return self.tensor(name, rows, width, types=[t for t in WEIGHT_TYPES if t.interleaved_rows == 1])

    def vocabulary_size(self) -> int:
        """Counts the rows of the embeddings, which a layer's view cannot see."""
        return self.tensor("token_embd.weight", None, None).shape[0]

    def ignore(self, name: str) -> None:
        self._used.add(self._prefix + name)

    def ignore_prefix(self, prefix: str) -> None:
        self._used.update(name for name in self.file.tensors if name.startswith(self._prefix + prefix))

    def vector(self, name: str, *shape: int) -> Vector:
        return self.add_vector(self.raw_vector(name, *shape))

    def optional_vector(self, name: str, *shape: int) -> Vector | None:
        return self.vector(name, *shape) if self.has(name) else None

    def raw_vector(self, name: str, *shape: int) -> Vector:
        """Returns a vector that gets no device memory, for others to be computed from."""
        tensor = self.tensor(name, *shape)
        row_bytes = tensor.type.row_bytes(self.file.tensors[tensor.name].shape[-1])
        return Vector(
            math.prod(shape), lambda: dequantize(tensor.bytes.reshape(-1, row_bytes), tensor.type).ravel()
        )

    def add_matrix(self, weight: Weight) -> Weight:
        self.matrices.append(weight)
        return weight

    def add_vector(self, vector: Vector) -> Vector:
        self.vectors.append(vector)
        return vector

    def add_state(self, per: Scope, shape: tuple[int, ...], dtype: torch.dtype, slack: int = 0) -> State:
        self.states.append(state := State(per, shape, dtype, slack, self.is_mtp))
        return state

    def add_recurrent_state(self, *shape: int) -> State:
        """Adds this layer's state matrices, one per head and sequence, and their record in slot files."""
        state = self.add_state("sequence", shape, torch.float32)
        self.records.append(SlotRecord("matrices", self.index, state))
        return state

    def unused(self) -> list[str]:
        return [name for name in self.file.tensors if name not in self._used]

    def check_all_used(self) -> None:
        """Also refuses a file with a tensor that nothing loaded."""
        super().check_all_used()
        for name in self.unused():
            if not (name.startswith(BUNDLED_MODEL_PREFIXES) or name.endswith(FP8_SCALE_SUFFIXES)):
                self.refuse(f"tensor {name} belongs to a feature not implemented for {self.architecture}")

    def _select(self, index: int) -> Self:
        self.index, self._prefix = index, f"blk.{index}."
        return self


def _merge_axes(shape: list[int], wanted: list[int | None]) -> list[int]:
    """Multiplies consecutive sizes together, wherever they are short of the wanted size."""
    merged: list[int] = []
    for size in shape:
        if 0 < len(merged) <= len(wanted) and merged[-1] < (wanted[len(merged) - 1] or 0):
            merged[-1] *= size
        else:
            merged.append(size)
    return merged


def _all_in(value: object, choices: tuple[object, ...]) -> bool:
    values = value.tolist() if isinstance(value, np.ndarray) else [value]
    return all(isinstance(one, int | float) and one in choices for one in values)
