"""Expansion of weights, and products with them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from headrace.formats.types import Type, dequantize
from headrace.kernels.operands import (
    AS_IT_IS,
    FEW_TOKENS,
    FLOAT_DTYPES,
    Activation,
    Affine,
    Layout,
    Matrix,
    Product,
    Stack,
    Window,
)
from headrace.kernels.reference.routing import tile_range
from headrace.kernels.reference.rows import activated, precise


class ProductKernels:
    def expand(self, matrix: Matrix, out: Tensor) -> None:
        """The matrix's values, [rows, width]; or, if `out` is int8, its rows in the I8 layout."""
        if out.dtype == torch.int8:
            values = torch.empty(matrix.layout.rows, matrix.layout.width)
            self.expand(matrix, values)
            self.round_rows(values, out)
        else:
            out.copy_(_values(matrix))

    def round_rows(self, x: Tensor, out: Tensor, window: Window | None = None) -> None:
        """Activations in the I8 layout, for a product with an I8 matrix. Only a `window`'s rows, if given."""
        rows = slice(len(tile_range(window)) * window.tiling.tile_rows if window else None)
        steps, scales = _integer_parts(out[rows], x.shape[1])
        groups = x[rows].float().reshape(steps.shape)
        scales.copy_(groups.abs().amax(-1, keepdim=True) / 127)
        steps.copy_((groups / scales).nan_to_num().add(0.5).floor())

    def expand_experts(self, stack: Stack, counts: Tensor, out: Tensor) -> None:
        """Values [experts, rows, width] of the experts with a count. The others need not be present."""
        for index in counts.nonzero().flatten().tolist():
            self.expand(stack.at(int(stack.addresses[index])), out[index])

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor, affine: Affine = AS_IT_IS) -> None:
        """x @ matrix.T. Either tensor may be some columns of a wider one.

        If x is [tokens, heads, width], each head has its own share of the matrix's rows.
        """
        x = _inputs(x, matrix.layout, out)
        if x.dim() == 2:
            product = self._multiply(x, matrix)
        else:
            heads, rows = out.shape[1:]
            shares = [self._multiply(x[:, head], matrix.slab(head * rows, rows)) for head in range(heads)]
            product = torch.cat(shares, 1)
        out.copy_(finished(product, affine, 0).view(out.shape))

    def linears(self, x: Tensor, products: Sequence[Product]) -> None:
        """Of a step's inputs, each with the bits that it would get alone. No output may overlap them."""
        for product in products:
            self.linear(x, *product)

    def expert_up(
        self, x: Tensor, activation: Activation, gate: Stack | None, up: Stack, window: Window, out: Tensor
    ) -> None:
        """The hidden values of each row of the window, whose inputs are gathered from x [tokens, width]."""
        for expert, rows, tokens in tiles_of(window):
            inputs = _inputs(x if len(tokens) == len(x) else x[tokens], up.layout, out)
            gates = self._ask(expert, inputs, gate, window) if gate else None
            out[rows] = activated(activation, gates, self._ask(expert, inputs, up, window))

    def expert_down(self, x: Tensor, down: Stack, window: Window, out: Tensor) -> None:
        """down x for each row of the window."""
        for expert, rows, _ in tiles_of(window):
            out[rows] = self._ask(expert, _inputs(x[rows], down.layout, out), down, window)

    def _ask(self, expert: int, x: Tensor, stack: Stack, window: Window) -> Tensor:
        matrix = stack.at(int(stack.addresses[expert - window.experts.start]))
        return finished(self._multiply(x, matrix), stack.affine, expert)

    def _multiply(self, x: Tensor, matrix: Matrix) -> Tensor:
        return times(x, _values(matrix).to(x.dtype))


def times(x: Tensor, values: Tensor) -> Tensor:
    """x @ values.T, such that each of a few tokens gets the bits that it would get alone."""
    if 1 < len(x) <= FEW_TOKENS:
        return torch.cat([row @ values.T for row in x.split(1)])
    return x @ values.T


def finished(product: Tensor, affine: Affine, expert: int | list[int]) -> Tensor:
    """`product` is [tokens, rows], by one expert or by one for each token."""
    if affine.scale is not None:
        product *= affine.scale[:, None][expert]
    if affine.bias is not None:
        product += affine.bias.view(-1, product.shape[1])[expert]
    return product


def tiles_of(window: Window) -> Iterator[tuple[int, slice, list[int]]]:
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
