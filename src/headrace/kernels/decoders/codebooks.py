"""The tables that some types' codes index, taken from the `gguf` package."""

from typing import Any

import numpy as np
from gguf import quants

from headrace.formats.types import Type


def _levels(source: Any) -> int:
    return int.from_bytes(np.array(source.kvalues, np.int8).tobytes(), "little")


def _grid(source: Any) -> np.ndarray:
    source.init_grid()
    return np.array(source.grid, np.int8).ravel()


# Sixteen signed bytes as one number, the first lowest: small enough to be a constant in the code.
IQ4_LEVELS = _levels(quants.IQ4_NL)
FP4_LEVELS = _levels(quants.MXFP4)  # doubled, which makes them integers

# Points of 4 or 8 signed bytes, end to end.
GRIDS = {
    Type.IQ3_S: _grid(quants.IQ3_S),
    Type.IQ3_XXS: _grid(quants.IQ3_XXS),
    Type.IQ2_S: _grid(quants.IQ2_S),
    Type.IQ2_XS: _grid(quants.IQ2_XS),
    Type.IQ2_XXS: _grid(quants.IQ2_XXS),
    Type.IQ1_M: _grid(quants.IQ1_M),
    Type.IQ1_S: _grid(quants.IQ1_S),
}
