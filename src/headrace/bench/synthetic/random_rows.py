"""Random weights of the types that nothing here can quantize to: ik_llama.cpp's, and F8_E4M3."""

import numpy as np
import torch

from headrace.formats.types import Type
from headrace.kernels.operands import Layout
from headrace.kernels.quant.reference import dequantize

SAMPLE_ROWS = 64


def random_rows(random: np.random.Generator, layout: Layout, std: float) -> np.ndarray:
    """Returns uint8 [rows, bytes], whose values have about zero mean and that standard deviation."""
    type, rows, width = layout
    if type is Type.F8_E4M3:
        values = torch.from_numpy(random.standard_normal((rows, width), np.float32) * std)
        return values.to(torch.float8_e4m3fn).view(torch.uint8).numpy()
    data = np.frombuffer(bytearray(random.bytes(layout.nbytes)), np.uint8).reshape(rows, -1)
    scales = scales_of(data, type)
    scales[:] = random.uniform(0.5, 1.5, scales.shape) * random.choice([-1, 1], scales.shape)
    scales[:] = scales.astype(np.float32) * (std / dequantize(data[:SAMPLE_ROWS], type).std())
    return data


def scales_of(data: np.ndarray, type: Type) -> np.ndarray:
    """A view of the floats in rows of one of ik_llama.cpp's types. They lead each row, or else each block."""
    span, size = (data.shape[1], type.header_bytes) if type.header_bytes else (type.block_bytes, 2)
    return data.reshape(-1, type.interleaved_rows * span)[:, : type.interleaved_rows * size].view(f"f{size}")
