"""What the host lays out for the device before a pass: its manifest, and its tokens' embeddings."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from headrace.kernels.operands import Layout
from headrace.layers.ngrams import NgramTable
from headrace.layers.weights import Weight
from headrace.models.model import Model
from headrace.offload.drives import Drives
from headrace.offload.scattered import read_scattered
from headrace.runner.batch import Manifest


class Found(NamedTuple):
    layout: Layout  # of the whole table
    rows: Tensor  # uint8 [tokens, bytes]


class Intake:
    """`room` gives bytes of a shape on the host, which are pinned if the device is a card."""

    def __init__(self, model: Model, drives: Drives, room: Callable[..., Tensor]) -> None:
        self._model, self._drives, self._room = model, drives, room

    def data(self, manifest: Manifest) -> Tensor:
        out = self._room(len(manifest.data))
        out.numpy().data[:] = manifest.data
        return out

    def embeddings(self, manifest: Manifest) -> Iterator[list[Found]]:
        """For each piece in turn."""
        ngrams = [self._ngrams(self._model.ngrams, manifest)] if self._model.ngrams else []
        for own in manifest.slices:
            found = [self._look_up(table, manifest.ids[own]) for table in self._model.tables]
            yield found + [Found(layout, rows[own]) for layout, rows in ngrams]

    def _look_up(self, table: Weight, ids: np.ndarray) -> Found:
        layout = table.layout
        rows = self._room(len(ids), layout.row_bytes)
        self._drives.rows(table.tensor, ids, rows.numpy())
        return Found(layout, rows)

    def _ngrams(self, table: NgramTable, manifest: Manifest) -> Found:
        """Those of the whole pass, in one batch."""
        ids = np.concatenate([table.rows(entry.sequence.tokens, entry.tokens) for entry in manifest.entries])
        ids = np.pad(ids, ((0, manifest.rows - len(ids)), (0, 0)), "edge")
        rows = self._room(len(ids), table.layout.row_bytes)
        read_scattered(self._drives, table.tensor, ids.ravel(), rows.view(ids.size, -1).numpy())
        return Found(table.layout, rows)
