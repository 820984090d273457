"""The expert cache's eviction policy. The host runs it, and the GPU's kernel is tested against it.

`owners` and `last_used` have an expert and a time for each cache index. `wanted` is a mask of experts.
"""

import numpy as np

from headrace.kernels.operands import LOCKED, NO_EXPERT


def touch(owners: np.ndarray, last_used: np.ndarray, wanted: np.ndarray) -> int:
    """Marks the wanted experts as used now, and returns that time."""
    now = latest(last_used) + 1
    last_used[wanted[owners] & (owners != NO_EXPERT) & (last_used != LOCKED)] = now
    return now


def victims(owners: np.ndarray, last_used: np.ndarray, wanted: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` cache indices that hold nothing wanted, least recently used first."""
    idle = np.flatnonzero(~(wanted[owners] & (owners != NO_EXPERT)) & (last_used != LOCKED))
    return idle[np.argsort(last_used[idle], kind="stable")][:count]


def latest(last_used: np.ndarray) -> int:
    return int(last_used.max(initial=0, where=last_used != LOCKED))
