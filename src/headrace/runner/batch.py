"""Cutting a ragged batch of sequences into pieces that a layer takes at once."""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import FEW_TOKENS, NOWHERE, Span, Spans
from headrace.kv_cache import manager
from headrace.kv_cache.recurrent_state import Carry
from headrace.layers.ops import Batch
from headrace.planner.passes import PIECE_TOKENS

PADDED_LEGS = 4
_NOWHERE = array("q", [NOWHERE])


@dataclass(frozen=True)
class Entry:
    """One sequence's part in a pass."""

    sequence: manager.Sequence
    tokens: list[int]
    outputs: int = 1  # how many of the last tokens need logits
    snapshots: Collection[int] = ()  # lengths that the sequence can be rewound to afterwards
    guesses: int = 0  # how many of the last tokens are; only in a step
    carries: dict[int, Carry] = field(default_factory=dict, init=False)  # what the pass writes, by length

    @property
    def positions(self) -> range:
        return range(len(self.sequence.tokens), len(self.sequence.tokens) + len(self.tokens))

    @property
    def own_snapshots(self) -> set[int]:
        return {length for length in self.snapshots if length - 1 in self.positions}


@dataclass(frozen=True)
class Piece:
    rows: slice
    batch: Batch


class Manifest:
    """The entries in pieces, as the device is to be told of them. Their cells and carries must have places.

    Rows beyond the entries' tokens are padding: they are in no span, and have no cell. A `padded` prompt
    gets empty legs too, so that one graph serves it wherever its snapshots are. A guess is a span of its own,
    which gives it a step's kernels and graph, and so the bits that it would get in a step of its own.
    """

    def __init__(self, entries: Sequence[Entry], rows: int, *, padded: bool) -> None:
        self.entries, self.rows, size = entries, rows, PIECE_TOKENS
        legs, ids, positions, cells = list[Span](), array("q"), array("q"), array("q")
        for entry in entries:
            own, cell = entry.positions, entry.sequence.first_cell
            legs += _legs(entry, len(ids), size)
            ids.fromlist(entry.tokens)
            positions.extend(own)
            cells.extend(range(cell + own.start, cell + own.stop))
        real, spans = len(ids), legs
        if len(legs) > len(entries) and not any(entry.guesses for entry in entries):
            spans = [_joined(list(own)) for _, own in groupby(legs, lambda leg: (leg.row // size, leg.cell))]
        if fills_up := padded and len(entries) == 1 and FEW_TOKENS < rows <= size:
            empty = spans[0]._replace(tokens=0, past=entries[0].positions.stop, source=spans[0].target)
            legs = legs + [empty] * (PADDED_LEGS - len(legs))

        self.slices = [slice(at, at + size if at + size < real else rows) for at in range(0, real, size)]
        self._tables = _tables(spans, rows, size) + _tables(legs, rows, size)
        if fills_up:
            self._tables[-1] = self._tables[-1]._replace(longest=rows)
        zeros, fields = array("q", [0]) * (rows - real), array("i")
        for table in self._tables:
            fields.extend(chain(*table.spans))
        self.data = b"".join((ids, zeros, positions, zeros, cells, _NOWHERE * (rows - real), fields))
        self.ids = np.frombuffer(self.data, np.int64, rows)

    @property
    def shape(self) -> tuple[object, ...]:
        """All that a pass's launches depend on, but for where a `sole` span lies."""
        return self.rows, *((len(table.spans), table.longest) for table in self._tables)

    @property
    def sole(self) -> Span | None:
        return self._tables[0].sole

    def pieces(self, data: Tensor) -> list[Piece]:
        """`data` is where the device has, or will have, a copy of this one's."""
        columns = data[: 3 * self.ids.nbytes].view(torch.int64).view(3, -1)
        fields = data[columns.nbytes :].view(torch.int32).view(-1, len(Span._fields))
        parts = zip(fields.split([len(table.spans) for table in self._tables]), self._tables, strict=True)
        tables = [Spans(part, table.longest, table.sole) for part, table in parts]
        pieces = []
        for own, spans, legs in zip(self.slices, tables, tables[len(self.slices) :], strict=False):
            ids, positions, cells = columns[:, own].unbind()
            pieces.append(Piece(own, Batch(ids, positions, cells, spans, legs)))
        return pieces


class _Table(NamedTuple):
    spans: list[Span]  # whose rows count from the piece's first
    longest: int

    @property
    def sole(self) -> Span | None:
        return self.spans[0] if len(self.spans) == 1 else None


def _legs(entry: Entry, row: int, size: int) -> list[Span]:
    """A leg ends where a piece does and at each snapshot, since blocks emit their state at a leg's end."""
    start, stop = entry.positions.start, entry.positions.stop
    edges = sorted({start, *entry.carries, *range(start + -row % size, stop, size)})
    edges = [*range(start, stop + 1)] if entry.guesses else edges
    legs, source = [], entry.sequence.carries[start]
    for first, last in pairwise(edges):
        target = entry.carries.get(last, entry.carries[stop])
        slots = source.slot or 0, target.slot or 0
        legs.append(Span(row + first - start, last - first, entry.sequence.first_cell, first, *slots))
        source = target
    return legs


def _joined(legs: list[Span]) -> Span:
    return legs[0]._replace(tokens=sum(leg.tokens for leg in legs), target=legs[-1].target)


def _tables(spans: list[Span], rows: int, size: int) -> list[_Table]:
    """One for each piece. A sole span may be as long as the piece, when a graph is replayed."""
    tables = []
    for piece, group in groupby(spans, lambda span: span.row // size):
        own = [span._replace(row=span.row % size) if piece else span for span in group]
        longest = min(size, rows - piece * size) if len(own) == 1 else max(span.tokens for span in own)
        tables.append(_Table(own, longest))
    return tables
