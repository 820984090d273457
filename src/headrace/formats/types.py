"""GGML's tensor types. They are listed here because the `gguf` package's releases lag behind llama.cpp."""

from enum import IntEnum
from typing import Self

import gguf
import numpy as np


class Type(IntEnum):
    """A GGML type: its id, then the values and bytes in a block. A row is a whole number of blocks.

    In some of ik_llama.cpp's, a row has a header, which is its scale. Its _R4 types store four rows together:
    their headers, and then blocks that each hold a block of every row.
    """

    block_values: int
    block_bytes: int
    header_bytes: int
    interleaved_rows: int

    def __new__(cls, id: int, values: int = 0, nbytes: int = 0, header: int = 0, rows: int = 1) -> Self:
        type = int.__new__(cls, id)
        type._value_, type.block_values, type.block_bytes = id, values, nbytes
        type.header_bytes, type.interleaved_rows = header, rows
        return type

    def row_bytes(self, width: int) -> int:
        return self.header_bytes + width // self.block_values * self.block_bytes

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

    Q6_0 = 133, 32, 26
    IQ2_K = 137, 256, 76
    IQ3_K = 138, 256, 110
    IQ4_K = 139, 256, 144
    IQ5_K = 140, 256, 176
    IQ6_K = 141, 256, 212
    IQ4_KS = 144, 256, 136, 4
    IQ2_KS = 145, 256, 70, 2
    IQ4_KSS = 146, 256, 128, 4
    IQ5_KS = 152, 256, 168, 4
    IQ2_KT = 153, 256, 68, 4
    IQ3_KT = 154, 256, 100, 4
    IQ4_KT = 155, 256, 128, 4
    IQ3_KS = 156, 256, 102, 2
    IQ2_KL = 157, 256, 86, 2
    IQ1_KT = 158, 256, 56, 4
    IQ1_S_R4 = 219, 32, 6, 2, 4
    IQ1_M_R4 = 229, 32, 7, 2, 4
    IQ2_K_R4 = 337, 256, 76, 0, 4
    IQ3_K_R4 = 338, 256, 110, 0, 4
    IQ4_K_R4 = 339, 256, 144, 0, 4
    IQ5_K_R4 = 340, 256, 176, 0, 4
    IQ4_KS_R4 = 344, 256, 136, 4, 4
    IQ5_KS_R4 = 352, 256, 168, 4, 4


IK_TYPES = frozenset(type for type in Type if type >= Type.Q6_0)
UNKNOWN_TO_GGUF = IK_TYPES | {Type.F8_E4M3}  # the `gguf` package can neither read nor make them

# What ik_llama.cpp makes of other types for its own CPU kernels. These names serve only to refuse them.
CPU_REPACKINGS = {
    31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 202: "Q4_0_R8", 206: "Q5_0_R4", 208: "Q8_0_R8",
    210: "Q2_K_R4", 211: "Q3_K_R4", 212: "Q4_K_R4", 213: "Q5_K_R4", 214: "Q6_K_R4", 216: "IQ2_XXS_R4",
    217: "IQ2_XS_R4", 218: "IQ3_XXS_R4", 220: "IQ4_NL_R4", 221: "IQ3_S_R4", 222: "IQ2_S_R4", 223: "IQ4_XS_R8",
    230: "BF16_R16", 233: "Q6_0_R4", 335: "IQ2_BN_R4", 397: "Q8_K_R16", 398: "Q8_KV_R8", 399: "Q8_K_R8",
}  # fmt: skip


def quantize(values: np.ndarray, type: Type) -> np.ndarray:
    """Quantizes to one of the simpler types, which `gguf` implements."""
    return gguf.quantize(values, gguf.GGMLQuantizationType(type))
