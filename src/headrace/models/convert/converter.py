"""Converts one checkpoint to one GGUF file."""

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
from headrace.models.convert.config import Config, sampling_keys
from headrace.models.convert.tensors import OutputTensor, map_tensors
from headrace.models.convert.vocabulary import vocabulary_keys
from headrace.progress import Progress, silent

VERSION = 1
"""Raise it whenever the same checkpoint would give other logits or tokens: it is then converted again."""

TASK_VALUES = 1 << 18  # small enough to stay in a core's cache, and whole blocks of any type
DIVISORS = "rope_freqs.weight"

_FILE_TYPES = {Type.F32: gguf.LlamaFileType.ALL_F32, Type.Q8_0: gguf.LlamaFileType.MOSTLY_Q8_0}


def convert(folder: Path, out: Path, name: str, type: Type = Type.Q8_0, progress: Progress = silent) -> None:
    """Writes the checkpoint in `folder` to `out`. The large matrices get `type`, which is F32 or Q8_0."""
    progress("Converting", 0, 1)
    config = Config(folder / CONFIG)
    weights = map_tensors(config, read_tensors(folder))
    metadata: dict[str, Value] = {
        "general.type": "model",
        "general.name": name,
        "general.file_type": int(_FILE_TYPES[type]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **sampling_keys(folder),
        **config.keys,
        **vocabulary_keys(config),
    }
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        tensors = [_plan(weight, _stored_type(weight, type), pool) for weight in weights]
        if (divisors := config.rope_divisors) is not None:
            tensors.append(PlannedTensor(DIVISORS, divisors.shape, Type.F32, lambda: [divisors]))
        architecture = config.recipe.architecture
        write_gguf(out, architecture, metadata, tensors, lambda _, *counts: progress("Converting", *counts))


def predict_header(config: Config, tensors: Mapping[str, CheckpointTensor], path: Path) -> GgufFile:
    """Returns what `convert` would write, without its vocabulary or weights."""
    weights = map_tensors(config, tensors)
    entries = [
        TensorEntry(weight.name, _stored_type(weight, Type.Q8_0), weight.shape, 0) for weight in weights
    ]
    if (divisors := config.rope_divisors) is not None:
        entries.append(TensorEntry(DIVISORS, Type.F32, divisors.shape, 0))
    metadata = Metadata(path, {"general.architecture": config.recipe.architecture, **config.keys})
    return GgufFile(path, {path: Header(metadata, entries, 0)})


def _stored_type(weight: OutputTensor, wanted: Type) -> Type:
    """As in llama.cpp, keeps norms, biases and routers in F32, and uses F16 for rows of partial blocks."""
    if len(weight.shape) == 1 or ".ffn_gate_inp." in weight.name:
        return Type.F32
    return Type.F16 if weight.shape[-1] % wanted.block_values else wanted


def _plan(weight: OutputTensor, type: Type, pool: Executor) -> PlannedTensor:
    def chunks() -> Iterator[np.ndarray]:
        for values in weight.chunks():
            tasks = np.split(values, range(TASK_VALUES, len(values), TASK_VALUES))
            yield from pool.map(partial(quantize, type=type), tasks)

    return PlannedTensor(weight.name, weight.shape, type, chunks)
