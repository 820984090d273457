"""The layout of a llama-server's slot files. It restores no other, and no route reports it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from headrace.errors import HeadraceError
from headrace.formats.slot_file import VERSIONS, SlotFile, SlotReader
from headrace.formats.types import Type
from headrace.handoff.files import map_slot


@dataclass(frozen=True)
class SlotLayout:
    version: int
    keys: Type
    values: Type
    streams: int = 1  # or one for each slot, without a unified cache
    transposed: bool = False  # the values, without flash attention
    rotated: bool = True  # quantized rows, unless that is turned off

    @classmethod
    def of(cls, slot: SlotFile) -> Self:
        """Reads the layout off a slot that holds at least one token."""
        keys = next((rows.type for cache in slot.caches for rows in cache.keys), Type.F16)
        values = next((rows.type for cache in slot.caches for rows in cache.values), keys)
        rotated = slot.version < 4 or any(any(cache.rotations) for cache in slot.caches)
        return cls(slot.version, keys, values, slot.streams, slot.transposed, rotated)

    def __str__(self) -> str:
        return (
            f"version {self.version}, {self.keys.name.lower()} keys, "
            f"{'transposed ' * self.transposed}{self.values.name.lower()} values, "
            f"{self.streams} stream{'s' * (self.streams > 1)}"
        )


@dataclass(frozen=True)
class LayoutOptions:
    """`--slot-version` and `--slot-like`: they describe the server that is to restore a file."""

    version: int | None = None
    like: Path | None = None  # a slot that it saved

    def __post_init__(self) -> None:
        if self.version not in (None, *VERSIONS):
            raise HeadraceError(f"--slot-version must be 2 or 4, not {self.version}")
        if self.version and self.like:
            raise HeadraceError("give --slot-version or --slot-like, not both")
        if self.like:
            open_sample(self.like)  # fails on a wrong file before the model loads


def open_sample(path: Path) -> SlotReader:
    reader = SlotReader(map_slot(path), str(path))
    if not reader.tokens:
        raise HeadraceError(f"{path} is of an empty slot, which does not show the layout")
    return reader
