"""A Hugging Face checkpoint: a folder of JSON settings and safetensors weights."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from headrace.errors import ModelError

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    "tokenizer_config.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)

# numpy has no bfloat16, so its bits are read as integers.
_STORED_AS: dict[str, np.dtype] = {"F32": np.dtype("<f4"), "F16": np.dtype("<f2"), "BF16": np.dtype("<u2")}


@dataclass(frozen=True)
class CheckpointTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    offset: int

    def __post_init__(self) -> None:
        if self.dtype not in _STORED_AS:
            raise ModelError(
                f"{self.path}: tensor {self.name} is {self.dtype}; only F32, F16 and BF16 checkpoints "
                "can be converted, so use a GGUF of this model"
            )
        if not self.shape or not self.size:
            raise ModelError(f"{self.path}: tensor {self.name} has the shape {self.shape}")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read(self, start: int, count: int) -> np.ndarray:
        """Reads float32 [count] from flat index `start`. Mapping the file would use more memory."""
        stored_as = _STORED_AS[self.dtype]
        offset = self.offset + start * stored_as.itemsize
        values: np.ndarray = np.fromfile(self.path, stored_as, count, offset=offset)
        if self.dtype == "BF16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 text") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        contents = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(contents, dict):
        raise ModelError(f"{path} should hold a JSON object")
    return contents


def weight_files(folder: Path) -> list[str]:
    """Returns the names of the weight files, whether or not they exist."""
    index = folder / WEIGHTS_INDEX
    if (folder / WEIGHTS).exists() or not index.exists():
        return [WEIGHTS]
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ModelError(f"{index} has no weight_map")
    for name in places.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise ModelError(f"{index} names {name!r}, which is not a file in its folder")
    return sorted(set(places.values()))


def read_tensors(folder: Path) -> dict[str, CheckpointTensor]:
    tensors: dict[str, CheckpointTensor] = {}
    for name in weight_files(folder):
        if not (folder / name).is_file():
            raise ModelError(f"{folder} lacks {name}; a checkpoint needs all its weights, as safetensors")
        for tensor in tensors_in(folder / name):
            if tensor.name in tensors:
                raise ModelError(f"{folder}: tensor {tensor.name} is in two of the weight files")
            tensors[tensor.name] = tensor
    return tensors


def tensors_in(path: Path) -> list[CheckpointTensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # `safe_open` checks the header for us
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except SafetensorError as error:
        raise ModelError(
            f"{path} is damaged, cut short or a Git LFS pointer ({error}); download it again"
        ) from error
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    header.pop("__metadata__", None)
    return [
        CheckpointTensor(name, entry["dtype"], tuple(entry["shape"]), path, start + entry["data_offsets"][0])
        for name, entry in header.items()
    ]
