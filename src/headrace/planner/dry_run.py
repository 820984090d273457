"""Running the blocks on tensors without memory, to see what they take and which kernels they call.

No block has to state its needs, and so none can state them wrongly.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from headrace.kernels.backend import Backend
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.operands import Matrix, SequenceSlice, SliceTable
from headrace.kernels.reference import Kernels
from headrace.layers.decoder import Layer
from headrace.layers.moe import Routing
from headrace.layers.ops import Batch, Bindings, Ops
from headrace.layers.scratch import Scratch
from headrace.layers.weights import State, Vector
from headrace.models.model import Model

Calls = list[tuple[str, tuple[Any, ...]]]  # kernels' names and arguments


class DryRun:
    def __init__(self, model: Model, backend: Backend) -> None:
        loader = model.loader
        arrays: dict[Vector | State, Tensor] = {vector: _shape_only(vector.size) for vector in loader.vectors}
        arrays |= {state: _shape_only(1, *state.shape, dtype=state.dtype) for state in loader.states}
        self._model, self._calls = model, Calls()
        self._backend = replace(backend, kernels=_Recorder(self._calls))
        self._places = Bindings({w: Matrix(w.layout, _shape_only(0)) for w in loader.matrices}, arrays)
        first_of_kind: dict[object, int] = {}
        # For each layer, the first that is just like it.
        self.likes = [first_of_kind.setdefault(self._kind(layer), i) for i, layer in enumerate(model.layers)]
        self.distinct_layers = tuple(first_of_kind.values())

    def piece_bytes(self, tokens: int) -> int:
        layers = [self._model.layers[index] for index in self.distinct_layers]
        peaks = [self._peak(lambda ops, layer=layer: self._layer(ops, layer, tokens)) for layer in layers]
        return max(self._peak(lambda ops: self._embed(ops, tokens)), *peaks)

    def head_bytes(self, rows: int) -> int:
        model = self._model
        return self._peak(
            lambda ops: model.logits(ops, ops.scratch.alloc(torch.float32, rows, *model.hidden_shape))
        )

    def calls(self, layer: Layer | None) -> Calls:
        """The kernels that one token takes through a layer, its experts apart, or else through the head."""
        self._calls.clear()
        if layer:
            self._peak(lambda ops: self._layer(ops, layer, 1))
        else:
            self.head_bytes(1)
        return list(self._calls)

    def loose_bytes(self) -> int:
        """What kernels allocate for themselves, outside the arena."""
        calls = [call for index in self.distinct_layers for call in self.calls(self._model.layers[index])]
        attentions = [arguments for name, arguments in calls if name == "attend"]
        sizes = [
            prefix.workspace_bytes(q) for q, k, v, _, sight, _ in attentions if prefix.supports(k, v, sight)
        ]
        return max(sizes, default=0)

    def _kind(self, layer: Layer) -> object:
        experts = layer.experts
        stacks = [(part.weight.layout, bool(part.scale), bool(part.bias)) for part in experts.projections]
        return _outline((*self.calls(layer), *stacks, experts.count, experts.top_k, experts.activation))

    def _peak(self, step: Callable[..., object]) -> int:
        scratch = Scratch(_shape_only(1 << 50, dtype=torch.uint8))
        step(Ops(self._backend, self._places, scratch, None))
        return scratch.peak

    def _embed(self, ops: Ops, tokens: int) -> None:
        tables = filter(None, (*self._model.embeddings, self._model.ngrams))
        layouts = [table.layout._replace(rows=tokens) for table in tables]
        rows = [Matrix(layout, ops.scratch.alloc(torch.uint8, layout.nbytes)) for layout in layouts]
        self._model.embed(ops, rows, _shape_only(tokens, *self._model.hidden_shape))

    def _layer(self, ops: Ops, layer: Layer, tokens: int) -> None:
        x, index = _shape_only(tokens, *self._model.hidden_shape), _shape_only(tokens, dtype=torch.int64)
        spans = SliceTable(_shape_only(1, len(SequenceSlice._fields)), tokens)
        batch, choices = Batch(index, index, index, spans, spans), _shape_only(tokens, layer.experts.top_k)
        routing = Routing(_shape_only(tokens, layer.experts.width, dtype=ops.dtype), choices, choices)
        with ops.scratch.scope():
            layer.mix(ops, x, batch)
        with ops.scratch.scope():
            layer.route(ops, x, batch, routing)
        with ops.scratch.scope():
            layer.finish(ops, x, batch, _shape_only(tokens, layer.experts.width))


class _Recorder(Kernels):
    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def __getattribute__(self, name: str) -> Any:
        if name == "fused_gemv":  # each counts as a call of its own
            return object.__getattribute__(self, name)
        calls = object.__getattribute__(self, "_calls")
        return lambda *arguments, **keywords: calls.append((name, (*arguments, *keywords.items())))


def _outline(value: object) -> object:
    """All that the choice of a kernel's binary depends on."""
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    return None if isinstance(value, float | SliceTable) else value


def _shape_only(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
