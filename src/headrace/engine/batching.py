"""Cutting a ragged batch of sequences into pieces that a layer takes at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

from headrace.blocks.ops import Batch
from headrace.blocks.scratch import Scratch
from headrace.engine import state
from headrace.engine.state import Carry, StatePool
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


def cut(entries: Sequence[Entry], size: int, pool: StatePool, scratch: Scratch) -> list[Piece]:
    """Pieces of `size` tokens, described on the device. Their cells must have been reserved."""
    spans, row = [], 0
    for entry in entries:
        spans += _spans(entry, row, size, pool)
        row += len(entry.tokens)
    positions = [np.arange(entry.positions.start, entry.positions.stop) for entry in entries]
    cells = [entry.sequence.first_cell + own for entry, own in zip(entries, positions, strict=True)]
    columns = np.stack([np.concatenate(part) for part in ([e.tokens for e in entries], positions, cells)])
    tokens = scratch.take(torch.int64, 3, row).copy_(torch.from_numpy(columns))
    table = scratch.take(torch.int32, len(spans), len(Span._fields))
    table.copy_(torch.tensor([span._replace(row=span.row % size) for span in spans], dtype=torch.int32))

    pieces = []
    for first in range(0, row, size):
        own = [index for index, span in enumerate(spans) if first <= span.row < first + size]
        rows, longest = slice(first, min(first + size, row)), max(spans[index].tokens for index in own)
        ids, places, targets = tokens[:, rows]
        sole = spans[own[0]]._replace(row=0) if len(own) == 1 else None
        pieces.append(
            Piece(rows, Batch(ids, places, targets, Spans(table[own[0] : own[-1] + 1], longest, sole)))
        )
    return pieces


def _spans(entry: Entry, row: int, size: int, pool: StatePool) -> list[Span]:
    """A span ends where a piece does and at each snapshot, since blocks emit their state at a span's end."""
    start, stop = entry.positions.start, entry.positions.stop
    entry.carries.update({length: pool.carry() for length in sorted({*entry.own_snapshots, stop})})
    edges = sorted({start, *entry.carries, *range(start + -row % size, stop, size)})
    spans, source = [], entry.sequence.carries[start]
    for first, last in pairwise(edges):
        target = entry.carries.get(last, entry.carries[stop])
        cell = entry.sequence.first_cell
        spans.append(Span(row + first - start, last - first, cell, first, source.slot, target.slot))
        source = target
    return spans
