"""Rows from all over a table too large for RAM. A drive is quick at this only if asked for many at once."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from headrace.formats.gguf import StoredTensor
from headrace.tiers.drives import Drives

MOST_ROWS_READ = 1024  # with a call for each. As in `Drives.rows`, a mapping serves only long passes
READERS = 64


def read_scattered(drives: Drives, table: StoredTensor, ids: np.ndarray, out: np.ndarray) -> None:
    """Into uint8 [ids, bytes]. They come through the page cache, which keeps the commonest."""
    distinct, places = np.unique(ids, return_inverse=True)
    rows = np.empty((len(distinct), out.shape[1]), np.uint8)
    if len(distinct) > MOST_ROWS_READ:
        _fault_in(table, distinct, rows)
    else:
        size = rows.shape[1]
        offsets = (table.offset + distinct * size).tolist()
        for offset in offsets if hasattr(os, "posix_fadvise") else ():
            os.posix_fadvise(table.shard.descriptor, offset, size, os.POSIX_FADV_WILLNEED)
        for offset, row in zip(offsets, rows, strict=True):
            drives.read_cached(table.shard.path, offset, size, row.data)
    rows.take(places, 0, out, mode="clip")


def _fault_in(table: StoredTensor, ids: np.ndarray, out: np.ndarray) -> None:
    """NumPy lets go of the interpreter's lock, so each thread keeps a read in the drive's queue.

    Unlike the model's own mapping, this one reads no neighbours, and leaves nothing resident in the process.
    """
    mapping = mmap.mmap(table.shard.descriptor, table.offset + table.nbytes, access=mmap.ACCESS_READ)
    mapping.madvise(mmap.MADV_RANDOM)
    rows = np.frombuffer(mapping, np.uint8, offset=table.offset).reshape(table.shape[0], -1)

    def copy(ids: np.ndarray, out: np.ndarray) -> None:
        rows.take(ids, 0, out, mode="clip")

    with ThreadPoolExecutor(READERS) as readers:
        list(readers.map(copy, np.array_split(ids, READERS), np.array_split(out, READERS)))
