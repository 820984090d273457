"""The tables that some types' codes index, taken from the `gguf` package."""

from typing import Any

import numpy as np
from gguf import quants

from headrace.formats.types import Type


def _levels(source: Any) -> int:
    return int.from_bytes(bytes(level + 128 for level in source.kvalues), "little")


def _grid(source: Any, zero: int = 0) -> np.ndarray:
    source.init_grid()
    return np.array(source.grid + zero, np.uint8).ravel().view(np.int32)


# Sixteen codes about a zero of 128, as one number, the first lowest: small enough to be a constant.
IQ4_LEVELS = _levels(quants.IQ4_NL)
FP4_LEVELS = _levels(quants.MXFP4)  # doubled, which makes them integers

# Points of one or two quads, end to end.
GRIDS = {
    Type.IQ3_S: _grid(quants.IQ3_S),
    Type.IQ3_XXS: _grid(quants.IQ3_XXS),
    Type.IQ2_S: _grid(quants.IQ2_S),
    Type.IQ2_XS: _grid(quants.IQ2_XS),
    Type.IQ2_XXS: _grid(quants.IQ2_XXS),
    Type.IQ1_M: _grid(quants.IQ1_M, 1),
    Type.IQ1_S: _grid(quants.IQ1_S, 1),
}
