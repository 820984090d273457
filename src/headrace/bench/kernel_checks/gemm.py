"""Cases for dequantization and dense GEMM. In int8, both sides get the same integers."""

from itertools import starmap

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import Affine, Layout, LinearArgs, Matrix
from headrace.kernels.reference import Kernels


def dequantize(rig: Rig, type: Type) -> Result:
    out = rig.poisoned(torch.float32, 36, 768)
    rig.kernels.dequantize(rig.matrix(Layout(type, 36, 768)), out)
    return out, None


def linear(rig: Rig, type: Type, tokens: int, width: int = 512, rows: int = 272) -> Result:
    out = rig.poisoned(torch.float32, tokens, rows + 32)[:, 16:-16]
    rig.kernels.linear(rig.normal(rig.dtype, tokens, width), rig.matrix(Layout(type, rows, width)), out)
    return out, rig.dtype


def fused_gemv(rig: Rig, tokens: int) -> Result:
    """Matrices of three types, with input rows that are not aligned. 16 bits hold the weights exactly."""
    x, out = rig.normal(rig.dtype, tokens, 772)[:, 4:], rig.poisoned(torch.float32, tokens, 75)
    kinds = zip((Type.Q4_K, Type.F32, Type.Q8_0), out.split([37, 1, 37], 1), strict=True)
    parts = [(rig.matrix(Layout(type, part.shape[1], 768)), part) for type, part in kinds]
    for (matrix, _), scales in zip(parts, (2, 0, 1), strict=True):  # each block begins with its scales
        matrix.data.view(-1, matrix.layout.type.block_bytes).view(torch.float16)[:, :scales] = 2**-10
    first = LinearArgs(*parts[0], random_affine(rig, 1, 37))
    rig.kernels.fused_gemv(x, [first, *starmap(LinearArgs, parts[1:])])
    return out, torch.float32


def linear_by_head(rig: Rig, type: Type, tokens: int) -> Result:
    x = rig.normal(rig.dtype, tokens, 3, 96)[..., :64]
    out = rig.poisoned(rig.dtype, tokens, 3, 96)[..., 16:]
    rig.kernels.linear(x, rig.matrix(Layout(type, 3 * 80, 64)), out, random_affine(rig, 1, 3 * 80))
    return out, rig.dtype


def random_affine(rig: Rig, experts: int, rows: int) -> Affine:
    return Affine(3 + rig.normal(torch.float32, experts) / 2, 3 * rig.normal(torch.float32, experts * rows))


def quantize_activations(rig: Rig, width: int) -> Result:
    """Values that int8 holds exactly, so that no rounding is ambiguous."""
    layout = Layout(Type.I8, 70, width)
    quants = rig.random.integers(-127, 128, (70, width // layout.group, layout.group))
    quants[..., 3] = 127 * (np.arange(70)[:, None] > 0)
    quants[0] = 0
    scales = 2.0 ** rig.random.integers(-9, 3, (*quants.shape[:2], 1))
    x = rig.tensor(np.reshape(quants * scales, (70, -1)), rig.ffn_dtype)
    out = rig.tensor(np.zeros((70, layout.row_bytes)), torch.int8)
    rig.kernels.quantize_activations(x, out)
    return _dequantized(out, width), torch.float32


def dequantize_to_int8(rig: Rig, type: Type) -> Result:
    """A value that lies halfway may differ by 1 in 127. The tolerance of bfloat16 allows 2."""
    out = rig.tensor(np.zeros((36, Layout(Type.I8, 36, 768).row_bytes)), torch.int8)
    rig.kernels.dequantize(rig.matrix(Layout(type, 36, 768)), out)
    return _dequantized(out, 768), torch.bfloat16


def int8_linear(rig: Rig, width: int) -> Result:
    matrix = _int8_matrix(random_int8_rows(rig, 272, width), width)
    out = rig.poisoned(torch.float32, 150, 272)
    rig.kernels.linear(random_int8_rows(rig, 150, width), matrix, out)
    return out, torch.float32


def random_int8_rows(rig: Rig, rows: int, width: int) -> Tensor:
    out = torch.zeros(rows, Layout(Type.I8, rows, width).row_bytes, dtype=torch.int8)
    Kernels().quantize_activations(torch.tensor(rig.random.standard_normal((rows, width)) / width**0.25), out)
    return out.to(rig.device)


def _int8_matrix(rows: Tensor, width: int) -> Matrix:
    return Matrix(Layout(Type.I8, len(rows), width), rows.view(torch.uint8).flatten())


def _dequantized(rows: Tensor, width: int) -> Tensor:
    out = torch.empty(len(rows), width)
    Kernels().dequantize(_int8_matrix(rows.cpu(), width), out)
    return out
