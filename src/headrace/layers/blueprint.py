"""A model file's view of its GGUF: settings by name, and weights by name and expected shape."""

import copy
import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from headrace.config import ModelConfig
from headrace.formats.gguf import GgufFile, StoredTensor
from headrace.formats.slot import Compression
from headrace.formats.types import Type, dequantize
from headrace.kernels.quant import WEIGHT_TYPES
from headrace.layers.settings import Settings
from headrace.layers.weights import Record, State, Vector, Weight

OTHER_MODELS = ("v.", "mm.", "a.", "mtp.")  # vision, audio and drafting, which some files bundle
FP8_SCALES = (".input_scale", ".k_scale", ".v_scale")  # for engines that keep activations in 8 bits


class Blueprint(Settings):
    """Reads nothing but the header, and lists what the blocks will need in memory."""

    def __init__(self, file: GgufFile, options: ModelConfig, head_file: GgufFile | None = None) -> None:
        super().__init__(file)
        self.options = options
        self.head_file = head_file  # to load a draft head from: the model file itself, or another
        self.matrices: list[Weight] = []  # those that stay on the card
        self.vectors: list[Vector] = []
        self.states: list[State] = []
        self.records: list[Record] = []
        self.compressions: list[Compression] = []  # that a slot file lists, even if no layer has one
        self._used: set[str] = set()

    def layers(self, drafting: int | None = None) -> list["Blueprint"]:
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

    def draft_block(self, file: GgufFile) -> "Blueprint | None":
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
