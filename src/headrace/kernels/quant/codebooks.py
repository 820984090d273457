"""The tables that the codes of i-quants and FP4 index, taken from the `gguf` package."""

from typing import Any

import numpy as np
from gguf import quants

from headrace.formats.types import Type


def _levels(source: Any) -> int:
    return int.from_bytes(bytes(level + 128 for level in source.kvalues), "little")


def grid_of(type: Type, zero: int) -> np.ndarray:
    """Return the type's grid as int32 words, one or two per point, with `zero` added to each byte."""
    source = getattr(quants, type.name)
    source.init_grid()
    return np.array(source.grid + zero, np.uint8).ravel().view(np.int32)


# Sixteen bytes with a zero point of 128, as one little-endian integer, which Triton accepts as a constant.
IQ4_LEVELS = _levels(quants.IQ4_NL)
FP4_LEVELS = _levels(quants.MXFP4)  # doubled, which makes them integers
