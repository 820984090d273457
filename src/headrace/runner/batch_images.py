"""What the images of a batch add to its forward pass: embeddings, M-RoPE's positions and a mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headrace.layers.ops import Batch, MropePositions
from headrace.runner.batch import BatchEntry, Chunk
from headrace.vision.projector import Projector
from headrace.vision.tokens import ImageSpan, position_delta, text_positions


def needs_images(entries: Sequence[BatchEntry], lookback: int) -> bool:
    """Whether any image is among the tokens, or among the `lookback` before an entry's."""
    return any(any(_reached(entry, lookback)) for entry in entries if entry.images)


@dataclass(frozen=True)
class BatchImages:
    """Every layer needs the first three fields. The embeddings stay with the model's first layers."""

    unbroken: Sequence[slice]  # rows that see each other, and so must share a chunk
    last_visible: Tensor | None  # int64 [tokens]
    mrope: MropePositions | None
    placed: Sequence[tuple[slice, Tensor]] = ()  # rows, with their embeddings
    deepstack: int = 0

    @staticmethod
    def of(entries: Sequence[BatchEntry], projector: Projector, lookback: int) -> "BatchImages":
        placed, tables = list[tuple[slice, Tensor]](), list[np.ndarray]()
        *firsts, tokens = accumulate((len(entry.tokens) for entry in entries), initial=0)
        last_visible, columns = np.zeros((2, tokens), np.int64)
        for entry, row in zip(entries, firsts, strict=True):
            own, count = entry.positions, len(entry.tokens)
            last_visible[row : row + count] = own
            for span in _reached(entry, 0):
                part, embeddings = span.overlap(own), entry.images[span]
                assert embeddings is not None
                place = slice(row + part.start - own.start, row + part.stop - own.start)
                placed.append((place, embeddings[:, part.start - span.start : part.stop - span.start]))
                last_visible[place] = part[-1]
            tables.append(_mrope_positions(entry, lookback))
            columns[row : row + count] = np.arange(-count, 0) + sum(table.shape[1] for table in tables)
        mrope = MropePositions(torch.from_numpy(np.hstack(tables)), torch.from_numpy(columns))
        return BatchImages(
            [place for place, _ in placed if projector.bidirectional],
            torch.from_numpy(last_visible) if projector.bidirectional else None,
            mrope if projector.mrope else None,
            placed,
            projector.deepstack,
        )

    def without_embeddings(self) -> "BatchImages":
        return replace(self, placed=(), deepstack=0)

    def added_to(self, chunks: list[Chunk]) -> list[Chunk]:
        """These few bytes for each token lie outside the arena. The padding rows are as the first."""
        device = chunks[0].batch.ids.device
        table = self.mrope.table.to(device) if self.mrope else None

        def part(values: Tensor, rows: slice) -> Tensor:
            return F.pad(values[rows], (0, max(0, rows.stop - len(values)))).to(device)

        def extended(batch: Batch, rows: slice) -> Batch:
            if self.mrope and table is not None:
                return replace(batch, mrope=MropePositions(table, part(self.mrope.columns, rows)))
            if self.last_visible is not None:
                return replace(batch, last_visible=part(self.last_visible, rows))
            return batch

        return [Chunk(chunk.rows, extended(chunk.batch, chunk.rows)) for chunk in chunks]

    def embeddings(self, chunk: slice, level: int) -> list[tuple[slice, Tensor]]:
        """Rows of the chunk, with their input embeddings at level 0, or with what is added after a layer."""
        found = []
        for place, embeddings in self.placed:
            if (start := max(place.start, chunk.start)) < (stop := min(place.stop, chunk.stop)):
                own = embeddings[level, start - place.start : stop - place.start]
                found.append((slice(start - chunk.start, stop - chunk.start), own))
        return found


def _reached(entry: BatchEntry, lookback: int) -> Iterator[ImageSpan]:
    indices = range(entry.positions.start - lookback, entry.positions.stop)
    return (span for span in entry.images if span.overlap(indices))


def _mrope_positions(entry: BatchEntry, lookback: int) -> np.ndarray:
    """[3, any], ending with the entry's tokens. Row y, column x of an image at p is at (p, p + y, p + x)."""
    spans, sequence, own = list(_reached(entry, lookback)), entry.sequence, entry.positions
    first = max(0, min([own.start - lookback, *(span.start for span in spans)]))
    before = sequence.tokens[first:]
    start = first + sequence.position_delta - position_delta(before)
    positions = np.tile(text_positions(before + entry.tokens, start), (3, 1))
    for span in spans:
        inside = positions[:, span.start - first : span.stop - first]
        inside[:] = inside[0, 0] + np.pad(span.tile.grid(), ((1, 0), (0, 0)))[:, : inside.shape[1]]
    return positions
