"""Dequantizes arrays on the host. The kernels are checked against this."""

import gguf
import numpy as np
import torch

from headrace.formats.types import IK_TYPES, Type
from headrace.kernels.cpu.microkernels import dequantize_rows

# A float16 scale, then codes from the low bits of each byte up. `gguf` 0.19 cannot read these.
_PLAIN_LEVELS = {Type.Q1_0: (-1, 1), Type.Q2_0: (-1, 0, 1, 2)}


def dequantize(data: np.ndarray, type: Type) -> np.ndarray:
    """Converts uint8 [rows, bytes] to float32 [rows, values]."""
    if type in IK_TYPES:
        return _by_our_dequantizer(np.ascontiguousarray(data), type)
    if type is Type.F8_E4M3:
        return torch.tensor(data).view(torch.float8_e4m3fn).float().numpy()
    if type not in _PLAIN_LEVELS:
        return gguf.dequantize(data, gguf.GGMLQuantizationType(type))
    levels = np.array(_PLAIN_LEVELS[type], np.float32)
    scales, packed = np.hsplit(data.reshape(-1, type.block_bytes), [2])
    shifts = np.arange(0, 8, 8 * packed.shape[1] // type.block_values, dtype=np.uint8)
    codes = (packed[..., None] >> shifts) % len(levels)
    return np.reshape(scales.view(np.float16)[..., None] * levels[codes], (len(data), -1))


def _by_our_dequantizer(data: np.ndarray, type: Type) -> np.ndarray:
    """No Python package reads ik_llama.cpp's types. The tests hold this to that project's own library."""
    rows, row_bytes = data.shape
    out = np.empty(
        (rows, (row_bytes - type.header_bytes) // type.block_bytes * type.block_values), np.float32
    )
    dequantize_rows(type).call(data.ctypes.data, out.ctypes.data, *out.shape)
    return out
