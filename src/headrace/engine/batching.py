"""Cutting a ragged batch of sequences into pieces that a layer takes at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise

import numpy as np
import torch

from headrace.blocks.ops import Batch
from headrace.blocks.scratch import Scratch
from headrace.engine import state
from headrace.engine.carries import Carry
from headrace.kernels.operands import FEW_TOKENS, NOWHERE, Span, Spans
from headrace.plan.passes import PIECE_TOKENS

PADDED_LEGS = 4


@dataclass(frozen=True)
class Entry:
    """One sequence's part in a pass."""

    sequence: state.Sequence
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
    ids: np.ndarray  # of their tokens, on the host
    batch: Batch


def cut(entries: Sequence[Entry], rows: int, scratch: Scratch, *, padded: bool) -> list[Piece]:
    """Pieces, described on the device. The entries' cells and carries must have places.

    Rows beyond the entries' tokens are padding: they are in no span, and have no cell. A `padded` prompt
    gets empty legs too, so that one graph serves it wherever its snapshots are. A guess is a span of its own,
    which gives it a step's kernels and graph, and so the bits that it would get in a step of its own.
    """
    legs, real, size = [], 0, PIECE_TOKENS
    columns = np.zeros((3, rows), np.int64)  # ids, positions and cells
    for entry in entries:
        legs += _legs(entry, real, size)
        positions = np.arange(entry.positions.start, entry.positions.stop)
        columns[:, real : real + len(positions)] = (
            entry.tokens,
            positions,
            entry.sequence.first_cell + positions,
        )
        real += len(positions)
    columns[2, real:] = NOWHERE
    tokens = scratch.take(torch.int64, 3, rows).copy_(torch.from_numpy(columns), non_blocking=True)

    spans = [_joined(list(own)) for _, own in groupby(legs, key=lambda leg: (leg.row // size, leg.cell))]
    spans = legs if any(entry.guesses for entry in entries) else spans
    span_tables = _tables(spans, rows, size, scratch)
    if padded and len(entries) == 1 and FEW_TOKENS < rows <= size:
        empty = spans[0]._replace(tokens=0, past=entries[0].positions.stop, source=spans[0].target)
        (table,) = _tables(legs + [empty] * (PADDED_LEGS - len(legs)), rows, size, scratch)
        leg_tables = [replace(table, longest=rows)]
    else:
        leg_tables = span_tables if legs == spans else _tables(legs, rows, size, scratch)
    pieces = []
    for first, own_spans, own_legs in zip(range(0, real, size), span_tables, leg_tables, strict=True):
        own = slice(first, first + size if first + size < real else rows)
        ids, places, targets = tokens[:, own].unbind()
        pieces.append(Piece(own, columns[0, own], Batch(ids, places, targets, own_spans, own_legs)))
    return pieces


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


def _tables(spans: list[Span], rows: int, size: int, scratch: Scratch) -> list[Spans]:
    """One for each piece, whose rows count from the piece's first."""
    table = scratch.take(torch.int32, len(spans), len(Span._fields))
    fields = np.array([span._replace(row=span.row % size) for span in spans], np.int32)
    table.copy_(torch.from_numpy(fields), non_blocking=True)
    tables = []
    for piece, group in groupby(spans, key=lambda span: span.row // size):
        own = list(group)
        part, table = table[: len(own)], table[len(own) :]
        if len(own) == 1:  # it may be as long as the piece, when a graph is replayed
            tables.append(Spans(part, min(size, rows - piece * size), own[0]._replace(row=0)))
        else:
            tables.append(Spans(part, max(span.tokens for span in own)))
    return tables
