"""Which parts of a checkpoint's tensors make up each GGUF tensor."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from headrace.errors import ModelError
from headrace.formats.checkpoint import CheckpointTensor
from headrace.models.convert.config import Config

PIECE_VALUES = 1 << 22

_OUTSIDE_LAYERS = {
    "model.embed_tokens.weight": "token_embd.weight",
    "model.norm.weight": "output_norm.weight",
    "lm_head.weight": "output.weight",
}
_IN_A_LAYER = re.compile(r"model\.layers\.(?P<layer>\d{1,9})\.(?P<module>.+?)(?P<suffix>\.weight|\.bias)?")
_EXPERT = re.compile(r"(?<=\.experts\.)\d{1,9}(?=\.)")
_ROTATED = re.compile(r"\.attn_[qk]\.")


@dataclass(frozen=True)
class Share:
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

    def pieces(self, size: int) -> Iterator[np.ndarray]:
        band = math.prod(self.shape[-2:])
        for first in range(self.part * band, self.tensor.size, self.parts * band):
            for start in range(first, first + band, size):
                values = self.tensor.read(start, min(size, first + band - start))
                if not np.isfinite(values).all():
                    raise ModelError(f"{self.tensor.path}: tensor {self.tensor.name} holds NaN or infinity")
                yield values


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    shares: list[Share]
    interleaved_head: int | None  # the head size, where each head's two halves of rows must alternate

    def pieces(self) -> Iterator[np.ndarray]:
        """The values in order, as flat float32 arrays of whole rows."""
        row = self.shape[-1] if len(self.shape) > 1 else 1
        unit = row * (self.interleaved_head or 1)
        for share in self.shares:
            for values in share.pieces(unit * max(1, PIECE_VALUES // unit)):
                if self.interleaved_head:
                    yield values.reshape(-1, 2, self.interleaved_head // 2, row).swapaxes(1, 2).ravel()
                else:
                    yield values


def gather_weights(config: Config, tensors: Mapping[str, CheckpointTensor]) -> list[Weight]:
    """In the order of the layers, which is the order they are read in."""
    shares: dict[str, list[tuple[int | None, Share]]] = defaultdict(list)
    for tensor in sorted(tensors.values(), key=_place):
        if tensor.name.endswith(".rotary_emb.inv_freq"):  # follows from the config
            continue
        names, expert = _destinations(config, tensor)
        if len(names) > 1 and (len(tensor.shape) < 2 or tensor.shape[-2] % len(names)):
            raise _misshapen(tensor)
        for part, name in enumerate(names):
            shares[name].append((expert, Share(tensor, part, len(names))))
    if "output.weight" not in shares and not config.settings.flag("tie_word_embeddings", True):
        raise ModelError(f"{config.path.parent} lacks lm_head.weight, and its embeddings are not tied")
    return [_assemble(config, name, numbered) for name, numbered in shares.items()]


def _place(tensor: CheckpointTensor) -> tuple[list[int], str]:
    return [int(number) for number in re.findall(r"\.(\d{1,9})\.", tensor.name)], tensor.name


def _destinations(config: Config, tensor: CheckpointTensor) -> tuple[list[str], int | None]:
    """The GGUF names that a tensor goes to, and its number if it is one expert's."""
    if tensor.name in _OUTSIDE_LAYERS:
        return [_OUTSIDE_LAYERS[tensor.name]], None
    match = _IN_A_LAYER.fullmatch(tensor.name)
    stems = match and config.recipe.tensors.get(_EXPERT.sub("*", match["module"]))
    if not match or not stems:
        raise ModelError(
            f"{tensor.path}: tensor {tensor.name} has no place in a {config.recipe.architecture} model"
        )
    suffix = match["suffix"] or ".weight"
    names = [
        f"blk.{match['layer']}.{stem}{suffix}" for stem in ([stems] if isinstance(stems, str) else stems)
    ]
    expert = _EXPERT.search(match["module"])
    return names, int(expert[0]) if expert else None


def _assemble(config: Config, name: str, numbered: list[tuple[int | None, Share]]) -> Weight:
    experts, shares = [expert for expert, _ in numbered], [share for _, share in numbered]
    shape = shares[0].shape
    for share in shares:
        if share.shape != shape:
            raise _misshapen(share.tensor)
    if experts != [None]:
        count = config.count("num_local_experts")
        if experts != list(range(count)):
            raise ModelError(
                f"{config.path.parent} should have {count} experts' tensors like {shares[0].tensor.name}, "
                f"numbered from 0, but has {len(shares)}"
            )
        shape = (count, *shape)
    if name == "token_embd.weight" and shape[0] != (size := config.count("vocab_size")):
        raise ModelError(f"{config.path} has vocab_size {size}, but the embeddings have {shape[0]} rows")
    interleaved = config.recipe.adjacent_rope and _ROTATED.search(name)
    if interleaved and (len(shape) > 2 or shape[0] % config.head_size or config.head_size % 2):
        raise _misshapen(shares[0].tensor)
    return Weight(name, shape, shares, config.head_size if interleaved else None)


def _misshapen(tensor: CheckpointTensor) -> ModelError:
    return ModelError(
        f"{tensor.path}: tensor {tensor.name} has the shape {tensor.shape}, which does not fit the model"
    )
