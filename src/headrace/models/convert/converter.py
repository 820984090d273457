"""One checkpoint to one GGUF file."""

import os
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gguf
import numpy as np

from headrace.formats.checkpoint import CONFIG, CheckpointTensor, read_tensors
from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_header import Header, TensorEntry
from headrace.formats.gguf_writer import PlannedTensor, Value, write_gguf
from headrace.formats.metadata import Metadata
from headrace.formats.types import Type, quantize
from headrace.models.convert.config import Config
from headrace.models.convert.tensors import Weight, gather_weights
from headrace.models.convert.vocabulary import vocabulary_keys
from headrace.progress import Progress, silent

VERSION = 1
"""Raise it whenever the same checkpoint would give a different file: cached files are then made again."""

TASK_VALUES = 1 << 18  # small enough to stay in a core's cache, and whole blocks of any type
DIVISORS = "rope_freqs.weight"

_FILE_TYPES = {Type.F32: gguf.LlamaFileType.ALL_F32, Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0}


def convert(folder: Path, out: Path, name: str, type: Type = Type.Q8_0, progress: Progress = silent) -> None:
    """`type`, F32 or Q8_0, is for the large matrices."""
    progress("Converting", 0, 1)
    config = Config(folder / CONFIG)
    weights = gather_weights(config, read_tensors(folder))
    metadata: dict[str, Value] = {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(_FILE_TYPES[type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **config.keys,
        **vocabulary_keys(config),
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tensors = [_plan(weight, _stored_type(weight, type), pool) for weight in weights]
        if (divisors := config.rope_divisors) is not None:
            tensors.append(PlannedTensor(DIVISORS, divisors.shape, Type.F32, lambda: [divisors]))
        write_gguf(
            out,
            config.recipe.architecture,
            metadata,
            tensors,
            lambda _, done, total: progress("Converting", done, total),
        )


def foreseen(config: Config, tensors: Mapping[str, CheckpointTensor], path: Path) -> GgufFile:
    """What `convert` would make, without its vocabulary or weights."""
    weights = gather_weights(config, tensors)
    entries = [
        TensorEntry(weight.name, _stored_type(weight, Type.Q8_0), weight.shape, 0) for weight in weights
    ]
    if (divisors := config.rope_divisors) is not None:
        entries.append(TensorEntry(DIVISORS, Type.F32, divisors.shape, 0))
    metadata = Metadata(path, {"general.architecture": config.recipe.architecture, **config.keys})
    return GgufFile(path, {path: Header(metadata, entries, 0)})


def _stored_type(weight: Weight, wanted: Type) -> Type:
    """As in llama.cpp, norms, biases and routers stay exact, and rows of partial blocks are F16."""
    if len(weight.shape) == 1 or ".ffn_gate_inp." in weight.name:
        return Type.F32
    return Type.F16 if weight.shape[-1] % wanted.block_values else wanted


def _plan(weight: Weight, type: Type, pool: Executor) -> PlannedTensor:
    def chunks() -> Iterator[np.ndarray]:
        for values in weight.pieces():
            tasks = np.split(values, range(TASK_VALUES, len(values), TASK_VALUES))
            yield from pool.map(partial(quantize, type=type), tasks)

    return PlannedTensor(weight.name, weight.shape, type, chunks)
