"""Expansion of weights, and products with them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headrace.formats.types import Type, dequantize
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
from headrace.kernels.reference.elementwise import apply_activation, precise
from headrace.kernels.reference.moe import tile_range


class ProductKernels:
    def dequantize(self, matrix: Matrix, out: Tensor) -> None:
        """The matrix's values, [rows, width]; or, if `out` is int8, its rows in the I8 layout."""
        if out.dtype == torch.int8:
            values = torch.empty(matrix.layout.rows, matrix.layout.width)
            self.dequantize(matrix, values)
            self.quantize_activations(values, out)
        else:
            out.copy_(_values(matrix))

    def quantize_activations(self, x: Tensor, out: Tensor, window: TileWindow | None = None) -> None:
        """Activations in the I8 layout, for a product with an I8 matrix. Only a `window`'s rows, if given."""
        rows = slice(len(tile_range(window)) * window.tiling.tile_rows if window else None)
        steps, scales = _integer_parts(out[rows], x.shape[1])
        groups = x[rows].float().reshape(steps.shape)
        scales.copy_(groups.abs().amax(-1, keepdim=True) / 127)
        steps.copy_((groups / scales).nan_to_num().add(0.5).floor())

    def dequantize_experts(self, stack: ExpertMatrices, counts: Tensor, out: Tensor) -> None:
        """Values [experts, rows, width] of the experts with a count. The others need not be present."""
        for index in counts.nonzero().flatten().tolist():
            self.dequantize(stack.at(int(stack.addresses[index])), out[index])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = NO_AFFINE) -> None:
        """x @ matrix.T. Either tensor may be some columns of a wider one.

        If x is [tokens, heads, width], each head has its own share of the matrix's rows.
        """
        x = _inputs(x, matrix.layout, out)
        if x.dim() == 2:
            product = self._matmul(x, matrix)
        else:
            heads, rows = out.shape[1:]
            shares = [self._matmul(x[:, head], matrix.slice_rows(head * rows, rows)) for head in range(heads)]
            product = torch.cat(shares, 1)
        out.copy_(finished(product, affine, 0).view(out.shape))

    def fused_gemv(self, x: Tensor, products: Sequence[LinearArgs]) -> None:
        """Of a step's inputs, each with the bits that it would get alone. No output may overlap them."""
        for product in products:
            self.linear(x, *product)

    def expert_up(
        self,
        x: Tensor,
        activation: Activation,
        gate: ExpertMatrices | None,
        up: ExpertMatrices,
        window: TileWindow,
        out: Tensor,
    ) -> None:
        """The hidden values of each row of the window, whose inputs are gathered from x [tokens, width]."""
        for expert, rows, tokens in tiles_of(window):
            inputs = _inputs(x if len(tokens) == len(x) else x[tokens], up.layout, out)
            gates = self._ask(expert, inputs, gate, window) if gate else None
            out[rows] = apply_activation(activation, gates, self._ask(expert, inputs, up, window))

    def expert_down(self, x: Tensor, down: ExpertMatrices, window: TileWindow, out: Tensor) -> None:
        """down x for each row of the window."""
        for expert, rows, _ in tiles_of(window):
            out[rows] = self._ask(expert, _inputs(x[rows], down.layout, out), down, window)

    def _ask(self, expert: int, x: Tensor, stack: ExpertMatrices, window: TileWindow) -> Tensor:
        matrix = stack.at(int(stack.addresses[expert - window.experts.start]))
        return finished(self._matmul(x, matrix), stack.affine, expert)

    def _matmul(self, x: Tensor, matrix: Matrix) -> Tensor:
        return batch_invariant_matmul(x, _values(matrix).to(x.dtype))


def batch_invariant_matmul(x: Tensor, values: Tensor) -> Tensor:
    """x @ values.T, such that each of a few tokens gets the bits that it would get alone."""
    if 1 < len(x) <= MAX_GEMV_TOKENS:
        return torch.cat([row @ values.T for row in x.split(1)])
    return x @ values.T


def finished(product: Tensor, affine: Affine, expert: int | list[int]) -> Tensor:
    """`product` is [tokens, rows], by one expert or by one for each token."""
    if affine.scale is not None:
        product *= affine.scale[:, None][expert]
    if affine.bias is not None:
        product += affine.bias.view(-1, product.shape[1])[expert]
    return product


def tiles_of(window: TileWindow) -> Iterator[tuple[int, slice, list[int]]]:
    """For each tile: its expert, its real rows in the window, and their tokens."""
    tiles, size = tile_range(window), window.tiling.tile_rows
    experts = window.tiling.expert_of_tile[tiles.start : tiles.stop].tolist()
    padded = window.tiling.token_of_row.view(-1, size)[tiles.start : tiles.stop].tolist()
    for number, (expert, row_tokens) in enumerate(zip(experts, padded, strict=True)):
        tokens = [token for token in row_tokens if token >= 0]
        yield expert, slice(number * size, number * size + len(tokens)), tokens


def _integer_parts(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Views of I8 rows: steps [rows, groups, group] and scales [rows, groups, 1]."""
    steps = rows[:, :width].unflatten(1, (-1, Layout(Type.I8, 1, width).group))
    return steps, rows[:, width:].view(torch.float32)[:, : steps.shape[1], None]


def _inputs(x: Tensor, layout: Layout, out: Tensor) -> Tensor:
    if x.dtype != torch.int8:
        return precise(x, out)
    steps, scales = _integer_parts(x, layout.width)
    return (steps * precise(scales, out)).flatten(1)


def _values(matrix: Matrix) -> Tensor:
    layout, data = matrix.layout, matrix.data
    if layout.type is Type.I8:
        return torch.mul(*_integer_parts(data.view(torch.int8).view(layout.rows, -1), layout.width)).flatten(
            1
        )
    if layout.type in FLOAT_DTYPES:
        return data.view(FLOAT_DTYPES[layout.type]).view(layout.rows, layout.width)
    blocks = data.cpu().numpy().reshape(layout.rows, layout.row_bytes)
    return torch.from_numpy(dequantize(blocks, layout.type)).to(data.device)
