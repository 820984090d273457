"""Maps a checkpoint's tensors to GGUF tensors: renames, splits, stacks and permutes them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from headrace.errors import ModelError
from headrace.formats.checkpoint import CheckpointTensor
from headrace.models.convert.config import Config

CHUNK_VALUES = 1 << 22

_OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_IN_A_LAYER = re.compile(r"model\.layers\.(?P<layer>\d{1,9})\.(?P<module>.+?)(?P<suffix>\.weight|\.bias)?")
_EXPERT = re.compile(r"(?<=\.experts\.)\d{1,9}(?=\.)")
_ROTATED = re.compile(r"\.attn_[qk]\.")


@dataclass(frozen=True)
class RowBand:
    """One of `parts` equal bands of rows, from each matrix of a tensor."""

    tensor: CheckpointTensor
    part: int = 0
    parts: int = 1

    @property
    def shape(self) -> tuple[int, ...]:
        if self.parts == 1:
            return self.tensor.shape
        *stack, rows, columns = self.tensor.shape
        return (*stack, rows // self.parts, columns)

    def chunks(self, size: int) -> Iterator[np.ndarray]:
        length = math.prod(self.shape[-2:])
        for first in range(self.part * length, self.tensor.size, self.parts * length):
            for start in range(first, first + length, size):
                values = self.tensor.read(start, min(size, first + length - start))
                if not np.isfinite(values).all():
                    raise ModelError(f"{self.tensor.path}: tensor {self.tensor.name} holds NaN or infinity")
                yield values


@dataclass(frozen=True)
class OutputTensor:
    name: str
    shape: tuple[int, ...]
    bands: list[RowBand]
    interleaved_head: int | None  # the head size, where each head's two halves of rows must alternate

    def chunks(self) -> Iterator[np.ndarray]:
        """Yields the values in order, as flat float32 arrays of whole rows."""
        row = self.shape[-1] if len(self.shape) > 1 else 1
        unit = row * (self.interleaved_head or 1)
        for band in self.bands:
            for values in band.chunks(unit * max(1, CHUNK_VALUES // unit)):
                if self.interleaved_head:
                    yield values.reshape(-1, 2, self.interleaved_head // 2, row).swapaxes(1, 2).ravel()
                else:
                    yield values


def map_tensors(config: Config, tensors: Mapping[str, CheckpointTensor]) -> list[OutputTensor]:
    """Returns the GGUF tensors in layer order, which is the order in which inference reads them."""
    bands: dict[str, list[tuple[int | None, RowBand]]] = defaultdict(list)
    for tensor in sorted(tensors.values(), key=_layer_order):
        if tensor.name.endswith(".rotary_emb.inv_freq"):  # follows from the config
            continue
        names, expert = _destinations(config, tensor)
        if len(names) > 1 and (len(tensor.shape) < 2 or tensor.shape[-2] % len(names)):
            raise _wrong_shape(tensor)
        for part, name in enumerate(names):
            bands[name].append((expert, RowBand(tensor, part, len(names))))
    if "output.weight" not in bands and not config.settings.flag("tie_word_embeddings", True):
        raise ModelError(f"{config.path.parent} lacks lm_head.weight, and its embeddings are not tied")
    return [_assemble(config, name, numbered) for name, numbered in bands.items()]


def _layer_order(tensor: CheckpointTensor) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\.(\d{1,9})\.", tensor.name)], tensor.name


def _destinations(config: Config, tensor: CheckpointTensor) -> tuple[list[str], int | None]:
    """Returns the GGUF names that a tensor goes to, and its expert's index if it belongs to one."""
    if tensor.name in _OUTSIDE_LAYERS:
        return [_OUTSIDE_LAYERS[tensor.name]], None
    match = _IN_A_LAYER.fullmatch(tensor.name)
    stems = match and config.recipe.tensors.get(_EXPERT.sub("*", match["module"]))
    if not match or not stems:
        architecture = config.recipe.architecture
        raise ModelError(f"{tensor.path}: tensor {tensor.name} has no place in a {architecture} model")
    stems, suffix = (stems,) if isinstance(stems, str) else stems, match["suffix"] or ".weight"
    names = [f"blk.{match['layer']}.{stem}{suffix}" for stem in stems]
    expert = _EXPERT.search(match["module"])
    return names, int(expert[0]) if expert else None


def _assemble(config: Config, name: str, numbered: list[tuple[int | None, RowBand]]) -> OutputTensor:
    experts, bands = [expert for expert, _ in numbered], [band for _, band in numbered]
    shape = bands[0].shape
    for band in bands:
        if band.shape != shape:
            raise _wrong_shape(band.tensor)
    if experts != [None]:
        count = config.count("num_local_experts")
        if experts != list(range(count)):
            raise ModelError(
                f"{config.path.parent} should have {count} experts' tensors like {bands[0].tensor.name}, "
                f"numbered from 0, but has {len(bands)}"
            )
        shape = (count, *shape)
    if name == "token_embd.weight" and shape[0] != (size := config.count("vocab_size")):
        raise ModelError(f"{config.path} has vocab_size {size}, but the embeddings have {shape[0]} rows")
    interleaved = config.recipe.interleaved_rope and _ROTATED.search(name)
    if interleaved and (len(shape) > 2 or shape[0] % config.head_size or config.head_size % 2):
        raise _wrong_shape(bands[0].tensor)
    return OutputTensor(name, shape, bands, config.head_size if interleaved else None)


def _wrong_shape(tensor: CheckpointTensor) -> ModelError:
    return ModelError(
        f"{tensor.path}: tensor {tensor.name} has the shape {tensor.shape}, which does not fit the model"
    )
