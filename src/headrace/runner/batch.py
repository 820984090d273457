"""A ragged batch of sequences, as the device is told of it: in chunks that a layer takes at once."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import MAX_GEMV_TOKENS, NO_INDEX, Layout, SequenceSlice, SliceTable
from headrace.kv_cache import manager
from headrace.kv_cache.recurrent_state import RecurrentState
from headrace.kv_cache.storage import Span
from headrace.layers.ngram_embedding import NgramTable
from headrace.layers.ops import Batch
from headrace.layers.scratch import Scratch
from headrace.layers.weights import Weight
from headrace.models.model import Model
from headrace.offload.disk import Drives, read_scattered
from headrace.offload.pinning import transfer_buffer
from headrace.planner.workspace import CHUNK_TOKENS
from headrace.vision.tokens import ImageSpan, text_positions

PADDED_SEGMENTS = 4
Rows = tuple[Layout, Tensor]  # of a table, and uint8 [tokens, bytes]
_NO_INDEX = array("q", [NO_INDEX])


@dataclass(frozen=True)
class BatchEntry:
    """One sequence's part in a pass."""

    sequence: manager.Sequence
    tokens: list[int]
    outputs: int = 1  # how many of the last tokens need logits
    checkpoints: Collection[int] = ()  # lengths that the sequence can be rewound to afterwards
    num_drafts: int = 0  # how many of the last tokens are draft tokens
    # All of the prompt's, with the embeddings of those that these tokens reach.
    images: Mapping[ImageSpan, Tensor | None] = field(default_factory=dict)
    # What the pass writes, by length.
    recurrent_states: dict[int, RecurrentState] = field(default_factory=dict, init=False)

    @staticmethod
    def stateless(tokens: int) -> "BatchEntry":
        """So many tokens that need no `Allocation`, for a pass that will write no state."""
        entry = BatchEntry(manager.Sequence(), [0] * tokens)
        entry.recurrent_states[tokens] = RecurrentState()
        return entry

    @property
    def positions(self) -> range:
        return range(len(self.sequence.tokens), len(self.sequence.tokens) + len(self.tokens))

    @property
    def own_checkpoints(self) -> set[int]:
        return {length for length in self.checkpoints if length - 1 in self.positions}


@dataclass(frozen=True)
class Chunk:
    rows: slice
    batch: Batch


class ForwardBatch:
    """Token ids, positions, KV indices and sequence slices, in one buffer. The entries must be allocated.

    Rows beyond the entries' tokens are padding: they are in no slice, and have no KV entry. A `padded` prompt
    gets empty segments too, so that one graph serves it wherever its checkpoints are. A draft token is a
    slice of its own, which gives it a decode step's kernels, and so the bits that it would get alone.
    """

    def __init__(
        self, entries: Sequence[BatchEntry], rows: int, *, padded: bool, unbroken: Sequence[slice] = ()
    ) -> None:
        """No chunk ends within the rows that are to be `unbroken`."""
        self.entries, self.rows = entries, rows
        self.tokens = real = sum(len(entry.tokens) for entry in entries)
        firsts = _chunk_starts(real, unbroken)
        segments, ids, positions, kv_indices = list[SequenceSlice](), array("q"), array("q"), array("q")
        for entry in entries:
            own, kv_start, delta = entry.positions, entry.sequence.kv_start, entry.sequence.position_delta
            segments += _segments(entry, len(ids), firsts)
            if min(entry.tokens) >= 0:
                ids.fromlist(entry.tokens)
                positions.extend(range(own.start + delta, own.stop + delta))
            else:  # an image's tokens look up the first row of each table
                ids.extend(max(token, 0) for token in entry.tokens)
                positions.frombytes(text_positions(entry.tokens, own.start + delta).tobytes())
            kv_indices.extend(range(kv_start + own.start, kv_start + own.stop))
        slices = segments
        if len(segments) > len(entries) and not any(entry.num_drafts for entry in entries):
            runs = groupby(segments, lambda segment: (bisect_right(firsts, segment.row), segment.kv_start))
            slices = [_joined(list(own)) for _, own in runs]
        if fills_up := padded and len(entries) == 1 and MAX_GEMV_TOKENS < rows <= CHUNK_TOKENS:
            empty = slices[0]._replace(tokens=0, past=entries[0].positions.stop, source=slices[0].target)
            segments = segments + [empty] * (PADDED_SEGMENTS - len(segments))

        self.chunk_rows = list(starmap(slice, pairwise([*firsts, rows])))
        self._tables = _tables(slices, self.chunk_rows) + _tables(segments, self.chunk_rows)
        if fills_up:
            self._tables[-1] = self._tables[-1]._replace(longest=rows)
        zeros, fields = array("q", [0]) * (rows - real), array("i")
        for table in self._tables:
            fields.extend(chain(*table.slices))
        self.data = b"".join((ids, zeros, positions, zeros, kv_indices, _NO_INDEX * (rows - real), fields))
        self.ids = np.frombuffer(self.data, np.int64, rows)

    @property
    def shape(self) -> tuple[object, ...]:
        """All that a pass's launches depend on, but for where a `sole` slice lies."""
        return self.rows, *((len(table.slices), table.longest) for table in self._tables)

    @property
    def sole(self) -> SequenceSlice | None:
        return self._tables[0].sole

    @property
    def spans(self) -> list[Span]:
        starts = ((entry.sequence.kv_start, entry.positions) for entry in self.entries)
        return [Span(start, start + own.start, start + own.stop) for start, own in starts]

    def chunks(self, data: Tensor) -> list[Chunk]:
        """`data` is where the device has, or will have, a copy of this one's."""
        columns = data[: 3 * self.ids.nbytes].view(torch.int64).view(3, -1)
        fields = data[columns.nbytes :].view(torch.int32).view(-1, len(SequenceSlice._fields))
        parts = zip(fields.split([len(table.slices) for table in self._tables]), self._tables, strict=True)
        tables = [SliceTable(part, table.longest, table.sole) for part, table in parts]
        chunks = []
        for own, slices, segments in zip(
            self.chunk_rows, tables, tables[len(self.chunk_rows) :], strict=False
        ):
            ids, positions, kv_indices = columns[:, own].unbind()
            chunks.append(Chunk(own, Batch(ids, positions, kv_indices, slices, segments)))
        return chunks


class _Table(NamedTuple):
    slices: list[SequenceSlice]  # whose rows count from the chunk's first
    longest: int

    @property
    def sole(self) -> SequenceSlice | None:
        return self.slices[0] if len(self.slices) == 1 else None


def _chunk_starts(rows: int, unbroken: Sequence[slice]) -> list[int]:
    starts = [0]
    while (start := starts[-1] + CHUNK_TOKENS) < rows:
        starts.append(next((own.start for own in unbroken if own.start < start < own.stop), start))
    return starts


def _segments(entry: BatchEntry, row: int, chunk_starts: list[int]) -> list[SequenceSlice]:
    """A segment ends with a chunk and at each checkpoint, since layers emit their state at its end."""
    start, stop = entry.positions.start, entry.positions.stop
    cuts = (start + first - row for first in chunk_starts if row < first < row + len(entry.tokens))
    edges = sorted({start, *entry.recurrent_states, *cuts})
    edges = [*range(start, stop + 1)] if entry.num_drafts else edges
    segments, source = [], entry.sequence.recurrent_states[start]
    for first, last in pairwise(edges):
        target = entry.recurrent_states.get(last, entry.recurrent_states[stop])
        states = source.state_index or 0, target.state_index or 0
        segments.append(
            SequenceSlice(row + first - start, last - first, entry.sequence.kv_start, first, *states)
        )
        source = target
    return segments


def _joined(segments: list[SequenceSlice]) -> SequenceSlice:
    return segments[0]._replace(
        tokens=sum(segment.tokens for segment in segments), target=segments[-1].target
    )


def _tables(slices: list[SequenceSlice], chunks: list[slice]) -> list[_Table]:
    """One for each chunk. A sole slice may be as long as the chunk, when a graph is replayed."""
    tables = []
    for first, stop in ((chunk.start, chunk.stop) for chunk in chunks):
        own = [
            one._replace(row=one.row - first) if first else one for one in slices if first <= one.row < stop
        ]
        longest = stop - first if len(own) == 1 else max(one.tokens for one in own)
        tables.append(_Table(own, longest))
    return tables


class InputReader:
    """Lays out a batch and its tokens' embeddings on the host: in `memory`, or else in new buffers."""

    def __init__(
        self, model: Model, drives: Drives, *, pinned: bool = False, memory: Scratch | None = None
    ) -> None:
        self._model, self._drives = model, drives
        fresh = partial(transfer_buffer, dtype=torch.uint8, pinned=pinned)
        self._buffer: Callable[..., Tensor] = partial(memory.alloc, torch.uint8) if memory else fresh

    def data(self, batch: ForwardBatch) -> Tensor:
        out = self._buffer(len(batch.data))
        out.numpy().data[:] = batch.data
        return out

    def embeddings(self, batch: ForwardBatch) -> Iterator[list[Rows]]:
        """Each table's rows, for each chunk in turn."""
        ngrams = [self._ngrams(self._model.ngrams, batch)] if self._model.ngrams else []
        for own in batch.chunk_rows:
            found = [self._look_up(table, batch.ids[own]) for table in self._model.embeddings]
            yield found + [(layout, rows[own]) for layout, rows in ngrams]

    def _look_up(self, table: Weight, ids: np.ndarray) -> Rows:
        layout = table.layout
        rows = self._buffer(len(ids), layout.row_bytes)
        self._drives.rows(table.tensor, ids, rows.numpy())
        return (layout, rows)

    def _ngrams(self, table: NgramTable, batch: ForwardBatch) -> Rows:
        """Those of the whole pass, in one batch."""
        ids = np.concatenate([table.rows(entry.sequence.tokens, entry.tokens) for entry in batch.entries])
        ids = np.pad(ids, ((0, batch.rows - len(ids)), (0, 0)), "edge")
        rows = self._buffer(len(ids), table.layout.row_bytes)
        read_scattered(self._drives, table.tensor, ids.ravel(), rows.view(ids.size, -1).numpy())
        return (table.layout, rows)
