"""Between a sequence's state and the bytes of a slot file. Only the host works, so any thread may call."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from headrace.formats.slot_file import VERSIONS, Cache, Rows, SlotError, SlotFile, SlotReader, encode
from headrace.handoff.layout import Layout, LayoutOptions, open_sample
from headrace.handoff.rows import biased, gather, own_type, recoded, row_bytes, scatter, width
from headrace.handoff.sections import (
    SPARE_CELLS,
    CacheRecords,
    Sections,
    applied_rotation,
    entry_rotation,
    reach,
    saved,
    stored_type,
)
from headrace.kv_cache.disk_cache import model_fingerprint
from headrace.kv_cache.host_state import HostState
from headrace.layers.weights import SlotRecord, State
from headrace.models.model import Model

WINDOW_MARGIN = 2  # cells that version 2's server wants beyond those that it needs


class SlotCodec:
    def __init__(self, model: Model) -> None:
        self.sections = Sections(model.loader)
        self._source, self._vocabulary_size = model.loader, model.vocabulary_size

    @cached_property
    def origin(self) -> str:
        """Names all that the engine's state depends on: the model, the experts used and the cache types."""
        own = self.sections.native_layout(max(VERSIONS))
        model = model_fingerprint(self._source.file, [], self._source.options.experts_used)
        return f"{model} {own.keys:d} {own.values:d}"

    def origin_for(self, layout: Layout) -> str | None:
        """None if the layout has other cache types, so that the file's state is not the engine's own."""
        own = self.sections.native_layout(layout.version)
        return self.origin if (layout.keys, layout.values) == (own.keys, own.values) else None

    def layout_for(self, target: LayoutOptions) -> Layout:
        if target.like is None:
            return self.sections.native_layout(target.version or max(VERSIONS))
        return Layout.of(open_sample(target.like).slot(self.sections.outline))

    def encode(self, state: HostState, layout: Layout) -> Iterator[bytes | memoryview]:
        slot = self._slot(state, len(state.tokens), self.sections.caches, self.sections.entries, layout)
        if length := self.checkpoint(state, layout):
            slot = replace(slot, checkpoint=self._slot(state, length, self.sections.windows, [], layout))
        return encode(slot, self.sections.outline)

    def checkpoint(self, state: HostState, layout: Layout) -> int:
        """The length at which the file has one, or 0.

        A recurrent state gets its latest snapshot, for a next turn that rewrites the prompt's end. A window
        that is not yet full gets one at the very end, without which llama-server would start again.
        """
        tokens = len(state.tokens)
        if layout.version < 4:
            return 0
        if self.sections.recurrent:
            return max(state.recurrent_states.keys() - {tokens}, default=0)
        return tokens if tokens < self.sections.window else 0

    def floor(self, state: HostState, layout: Layout) -> int:
        """The fewest tokens that a server can go back to, once it has restored the file."""
        tokens = len(state.tokens)
        if self.sections.window and not self.sections.recurrent and not self.checkpoint(state, layout):
            return min(
                tokens, max(state.recurrent_states[tokens].min_length, tokens - SPARE_CELLS) + WINDOW_MARGIN
            )
        return self.checkpoint(state, layout) or tokens * self.sections.forgets

    def decode(self, data: np.ndarray, name: str) -> tuple[HostState, Layout]:
        """`data` is a file's bytes, and `name` what messages call it."""
        slot = SlotReader(data, name).slot(self.sections.outline)
        layout, tokens = Layout.of(slot), len(slot.tokens)
        if not tokens:
            return HostState([], {}, {}), layout
        if not 0 <= min(slot.tokens) <= max(slot.tokens) < self._vocabulary_size:
            raise SlotError(name, f"it has tokens outside the vocabulary of {self._vocabulary_size}")
        arrays: dict[State, Tensor] = {}
        earliest = 0
        for record, rows, rotation in self._matched(slot, layout, name):
            what, values = f"the {record.role} of layer {record.layer}", width(record)
            if values % rows.type.block_values or rows.data.shape[1] != row_bytes(record, rows.type):
                raise SlotError(name, f"{what} should have {values} values in a row")
            earliest = max(earliest, reach(record, len(rows.data), tokens))
            if earliest > tokens:
                raise SlotError(name, f"{what} lack some tokens")
            rows = biased(record, rows, tokens, -1)
            own = recoded(rows, applied_rotation(record, rotation), own_type(record), record.rotation)
            arrays |= scatter(record, own, tokens)
            if not all(map(math.isfinite, arrays[record.scales or record.state].aminmax())):
                raise SlotError(name, f"{what} are not all finite")
        state = HostState.of(slot.tokens, arrays)
        state.recurrent_states[tokens].min_length = earliest
        return state, layout

    def _slot(
        self,
        state: HostState,
        tokens: int,
        caches: list[CacheRecords],
        entries: list[SlotRecord],
        layout: Layout,
    ) -> SlotFile:
        def rows(record: SlotRecord, rotation: int = 0) -> Rows:
            type = stored_type(record, layout)
            if not tokens:
                return Rows(type, np.empty((0, row_bytes(record, type)), np.uint8))
            carry = state.recurrent_states[tokens]
            own = gather(record, {**state.kv, **carry.host_arrays}, saved(record, tokens, carry.min_length))
            return biased(
                record, recoded(own, record.rotation, type, applied_rotation(record, rotation)), tokens, 1
            )

        def cache(keys: list[SlotRecord], values: list[SlotRecord]) -> Cache:
            rotations = self.sections.rotations(keys, values, layout)
            key_rows = [rows(record, rotations[0]) for record in keys]
            value_rows = [rows(record, rotations[1]) for record in values]
            return Cache(len(key_rows[0].data) if keys else tokens, key_rows, value_rows, rotations)

        parts = [cache(*records) for records in caches], list(map(rows, self.sections.recurrent))
        compressed = [rows(record, entry_rotation(record, layout)) for record in entries]
        return SlotFile(
            layout.version, layout.streams, layout.transposed, state.tokens[:tokens], *parts, compressed
        )

    def _matched(self, slot: SlotFile, layout: Layout, name: str) -> Iterator[tuple[SlotRecord, Rows, int]]:
        """Each record with its rows, and the rotation that their cache states."""
        parts = [(self.sections.recurrent, slot.recurrent, 0)]
        for record, rows in zip(self.sections.entries, slot.entries, strict=True):
            parts.append(([record], [rows], entry_rotation(record, layout)))
        for (keys, values), cache in zip(self.sections.caches, slot.caches, strict=True):
            rotations = self.sections.rotations(keys, values, layout)
            if cache.rotations not in ((), rotations):
                raise SlotError(
                    name, f"its keys and values are rotated by {cache.rotations}, not {rotations}"
                )
            parts += zip((keys, values), (cache.keys, cache.values), rotations, strict=True)
        for records, stored, rotation in parts:
            if len(records) != len(stored):
                raise SlotError(name, f"a cache has {len(stored)} layers, and the model's {len(records)}")
            yield from ((record, rows, rotation) for record, rows in zip(records, stored, strict=True))
