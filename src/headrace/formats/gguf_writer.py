"""Writes a GGUF file without holding more than a few chunks of it in memory."""

import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType, GGUFWriter

from headrace.formats.atomic import FileKind, atomic_file, starts_with
from headrace.formats.gguf_header import stored_size
from headrace.formats.types import Type
from headrace.progress import Progress, silent

Value = int | np.int32 | float | bool | str | list[Any]

GGUF = FileKind("a GGUF file", starts_with(b"GGUF"))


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
    threads: int = 1,
    replaces: FileKind = GGUF,
) -> None:
    """Writes `path` atomically. Progress counts bytes.

    The caller's thread makes the chunks, in order, while `threads` others write them: a chunk must not
    change once it is yielded.
    """
    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    with (
        atomic_file(Path(path), total, kind=replaces) as temporary,
        closing(_HeaderWriter(temporary, architecture)) as writer,
        ThreadPoolExecutor(threads) as pool,
    ):
        _write_header(writer, metadata, tensors)
        assert writer.fout is not None
        (file,) = writer.fout
        sizes = (writer.ggml_pad(tensor.nbytes, writer.data_alignment) for tensor in tensors)
        *starts, end = accumulate(sizes, initial=file.tell())
        file.truncate(end)  # the padding is never written, and reads as zeros
        writes = (
            pool.submit(_write_at, file.fileno(), data, offset)
            for tensor, start in zip(tensors, starts, strict=True)
            for data, offset in _placed_chunks(tensor, start)
        )
        for written in _results(writes, in_flight=2 * threads):
            done += written
            progress("Writing", done, total)


def _placed_chunks(tensor: PlannedTensor, start: int) -> Iterator[tuple[np.ndarray, int]]:
    """Yields each chunk's bytes, and their offset in the file."""
    given = 0
    for chunk in tensor.chunks():
        yield np.ascontiguousarray(chunk).reshape(-1).view(np.uint8), start + given
        given += chunk.nbytes
    if given != tensor.nbytes:
        raise ValueError(f"{tensor.name} gave {given} bytes, not {tensor.nbytes}")


def _write_at(descriptor: int, data: np.ndarray, offset: int) -> int:
    done = 0
    while done < len(data):  # one call writes 2 GiB at most
        done += os.pwrite(descriptor, data[done:].data, offset + done)
    return done


def _results(writes: Iterable[Future[int]], in_flight: int) -> Iterator[int]:
    pending: deque[Future[int]] = deque()
    for write in writes:
        pending.append(write)
        if len(pending) >= in_flight:
            yield pending.popleft().result()
    yield from (write.result() for write in pending)


class _HeaderWriter(GGUFWriter):
    """Packs a list at once. `gguf` goes item by item, which takes seconds for a vocabulary."""

    def _pack_val(
        self, val: Any, vtype: GGUFValueType, add_vtype: bool, sub_type: GGUFValueType | None = None
    ) -> bytes:
        if sub_type == GGUFValueType.STRING:
            texts = (text.encode() if isinstance(text, str) else text for text in val)
            items = b"".join(struct.pack("<Q", len(text)) + text for text in texts)
        elif sub_type in self._simple_value_packing:
            items = struct.pack(f"<{len(val)}{self._simple_value_packing[sub_type]}", *val)
        else:
            return super()._pack_val(val, vtype, add_vtype, sub_type)
        return struct.pack("<I", vtype) * add_vtype + struct.pack("<IQ", sub_type, len(val)) + items


def _write_header(
    writer: GGUFWriter, metadata: Mapping[str, Value], tensors: Sequence[PlannedTensor]
) -> None:
    for key, value in metadata.items():
        if key == "general.alignment" and isinstance(value, int):
            writer.add_custom_alignment(value)
        elif not isinstance(value, list):
            writer.add_key_value(key, value, _scalar_type(value))
        elif value:  # `gguf` cannot write an empty list
            first = value[0]
            type = GGUFValueType.UINT64 if isinstance(first, np.uint64) else GGUFValueType.get_type(first)
            writer.add_key_value(key, value, GGUFValueType.ARRAY, type)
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
    """Picks a value's type. llama.cpp requires unsigned 32-bit counts, where `gguf` picks signed ones."""
    if type(value) is int:
        return GGUFValueType.UINT32 if 0 <= value < 1 << 32 else GGUFValueType.INT64
    return GGUFValueType.INT32 if isinstance(value, np.int32) else GGUFValueType.get_type(value)
