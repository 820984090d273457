"""Writes a GGUF file without holding more than one chunk of it in memory."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from headrace.formats.atomic import atomic_file
from headrace.formats.header import stored_size
from headrace.formats.types import Type
from headrace.progress import Progress, silent

Value = int | float | bool | str | list[Any]


@dataclass(frozen=True)
class PlannedTensor:
    name: str
    shape: tuple[int, ...]  # numpy order, in values
    type: Type
    chunks: Callable[[], Iterable[np.ndarray]]  # the stored bytes in order, as arrays of any dtype

    @property
    def nbytes(self) -> int:
        return stored_size(self.shape, self.type)


def write_gguf(
    path: str | os.PathLike[str],
    architecture: str,
    metadata: Mapping[str, Value],
    tensors: Sequence[PlannedTensor],
    progress: Progress = silent,
) -> None:
    """Leaves `path` as it was unless the whole file is written. Progress counts bytes."""
    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    with atomic_file(Path(path), total) as draft, closing(GGUFWriter(draft, architecture)) as writer:
        _write_header(writer, metadata, tensors)
        assert writer.fout is not None
        (file,) = writer.fout
        for tensor in tensors:
            start = done
            for chunk in tensor.chunks():
                done += file.write(np.ascontiguousarray(chunk).data)
                progress("Writing", done, total)
            if done - start != tensor.nbytes:
                raise ValueError(f"{tensor.name} gave {done - start} bytes, not {tensor.nbytes}")
            writer.write_padding(file, tensor.nbytes)


def _write_header(
    writer: GGUFWriter, metadata: Mapping[str, Value], tensors: Sequence[PlannedTensor]
) -> None:
    for key, value in metadata.items():
        if key == "general.alignment" and isinstance(value, int):
            writer.add_custom_alignment(value)
        elif not isinstance(value, list):
            writer.add_key_value(key, value, _scalar_type(value))
        elif value:  # `gguf` cannot write an empty list
            writer.add_key_value(key, value, GGUFValueType.ARRAY, GGUFValueType.get_type(value[0]))
    for tensor in tensors:
        type_id: Any = tensor.type  # `gguf` only writes it down, and need not know it
        # Any dtype but uint8 tells `gguf` that the shape counts values, not bytes.
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.nbytes, type_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for file in writer.fout or ():
        writer.write_padding(file, file.tell())


def _scalar_type(value: Value) -> GGUFValueType:
    """llama.cpp insists on unsigned 32-bit counts, where `gguf` would choose signed ones."""
    if type(value) is int:
        return GGUFValueType.UINT32 if 0 <= value < 1 << 32 else GGUFValueType.INT64
    return GGUFValueType.get_type(value)
