"""Problems for products with weights, and for routing tokens to them."""

from itertools import starmap

import numpy as np
import torch

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import (
    Affine,
    Layout,
    LinearArgs,
)


def expand(rig: Rig, type: Type) -> Result:
    out = rig.poisoned(torch.float32, 37, 768)
    rig.kernels.dequantize(rig.matrix(Layout(type, 37, 768)), out)
    return out, None


def linear(rig: Rig, type: Type, tokens: int, width: int = 512, rows: int = 272) -> Result:
    out = rig.poisoned(torch.float32, tokens, rows + 32)[:, 16:-16]
    rig.kernels.linear(rig.normal(rig.dtype, tokens, width), rig.matrix(Layout(type, rows, width)), out)
    return out, rig.dtype


def fused_gemv(rig: Rig, tokens: int) -> Result:
    """Of three types, from rows that are not aligned."""
    x, out = rig.normal(rig.dtype, tokens, 772)[:, 4:], rig.poisoned(torch.float32, tokens, 75)
    kinds = zip((Type.Q4_K, Type.F32, Type.Q8_0), out.split([37, 1, 37], 1), strict=True)
    parts = [(rig.matrix(Layout(type, part.shape[1], 768)), part) for type, part in kinds]
    rig.kernels.fused_gemv(
        x, [LinearArgs(*parts[0], random_affine(rig, 1, 37)), *starmap(LinearArgs, parts[1:])]
    )
    return out, torch.float32


def linear_by_head(rig: Rig, type: Type, tokens: int) -> Result:
    x, out = (
        rig.normal(rig.dtype, tokens, 3, 96)[..., :64],
        rig.poisoned(rig.dtype, tokens, 3, 96)[..., 16:],
    )
    rig.kernels.linear(x, rig.matrix(Layout(type, 3 * 80, 64)), out, random_affine(rig, 1, 3 * 80))
    return out, rig.dtype


def expand_experts(rig: Rig, type: Type) -> Result:
    stack, _ = rig.expert_matrices(3, Layout(type, 21, 256), Layout(type, 21, 256))
    stack.addresses[1] = -1 << 40  # absent, and not to be touched
    out = rig.normal(torch.float32, 3, 21, 256)
    rig.kernels.dequantize_experts(stack, rig.tensor(np.array([2, 0, 1]), torch.int32), out)
    return out, None


def random_affine(rig: Rig, experts: int, rows: int) -> Affine:
    return Affine(3 + rig.normal(torch.float32, experts) / 2, 3 * rig.normal(torch.float32, experts * rows))
