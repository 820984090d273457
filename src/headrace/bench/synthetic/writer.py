"""Writes a synthetic model or its MTP head. The same arguments always give the same bytes."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from gguf import TokenType

from headrace.bench.synthetic.counting import Counting, mtp_projection
from headrace.bench.synthetic.presets import SHAPES
from headrace.bench.synthetic.shape import Keys, Shape, Tensor, in_layer
from headrace.errors import HeadraceError, ModelError
from headrace.formats.atomic import FileKind
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_header import stored_size
from headrace.formats.gguf_writer import PlannedTensor, write_gguf
from headrace.formats.types import UNKNOWN_TO_GGUF
from headrace.formats.types import Type as Q
from headrace.progress import Progress, silent

NAME_SUFFIX = " stand-in"  # ends `general.name`; it identifies the files that `synth` has ever written
MTP_ARCHITECTURES = {
    "qwen35", "qwen35moe", "qwen3next", "qwen4exp",
    "glm4moe", "glm-dsa", "glm5-next", "deepseek2", "deepseek4", "bailingmoe3",
}  # fmt: skip
OVERCONFIDENCE = 50.0  # multiplies the logits of a head that is sure even when it is wrong
POOL_BYTES = 48 << 20
# For types with one scale per block: the standard deviation of random bytes' values at a scale of 1.
SINGLE_SCALE_STD = {Q.Q5_0: 9.25, Q.Q8_0: 74, Q.IQ4_NL: 67.5, Q.IQ3_XXS: 142, Q.IQ2_XXS: 53, Q.Q4_0: 4.64}
EXPERT_TYPES = {*SINGLE_SCALE_STD, Q.Q2_K, Q.Q4_K, Q.Q6_K, Q.MXFP4, *UNKNOWN_TO_GGUF}
FIXED_TOKENS = (
    ("<unk>", TokenType.UNKNOWN),
    ("<s>", TokenType.CONTROL),
    ("</s>", TokenType.CONTROL),
    *((f"<0x{byte:02X}>", TokenType.BYTE) for byte in range(256)),
)


def write_synthetic(
    name: str,
    path: Path,
    layers: int | None = None,
    vocabulary_size: int | None = None,
    seed: int = 0,
    progress: Progress = silent,
    *,
    mtp: bool = False,
    mtp_wrong: float | None = None,
    expert_type: str | None = None,
) -> None:
    """Writes the preset `name`, or with `mtp` only its MTP head. Sizes default to the real model's.

    The head is right three times in four, and unsure otherwise. Given `mtp_wrong`, it is always sure, and
    wrong for that share of the tokens.
    """
    if name not in SHAPES:
        raise HeadraceError(f"there is no synthetic model named {name!r}; choose from {', '.join(SHAPES)}")
    if mtp_wrong is not None and not (mtp and 0 <= mtp_wrong <= 1):
        raise HeadraceError("--mtp-wrong is a share from 0 to 1, and goes with --mtp")
    real = SHAPES[name]
    shape = replace(
        real, layers=layers or real.layers, vocabulary_size=vocabulary_size or real.vocabulary_size
    )
    confidence = 1.0 if mtp_wrong is None else OVERCONFIDENCE
    keys, specs = _mtp_head(shape, confidence) if mtp else (shape.keys(), list(shape.tensors()))
    if expert_type:
        specs = [_with_type(t, expert_type) if t.name.endswith("_exps.weight") else t for t in specs]
    metadata = {
        "general.name": name + NAME_SUFFIX,
        **_filler_vocabulary(shape.vocabulary_size),
        **{f"{shape.architecture}.{key}": value for key, value in keys.items()},
    }
    weights = _RandomWeights(seed)
    counting = Counting(shape.vocabulary_size, len(FIXED_TOKENS), shape.hidden, seed)
    designed: dict[str, Callable[[Tensor], Iterable[np.ndarray]]] = {
        "token_embd.weight": counting.embeddings,
        "output.weight": counting.outputs,
        f"blk.{shape.layers}.nextn.eh_proj.weight": lambda _: [mtp_projection(shape.hidden, mtp_wrong)],
    }
    tensors = [
        PlannedTensor(t.name, t.shape, t.type, partial(designed.get(t.name, weights.chunks), t))
        for t in specs
    ]
    kind = FileKind(f"a {'draft head' if mtp else 'model'} that synth wrote", partial(_is_synthetic, mtp=mtp))
    write_gguf(path, shape.architecture, metadata, tensors, progress, os.cpu_count() or 1, replaces=kind)


def _with_type(tensor: Tensor, name: str) -> Tensor:
    types = {type.name: type for type in sorted(EXPERT_TYPES)}
    if (type := types.get(name.upper())) is None:
        raise HeadraceError(f"synthetic experts cannot be {name!r}; choose from {', '.join(types)}")
    if tensor.shape[-1] % type.block_values:
        raise HeadraceError(f"{tensor.name} has rows of {tensor.shape[-1]}, which {type.name} cannot hold")
    return replace(tensor, type=type)


def _mtp_head(shape: Shape, confidence: float) -> tuple[Keys, list[Tensor]]:
    """The metadata and tensors of an MTP head in a file of its own, as llama.cpp's converter writes it."""
    if shape.architecture not in MTP_ARCHITECTURES:
        raise HeadraceError(f"a synthetic {shape.architecture} model has no draft head")
    keys = shape.keys() | {"block_count": shape.layers + 1, "nextn_predict_layers": 1}
    deeper = replace(shape, layers=shape.layers + shape.mtp_like + 1)
    for key, values in deeper.keys().items():
        if isinstance(values, list) and isinstance(own := keys[key], list) and len(own) < len(values):
            keys[key] = [*own, values[shape.mtp_like]]  # it has a value for each layer
    keys = {key: value for key, value in keys.items() if not key.startswith("ple.")}  # it has no n-grams
    shared = [tensor for tensor in shape.global_tensors() if not tensor.name.startswith("per_layer_")]
    return keys, [*shared, *in_layer(shape.layers, shape.mtp_head(confidence))]


def _is_synthetic(path: Path, mtp: bool) -> bool:
    """Whether `write_synthetic` wrote the file, with this value of `mtp`."""
    try:
        with GgufFile(path) as file:
            has_layers = any(name.startswith("blk.0.") for name in file.tensors)
            return file.metadata.text("general.name", "").endswith(NAME_SUFFIX) and has_layers != mtp
    except ModelError:
        return False


def _filler_vocabulary(size: int) -> dict[str, int | str | list[str] | list[int] | list[float]]:
    if size < len(FIXED_TOKENS):
        raise HeadraceError(f"a vocabulary of {size} is too small; the minimum is {len(FIXED_TOKENS)}")
    filler = ((f"\u2581w{i}", TokenType.NORMAL) for i in range(size - len(FIXED_TOKENS)))
    tokens = [*FIXED_TOKENS, *filler]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [text for text, _ in tokens],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in tokens],
        "tokenizer.ggml.scores": [0.0] * size,
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }


class _RandomWeights:
    """Slices quantized tensors from one pool of random blocks per type and std, to keep up with the disk."""

    def __init__(self, seed: int) -> None:
        self._random = np.random.default_rng(seed)
        self._pools: dict[tuple[Q, float, int], np.ndarray] = {}

    def chunks(self, tensor: Tensor) -> Iterator[np.ndarray]:
        if tensor.type == Q.F32:
            yield self._floats(tensor)
            return
        if tensor.type == Q.I32:  # a hash-routing table, with distinct experts in each row
            (tokens, top_k), experts = tensor.shape, tensor.upper_bound
            first, step = self._random.integers(experts, size=(2, tokens, 1), dtype=np.int32)
            yield (first + (1 + step % (experts // top_k)) * np.arange(top_k, dtype=np.int32)) % experts
            return
        by_row = tensor.type in UNKNOWN_TO_GGUF
        key = tensor.type, tensor.std, tensor.shape[-1] if by_row else 0
        if key not in self._pools:
            self._pools[key] = self._rows(*key) if by_row else self._blocks(tensor.type, tensor.std)
        pool = self._pools[key]
        left = stored_size(tensor.shape, tensor.type) // pool.shape[1]
        while left:
            chunk = pool[self._random.integers(len(pool) // 2) :][:left]
            left -= len(chunk)
            yield chunk

    def _rows(self, type: Q, std: float, width: int) -> np.ndarray:
        """Returns [count, bytes], each with as many rows as the type interleaves."""
        from headrace.bench.synthetic.random_rows import random_rows  # these import PyTorch
        from headrace.kernels.operands import Layout

        count = POOL_BYTES // type.row_bytes(width) // type.interleaved_rows
        layout = Layout(type, count * type.interleaved_rows, width)
        return random_rows(self._random, layout, std).reshape(count, -1)

    def _floats(self, tensor: Tensor) -> np.ndarray:
        values = self._random.standard_normal(tensor.shape, np.float32)
        values *= tensor.std
        values += tensor.mean
        return values

    def _blocks(self, type: Q, std: float) -> np.ndarray:
        """Returns valid blocks, [count, bytes], whose values have about zero mean and the given `std`."""
        count = POOL_BYTES // type.block_bytes // 8 * 8  # whole 64-bit draws, which are the fastest
        noise = self._random.integers(0, 1 << 64, count * type.block_bytes // 8, np.uint64)
        blocks = noise.view(np.uint8).reshape(count, -1)

        def put_half(offset: int, value: float) -> None:
            blocks[:, offset : offset + 2] = np.array([value], np.float16).view(np.uint8)

        # Each divisor is the std of the type's values when its bytes are random and its scale is 1.
        if type in SINGLE_SCALE_STD:  # the levels average below zero, so each scale keeps a random sign
            signs = blocks[:, 1] & 0x80
            put_half(0, std / SINGLE_SCALE_STD[type])
            blocks[:, 1] |= signs
        elif type == Q.Q4_K:  # each minimum equals its scale, which centers the sixteen levels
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
