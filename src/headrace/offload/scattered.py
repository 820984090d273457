"""Rows from all over a table too large for RAM. A drive is quick at this only if asked for many at once."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from headrace.formats.gguf import StoredTensor
from headrace.kernels.cpu.assembly import BYTE, INT, SIZE, Code, Size, native
from headrace.offload.drives import Drives

MOST_ROWS_READ = 64  # without the help of other threads
READERS = 64


def read_scattered(drives: Drives, table: StoredTensor, ids: np.ndarray, out: np.ndarray) -> None:
    """Into uint8 [ids, bytes]. They come through the page cache, which keeps the commonest."""
    size, descriptor = out.shape[1], table.shard.descriptor
    offsets, read = table.offset + ids.astype(np.int64) * size, _read_rows().call

    def fill(offsets: np.ndarray, rows: np.ndarray) -> None:
        done = read(descriptor, offsets.ctypes.data, len(rows), size, rows.ctypes.data)
        for offset, row in zip(offsets[done:].tolist(), rows[done:], strict=True):  # to name the fault
            drives.read_cached(table.shard.path, offset, size, row.data)

    if len(ids) > MOST_ROWS_READ:
        parts = min(READERS, len(ids) // MOST_ROWS_READ + 1)
        with ThreadPoolExecutor(parts) as readers:
            list(readers.map(fill, np.array_split(offsets, parts), np.array_split(out, parts)))
    else:
        for offset in offsets.tolist() if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        fill(offsets, out)


@native
def _read_rows(code: Code, descriptor: Size, offsets: Size, count: Size, size: Size, out: Size) -> Size:
    """How many were read whole before the first that was not. Python would take ten times as long."""
    done, stop = code.words(1), code.words(1)
    stop[0] = count
    with code.as_long_as(lambda: done[0] < stop[0]):
        arguments = code.trunc(descriptor.value, INT), (out + done[0] * size).to(BYTE), size.value
        got = Size(code, code.borrow("pread", SIZE, *arguments, offsets[done[0]].value))
        with code.if_else((got < size).value) as (short, whole):
            with short:
                stop[0] = 0
            with whole:
                done[0] += 1
    return done[0]
