"""The expert cache's eviction policy, LFU with decay. The host runs it, and the GPU is tested against it.

`owners` and `locked` have a value for each cache index; `uses`, `counts` and the mask `wanted` one for each
expert. Uses are in fixed point, so that both agree exactly.
"""

import numpy as np

from headrace.kernels.operands import MAX_GEMV_TOKENS, NO_EXPERT

HALF_LIFE = 32  # tokens
ONE_USE, FRACTION_BITS = 1024, 12


def decay(tokens: int) -> tuple[int, int]:
    """What a pass keeps of earlier uses, in `FRACTION_BITS`, and adds for each of an expert's tokens.

    A prompt says little about the reply's experts, so it counts for no more than a decode step can.
    """
    weight = min(tokens, MAX_GEMV_TOKENS)
    return round(2 ** (FRACTION_BITS - weight / HALF_LIFE)), ONE_USE * weight // tokens


def count_uses(uses: np.ndarray, counts: np.ndarray, tokens: int) -> None:
    kept, added = decay(tokens)
    uses[:] = (uses * kept >> FRACTION_BITS) + counts * added


def victims(
    owners: np.ndarray, locked: np.ndarray, uses: np.ndarray, wanted: np.ndarray, count: int
) -> np.ndarray:
    """Up to `count` cache indices that hold nothing wanted: the empty ones, and then the least used."""
    held = owners != NO_EXPERT
    idle = np.flatnonzero(~(wanted[owners] & held) & (locked == 0))
    return idle[np.argsort(np.where(held, uses[owners], -1)[idle], kind="stable")][:count]


def replacements(
    owners: np.ndarray, locked: np.ndarray, uses: np.ndarray, wanted: np.ndarray, candidates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The `candidates` that are used more than a victim, and their victims' cache indices."""
    indices = victims(owners, locked, uses, wanted, len(candidates))
    best, old = candidates[np.argsort(-uses[candidates], kind="stable")][: len(indices)], owners[indices]
    wins = (old == NO_EXPERT) | (uses[best] > uses[old])
    return best[wins], indices[wins]
