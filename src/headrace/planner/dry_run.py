"""Runs the layers on meta tensors, to find their scratch memory and the kernels that they call.

No layer has to declare its needs, so none can declare them wrongly.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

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
from headrace.layers.weights import State, Vector, Weight
from headrace.models.model import Model

KernelCall = tuple[str, tuple[Any, ...]]  # the kernel's name and arguments
_Handle = TypeVar("_Handle")
_Bound = TypeVar("_Bound")


class DryRun:
    def __init__(self, model: Model, backend: Backend) -> None:
        loader = model.loader
        arrays = _Watched[Vector | State, Tensor]({vector: _meta(vector.size) for vector in loader.vectors})
        arrays |= {state: _meta(1, *state.shape, dtype=state.dtype) for state in loader.states}
        self._model, self._calls = model, list[KernelCall]()
        self._backend = replace(backend, kernels=KernelRecorder(self._calls))
        self._matrices = _Watched[Weight, Matrix]({w: Matrix(w.layout, _meta(0)) for w in loader.matrices})
        self._bindings = Bindings(self._matrices, arrays)
        self.matrices_before_experts: list[set[Weight]] = []  # that each layer's `mix` and `route` use
        self.matrices_after_experts: list[set[Weight]] = []  # that each one's `finish` uses
        first_of_kind: dict[object, int] = {}
        # For each layer, the index of the first that calls the same kernels with the same shapes.
        self.first_alike: list[int] = []
        self.arrays_used: list[set[Vector | State]] = []  # by each layer
        for index, layer in enumerate(model.layers):
            arrays.used, self._matrices.used, self._finishing = set(), set(), set[Weight]()
            self.first_alike.append(first_of_kind.setdefault(self._kind(layer), index))
            self.arrays_used.append(set(arrays.used))
            self.matrices_before_experts.append(set(self._matrices.used))
            self.matrices_after_experts.append(set(self._finishing))
        self.distinct_layers = tuple(first_of_kind.values())

    def chunk_bytes(self, tokens: int) -> int:
        layers = [self._model.layers[index] for index in self.distinct_layers]
        peaks = [self._peak(lambda ops, layer=layer: self._layer(ops, layer, tokens)) for layer in layers]
        return max(self._peak(lambda ops: self._embed(ops, tokens)), *peaks)

    def head_bytes(self, rows: int) -> int:
        if not (model := self._model).embeddings:  # a part of a model has both ends or neither
            return 0
        return self._peak(
            lambda ops: model.logits(ops, ops.scratch.alloc(torch.float32, rows, *model.hidden_shape))
        )

    def calls(self, layer: Layer | None) -> list[KernelCall]:
        """Record one token's kernel calls in a layer, but for its routed experts. None is the LM head."""
        self._calls.clear()
        if layer:
            self._peak(lambda ops: self._layer(ops, layer, 1))
        else:
            self.head_bytes(1)
        return list(self._calls)

    def bytes_outside_arena(self) -> int:
        """The most that any kernel allocates for itself."""
        calls = [call for index in self.distinct_layers for call in self.calls(self._model.layers[index])]
        attentions = [arguments for name, arguments in calls if name == "attend"]
        sizes = [
            prefix.workspace_bytes(q) for q, k, v, _, params, _ in attentions if prefix.supports(k, v, params)
        ]
        return max(sizes, default=0)

    def _kind(self, layer: Layer) -> object:
        experts = layer.experts
        matrices = [(part.weight.layout, bool(part.scale), bool(part.bias)) for part in experts.projections]
        return _signature((*self.calls(layer), *matrices, experts.count, experts.top_k, experts.activation))

    def _peak(self, run: Callable[..., object]) -> int:
        scratch = Scratch(_meta(1 << 50, dtype=torch.uint8))
        run(Ops(self._backend, self._bindings, scratch, None))
        return scratch.peak

    def _embed(self, ops: Ops, tokens: int) -> None:
        tables = filter(None, (*self._model.embeddings, self._model.ngrams))
        layouts = [table.layout._replace(rows=tokens) for table in tables]
        rows = [Matrix(layout, ops.scratch.alloc(torch.uint8, layout.nbytes)) for layout in layouts]
        if rows:
            self._model.embed(ops, rows, _meta(tokens, *self._model.hidden_shape))

    def _layer(self, ops: Ops, layer: Layer, tokens: int) -> None:
        x, index = _meta(tokens, *self._model.hidden_shape), _meta(tokens, dtype=torch.int64)
        slices = SliceTable(_meta(1, len(SequenceSlice._fields)), tokens)
        batch, experts = Batch(index, index, index, slices, slices), _meta(tokens, layer.experts.top_k)
        routing = Routing(_meta(tokens, layer.experts.width, dtype=ops.dtype), experts, experts)
        with ops.scratch.scope():
            layer.mix(ops, x, batch)
        with ops.scratch.scope():
            layer.route(ops, x, batch, routing)
        before, self._matrices.used = self._matrices.used, self._finishing
        with ops.scratch.scope():
            layer.finish(ops, x, batch, _meta(tokens, layer.experts.width))
        self._matrices.used = before


class _Watched(dict[_Handle, _Bound]):
    used: set[_Handle]

    def __getitem__(self, handle: _Handle) -> _Bound:
        self.used.add(handle)
        return super().__getitem__(handle)


class KernelRecorder(Kernels):
    def __init__(self, calls: list[KernelCall]) -> None:
        self._calls = calls

    def __getattribute__(self, name: str) -> Any:
        if name == "fused_gemv":  # runs for real, so that each of its matrices is recorded as a `linear`
            return object.__getattribute__(self, name)
        calls = object.__getattribute__(self, "_calls")
        return lambda *arguments, **keywords: calls.append((name, (*arguments, *keywords.items())))


def _signature(value: object) -> object:
    """Reduce arguments to what selects a kernel's binary."""
    if isinstance(value, tuple):
        return tuple(map(_signature, value))
    if isinstance(value, Tensor):
        return value.dtype, value.shape
    return None if isinstance(value, float | SliceTable) else value


def _meta(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
