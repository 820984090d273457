"""What the images of a batch add to its forward pass: embeddings, M-RoPE's positions and a mask."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from headrace.layers.ops import Batch, MropePositions
from headrace.runner.batch import BatchEntry, Chunk
from headrace.vision.projector import Projector
from headrace.vision.tokens import ImageSpan, position_delta, text_positions


def needs_images(entries: Sequence[BatchEntry], lookback: int) -> bool:
    """Whether any image is among the tokens, or among the `lookback` before an entry's."""
    return any(any(_reached(entry, lookback)) for entry in entries if entry.images)


class BatchImages:
    def __init__(self, entries: Sequence[BatchEntry], rows: int, projector: Projector, lookback: int) -> None:
        self.deepstack = projector.deepstack
        self._rows = list[tuple[slice, Tensor]]()  # with their embeddings
        # The padding rows are as the first.
        last_visible, columns, tables = np.zeros(rows, np.int64), np.zeros(rows, np.int64), list[np.ndarray]()
        for entry, row in zip(entries, accumulate((len(e.tokens) for e in entries), initial=0), strict=False):
            own, count = entry.positions, len(entry.tokens)
            last_visible[row : row + count] = own
            for span in _reached(entry, 0):
                part, embeddings = span.overlap(own), entry.images[span]
                assert embeddings is not None
                place = slice(row + part.start - own.start, row + part.stop - own.start)
                self._rows.append((place, embeddings[:, part.start - span.start : part.stop - span.start]))
                last_visible[place] = part[-1]
            tables.append(_mrope_positions(entry, lookback))
            columns[row : row + count] = np.arange(-count, 0) + sum(table.shape[1] for table in tables)
        self.unbroken = [place for place, _ in self._rows if projector.bidirectional]
        self._last_visible = torch.from_numpy(last_visible) if projector.bidirectional else None
        self._mrope = (
            (torch.from_numpy(np.hstack(tables)), torch.from_numpy(columns)) if projector.mrope else None
        )

    def added_to(self, chunks: list[Chunk]) -> list[Chunk]:
        """These few bytes for each token lie outside the arena."""
        device = chunks[0].batch.ids.device
        mrope = self._mrope and [part.to(device) for part in self._mrope]

        def extended(batch: Batch, rows: slice) -> Batch:
            if mrope:
                return replace(batch, mrope=MropePositions(mrope[0], mrope[1][rows]))
            if self._last_visible is not None:
                return replace(batch, last_visible=self._last_visible[rows].to(device))
            return batch

        return [Chunk(chunk.rows, extended(chunk.batch, chunk.rows)) for chunk in chunks]

    def embeddings(self, chunk: slice, level: int) -> list[tuple[slice, Tensor]]:
        """Rows of the chunk, with their input embeddings at level 0, or with what is added after a layer."""
        found = []
        for place, embeddings in self._rows:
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
