"""GGML's tensor types. They are listed here because the `gguf` package's releases lag behind llama.cpp."""

from enum import IntEnum
from typing import Self

import gguf
import numpy as np


class Type(IntEnum):
    """A GGML type: its id, then the values and bytes in a block. A row is a whole number of blocks."""

    block_values: int
    block_bytes: int

    def __new__(cls, id: int, block_values: int = 0, block_bytes: int = 0) -> Self:
        type = int.__new__(cls, id)
        type._value_, type.block_values, type.block_bytes = id, block_values, block_bytes
        return type

    F32 = 0, 1, 4
    F16 = 1, 1, 2
    Q4_0 = 2, 32, 18
    Q4_1 = 3, 32, 20
    Q5_0 = 6, 32, 22
    Q5_1 = 7, 32, 24
    Q8_0 = 8, 32, 34
    Q8_1 = 9, 32, 36
    Q2_K = 10, 256, 84
    Q3_K = 11, 256, 110
    Q4_K = 12, 256, 144
    Q5_K = 13, 256, 176
    Q6_K = 14, 256, 210
    Q8_K = 15, 256, 292
    IQ2_XXS = 16, 256, 66
    IQ2_XS = 17, 256, 74
    IQ3_XXS = 18, 256, 98
    IQ1_S = 19, 256, 50
    IQ4_NL = 20, 32, 18
    IQ3_S = 21, 256, 110
    IQ2_S = 22, 256, 82
    IQ4_XS = 23, 256, 136
    I8 = 24, 1, 1
    I16 = 25, 1, 2
    I32 = 26, 1, 4
    I64 = 27, 1, 8
    F64 = 28, 1, 8
    IQ1_M = 29, 256, 56
    BF16 = 30, 1, 2
    TQ1_0 = 34, 256, 54
    TQ2_0 = 35, 256, 66
    MXFP4 = 39, 32, 17
    NVFP4 = 40, 64, 36
    Q1_0 = 41, 128, 18
    Q2_0 = 42, 64, 18
    F8_E4M3 = 43, 1, 1


# A float16 scale, then codes from the low bits of each byte up. `gguf` 0.19 cannot read these.
_PLAIN_LEVELS = {Type.Q1_0: (-1, 1), Type.Q2_0: (-1, 0, 1, 2)}


def quantize(values: np.ndarray, type: Type) -> np.ndarray:
    """Quantizes to one of the simpler types, which `gguf` implements."""
    return gguf.quantize(values, gguf.GGMLQuantizationType(type))


def dequantize(data: np.ndarray, type: Type) -> np.ndarray:
    """Converts uint8 [..., bytes] to float32 [..., values], slowly. The kernels are tested against this."""
    if type not in _PLAIN_LEVELS:
        return gguf.dequantize(data, gguf.GGMLQuantizationType(type))
    levels = np.array(_PLAIN_LEVELS[type], np.float32)
    scales, packed = np.hsplit(data.reshape(-1, type.block_bytes), [2])
    shifts = np.arange(0, 8, 8 * packed.shape[1] // type.block_values, dtype=np.uint8)
    codes = (packed[..., None] >> shifts) % len(levels)
    return np.reshape(scales.view(np.float16)[..., None] * levels[codes], (*data.shape[:-1], -1))
