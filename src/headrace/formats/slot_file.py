"""llama-server's slot file: a sequence's tokens, and its KV cache and recurrent state.

All numbers are little-endian. "Cell" (a KV entry) and "stream" (a sequence's cache) are llama.cpp's terms.

    "qsgg", u32 version, u32 count, i32 tokens[count]
    a cache of the global layers, then one of the sliding-window layers, if there are any:
        u32 streams, and for each: u32 cells, and unless that is 0:
            for each cell: i32 position, u32 1, [i32 x, y, and from version 4 the token], i32 sequence
            u32 whether values are transposed, u32 layers, [from version 4: u32 rotation of keys, of values]
            each layer's keys, then each layer's values
    if there are recurrent layers:
        u32 1, i32 last position, u32 0, u32 0, u32 layers of the whole model
        each one's convolution history, then each one's matrices, even if they are empty;
        a layer's second history has no type
    if there is an indexer, a cache of its keys; only MiniMax's has values, which are unused
    from version 4, checkpoints may follow: "SCKP", u32 1, u32 count, and for each:
        i64 tokens, i32 first and last position, u64 bytes, u32 0xaf143cd8, i32 sequence,
        the window's cache or the recurrent part as they were then, u64 0, u64 0

With compressed history, "DSV4", u32 1 and u32 whether it is a checkpoint precede the caches. After them:
    unless it is a checkpoint, for each kind of compressor: u32 2, u32 entries, u32 1, u32 layers,
        and for each layer: u32 its index, a table of its entries
    for each kind: u32 1, u32 block, u32 window, u32 width, u32 1, u32 layers, and for each layer:
        u32 its index, tables of the last tokens' values and of their logits, by position modulo the window

A table is i32 type, u64 width, u64 rows, u64 bytes of a row, and the rows.
An array is i32 type, u64 bytes of a row, and the rows; transposed, it is i32 type, u32 bytes of a value,
u32 width, and the columns. Nothing tags these parts or names the model, so reading needs a `SlotSchema`.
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
CACHE_TYPES = (Type.F16, Type.Q8_0, Type.Q4_0, Type.BF16, Type.F32)
MAX_STREAMS = 256
MEDIA_PREFIX = [-1, 1]  # version 4 may wrap its tokens in this, their count, and a count of media


class Compression(NamedTuple):
    """The geometry of one kind of KV compressor."""

    block: int  # tokens per compressed entry
    window: int  # tokens pooled into an entry: its block's, and perhaps the previous block's
    width: int  # of a token's values, and of their logits
    of_indexer: bool = False


class SlotSchema(NamedTuple):
    """The parts of the layout that the model determines, and the file does not state."""

    caches: int
    values: bool  # latent attention keeps none
    mrope: bool  # a cell also has x and y positions
    recurrent_arrays: int
    layers: int
    draft_layers: int  # MTP layers, which version 2 counts among the layers
    untyped: tuple[int, ...] = ()  # indices of the recurrent arrays that are stored without a type
    empty_arrays: int = 0  # after those: the matrices of layers that have only a convolution
    indexer: "SlotSchema | None" = None  # the schema of the indexer's cache
    compressors: tuple[tuple[Compression, tuple[int, ...]], ...] = ()  # each kind, and its layers

    def mrope_words(self, version: int) -> int:
        """Counts the extra words of a cell, which follow its position and its count of sequences."""
        return (3 if version >= 4 else 2) * self.mrope


class Rows(NamedTuple):
    type: Type
    data: np.ndarray  # uint8 [rows, bytes]


@dataclass(frozen=True)
class Cache:
    cells: int  # it holds this many of the last tokens, in order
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
    checkpoint: "SlotFile | None" = None  # an earlier state, with only the parts that cannot be rewound


def encode(slot: SlotFile, schema: SlotSchema) -> Iterator[bytes | memoryview]:
    """Yields the file's bytes. Arrays are not copied unless they are transposed."""
    yield struct.pack("<4sII", MAGIC, slot.version, len(slot.tokens)) + np.array(slot.tokens, "<i4").tobytes()
    yield from _state(slot, schema, whole=True)
    if earlier := slot.checkpoint:
        parts, count = list(_state(earlier, schema, whole=False)), len(earlier.tokens)
        first = count - (1 if earlier.recurrent else earlier.caches[0].cells)
        # llama-server recomputes a checkpoint's last position, so it is given the next one.
        yield struct.pack("<4sIIqii", b"SCKP", 1, 1, count, first, count)
        yield struct.pack("<QIi", 8 + sum(map(len, parts)), CHECKPOINT_MAGIC, 0)
        yield from (*parts, bytes(16))


def _state(slot: SlotFile, schema: SlotSchema, *, whole: bool) -> Iterator[bytes | memoryview]:
    if schema.compressors:
        yield struct.pack("<4sII", COMPRESSED_MAGIC, 1, not whole)
    for cache in slot.caches[: schema.caches]:
        yield from _cache(slot, cache, schema)
    if whole:
        yield from _entries(slot, schema)
    yield from _unfinished(slot, schema)
    if schema.recurrent_arrays:
        yield struct.pack("<IiI", 1, len(slot.tokens) - 1, 0) if slot.tokens else bytes(4)
        yield struct.pack("<II", 0, schema.layers + schema.draft_layers * (slot.version < 4))
        for index, rows in enumerate(slot.recurrent):
            yield from _by_row(rows, typed=index not in schema.untyped)
        yield struct.pack("<iQ", Type.F32, 0) * schema.empty_arrays
    for cache in slot.caches[schema.caches :]:
        assert schema.indexer
        yield from _cache(slot, cache, schema.indexer)


def _cache(slot: SlotFile, cache: Cache, schema: SlotSchema) -> Iterator[bytes | memoryview]:
    tokens = np.array(slot.tokens, "<i4")
    yield struct.pack("<II", slot.streams, cache.cells)
    if cache.cells:
        positions = np.arange(len(tokens) - cache.cells, len(tokens))
        extras = [positions, positions, tokens[positions]][: schema.mrope_words(slot.version)]
        yield np.stack(np.broadcast_arrays(positions, 1, *extras, 0), 1).astype("<i4").tobytes()
        yield struct.pack("<II", slot.transposed, len(cache.keys))
        yield struct.pack("<II", *cache.rotations) if slot.version >= 4 else b""
        for rows in cache.keys:
            yield from _by_row(rows)
        for rows in cache.values:
            yield from _by_column(rows) if slot.transposed else _by_row(rows)
    yield bytes(4 * (slot.streams - 1))


def _entries(slot: SlotFile, schema: SlotSchema) -> Iterator[bytes | memoryview]:
    entries = iter(slot.entries)
    for kind, layers in schema.compressors:
        yield struct.pack("<4I", 2, len(slot.tokens) // kind.block, 1, len(layers))
        for layer in layers:
            yield struct.pack("<I", layer)
            yield from _table(next(entries))


def _unfinished(slot: SlotFile, schema: SlotSchema) -> Iterator[bytes | memoryview]:
    unfinished, tokens = iter(slot.recurrent), len(slot.tokens)
    for kind, layers in schema.compressors:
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


class SlotError(HeadraceError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} is damaged, or is another model's: {reason}")
        self.reason = reason


class SlotReader:
    """Parses a slot file, or raises a clear error. The arrays that it returns are views of `data`.

    `tokens` is read at once, and needs only the start of the file.
    """

    def __init__(self, data: np.ndarray, name: str) -> None:
        self._rest, self._name = data, name
        self._streams, self._transposed = 1, False
        if data[:4].tobytes() != MAGIC:
            raise HeadraceError(f"{name} is not a slot file")
        _, self._version, count = self._numbers("<4sII")
        if self._version not in VERSIONS:
            raise HeadraceError(f"{name} is a slot file of version {self._version}; 2 and 4 are implemented")
        self.tokens: list[int] = self._take(count, 4).view("<i4").ravel().tolist()
        if self.tokens[:2] == MEDIA_PREFIX:
            if self.tokens[2:3] != [count - 4] or self.tokens[-1]:
                raise HeadraceError(f"{name} holds images or sound, which are not implemented")
            self.tokens = self.tokens[3:-1]

    def slot(self, schema: SlotSchema) -> SlotFile:
        """Reads the state, and not any checkpoints that follow it."""
        if schema.compressors:
            self._expect("<4sII", COMPRESSED_MAGIC, 1, 0)
        caches = [self._cache(schema) for _ in range(schema.caches)]
        entries = list(self._entries(schema))
        recurrent = self._recurrent(schema) if schema.recurrent_arrays else list(self._unfinished(schema))
        caches += [self._cache(schema.indexer)] if schema.indexer else []
        layout = self._version, self._streams, self._transposed
        return SlotFile(*layout, self.tokens, caches, recurrent, entries)

    def _cache(self, schema: SlotSchema) -> Cache:
        (self._streams,) = self._numbers("<I")
        if not 0 < self._streams <= MAX_STREAMS:
            self._refuse(f"it claims {self._streams} streams")
        streams = [self._stream(schema) for _ in range(self._streams)]
        return max(streams, key=lambda stream: stream.cells)

    def _stream(self, schema: SlotSchema) -> Cache:
        (count,) = self._numbers("<I")
        if not count:
            return Cache(0, [], [])
        cells = self._take(count, 4 * (3 + schema.mrope_words(self._version))).view("<i4")
        if (cells[:, 1] != 1).any():
            self._refuse("its cells have another form")
        order = _last_run(cells[:, 0], len(self.tokens))
        transposed, layers = self._numbers("<II")
        if layers > schema.layers:
            self._refuse(f"it has {layers} layers, and the model {schema.layers}")
        self._transposed = bool(transposed)
        rotations = self._numbers("<II") if self._version >= 4 else ()
        keys = [self._rows(count, order) for _ in range(layers)]
        read = self._columns if transposed else self._rows
        values = [read(count, order) for _ in range(layers * schema.values)]
        return Cache(len(cells[order]), keys, values, rotations)

    def _recurrent(self, schema: SlotSchema) -> list[Rows]:
        count = min(1, len(self.tokens))
        if self._numbers("<I" + "iI" * count) != ((1, len(self.tokens) - 1, 0) if count else (0,)):
            self._refuse("it has no recurrent state for its last token")
        self._numbers("<II")
        arrays = [
            self._rows(count, slice(None), typed=index not in schema.untyped)
            for index in range(schema.recurrent_arrays + schema.empty_arrays)
        ]
        return arrays[: schema.recurrent_arrays]

    def _entries(self, schema: SlotSchema) -> Iterator[Rows]:
        for kind, layers in schema.compressors:
            self._expect("<4I", 2, count := len(self.tokens) // kind.block, 1, len(layers))
            for layer in layers:
                self._expect("<I", layer)
                yield self._table(count)

    def _unfinished(self, schema: SlotSchema) -> Iterator[Rows]:
        tokens = len(self.tokens)
        for kind, layers in schema.compressors:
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
        if id not in CACHE_TYPES:
            raise HeadraceError(
                f"{self._name} has a cache of type {Type(id).name.lower()}; use f16, q8_0, q4_0, bf16 or f32"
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
    """Orders the cells of the last tokens, back to the first gap. A sliding window's come in any order."""
    order = np.argsort(positions)
    in_place = positions[order] == np.arange(tokens - len(positions), tokens)
    run = order[in_place & (positions[order] >= 0)]
    return slice(None) if np.array_equal(run, np.arange(len(positions))) else run  # a slice copies nothing
