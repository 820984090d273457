"""A model file's view of its GGUF: settings by name, and weights by name and expected shape."""

import copy
import math
from itertools import accumulate
from typing import NoReturn

from headrace.blocks.weights import State, Vector, Weight
from headrace.errors import ModelError
from headrace.formats.gguf import GgufFile, StoredTensor
from headrace.formats.types import dequantize
from headrace.kernels.decoders import WEIGHT_TYPES

# Settings that change the maths, with the values at which they do not. A family that reads one handles it.
NEUTRAL_SETTINGS: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.scale": (0,),
    "attention.temperature_scale": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}
ROTATED_WEIGHTS = "prism.hadamard."


class Blueprint:
    """Reads nothing but the header, and records all that is asked for, so that loading can be strict."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.architecture = file.metadata.text("general.architecture")
        self.matrices: list[Weight] = []  # those that stay on the card
        self.vectors: list[Vector] = []
        self.states: list[State] = []
        self._prefix = ""
        self._used: set[str] = set()

    def layers(self) -> list["Blueprint"]:
        """A view for each layer, in which tensor names need no `blk.N.` before them."""
        count = self.count("block_count")
        if count > len(self.file.tensors):
            self.refuse(f"it claims {count} layers but has only {len(self.file.tensors)} tensors")
        views = [copy.copy(self) for _ in range(count)]
        for index, view in enumerate(views):
            view._prefix = f"blk.{index}."
        return views

    def count(self, key: str, default: int | None = None) -> int:
        """A size. Zero is how files say that a setting with a default is unused."""
        key = self._setting(key)
        metadata = self.file.metadata
        value = metadata.integer(key) if default is None else metadata.integer(key, 0)
        if value < 0 or (value == 0 and default is None):
            self.refuse(f"{key} is {value}, and must be positive")
        return value or default or 0

    def real(self, key: str, default: float | None = None) -> float:
        """A factor. Zero stands for the default here too."""
        key = self._setting(key)
        metadata = self.file.metadata
        value = metadata.real(key) if default is None else metadata.real(key, 0.0)
        if not 0 <= value < math.inf:
            self.refuse(f"{key} is {value}, and must be finite and not negative")
        return value or default or 0.0

    def text(self, key: str, default: str) -> str:
        return self.file.metadata.text(self._setting(key), default)

    def has(self, name: str) -> bool:
        return self._prefix + name in self.file.tensors

    def tensor(self, name: str, *shape: int | None) -> StoredTensor:
        """The tensor, checked. `None` in the shape allows any size."""
        name = self._prefix + name
        if name not in self.file.tensors:
            self.refuse(f"tensor {name} is missing")
        tensor = self.file.tensors[name]
        if tensor.type not in WEIGHT_TYPES:
            known = ", ".join(sorted(type.name for type in WEIGHT_TYPES))
            self.refuse(f"tensor {name} has type {tensor.type.name}, which is not supported ({known} are)")
        sizes = zip(tensor.shape, shape, strict=False)
        if len(tensor.shape) != len(shape) or any(not got or want not in (None, got) for got, want in sizes):
            self.refuse(
                f"tensor {name} has shape {list(tensor.shape)}, but the settings call for {list(shape)}"
            )
        self._used.add(name)
        return tensor

    def matrix(self, name: str, rows: int, width: int) -> Weight:
        return self.fused(name, width, rows)[0]

    def fused(self, name: str, width: int, *rows: int) -> list[Weight]:
        """Matrices that are stored one below the other."""
        parts = Weight(self.tensor(name, sum(rows), width), sum(rows)).split(*rows)
        self.matrices += parts
        return parts

    def vector(self, name: str, size: int) -> Vector:
        return self.fused_vectors(name, size)[0]

    def fused_vectors(self, name: str, *sizes: int) -> list[Vector]:
        """Vectors that are stored end to end."""
        tensor = self.tensor(name, sum(sizes))

        def part(size: int, end: int) -> Vector:
            return Vector(size, lambda: dequantize(tensor.bytes, tensor.type)[end - size : end])

        return [self.computed(part(size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def computed(self, vector: Vector) -> Vector:
        self.vectors.append(vector)
        return vector

    def state(self, state: State) -> State:
        self.states.append(state)
        return state

    def check_all_used(self) -> None:
        """A tensor or setting that nothing asked for would silently change the answer."""
        metadata = self.file.metadata
        for key in metadata:
            neutral = NEUTRAL_SETTINGS.get(key.removeprefix(f"{self.architecture}."))
            if key.startswith(ROTATED_WEIGHTS):
                self.refuse(f"{key} says that the weights are stored rotated, which is not implemented")
            if neutral and key not in self._used and not _is_one_of(metadata.raw(key), neutral):
                self.refuse(f"{key} = {metadata.raw(key)} is not implemented for {self.architecture}")
        for name in self.file.tensors:
            if name not in self._used:
                self.refuse(f"tensor {name} belongs to a feature not implemented for {self.architecture}")

    def refuse(self, reason: str) -> NoReturn:
        raise ModelError(f"{self.file.path}: {reason}")

    def _setting(self, key: str) -> str:
        key = f"{self.architecture}.{key}"
        self._used.add(key)
        return key


def _is_one_of(value: object, choices: tuple[object, ...]) -> bool:
    return isinstance(value, int | float) and value in choices
