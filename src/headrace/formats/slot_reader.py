"""Reads a slot file, whose layout `slot.py` gives. Any file gets a state or a clear error."""

import struct
from collections.abc import Iterator
from typing import NoReturn

import numpy as np

from headrace.errors import HeadraceError
from headrace.formats.slot import COMPRESSED_MAGIC, MAGIC, VERSIONS, Cache, Outline, Rows, Slot
from headrace.formats.types import Type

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

    def slot(self, outline: Outline) -> Slot:
        """What may follow the state, such as checkpoints, is left unread."""
        if outline.compressors:
            self._expect("<4sII", COMPRESSED_MAGIC, 1, 0)
        caches = [self._cache(outline) for _ in range(outline.caches)]
        entries = list(self._entries(outline))
        recurrent = self._recurrent(outline) if outline.recurrent_arrays else list(self._unfinished(outline))
        caches += [self._cache(outline.indexer)] if outline.indexer else []
        return Slot(self._version, self._streams, self._transposed, self.tokens, caches, recurrent, entries)

    def _cache(self, outline: Outline) -> Cache:
        (self._streams,) = self._numbers("<I")
        if not 0 < self._streams <= MOST_STREAMS:
            self._refuse(f"it claims {self._streams} streams")
        streams = [self._stream(outline) for _ in range(self._streams)]
        return max(streams, key=lambda stream: stream.cells)

    def _stream(self, outline: Outline) -> Cache:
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

    def _recurrent(self, outline: Outline) -> list[Rows]:
        count = min(1, len(self.tokens))
        if self._numbers("<I" + "iI" * count) != ((1, len(self.tokens) - 1, 0) if count else (0,)):
            self._refuse("it has no recurrent state for its last token")
        self._numbers("<II")
        return [
            self._rows(count, slice(None), typed=index not in outline.untyped)
            for index in range(outline.recurrent_arrays)
        ]

    def _entries(self, outline: Outline) -> Iterator[Rows]:
        for kind, layers in outline.compressors:
            self._expect("<4I", 2, count := len(self.tokens) // kind.block, 1, len(layers))
            for layer in layers:
                self._expect("<I", layer)
                yield self._table(count)

    def _unfinished(self, outline: Outline) -> Iterator[Rows]:
        tokens = len(self.tokens)
        for kind, layers in outline.compressors:
            self._expect("<6I", 1, kind.block, kind.reach, kind.width, 1, len(layers))
            for layer in layers:
                self._expect("<I", layer)
                both = np.hstack([self._table(kind.reach).data for _ in range(2)])
                if kind.block > 1:
                    yield Rows(Type.F32, both[np.arange(max(0, tokens - kind.reach), tokens) % kind.reach])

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
