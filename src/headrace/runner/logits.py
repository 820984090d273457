"""A forward pass's logits or final hidden states, on the host."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.operands import LOGIT_BLOCK, TOP_LOGITS
from headrace.kernels.reference import Kernels
from headrace.offload.pinning import transfer_buffer

_WITHIN = np.arange(LOGIT_BLOCK)


@dataclass(frozen=True)
class Logits:
    """The device finds the highest, so that the host need not read a whole vocabulary for each token."""

    values: np.ndarray  # float32 [..., vocabulary], or only those of the `ids`
    peaks: np.ndarray  # float32 [..., stretches]: the highest of each, or NaN if any is not finite
    ids: np.ndarray | None = None  # int32 [..., TOP_LOGITS], ascending

    @staticmethod
    def empty(rows: int, vocabulary: int, *, top_k_only: bool = False, pinned: bool = False) -> "Logits":
        """With `top_k_only`, there is room for the highest alone, each of which is its own peak."""

        def floats(width: int) -> np.ndarray:
            return transfer_buffer(rows, width, dtype=torch.float32, pinned=pinned).numpy()

        if not top_k_only:
            return Logits(floats(vocabulary), floats(-(-vocabulary // LOGIT_BLOCK)))
        return Logits(values := floats(TOP_LOGITS), values, floats(TOP_LOGITS).view(np.int32))

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: int | slice) -> "Logits":
        return Logits(self.values[rows], self.peaks[rows], None if self.ids is None else self.ids[rows])

    def copy_from(self, kernels: Kernels, values: Tensor) -> None:
        """Takes the device's [rows, vocabulary]. The last copy waits for all."""
        kernels.block_max(values, peaks := values.new_empty(len(values), -(-values.shape[1] // LOGIT_BLOCK)))
        if self.ids is None:
            torch.from_numpy(self.values).copy_(values, non_blocking=True)
            torch.from_numpy(self.peaks).copy_(peaks)
        else:
            ids, highest = (
                values.new_empty(self.ids.shape, dtype=torch.int32),
                values.new_empty(self.ids.shape),
            )
            kernels.topk(values, peaks, ids, highest)
            torch.from_numpy(self.ids).copy_(ids, non_blocking=True)
            torch.from_numpy(self.values).copy_(highest)

    @property
    def finite(self) -> bool:
        return not math.isnan(self.peaks.max(initial=0))

    def shortlist(self, count: int) -> np.ndarray:
        """Ascending ids, among which are a row's `count` highest and all that equal the last of those."""
        values, peaks = self.values, self.peaks
        if count > len(peaks):
            return np.arange(len(values))
        floor = np.partition(peaks, -count)[-count]
        ids = ((peaks >= floor).nonzero()[0][:, None] * LOGIT_BLOCK + _WITHIN).ravel()
        ids = ids[values.take(ids, mode="clip") >= floor]
        return np.asarray(ids[: ids.searchsorted(len(values))])


@dataclass(frozen=True)
class HiddenStates:
    """What a pass gives in place of logits, if its prompts are to be pooled."""

    values: np.ndarray  # [rows, width], of the backend's float type

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.values).all())
