"""A model's needs in bytes, from its header alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from headrace.blocks.experts import Experts, Routing
from headrace.blocks.ops import Batch, Ops, Places
from headrace.blocks.scratch import ALIGNMENT, Scratch, aligned
from headrace.blocks.weights import State, Vector
from headrace.kernels.backend import Backend
from headrace.kernels.operands import Layout, Matrix, Span, Spans
from headrace.kernels.reference import Kernels
from headrace.models.model import Model

CARRY_SLOTS = 16  # states of recurrent blocks: the empty one, the sequences' and their snapshots


@dataclass(frozen=True)
class Bank:
    """One layer's experts."""

    count: int
    chosen: int
    expert_bytes: int  # in the cache or the ring
    expanded_bytes: int  # as 16-bit values; 0 where kernels never expand
    row_bytes: int  # of one (token, expert) pair's hidden values and answer


@dataclass(frozen=True)
class Line:
    """Bytes that grow with a count of tokens."""

    base: int
    slope: int

    def __call__(self, tokens: int) -> int:
        return self.base + self.slope * tokens


@dataclass(frozen=True)
class Footprint:
    weights: int  # all but the experts and the embeddings
    state: Line  # by the context
    carried: Line  # by the tokens of a pass: what lives from one step of a layer to the next
    piece: Line  # by the tokens of a piece: a step's own scratch
    head: Line  # by the rows of logits
    banks: tuple[Bank, ...]

    @property
    def expert_bytes(self) -> int:
        return sum(bank.count * bank.expert_bytes for bank in self.banks)


def stored_layouts(experts: Experts) -> dict[str, Layout]:
    """One expert's share of each tensor that holds experts: two if gate and up are fused, else three."""
    return {w.tensor.name: w.layout._replace(rows=w.tensor.shape[-2]) for w in experts.matrices}


def measure(model: Model, backend: Backend) -> Footprint:
    source = model.source
    weights = sum(aligned(matrix.layout.nbytes) for matrix in source.matrices)
    weights += sum(aligned(4 * vector.size) for vector in source.vectors)
    size = {"token": 0, "sequence": 0}
    for state in source.states:
        size[state.per] += math.prod(state.shape) * state.dtype.itemsize
    banks = tuple(_bank(layer.experts, backend) for layer in model.layers)
    width = max(layer.experts.width for layer in model.layers)
    residual, inputs, answer = 4 * math.prod(model.carried_shape), backend.narrow.itemsize * width, 4 * width
    choices = 8 * max(bank.chosen for bank in banks)
    indices = 3 * 8 + 4 * len(Span._fields)  # at worst each token is a span
    rehearsal = _Rehearsal(model, backend)
    return Footprint(
        weights,
        state=Line(CARRY_SLOTS * size["sequence"] + len(source.states) * ALIGNMENT, size["token"]),
        carried=Line(8 * ALIGNMENT, residual + inputs + answer + choices + indices),
        piece=rehearsal.scratch_of(rehearsal.piece),
        head=rehearsal.scratch_of(rehearsal.head),
        banks=banks,
    )


def _bank(experts: Experts, backend: Backend) -> Bank:
    expanded = (2 * backend.narrow.itemsize + backend.wide.itemsize) * experts.width * experts.hidden
    return Bank(
        experts.count,
        experts.chosen,
        expert_bytes=sum(aligned(part.nbytes) for part in stored_layouts(experts).values()),
        expanded_bytes=expanded if backend.tensor_cores else 0,
        row_bytes=(experts.hidden + experts.width) * backend.wide.itemsize,
    )


class _IdleKernels(Kernels):
    def __getattribute__(self, name: str) -> Any:
        return lambda *arguments, **keywords: None


def _shape_only(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


class _Rehearsal:
    """Runs the blocks on tensors without memory and sees how much scratch they take.

    No block has to state its needs, and so none can state them wrongly.
    """

    def __init__(self, model: Model, backend: Backend) -> None:
        self._model = model
        self._backend = replace(backend, kernels=_IdleKernels())
        source = model.source
        arrays: dict[Vector | State, Tensor] = {vector: _shape_only(vector.size) for vector in source.vectors}
        arrays |= {state: _shape_only(1, *state.shape, dtype=state.dtype) for state in source.states}
        self._places = Places({w: Matrix(w.layout, _shape_only(0)) for w in source.matrices}, arrays)

    def scratch_of(self, step: Callable[[Ops, int], None]) -> Line:
        def peak(tokens: int) -> int:
            scratch = Scratch(_shape_only(1 << 50, dtype=torch.uint8))
            step(Ops(self._backend, self._places, scratch, None), tokens)
            return scratch.peak

        # One token shows what is fixed and what alignment wastes; at ALIGNMENT tokens nothing is wasted.
        return Line(peak(1), -(-peak(ALIGNMENT) // ALIGNMENT))

    def piece(self, ops: Ops, tokens: int) -> None:
        x, index = _shape_only(tokens, *self._model.carried_shape), _shape_only(tokens, dtype=torch.int64)
        batch = Batch(index, index, index, Spans(_shape_only(1, len(Span._fields)), tokens))
        with ops.scratch.scope():
            layout = self._model.embeddings.layout._replace(rows=tokens)
            self._model.embed(ops, Matrix(layout, ops.scratch.take(torch.uint8, layout.nbytes)), x)
        for layer in self._model.layers:
            answer, choices = (
                _shape_only(tokens, layer.experts.width),
                _shape_only(tokens, layer.experts.chosen),
            )
            routing = Routing(_shape_only(*answer.shape, dtype=ops.narrow), choices, choices)
            with ops.scratch.scope():
                layer.mix(ops, x, batch)
            with ops.scratch.scope():
                layer.route(ops, x, batch, routing)
            with ops.scratch.scope():
                layer.finish(ops, x, routing, answer)

    def head(self, ops: Ops, rows: int) -> None:
        self._model.logits(ops, ops.scratch.take(torch.float32, rows, *self._model.carried_shape))
