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
u32 width, and the columns. Nothing tags these parts or names the model, so reading takes an `SlotSchema`.
"""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.types import Type

MAGIC = b"qsgg"
CHECKPOINT_MAGIC = 0xAF143CD8
COMPRESSED_MAGIC = b"DSV4"
VERSIONS = (2, 4)


class Compression(NamedTuple):
    """A kind of compressor."""

    block: int  # tokens for each entry
    window: int  # tokens that an entry is made of: its block's, and perhaps those of the block before
    width: int  # of a token's values, and of their logits
    of_indexer: bool = False


class SlotSchema(NamedTuple):
    """What the model decides of the file."""

    caches: int
    values: bool  # latent attention keeps none
    mrope: bool  # a cell has a place in an image too, as with M-RoPE
    recurrent_arrays: int
    layers: int
    draft_layers: int  # which version 2 counts among the layers
    untyped: tuple[int, ...] = ()  # among the recurrent arrays
    indexer: "SlotSchema | None" = None  # of its cache
    compressors: tuple[
        tuple[Compression, tuple[int, ...]], ...
    ] = ()  # each kind, and the layers that have it

    def place_words(self, version: int) -> int:
        """Those of a cell that follow its position and its count of sequences."""
        return (3 if version >= 4 else 2) * self.mrope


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
class SlotFile:
    version: int
    streams: int
    transposed: bool
    tokens: list[int]
    caches: list[Cache]
    recurrent: list[Rows]  # or for each compressor of several tokens, the last ones' values and logits
    entries: list[Rows]
    checkpoint: "SlotFile | None" = None  # to go back to. It has only the parts that forget


def encode(slot: SlotFile, outline: SlotSchema) -> Iterator[bytes | memoryview]:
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


def _state(slot: SlotFile, outline: SlotSchema, *, whole: bool) -> Iterator[bytes | memoryview]:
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


def _cache(slot: SlotFile, cache: Cache, outline: SlotSchema) -> Iterator[bytes | memoryview]:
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


def _entries(slot: SlotFile, outline: SlotSchema) -> Iterator[bytes | memoryview]:
    entries = iter(slot.entries)
    for kind, layers in outline.compressors:
        yield struct.pack("<4I", 2, len(slot.tokens) // kind.block, 1, len(layers))
        for layer in layers:
            yield struct.pack("<I", layer)
            yield from _table(next(entries))


def _unfinished(slot: SlotFile, outline: SlotSchema) -> Iterator[bytes | memoryview]:
    unfinished, tokens = iter(slot.recurrent), len(slot.tokens)
    for kind, layers in outline.compressors:
        yield struct.pack("<6I", 1, kind.block, kind.window, kind.width, 1, len(layers))
        for layer in layers:
            both = np.zeros((kind.window, 2 * kind.width), np.float32).view(np.uint8)
            if kind.block > 1:
                both[np.arange(max(0, tokens - kind.window), tokens) % kind.window] = next(unfinished).data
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


# MERGED: Reads a slot file, whose layout `slot.py` gives. Any file gets a state or a clear error.
TYPES = (Type.F16, Type.Q8_0, Type.BF16, Type.F32)
MOST_STREAMS = 256
WRAPPED = [-1, 1]  # how version 4 may begin its tokens. Their count follows, and a count of media ends them


class SlotError(HeadraceError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} is damaged, or is another model's: {reason}")
        self.reason = reason


class SlotReader:
    """Reads the tokens at once, so for those the start of a file will do. Arrays are views of `data`."""

    def __init__(self, data: np.ndarray, name: str) -> None:
        self._rest, self._name = data, name
        self._streams, self._transposed = 1, False
        if data[:4].tobytes() != MAGIC:
            raise HeadraceError(f"{name} is not a slot file")
        _, self._version, count = self._numbers("<4sII")
        if self._version not in VERSIONS:
            raise HeadraceError(f"{name} is a slot file of version {self._version}; 2 and 4 are implemented")
        self.tokens: list[int] = self._take(count, 4).view("<i4").ravel().tolist()
        if self.tokens[:2] == WRAPPED:
            if self.tokens[2:3] != [count - 4] or self.tokens[-1]:
                raise HeadraceError(f"{name} holds images or sound, which are not implemented")
            self.tokens = self.tokens[3:-1]

    def slot(self, outline: SlotSchema) -> SlotFile:
        """What may follow the state, such as checkpoints, is left unread."""
        if outline.compressors:
            self._expect("<4sII", COMPRESSED_MAGIC, 1, 0)
        caches = [self._cache(outline) for _ in range(outline.caches)]
        entries = list(self._entries(outline))
        recurrent = self._recurrent(outline) if outline.recurrent_arrays else list(self._unfinished(outline))
        caches += [self._cache(outline.indexer)] if outline.indexer else []
        return SlotFile(
            self._version, self._streams, self._transposed, self.tokens, caches, recurrent, entries
        )

    def _cache(self, outline: SlotSchema) -> Cache:
        (self._streams,) = self._numbers("<I")
        if not 0 < self._streams <= MOST_STREAMS:
            self._refuse(f"it claims {self._streams} streams")
        streams = [self._stream(outline) for _ in range(self._streams)]
        return max(streams, key=lambda stream: stream.cells)

    def _stream(self, outline: SlotSchema) -> Cache:
        (count,) = self._numbers("<I")
        if not count:
            return Cache(0, [], [])
        cells = self._take(count, 4 * (3 + outline.place_words(self._version))).view("<i4")
        if (cells[:, 1] != 1).any():
            self._refuse("its cells have another form")
        order = _last_run(cells[:, 0], len(self.tokens))
        transposed, layers = self._numbers("<II")
        if layers > outline.layers:
            self._refuse(f"it has {layers} layers, and the model {outline.layers}")
        self._transposed = bool(transposed)
        rotations = self._numbers("<II") if self._version >= 4 else ()
        keys = [self._rows(count, order) for _ in range(layers)]
        read = self._columns if transposed else self._rows
        values = [read(count, order) for _ in range(layers * outline.values)]
        return Cache(len(cells[order]), keys, values, rotations)

    def _recurrent(self, outline: SlotSchema) -> list[Rows]:
        count = min(1, len(self.tokens))
        if self._numbers("<I" + "iI" * count) != ((1, len(self.tokens) - 1, 0) if count else (0,)):
            self._refuse("it has no recurrent state for its last token")
        self._numbers("<II")
        return [
            self._rows(count, slice(None), typed=index not in outline.untyped)
            for index in range(outline.recurrent_arrays)
        ]

    def _entries(self, outline: SlotSchema) -> Iterator[Rows]:
        for kind, layers in outline.compressors:
            self._expect("<4I", 2, count := len(self.tokens) // kind.block, 1, len(layers))
            for layer in layers:
                self._expect("<I", layer)
                yield self._table(count)

    def _unfinished(self, outline: SlotSchema) -> Iterator[Rows]:
        tokens = len(self.tokens)
        for kind, layers in outline.compressors:
            self._expect("<6I", 1, kind.block, kind.window, kind.width, 1, len(layers))
            for layer in layers:
                self._expect("<I", layer)
                both = np.hstack([self._table(kind.window).data for _ in range(2)])
                if kind.block > 1:
                    yield Rows(Type.F32, both[np.arange(max(0, tokens - kind.window), tokens) % kind.window])

    def _table(self, count: int) -> Rows:
        type, _, rows, size = self._numbers("<iQQQ")
        if rows != count:
            self._refuse(f"its compressed history has a table of {rows} rows, not {count}")
        return Rows(self._type(type), self._take(count, size))

    def _expect(self, format: str, *values: int | bytes) -> None:
        if (found := self._numbers(format)) != values:
            self._refuse(f"its compressed history is described as {found}, not {values}")

    def _rows(self, count: int, order: slice | np.ndarray, *, typed: bool = True) -> Rows:
        type, size = self._numbers("<iQ") if typed else (Type.F32, *self._numbers("<Q"))
        return Rows(self._type(type), self._take(count, size)[order])

    def _columns(self, count: int, order: slice | np.ndarray) -> Rows:
        type, size, width = self._numbers("<iII")
        if self._type(type).block_values != 1 or size != Type(type).block_bytes:
            self._refuse(f"its transposed values take {size} bytes each")
        values = self._take(width, count * size).view(f"u{size}").T[order]
        return Rows(Type(type), np.ascontiguousarray(values).view(np.uint8))

    def _type(self, id: int) -> Type:
        if id not in list(Type):
            self._refuse(f"it names a type {id}")
        if id not in TYPES:
            raise HeadraceError(
                f"{self._name} has a cache of type {Type(id).name.lower()}; use f16, q8_0, bf16 or f32"
            )
        return Type(id)

    def _numbers(self, format: str) -> tuple[int, ...]:
        return struct.unpack(format, self._take(1, struct.calcsize(format)).tobytes())

    def _take(self, rows: int, size: int) -> np.ndarray:
        if rows * size > len(self._rest) or size >= 1 << 40:
            self._refuse("it ends early")
        taken, self._rest = self._rest[: rows * size], self._rest[rows * size :]
        return taken.reshape(rows, size)

    def _refuse(self, reason: str) -> NoReturn:
        raise SlotError(self._name, reason)


def _last_run(positions: np.ndarray, tokens: int) -> slice | np.ndarray:
    """The cells of as many of the last tokens as have no gap, in order. A window's ring has any order."""
    order = np.argsort(positions)
    in_place = positions[order] == np.arange(tokens - len(positions), tokens)
    run = order[in_place & (positions[order] >= 0)]
    return slice(None) if np.array_equal(run, np.arange(len(positions))) else run  # a slice copies nothing
