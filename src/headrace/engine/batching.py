"""Cutting a ragged batch of sequences into pieces that a layer takes at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np
import torch

from headrace.blocks.ops import Batch
from headrace.blocks.scratch import Scratch
from headrace.engine import state
from headrace.engine.carries import Carry
from headrace.kernels.operands import Span, Spans


@dataclass(frozen=True)
class Entry:
    """One sequence's part in a pass."""

    sequence: state.Sequence
    tokens: list[int]
    outputs: int = 1  # how many of the last tokens need logits
    snapshots: Collection[int] = ()  # lengths that the sequence can be rewound to afterwards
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


def cut(entries: Sequence[Entry], size: int, scratch: Scratch) -> list[Piece]:
    """Pieces of `size` tokens, described on the device. Their cells and carries must have places."""
    legs, row = [], 0
    for entry in entries:
        legs += _legs(entry, row, size)
        row += len(entry.tokens)
    positions = [np.arange(entry.positions.start, entry.positions.stop) for entry in entries]
    cells = [entry.sequence.first_cell + own for entry, own in zip(entries, positions, strict=True)]
    columns = np.stack([np.concatenate(part) for part in ([e.tokens for e in entries], positions, cells)])
    tokens = scratch.take(torch.int64, 3, row).copy_(torch.from_numpy(columns))

    spans = [_joined(list(own)) for _, own in groupby(legs, key=lambda leg: (leg.row // size, leg.cell))]
    span_tables = _tables(spans, size, scratch)
    leg_tables = span_tables if legs == spans else _tables(legs, size, scratch)
    pieces = []
    for first, own_spans, own_legs in zip(range(0, row, size), span_tables, leg_tables, strict=True):
        rows = slice(first, min(first + size, row))
        ids, places, targets = tokens[:, rows]
        pieces.append(Piece(rows, Batch(ids, places, targets, own_spans, own_legs)))
    return pieces


def _legs(entry: Entry, row: int, size: int) -> list[Span]:
    """A leg ends where a piece does and at each snapshot, since blocks emit their state at a leg's end."""
    start, stop = entry.positions.start, entry.positions.stop
    edges = sorted({start, *entry.carries, *range(start + -row % size, stop, size)})
    legs, source = [], entry.sequence.carries[start]
    for first, last in pairwise(edges):
        target = entry.carries.get(last, entry.carries[stop])
        slots = source.slot or 0, target.slot or 0
        legs.append(Span(row + first - start, last - first, entry.sequence.first_cell, first, *slots))
        source = target
    return legs


def _joined(legs: list[Span]) -> Span:
    return legs[0]._replace(tokens=sum(leg.tokens for leg in legs), target=legs[-1].target)


def _tables(spans: list[Span], size: int, scratch: Scratch) -> list[Spans]:
    """One for each piece, whose rows count from the piece's first."""
    by_piece = groupby(spans, key=lambda span: span.row // size)
    pieces = [[span._replace(row=span.row % size) for span in own] for _, own in by_piece]
    table = scratch.take(torch.int32, len(spans), len(Span._fields))
    table.copy_(torch.tensor([span for own in pieces for span in own], dtype=torch.int32))
    return [
        Spans(part, max(span.tokens for span in own), own[0] if len(own) == 1 else None)
        for part, own in zip(table.split(list(map(len, pieces))), pieces, strict=True)
    ]
