"""Reads a GGUF file's keys and tensors, and writes edited copies of it."""

import gguf
import numpy as np

from headrace.formats.gguf import GgufFile
from headrace.formats.gguf_writer import PlannedTensor, write_gguf
from headrace.formats.types import Type


def keys_of(model):
    with GgufFile(model) as file:
        found = {key: file.metadata.raw(key) for key in file.metadata}
    found |= {key: np.int32(found[key]) for key in found if key.endswith("candidate_source_layer")}  # signed
    return {key: _listed(value) if isinstance(value, np.ndarray) else value for key, value in found.items()}


def _listed(array):
    return list(array) if array.dtype == np.uint64 else array.tolist()


def values_of(model):
    """Returns every weight tensor as float32, dequantized by `gguf`."""
    with GgufFile(model) as file:
        return {
            name: np.array(gguf.dequantize(tensor.bytes, tensor.type)).reshape(tensor.shape)
            for name, tensor in file.tensors.items()
            if tensor.type is not Type.I32
        }


def planned(name, values, type=Type.F32):
    return PlannedTensor(name, values.shape, type, lambda: [gguf.quantize(values, type)])


def rewrite(model, out, keys=None, add=(), drop=()):
    """A key set to None is removed. A tensor in `add` replaces any of the same name."""
    metadata = {key: value for key, value in (keys_of(model) | (keys or {})).items() if value is not None}
    with GgufFile(model) as file:
        tensors = {
            name: PlannedTensor(name, tensor.shape, tensor.type, lambda tensor=tensor: [tensor.bytes])
            for name, tensor in file.tensors.items()
            if name not in drop
        }
        tensors |= {tensor.name: tensor for tensor in add}
        write_gguf(out, metadata.pop("general.architecture"), metadata, list(tensors.values()))
    return out


def dequantized(model, out):
    return rewrite(model, out, add=[planned(name, values) for name, values in values_of(model).items()])
