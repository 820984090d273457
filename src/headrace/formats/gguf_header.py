"""Parses the header of one GGUF file, checking every count and offset against the file's size.

The `gguf` package's reader takes many seconds over a large vocabulary, and this one a fraction of a second.
"""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from mmap import mmap
from pathlib import Path

import numpy as np
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from headrace.errors import ModelError
from headrace.formats.metadata import Metadata
from headrace.formats.types import CPU_REPACKINGS, Type
from headrace.sizes import MIB, format_size

MAGIC = b"GGUF"

# Far beyond any real model. Without them, one bad count in a large file would take minutes to refuse.
MAX_HEADER_BYTES = 256 * MIB
MAX_ENTRIES = 1 << 21
MAX_NESTING = 4
MAX_DIMENSIONS = 4

_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_TYPES = {type.value: type for type in Type}
_NUMBER_TYPES: dict[int, np.dtype] = {
    GGUFValueType.UINT8: np.dtype("u1"),
    GGUFValueType.INT8: np.dtype("i1"),
    GGUFValueType.UINT16: np.dtype("<u2"),
    GGUFValueType.INT16: np.dtype("<i2"),
    GGUFValueType.UINT32: np.dtype("<u4"),
    GGUFValueType.INT32: np.dtype("<i4"),
    GGUFValueType.UINT64: np.dtype("<u8"),
    GGUFValueType.INT64: np.dtype("<i8"),
    GGUFValueType.FLOAT32: np.dtype("<f4"),
    GGUFValueType.FLOAT64: np.dtype("<f8"),
    GGUFValueType.BOOL: np.dtype("?"),
}


@dataclass(frozen=True)
class TensorEntry:
    name: str
    type: Type
    shape: tuple[int, ...]
    offset: int  # from the start of the data

    @property
    def nbytes(self) -> int:
        return stored_size(self.shape, self.type)


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: list[TensorEntry]
    data_start: int


def stored_size(shape: tuple[int, ...], type: Type) -> int:
    return math.prod(shape[:-1]) * type.row_bytes(shape[-1])


class IncompleteHeaderError(Exception):
    """The header continues past the part of the file that was given."""


def read_header(path: Path, contents: mmap | bytes, file_size: int) -> Header:
    """Parses `contents`, which may be only the start of the file."""
    parser = _Parser(path, contents, file_size)
    parser.check_signature()
    tensor_count, key_count = parser.integer(_U64), parser.integer(_U64)
    metadata = parser.metadata(key_count)
    tensors = [parser.tensor() for _ in parser.entries(tensor_count, "tensors")]

    alignment = metadata.integer("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if alignment <= 0 or alignment.bit_count() != 1:
        raise _damaged(path, f"general.alignment is {alignment}, which is not a power of two")
    header = Header(metadata, tensors, data_start=-(-parser.position // alignment) * alignment)
    _check_layout(path, header, alignment, file_size)
    return header


def _check_layout(path: Path, header: Header, alignment: int, file_size: int) -> None:
    tensors = sorted(header.tensors, key=lambda tensor: tensor.offset)
    for tensor in tensors:
        if tensor.offset % alignment:
            raise _damaged(path, f"tensor {tensor.name} is not aligned to {alignment} bytes")
    for first, second in pairwise(tensors):
        if first.offset + first.nbytes > second.offset:
            raise _damaged(path, f"tensors {first.name} and {second.name} overlap")
    if tensors and (needed := header.data_start + tensors[-1].offset + tensors[-1].nbytes) > file_size:
        raise ModelError(
            f"{path} is cut short: it has {file_size:,} bytes, but its tensors, up to "
            f"{tensors[-1].name}, need {needed:,}; download it again"
        )


def _damaged(path: Path, fault: str) -> ModelError:
    return ModelError(f"{path} is damaged: {fault}")


class _Parser:
    def __init__(self, path: Path, contents: mmap | bytes, file_size: int) -> None:
        self.path, self.contents, self.file_size = path, contents, file_size
        self.position = 0
        self.end = min(len(contents), MAX_HEADER_BYTES)

    def check_signature(self) -> None:
        start = self.contents[:32]
        if start.startswith(b"version https://git-lfs"):
            raise ModelError(f"{self.path} is a Git LFS pointer, not the model; fetch it with `git lfs pull`")
        if not start.startswith(MAGIC):
            raise ModelError(f"{self.path} is not a GGUF file: it starts with {start[:16]!r}")
        self.take(len(MAGIC))
        version = self.integer(_U32)
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{self.path} is a big-endian GGUF file; only little-endian ones are supported")
        if version not in (2, 3):
            raise ModelError(f"{self.path} is GGUF version {version}; only versions 2 and 3 are supported")

    def metadata(self, key_count: int) -> Metadata:
        values: dict[str, object] = {}
        for _ in self.entries(key_count, "keys"):
            key = self.text()
            if key in values:
                raise _damaged(self.path, f"the key {key!r} appears twice")
            values[key] = self.value(key)
        return Metadata(self.path, values)

    def value(self, key: str) -> object:
        value_type = self.integer(_U32)
        if value_type == GGUFValueType.STRING:
            return self.text()
        if value_type == GGUFValueType.ARRAY:
            return self.array(key, depth=1)
        return self.numbers(key, value_type, 1).item()

    def array(self, key: str, depth: int) -> object:
        if depth > MAX_NESTING:
            raise _damaged(self.path, f"{key} nests lists more than {MAX_NESTING} deep")
        value_type, count = self.integer(_U32), self.integer(_U64)
        if value_type == GGUFValueType.STRING:
            return self.texts(self.entries(count, f"strings in {key}"))
        if value_type == GGUFValueType.ARRAY:
            return [self.array(key, depth + 1) for _ in self.entries(count, f"lists in {key}")]
        return self.numbers(key, value_type, count)

    def tensor(self) -> TensorEntry:
        name = self.text()
        dimensions = self.integer(_U32)
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise _damaged(self.path, f"tensor {name} has {dimensions} dimensions")
        shape = tuple(reversed([self.integer(_U64) for _ in range(dimensions)]))
        type_id, offset = self.integer(_U32), self.integer(_U64)
        if type_id in CPU_REPACKINGS:
            raise ModelError(
                f"{self.path}: tensor {name} has type {CPU_REPACKINGS[type_id]}, which is repacked for "
                "another engine's CPU kernels; use the file as it was before repacking"
            )
        if type_id not in _TYPES:
            raise ModelError(
                f"{self.path}: tensor {name} has the unknown type id {type_id}; "
                "the file may be for a fork of llama.cpp, so try another quantization"
            )
        stored_type = _TYPES[type_id]
        if 0 in shape:
            raise _damaged(self.path, f"tensor {name} is empty, with shape {shape}")
        if shape[-1] % stored_type.block_values:
            raise _damaged(
                self.path,
                f"tensor {name} has rows of {shape[-1]} values, "
                f"but a {stored_type.name} block holds {stored_type.block_values}",
            )
        if (rows := shape[-2] if dimensions > 1 else 1) % stored_type.interleaved_rows:
            fault = f"{stored_type.name} stores them {stored_type.interleaved_rows} at a time"
            raise _damaged(self.path, f"tensor {name} has {rows} rows, but {fault}")
        return TensorEntry(name, stored_type, shape, offset)

    def entries(self, count: int, noun: str) -> range:
        """Checks that `count` entries can fit, each at least a string's length field, and returns a range."""
        if count > MAX_ENTRIES:
            raise _damaged(self.path, f"it claims {count:,} {noun}, and the limit is {MAX_ENTRIES:,}")
        if (end := self.position + count * _U64.size) > self.end:
            raise self.overrun(end)
        return range(count)

    def numbers(self, key: str, value_type: int, count: int) -> np.ndarray:
        if value_type not in _NUMBER_TYPES:
            raise _damaged(self.path, f"{key} has the unknown value type {value_type}")
        dtype = _NUMBER_TYPES[value_type]
        return np.frombuffer(self.take(count * dtype.itemsize), dtype)

    def text(self) -> str:
        return self.texts(range(1))[0]

    def texts(self, entries: range) -> list[str]:
        """Reads strings. The vocabulary is most of a header, so this loop is kept tight."""
        contents, end, limit, length_at = self.contents, self.position, self.end, _U64.unpack_from
        texts = []
        for _ in entries:
            start = end + 8
            if start > limit:
                raise self.overrun(start)
            end = start + length_at(contents, end)[0]
            if end > limit:
                raise self.overrun(end)
            texts.append(contents[start:end].decode("utf-8", "replace"))
        self.position = end
        return texts

    def integer(self, layout: struct.Struct) -> int:
        value: int = layout.unpack(self.take(layout.size))[0]
        return value

    def take(self, size: int) -> bytes:
        start = self.position
        self.position = end = start + size
        if end > self.end:
            raise self.overrun(end)
        return self.contents[start:end]

    def overrun(self, end: int) -> Exception:
        if end <= min(self.file_size, MAX_HEADER_BYTES):
            return IncompleteHeaderError()
        if end <= self.file_size:
            return _damaged(self.path, f"its header is over the limit of {format_size(MAX_HEADER_BYTES)}")
        return ModelError(
            f"{self.path} is cut short or damaged: it has {self.file_size:,} bytes, "
            f"but its header needs at least {end:,}; download it again"
        )
