"""A model file's view of its GGUF: settings by name, and weights by name and expected shape."""

import copy
import math
from collections.abc import Collection
from dataclasses import replace
from typing import NoReturn

import numpy as np

from headrace.config import ModelConfig
from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile, StoredTensor
from headrace.formats.slot_file import Compression
from headrace.formats.types import Type, dequantize
from headrace.kernels.quant import WEIGHT_TYPES
from headrace.layers.weights import SlotRecord, State, Vector, Weight

# MERGED: A model's settings, by their names without the architecture's prefix.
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

    def has_key(self, key: str) -> bool:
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


OTHER_MODELS = ("v.", "mm.", "a.", "mtp.")  # vision, audio and drafting, which some files bundle
FP8_SCALES = (".input_scale", ".k_scale", ".v_scale")  # for engines that keep activations in 8 bits


class WeightLoader(Settings):
    """Reads nothing but the header, and lists what the blocks will need in memory."""

    def __init__(self, file: GgufFile, options: ModelConfig, mtp_file: GgufFile | None = None) -> None:
        super().__init__(file)
        self.options = options
        self.mtp_file = mtp_file  # to load a draft head from: the model file itself, or another
        self.matrices: list[Weight] = []  # those that stay on the card
        self.vectors: list[Vector] = []
        self.states: list[State] = []
        self.records: list[SlotRecord] = []
        self.compressions: list[Compression] = []  # that a slot file lists, even if no layer has one
        self._used: set[str] = set()

    def layers(self, drafting: int | None = None) -> list["WeightLoader"]:
        """A view for each layer, in which tensor names need no `blk.N.` before them."""
        stored = self.count("block_count")
        drafting = self.count("nextn_predict_layers", 0) if drafting is None else drafting
        if stored > len(self.file.tensors):
            self.refuse(f"it claims {stored} layers but has only {len(self.file.tensors)} tensors")
        if drafting >= stored:
            self.refuse(f"all of its {stored} layers are for drafting")
        views = [copy.copy(self) for _ in range(stored)]
        for index, view in enumerate(views):
            view.index = index
        skipped = tuple(view._full_name("") for view in views[stored - drafting :])
        self._used.update(name for name in self.file.tensors if name.startswith(skipped))
        return views[: stored - drafting]

    def mtp_layer(self, file: GgufFile) -> "WeightLoader | None":
        """A view of the file's first block for drafting, if it has one. Slot files leave its state out."""
        view = copy.copy(self)
        view.file, view.records = file, []
        view.index = view.count("block_count", 0) - view.count("nextn_predict_layers", 0)
        return view if view.has("nextn.eh_proj.weight") else None

    def has(self, name: str) -> bool:
        return self._full_name(name) in self.file.tensors

    def tensor(self, name: str, *shape: int | None, types: Collection[Type] = WEIGHT_TYPES) -> StoredTensor:
        """The tensor, checked. `None` in the shape allows any size. Axes of length 1 do not count."""
        name = self._full_name(name)
        if name not in self.file.tensors:
            self.refuse(f"tensor {name} is missing")
        tensor = self.file.tensors[name]
        if tensor.type not in types:
            self.refuse(f"tensor {name} has type {tensor.type.name}, which is not supported for weights")
        got, wanted = [size for size in tensor.shape if size != 1], [size for size in shape if size != 1]
        if len(got) != len(wanted) or any(
            not a or b not in (None, a) for a, b in zip(got, wanted, strict=True)
        ):
            self.refuse(
                f"tensor {name} has shape {list(tensor.shape)}, but the settings call for {list(shape)}"
            )
        self._used.add(name)
        return replace(tensor, shape=tuple(1 if size == 1 else got.pop(0) for size in shape))

    def vocabulary_size(self) -> int:
        """By the embeddings. Only the whole model's view has them."""
        return self.tensor("token_embd.weight", None, None).shape[0]

    def ignore(self, name: str) -> None:
        self._used.add(self._full_name(name))

    def ignore_all(self, start: str) -> None:
        self._used.update(name for name in self.file.tensors if name.startswith(self._full_name(start)))

    def kept(self, weight: Weight) -> Weight:
        self.matrices.append(weight)
        return weight

    def vector(self, name: str, *shape: int) -> Vector:
        """The tensor's values, flat."""
        return self.computed(self.stored_vector(name, *shape))

    def stored_vector(self, name: str, *shape: int) -> Vector:
        """One that takes no memory itself, for others to be computed from."""
        tensor = self.tensor(name, *shape)
        return Vector(math.prod(shape), lambda: np.ravel(dequantize(tensor.bytes, tensor.type)))

    def computed(self, vector: Vector) -> Vector:
        self.vectors.append(vector)
        return vector

    def state(self, state: State) -> State:
        self.states.append(state)
        return state

    def check_all_used(self) -> None:
        """A tensor or setting that nothing asked for would silently change the answer."""
        self.check_all_heeded()
        for name in self.file.tensors:
            if name not in self._used and not name.startswith(OTHER_MODELS) and not name.endswith(FP8_SCALES):
                self.refuse(f"tensor {name} belongs to a feature not implemented for {self.architecture}")

    def _full_name(self, name: str) -> str:
        return name if self.index is None else f"blk.{self.index}.{name}"
