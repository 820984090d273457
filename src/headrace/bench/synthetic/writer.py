"""Writes stand-ins: GGUF files with a real model's shapes and quant mix, and seeded random weights.

Speed depends on shapes, types and routing, not on what the weights mean, so a stand-in times like
the real file, here and in llama.cpp. Its text is noise and its vocabulary is filler.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import TokenType

from headrace.bench.synthetic.families import Keys, Shape
from headrace.bench.synthetic.presets import SHAPES
from headrace.bench.synthetic.tensors import Tensor, matrix, norms
from headrace.errors import HeadraceError, ModelError
from headrace.formats.atomic import FileKind
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_writer import PlannedTensor, write_gguf
from headrace.formats.types import Type as Q
from headrace.progress import Progress, silent

NAME_SUFFIX = " stand-in"  # of `general.name`, by which a later run knows the file
POOL_BYTES = 48 << 20
ROUTER_SKEW = 0.25  # router rows get log-normal scales, so that load is uneven as in trained models
LEAST_ROUTER_SCALE = 0.7  # below it, one of 512 experts may get no token of a long prompt
ONE_SCALE = {
    Q.Q5_0: 9.25,
    Q.Q8_0: 74,
    Q.IQ4_NL: 67.5,
    Q.IQ3_XXS: 142,
    Q.IQ2_XXS: 53,
    Q.Q4_0: 4.64,
}  # types, with their divisors
FIXED_TOKENS = (
    ("<unk>", TokenType.UNKNOWN),
    ("<s>", TokenType.CONTROL),
    ("</s>", TokenType.CONTROL),
    *((f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)),
)


def write_standin(
    name: str,
    path: Path,
    layers: int | None = None,
    vocabulary_size: int | None = None,
    seed: int = 0,
    progress: Progress = silent,
    *,
    head: bool = False,
) -> None:
    """Write the stand-in `name`, or its draft `head`. Sizes that are not given are the real model's."""
    if name not in SHAPES:
        raise HeadraceError(f"there is no stand-in named {name!r}; choose from {', '.join(SHAPES)}")
    real = SHAPES[name]
    shape = replace(
        real, layers=layers or real.layers, vocabulary_size=vocabulary_size or real.vocabulary_size
    )
    keys, parts = head_of(shape) if head else (shape.keys(), list(shape.tensors()))
    metadata = {
        "general.name": name + NAME_SUFFIX,
        **_filler_vocabulary(shape.vocabulary_size),
        **{f"{shape.architecture}.{key}": value for key, value in keys.items()},
    }
    weights = _RandomWeights(seed)
    tensors = [
        PlannedTensor(tensor.name, tensor.shape, tensor.type, partial(weights.chunks, tensor))
        for tensor in parts
    ]
    kind = FileKind(
        f"a {'draft head' if head else 'model'} that synth wrote", partial(_is_synthetic, head=head)
    )
    write_gguf(path, shape.architecture, metadata, tensors, progress, os.cpu_count() or 1, replaces=kind)


def _is_synthetic(path: Path, head: bool) -> bool:
    """Whether `write_standin` wrote the file, with this value of `head`."""
    try:
        with GgufFile(path) as file:
            has_layers = any(name.startswith("blk.0.") for name in file.tensors)
            return file.metadata.text("general.name", "").endswith(NAME_SUFFIX) and has_layers != head
    except ModelError:
        return False


def _filler_vocabulary(size: int) -> dict[str, int | str | list[str] | list[int] | list[float]]:
    if size < len(FIXED_TOKENS):
        raise HeadraceError(f"a vocabulary of {size} is too small; a stand-in needs {len(FIXED_TOKENS)}")
    filler = size - len(FIXED_TOKENS)
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [text for text, _ in FIXED_TOKENS] + [f"\u2581w{i}" for i in range(filler)],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in FIXED_TOKENS]
        + [int(TokenType.NORMAL)] * filler,
        "tokenizer.ggml.scores": [0.0] * size,
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


class _RandomWeights:
    """Cuts quantised tensors from one pool of blocks per type and spread, so the disk sets the pace."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._pools: dict[tuple[Q, float], np.ndarray] = {}

    def chunks(self, tensor: Tensor) -> Iterator[np.ndarray]:
        if tensor.type == Q.F32:
            yield self._floats(tensor)
            return
        if tensor.type == Q.I32:  # each row has distinct experts
            first, step = self._random.integers(tensor.below, size=(2, tensor.shape[0], 1), dtype=np.int32)
            yield (
                first
                + (1 + step % (tensor.below // tensor.shape[1])) * np.arange(tensor.shape[1], dtype=np.int32)
            ) % tensor.below
            return
        key = tensor.type, tensor.std
        if key not in self._pools:
            self._pools[key] = self._blocks(*key)
        pool = self._pools[key]
        blocks_left = math.prod(tensor.shape) // tensor.type.block_values
        while blocks_left:
            piece = pool[self._random.integers(len(pool) // 2) :][:blocks_left]
            blocks_left -= len(piece)
            yield piece

    def _floats(self, tensor: Tensor) -> np.ndarray:
        values = self._random.standard_normal(tensor.shape, np.float32)
        values *= tensor.std
        values += tensor.mean
        if tensor.router:
            scales = self._random.lognormal(0, ROUTER_SKEW, (tensor.shape[0], 1))
            values *= scales.clip(LEAST_ROUTER_SCALE).astype(np.float32)
        return values

    def _blocks(self, type: Q, std: float) -> np.ndarray:
        """Valid blocks, [count, bytes], whose values have about zero mean and the given spread."""
        count = POOL_BYTES // type.block_bytes // 8 * 8  # whole 64-bit draws, which are the fastest
        noise = self._random.integers(0, 1 << 64, count * type.block_bytes // 8, np.uint64)
        blocks = noise.view(np.uint8).reshape(count, -1)

        def put_half(offset: int, value: float) -> None:
            blocks[:, offset : offset + 2] = np.array([value], np.float16).view(np.uint8)

        # Each divisor is the spread of the type's values when its bytes are random and its scale is 1.
        if type in ONE_SCALE:  # the levels average below zero, so each scale keeps a random sign
            signs = blocks[:, 1] & 0x80
            put_half(0, std / ONE_SCALE[type])
            blocks[:, 1] |= signs
        elif type == Q.Q4_K:  # each minimum equals its scale, which centres the sixteen levels
            blocks[:, 8:12] = blocks[:, 4:8]
            blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
            put_half(0, std / 168)
            put_half(2, std / 168 * 7.5)
        elif type == Q.Q2_K:
            blocks[:, :16] = (blocks[:, :16] & 15) * 17
            put_half(80, std / 9.84)
            put_half(82, std / 9.84 * 1.5)
        elif type == Q.Q6_K:
            put_half(208, std / 1367)
        elif type == Q.MXFP4:
            blocks[:, 0] = 127 + round(math.log2(std / 2.9))
        else:
            raise ValueError(f"no random blocks for {type.name}")
        return blocks


# MERGED: A stand-in's draft head, in a file of its own, as llama.cpp's converter writes one.
HEADED = ("qwen35", "qwen35moe", "qwen3next", "glm4moe", "deepseek2")
LIKE = 3  # a layer that has attention, and experts if any layer does


def head_of(shape: Shape) -> tuple[Keys, list[Tensor]]:
    if shape.architecture not in HEADED:
        raise HeadraceError(f"a stand-in of {shape.architecture} has no draft head")
    keys = shape.keys() | {"block_count": shape.layers + 1, "nextn_predict_layers": 1}
    keys.pop("attention.recurrent_layers", None)  # the interval says the same
    block = [
        *shape.layer(LIKE),
        matrix("nextn.eh_proj", shape.width, 2 * shape.width, type=shape.trunk),
        *norms(shape.width, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm"),
    ]
    return keys, [*shape.ends(), *(replace(each, name=f"blk.{shape.layers}.{each.name}") for each in block)]
