"""llama-server's slot file: a sequence's tokens, and the state that they left. All is little-endian.

    "qsgg", u32 version, u32 count, i32 tokens[count]
    a cache of the layers that see everything, then one of those with a window, if there are any:
        u32 streams, and for each: u32 cells, and unless that is 0:
            for each cell: i32 position, u32 1, [i32 x, y, and from version 4 the token], i32 sequence
            u32 whether values are transposed, u32 layers, [from version 4: u32 rotation of keys, of values]
            each layer's keys, then each layer's values
    if there are recurrent layers:
        u32 1, i32 last position, u32 0, u32 0, u32 layers of the whole model
        each one's convolution history, then each one's matrices; a layer's second history has no type
    if there is an indexer, a cache of its keys, with no values
    from version 4, checkpoints may follow: "SCKP", u32 1, u32 count, and for each:
        i64 tokens, i32 first and last position, u64 bytes, u32 0xaf143cd8, i32 sequence,
        the window's cache or the recurrent part as they were then, u64 0, u64 0

With compressed history, "DSV4", u32 1 and u32 whether it is a checkpoint precede the caches. After them:
    unless it is a checkpoint, for each kind of compressor: u32 2, u32 entries, u32 1, u32 layers,
        and for each layer: u32 its index, a table of its entries
    for each kind: u32 1, u32 block, u32 reach, u32 width, u32 1, u32 layers, and for each layer:
        u32 its index, tables of the last tokens' values and of their logits, by position modulo the reach

A table is i32 type, u64 width, u64 rows, u64 bytes of a row, and the rows.
An array is i32 type, u64 bytes of a row, and the rows; transposed, it is i32 type, u32 bytes of a value,
u32 width, and the columns. Nothing tags these parts or names the model, so reading takes an `Outline`.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headrace.formats.types import Type

MAGIC = b"qsgg"
CHECKPOINT_MAGIC = 0xAF143CD8
COMPRESSED_MAGIC = b"DSV4"
VERSIONS = (2, 4)


class Compression(NamedTuple):
    """A kind of compressor."""

    block: int  # tokens for each entry
    reach: int  # tokens that an entry is made of: its block's, and perhaps those of the block before
    width: int  # of a token's values, and of their logits
    of_indexer: bool = False


class Outline(NamedTuple):
    """What the model decides of the file."""

    caches: int
    values: bool  # latent attention keeps none
    planar: bool  # a cell has a place in an image too, as with M-RoPE
    recurrent_arrays: int
    layers: int
    draft_layers: int  # which version 2 counts among the layers
    untyped: tuple[int, ...] = ()  # among the recurrent arrays
    indexer: "Outline | None" = None  # of its cache
    compressors: tuple[
        tuple[Compression, tuple[int, ...]], ...
    ] = ()  # each kind, and the layers that have it

    def place_words(self, version: int) -> int:
        """Those of a cell that follow its position and its count of sequences."""
        return (3 if version >= 4 else 2) * self.planar


class Rows(NamedTuple):
    type: Type
    data: np.ndarray  # uint8 [rows, bytes]


@dataclass(frozen=True)
class Cache:
    cells: int  # of the last tokens, in order
    keys: list[Rows]
    values: list[Rows]
    rotations: tuple[int, ...] = ()  # of keys and of values. Version 2 rotates too, but does not say so


@dataclass(frozen=True)
class Slot:
    version: int
    streams: int
    transposed: bool
    tokens: list[int]
    caches: list[Cache]
    recurrent: list[Rows]  # or for each compressor of several tokens, the last ones' values and logits
    entries: list[Rows]
    checkpoint: "Slot | None" = None  # to go back to. It has only the parts that forget


def encode(slot: Slot, outline: Outline) -> Iterator[bytes | memoryview]:
    """The file, in pieces. Arrays are not copied unless they are transposed."""
    yield struct.pack("<4sII", MAGIC, slot.version, len(slot.tokens)) + np.array(slot.tokens, "<i4").tobytes()
    yield from _state(slot, outline, whole=True)
    if then := slot.checkpoint:
        pieces, count = list(_state(then, outline, whole=False)), len(then.tokens)
        first = count - (1 if then.recurrent else then.caches[0].cells)
        # The server reads a checkpoint's last position again, so it is told the one after.
        yield struct.pack("<4sIIqii", b"SCKP", 1, 1, count, first, count)
        yield struct.pack("<QIi", 8 + sum(map(len, pieces)), CHECKPOINT_MAGIC, 0)
        yield from (*pieces, bytes(16))


def _state(slot: Slot, outline: Outline, *, whole: bool) -> Iterator[bytes | memoryview]:
    if outline.compressors:
        yield struct.pack("<4sII", COMPRESSED_MAGIC, 1, not whole)
    for cache in slot.caches[: outline.caches]:
        yield from _cache(slot, cache, outline)
    if whole:
        yield from _entries(slot, outline)
    yield from _unfinished(slot, outline)
    if outline.recurrent_arrays:
        yield struct.pack("<IiI", 1, len(slot.tokens) - 1, 0) if slot.tokens else bytes(4)
        yield struct.pack("<II", 0, outline.layers + outline.draft_layers * (slot.version < 4))
        for index, rows in enumerate(slot.recurrent):
            yield from _by_row(rows, typed=index not in outline.untyped)
    for cache in slot.caches[outline.caches :]:
        assert outline.indexer
        yield from _cache(slot, cache, outline.indexer)


def _cache(slot: Slot, cache: Cache, outline: Outline) -> Iterator[bytes | memoryview]:
    tokens = np.array(slot.tokens, "<i4")
    yield struct.pack("<II", slot.streams, cache.cells)
    if cache.cells:
        positions = np.arange(len(tokens) - cache.cells, len(tokens))
        extras = [positions, positions, tokens[positions]][: outline.place_words(slot.version)]
        yield np.stack(np.broadcast_arrays(positions, 1, *extras, 0), 1).astype("<i4").tobytes()
        yield struct.pack("<II", slot.transposed, len(cache.keys))
        yield struct.pack("<II", *cache.rotations) if slot.version >= 4 else b""
        for rows in cache.keys:
            yield from _by_row(rows)
        for rows in cache.values:
            yield from _by_column(rows) if slot.transposed else _by_row(rows)
    yield bytes(4 * (slot.streams - 1))


def _entries(slot: Slot, outline: Outline) -> Iterator[bytes | memoryview]:
    entries = iter(slot.entries)
    for kind, layers in outline.compressors:
        yield struct.pack("<4I", 2, len(slot.tokens) // kind.block, 1, len(layers))
        for layer in layers:
            yield struct.pack("<I", layer)
            yield from _table(next(entries))


def _unfinished(slot: Slot, outline: Outline) -> Iterator[bytes | memoryview]:
    unfinished, tokens = iter(slot.recurrent), len(slot.tokens)
    for kind, layers in outline.compressors:
        yield struct.pack("<6I", 1, kind.block, kind.reach, kind.width, 1, len(layers))
        for layer in layers:
            both = np.zeros((kind.reach, 2 * kind.width), np.float32).view(np.uint8)
            if kind.block > 1:
                both[np.arange(max(0, tokens - kind.reach), tokens) % kind.reach] = next(unfinished).data
            yield struct.pack("<I", layer)
            for half in np.hsplit(both, 2):
                yield from _table(Rows(Type.F32, half))


def _table(rows: Rows) -> Iterator[bytes | memoryview]:
    count, size = rows.data.shape
    yield struct.pack("<iQQQ", rows.type, size // rows.type.block_bytes * rows.type.block_values, count, size)
    yield rows.data.ravel().data


def _by_row(rows: Rows, *, typed: bool = True) -> Iterator[bytes | memoryview]:
    yield struct.pack("<i", rows.type) * typed + struct.pack("<Q", rows.data.shape[1])
    yield rows.data.ravel().data


def _by_column(rows: Rows) -> Iterator[bytes | memoryview]:
    values = rows.data.view(f"u{rows.type.block_bytes}")
    yield struct.pack("<iII", rows.type, values.itemsize, values.shape[1])
    yield values.T.ravel().view(np.uint8).data
