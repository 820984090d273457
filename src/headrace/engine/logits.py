"""A pass's answer, on the host."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import STRETCH

_WITHIN = np.arange(STRETCH)


@dataclass(frozen=True)
class Logits:
    """The device finds the peaks, so that the host need not read a whole vocabulary for each token."""

    values: Tensor  # float32 [..., vocabulary]
    peaks: Tensor  # float32 [..., stretches]: the highest of each, or NaN if any is not finite

    @staticmethod
    def empty(rows: int, vocabulary: int, *, pinned: bool = False) -> "Logits":
        widths = vocabulary, -(-vocabulary // STRETCH)
        return Logits(*(torch.empty(rows, width, pin_memory=pinned) for width in widths))

    def __len__(self) -> int:
        return self.values.shape[0]

    def __getitem__(self, rows: int | slice) -> "Logits":
        return Logits(self.values[rows], self.peaks[rows])

    @property
    def finite(self) -> bool:
        return not math.isnan(self.peaks.numpy().max(initial=0))

    def shortlist(self, count: int) -> np.ndarray:
        """Ascending ids, among which are a row's `count` highest and all that equal the last of those."""
        values, peaks = self.values.numpy(), self.peaks.numpy()
        if count > len(peaks):
            return np.arange(len(values))
        floor = np.partition(peaks, -count)[-count]
        ids = ((peaks >= floor).nonzero()[0][:, None] * STRETCH + _WITHIN).ravel()
        ids = ids[values.take(ids, mode="clip") >= floor]
        return np.asarray(ids[: ids.searchsorted(len(values))])
