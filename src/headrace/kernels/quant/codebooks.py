"""The tables that the codes of i-quants and FP4 index. The `gguf` package has all but ik_llama.cpp's."""

from collections.abc import Iterable

import numpy as np
from gguf import quants

from headrace.formats.types import Type


def _levels(values: Iterable[int]) -> int:
    return int.from_bytes(bytes(level + 128 for level in values), "little")


def grid_of(type: Type, zero: int) -> np.ndarray:
    """Return the type's grid as int32 words, one or two per point, with `zero` added to each byte."""
    source = getattr(quants, type.name)
    source.init_grid()
    return np.array(source.grid + zero, np.uint8).ravel().view(np.int32)


# Bytes with a zero point of 128, as one little-endian integer, which Triton accepts as a constant.
IQ4_LEVELS = _levels(quants.IQ4_NL.kvalues)
FP4_LEVELS = _levels(quants.MXFP4.kvalues)  # doubled, which makes them integers
IQ2_LEVELS = _levels([-31, -13, 1, 17])
IQ3_LEVELS = _levels(_EIGHT := [-63, -40, -23, -10, 1, 13, 28, 47])
IQ5_LEVELS = _levels([
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12, -6,
    -1, 5, 11, 17, 23, 29, 36, 43, 51, 59, 68, 77, 87, 97, 109, 121,
])  # fmt: skip
IQ6_LEVELS = _levels([
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
    -51, -47, -44, -40, -37, -34, -31, -28, -25, -22, -19, -16, -13, -11, -8, -5,
    -2, 0, 3, 6, 9, 12, 14, 17, 20, 23, 27, 30, 33, 36, 40, 44,
    47, 51, 55, 59, 63, 68, 72, 77, 82, 87, 92, 98, 103, 109, 115, 121,
])  # fmt: skip
# IQ2_KL's 32 pairs, by their places among IQ3's levels.
IQ2_KL_FIRSTS = _levels(_EIGHT[int(place)] for place in "00111122222333344444555556666677")
IQ2_KL_SECONDS = _levels(_EIGHT[int(place)] for place in "25035712456045723456123450246725")
