"""Problems for products in int8. Both sides are given the same integers, so that only the sums differ."""

import numpy as np
import torch
from torch import Tensor

from headrace.bench.kernel_checks.rig import Result, Rig
from headrace.formats.types import Type
from headrace.kernels.operands import Activation, ExpertMatrices, Layout, Matrix, TileWindow
from headrace.kernels.reference import Kernels


def round_rows(rig: Rig, width: int) -> Result:
    """Values that int8 holds exactly, so that no step can rightly fall either way."""
    layout = Layout(Type.I8, 70, width)
    steps = rig.random.integers(-127, 128, (70, width // layout.group, layout.group))
    steps[..., 3] = 127 * (np.arange(70)[:, None] > 0)
    steps[0] = 0
    x = rig.tensor(
        np.reshape(steps * 2.0 ** rig.random.integers(-9, 3, (*steps.shape[:2], 1)), (70, -1)), rig.ffn_dtype
    )
    out = rig.tensor(np.zeros((70, layout.row_bytes)), torch.int8)
    rig.kernels.quantize_activations(x, out)
    return _decoded(out, width), torch.float32


def expand_to_integers(rig: Rig, type: Type) -> Result:
    """One step in 127 may differ, where a value lies halfway. The tolerance of bfloat16 is two."""
    out = rig.tensor(np.zeros((37, Layout(Type.I8, 37, 768).row_bytes)), torch.int8)
    rig.kernels.dequantize(rig.matrix(Layout(type, 37, 768)), out)
    return _decoded(out, 768), torch.bfloat16


def integer_linear(rig: Rig, width: int) -> Result:
    matrix = Matrix(Layout(Type.I8, 272, width), _random_rows(rig, 272, width).view(torch.uint8).flatten())
    out = rig.poisoned(torch.float32, 150, 272)
    rig.kernels.linear(_random_rows(rig, 150, width), matrix, out)
    return out, torch.float32


def integer_experts(rig: Rig, gated: bool) -> Result:
    count, width, layout = 4, 256, Layout(Type.I8, 96, 256)
    store = _random_rows(rig, 2 * count * layout.rows, width).view(torch.uint8).flatten()
    addresses = rig.tensor(rig.random.permutation(2 * count).reshape(count, 2) * layout.nbytes, torch.int64)
    first, second = (ExpertMatrices(layout, store, column) for column in addresses.unbind(1))
    tiling = rig.tiling(rig.routing(360, count, 2), count)
    window, rows = TileWindow(tiling, range(count), 0, len(tiling.expert_of_tile)), len(tiling.token_of_row)
    hidden, answers = rig.poisoned(torch.float32, 2, rows, layout.rows)
    activation: Activation = "swiglu" if gated else "squared_relu"
    rig.kernels.expert_up(
        _random_rows(rig, 360, width), activation, first if gated else None, second, window, hidden
    )
    rig.kernels.expert_down(_random_rows(rig, rows, width), first, window, answers)
    return torch.cat([hidden, answers], 1)[tiling.row_of_pair.flatten() % rows], torch.float32


def _random_rows(rig: Rig, rows: int, width: int) -> Tensor:
    out = torch.zeros(rows, Layout(Type.I8, rows, width).row_bytes, dtype=torch.int8)
    Kernels().quantize_activations(torch.tensor(rig.random.standard_normal((rows, width)) / width**0.25), out)
    return out.to(rig.device)


def _decoded(rows: Tensor, width: int) -> Tensor:
    out = torch.empty(len(rows), width)
    Kernels().dequantize(
        Matrix(Layout(Type.I8, len(rows), width), rows.cpu().view(torch.uint8).flatten()), out
    )
    return out
