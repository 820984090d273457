"""Dequantization, dense GEMM and the experts' grouped GEMM."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.operands import (
    FLOAT_DTYPES,
    MAX_GEMV_TOKENS,
    NO_AFFINE,
    Activation,
    Affine,
    ExpertMatrices,
    Layout,
    LinearArgs,
    Matrix,
    TileWindow,
)
from headrace.kernels.quant.reference import dequantize
from headrace.kernels.reference.elementwise import apply_activation, precise
from headrace.kernels.reference.moe import tile_range


class GemmKernels:
    def dequantize(self, matrix: Matrix, out: Tensor) -> None:
        """Writes the matrix's values [rows, width] or, if `out` is int8, its rows in the I8 layout."""
        if out.dtype == torch.int8:
            values = torch.empty(matrix.layout.rows, matrix.layout.width)
            self.dequantize(matrix, values)
            self.quantize_activations(values, out)
        else:
            out.copy_(_dequantized(matrix))

    def quantize_activations(self, x: Tensor, out: Tensor, window: TileWindow | None = None) -> None:
        """Writes x in the I8 layout, for a GEMM with an I8 matrix. With a `window`, only its rows."""
        rows = slice(len(tile_range(window)) * window.tiling.tile_rows if window else None)
        quants, scales = _int8_views(out[rows], x.shape[1])
        groups = x[rows].float().reshape(quants.shape)
        scales.copy_(groups.abs().amax(-1, keepdim=True) / 127)
        quants.copy_((groups / scales).nan_to_num().add(0.5).floor())

    def dequantize_experts(self, matrices: ExpertMatrices, counts: Tensor, out: Tensor) -> None:
        """Writes [experts, rows, width], skipping experts with a count of 0, which need not be in memory."""
        for index in counts.nonzero().flatten().tolist():
            self.dequantize(matrices.at(int(matrices.addresses[index])), out[index])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE) -> None:
        """out = x @ matrix.T. Either tensor may be a column slice of a wider one.

        If x is [tokens, heads, width], the matrix's rows are divided among the heads.
        """
        x = _inputs(x, matrix.layout, out)
        if x.dim() == 2:
            product = self._matmul(x, matrix)
        else:
            heads, rows = out.shape[1:]
            parts = [self._matmul(x[:, head], matrix.slice_rows(head * rows, rows)) for head in range(heads)]
            product = torch.cat(parts, 1)
        out.copy_(_epilogue(product, affine, 0).view(out.shape))

    def fused_gemv(self, x: Tensor, linears: Sequence[LinearArgs]) -> None:
        """Batch-invariant `linear` of one input with several matrices. No output may overlap the input."""
        for arguments in linears:
            self.linear(x, *arguments)

    def expert_up(
        self,
        x: Tensor,
        activation: Activation,
        gate: ExpertMatrices | None,
        up: ExpertMatrices,
        window: TileWindow,
        out: Tensor,
    ) -> None:
        """activation(gate x, up x) for each row of the window, gathered from x [tokens, width]."""
        for expert, rows, tokens in _tiles_of(window):
            inputs = _inputs(x if len(tokens) == len(x) else x[tokens], up.layout, out)
            gates = self._project(expert, inputs, gate, window) if gate else None
            out[rows] = apply_activation(activation, gates, self._project(expert, inputs, up, window))

    def expert_down(self, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor) -> None:
        """The down projection of each row of the window."""
        for expert, rows, _ in _tiles_of(window):
            out[rows] = self._project(expert, _inputs(x[rows], down.layout, out), down, window)

    def _project(self, expert: int, x: Tensor, matrices: ExpertMatrices, window: TileWindow) -> Tensor:
        matrix = matrices.at(int(matrices.addresses[expert - window.experts.start]))
        return _epilogue(self._matmul(x, matrix), matrices.affine, expert)

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        return batch_invariant_matmul(x, _dequantized(matrix).to(x.dtype))


def batch_invariant_matmul(x: Tensor, values: Tensor) -> Tensor:
    """x @ values.T. Up to `MAX_GEMV_TOKENS` tokens each get the same bits as they would alone."""
    if 1 < len(x) <= MAX_GEMV_TOKENS:
        return torch.cat([row @ values.T for row in x.split(1)])
    return x @ values.T


def _epilogue(product: Tensor, affine: Affine, expert: int | list[int]) -> Tensor:
    """Applies `affine` to `product` [tokens, rows], computed by one expert or by one for each token."""
    if affine.scale is not None:
        product *= affine.scale[:, None][expert]
    if affine.bias is not None:
        product += affine.bias.view(-1, product.shape[1])[expert]
    return product


def _tiles_of(window: TileWindow) -> Iterator[tuple[int, slice, list[int]]]:
    """Yields each tile's expert, its rows in the window without padding, and their tokens."""
    tiles, size = tile_range(window), window.tiling.tile_rows
    experts = window.tiling.expert_of_tile[tiles.start : tiles.stop].tolist()
    padded = window.tiling.token_of_row.view(-1, size)[tiles.start : tiles.stop].tolist()
    for number, (expert, row_tokens) in enumerate(zip(experts, padded, strict=True)):
        tokens = [token for token in row_tokens if token >= 0]
        yield expert, slice(number * size, number * size + len(tokens)), tokens


def _int8_views(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Splits I8 rows into quants [rows, groups, group] and scales [rows, groups, 1]."""
    quants = rows[:, :width].unflatten(1, (-1, Layout(Type.I8, 1, width).group))
    return quants, rows[:, width:].view(torch.float32)[:, : quants.shape[1], None]


def _inputs(x: Tensor, layout: Layout, out: Tensor) -> Tensor:
    if x.dtype != torch.int8:
        return precise(x, out)
    quants, scales = _int8_views(x, layout.width)
    return (quants * precise(scales, out)).flatten(1)


def _dequantized(matrix: Matrix) -> Tensor:
    layout, data = matrix.layout, matrix.data
    if layout.type is Type.I8:
        return torch.mul(*_int8_views(data.view(torch.int8).view(layout.rows, -1), layout.width)).flatten(1)
    if layout.type in FLOAT_DTYPES:
        return data.view(FLOAT_DTYPES[layout.type]).view(layout.rows, layout.width)
    blocks = data.cpu().numpy().reshape(layout.rows, layout.row_bytes)
    return torch.from_numpy(dequantize(blocks, layout.type)).to(data.device)
