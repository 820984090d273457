"""Encodes a sequence's state as a slot file, and decodes one. It runs on the host, on any thread."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import Tensor

from headrace.formats.slot_file import VERSIONS, Cache, Rows, SlotError, SlotFile, SlotReader, encode
from headrace.handoff.layout import LayoutOptions, SlotLayout, open_sample
from headrace.handoff.rows import add_biases, convert, gather, native_type, row_bytes, scatter, width
from headrace.handoff.sections import (
    WINDOW_SLACK,
    CacheRecords,
    Sections,
    applied_rotation,
    entry_rotation,
    rewind_limit,
    saved_positions,
    stored_type,
    unused_bytes,
)
from headrace.kv_cache.disk_cache import model_fingerprint
from headrace.kv_cache.host_state import HostState
from headrace.layers.weights import SlotRecord, State
from headrace.models.model import Model

WINDOW_MARGIN = 2  # KV entries that a version 2 server requires beyond those that it uses


class SlotCodec:
    def __init__(self, model: Model) -> None:
        self.sections = Sections(model.loader)
        self._loader, self._vocabulary_size = model.loader, model.vocabulary_size

    @cached_property
    def origin(self) -> str:
        """Identifies what the engine's state depends on: the model, experts used and cache types."""
        native = self.sections.native_layout(max(VERSIONS))
        model = model_fingerprint(self._loader.file, [], self._loader.options.experts_used)
        return f"{model} {native.keys:d} {native.values:d}"

    def origin_for(self, layout: SlotLayout) -> str | None:
        """Returns `origin`, or None if the layout has other cache types and so changes the state."""
        native = self.sections.native_layout(layout.version)
        return self.origin if (layout.keys, layout.values) == (native.keys, native.values) else None

    def layout_for(self, options: LayoutOptions) -> SlotLayout:
        if options.like is None:
            return self.sections.native_layout(options.version or max(VERSIONS))
        return SlotLayout.of(open_sample(options.like).slot(self.sections.schema))

    def encode(self, state: HostState, layout: SlotLayout) -> Iterator[bytes | memoryview]:
        slot = self._slot_file(state, len(state.tokens), self.sections.caches, self.sections.entries, layout)
        if length := self.checkpoint_length(state, layout):
            slot = replace(slot, checkpoint=self._slot_file(state, length, self.sections.windows, [], layout))
        return encode(slot, self.sections.schema)

    def checkpoint_length(self, state: HostState, layout: SlotLayout) -> int:
        """The length of the state checkpoint in the file, or 0 if it has none.

        A recurrent state gets its latest one, for a next turn that rewrites the prompt's end. A window
        that is not yet full gets one at the very end, without which llama-server would start over.
        """
        tokens = len(state.tokens)
        if layout.version < 4:
            return 0
        if self.sections.recurrent:
            return max(state.recurrent_states.keys() - {tokens}, default=0)
        return tokens if tokens < self.sections.window else 0

    def min_length(self, state: HostState, layout: SlotLayout) -> int:
        """The shortest length that a server can rewind to, once it has restored the file."""
        tokens, checkpoint = len(state.tokens), self.checkpoint_length(state, layout)
        if self.sections.window and not self.sections.recurrent and not checkpoint:
            saved_from = max(state.recurrent_states[tokens].min_length, tokens - WINDOW_SLACK)
            return min(tokens, saved_from + WINDOW_MARGIN)
        return checkpoint or tokens * self.sections.limited_rewind

    def decode(self, data: np.ndarray, name: str) -> tuple[HostState, SlotLayout]:
        """Decodes and validates a file's bytes. Error messages call the file `name`."""
        slot = SlotReader(data, name).slot(self.sections.schema)
        layout, tokens = SlotLayout.of(slot), len(slot.tokens)
        if not tokens:
            return HostState([], {}, {}), layout
        if not 0 <= min(slot.tokens) <= max(slot.tokens) < self._vocabulary_size:
            raise SlotError(name, f"it has tokens outside the vocabulary of {self._vocabulary_size}")
        arrays: dict[State, Tensor] = {}
        min_length = 0
        for record, rows, rotation in self._match_records(slot, layout, name):
            what, values = f"the {record.role} of layer {record.layer}", width(record)
            if values % rows.type.block_values or rows.data.shape[1] != row_bytes(record, rows.type):
                raise SlotError(name, f"{what} should have {values} values in a row")
            min_length = max(min_length, rewind_limit(record, len(rows.data), tokens))
            if min_length > tokens:
                raise SlotError(name, f"{what} lack some tokens")
            rows = add_biases(record, rows, tokens, -1)
            native = convert(rows, applied_rotation(record, rotation), native_type(record), record.rotation)
            arrays |= scatter(record, native, tokens)
            if not all(map(math.isfinite, arrays[record.scales or record.state].aminmax())):
                raise SlotError(name, f"{what} are not all finite")
        state = HostState.of(slot.tokens, arrays)
        state.recurrent_states[tokens].min_length = min_length
        return state, layout

    def _slot_file(
        self,
        state: HostState,
        tokens: int,
        caches: list[CacheRecords],
        entries: list[SlotRecord],
        layout: SlotLayout,
    ) -> SlotFile:
        def rows(record: SlotRecord, rotation: int = 0) -> Rows:
            type = stored_type(record, layout)
            if not tokens:
                return Rows(type, np.empty((0, row_bytes(record, type)), np.uint8))
            recurrent = state.recurrent_states[tokens]
            positions = saved_positions(record, tokens, recurrent.min_length)
            native = gather(record, {**state.kv, **recurrent.host_arrays}, positions)
            converted = convert(native, record.rotation, type, applied_rotation(record, rotation))
            return add_biases(record, converted, tokens, 1)

        def cache(keys: list[SlotRecord], values: list[SlotRecord]) -> Cache:
            rotations = self.sections.rotations(keys, values, layout)
            key_rows = [rows(record, rotations[0]) for record in keys]
            value_rows = [rows(record, rotations[1]) for record in values]
            value_rows += [
                Rows(layout.values, np.zeros((tokens, size), np.uint8))
                for record in keys
                if (size := unused_bytes(record, layout))
            ]
            return Cache(len(key_rows[0].data) if keys else tokens, key_rows, value_rows, rotations)

        parts = [cache(*records) for records in caches], list(map(rows, self.sections.recurrent))
        compressed = [rows(record, entry_rotation(record, layout)) for record in entries]
        return SlotFile(
            layout.version, layout.streams, layout.transposed, state.tokens[:tokens], *parts, compressed
        )

    def _match_records(
        self, slot: SlotFile, layout: SlotLayout, name: str
    ) -> Iterator[tuple[SlotRecord, Rows, int]]:
        """Yields each record with its rows, and the rotation that their cache's header states."""
        parts = [(self.sections.recurrent, slot.recurrent, 0)]
        for record, rows in zip(self.sections.entries, slot.entries, strict=True):
            parts.append(([record], [rows], entry_rotation(record, layout)))
        for (keys, values), cache in zip(self.sections.caches, slot.caches, strict=True):
            rotations = self.sections.rotations(keys, values, layout)
            if cache.rotations not in ((), rotations):
                raise SlotError(
                    name, f"its keys and values are rotated by {cache.rotations}, not {rotations}"
                )
            used_values = [] if keys and keys[0].unused_values else cache.values
            parts += zip((keys, values), (cache.keys, used_values), rotations, strict=True)
        for records, stored, rotation in parts:
            if len(records) != len(stored):
                raise SlotError(name, f"a cache has {len(stored)} layers, and the model's {len(records)}")
            yield from ((record, rows, rotation) for record, rows in zip(records, stored, strict=True))
