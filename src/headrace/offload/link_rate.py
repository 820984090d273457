"""Times PCIe at load."""

import math
import statistics
import time

import torch
from torch import Tensor

from headrace.offload.pinning import transfer_buffer
from headrace.planner.machine import FETCH_RATE
from headrace.sizes import MIB

TRIALS, TRIAL_BYTES = 15, 16 * MIB


def fetch_rate(spare: Tensor, limit: int | None) -> float:
    """The bytes a second that a kernel can read from RAM. It overwrites `spare`, which is on the device."""
    target, times = spare[:TRIAL_BYTES], []
    source = transfer_buffer(len(target), dtype=torch.uint8, pinned=spare.is_cuda)
    for _ in range(TRIALS):
        start = time.perf_counter()
        target.copy_(source)  # which returns once they have arrived
        times.append(time.perf_counter() - start)
    return min(len(source) / statistics.median(times), FETCH_RATE, limit or math.inf)
