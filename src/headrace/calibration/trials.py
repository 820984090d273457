"""The microbenchmarks of calibration: each important kernel, on random operands of a typical model's shapes.

On a GPU each trial takes several times as long as its launch, and together they take about 1 GiB.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels import operands as op
from headrace.kernels.backend import Backend
from headrace.kernels.operands import FLOAT_DTYPES, FLOAT_TYPES, SSM_CHUNK, Layout
from headrace.planner.footprint import MoESpec
from headrace.planner.kernel_costs import KernelCost, Slices
from headrace.planner.workspace import max_tiles, tile_rows

TOP_K, GROUPS = 8, 4
CHAIN = 64  # small kernels, in one trial


class Scale(NamedTuple):
    tokens: int
    width: int
    hidden: int
    experts: int
    heads: int
    types: tuple[Type, ...]
    attention: tuple[tuple[int, int], ...]  # (head size, cached tokens)
    seconds: float  # that each trial is timed for


GPU_SCALE = Scale(
    4096, 2048, 768, 128, 16,
    (Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.MXFP4),
    ((64, 0), (128, 0), (256, 0), (512, 0), (576, 0), (64, 16384), (128, 16384), (256, 16384)),
    0.09,
)  # fmt: skip
CPU_SCALE = Scale(256, 768, 256, 8, 4, (Type.Q8_0,), ((128, 0),), 0.003)


class Trial(NamedTuple):
    rate: str  # the only rate that its cost needs and no earlier trial has found
    run: Callable[[], object]
    cost: Callable[[KernelCost], object]  # adds the same work to a `KernelCost`
    in_graph: bool = False  # its kernels are shorter than their launches


class Trials:
    def __init__(self, backend: Backend, scale: Scale) -> None:
        self._backend, self._kernels, self._scale = backend, backend.kernels, scale
        self._floats = partial(self._normal, torch.float32)
        self._halves = partial(self._normal, backend.dtype)
        self._plain = FLOAT_TYPES[backend.dtype], FLOAT_TYPES[backend.ffn_dtype]
        self._spec = MoESpec(scale.experts, TOP_K, 0, 0, 0)

    def __iter__(self) -> Iterator[Trial]:
        tokens, width, *_ = scale = self._scale
        yield self._call("memory", "add", *self._floats(2, tokens, 2 * width))
        yield self._linear("dense", self._halves(tokens, width), self._plain[0])
        quantized = self._weights(Layout(Type.I8, tokens, width)).view(torch.int8).view(tokens, -1)
        yield self._linear("integer", quantized, Type.I8)
        yield self._sort(4 * tokens)
        yield self._combine()
        yield self._experts("grouped", tokens, *self._plain)
        for type in scale.types:
            yield self._dequantize(type)
            yield self._experts(f"decode {type.name}", tokens // 8, type, type)
        for size, past in scale.attention:
            yield self._attention(size, past)
        yield from self._recurrent()
        yield from map(self._large_gemv, scale.types)
        if self._backend.tensor_cores:
            yield from self._small_kernels()

    def idle_launch(self) -> Callable[[], object]:
        """Return a launch on a window past the end, which costs only the host."""
        _, window, hidden, outputs = self._routed(self._scale.tokens)
        down = self._matrices(Layout(self._plain[1], self._scale.width, self._scale.hidden))
        return lambda: self._kernels.expert_down(hidden, down, replace(window, skip=window.tiles), outputs)

    def _call(self, rate: str, name: str, *arguments: Any, past: int = 0) -> Trial:
        first = tuple(value[:1] if isinstance(value, Tensor) else value for value in arguments)
        run = partial(getattr(self._kernels, name), *arguments)
        slices = Slices(range(past, past + self._scale.tokens))
        return Trial(rate, run, lambda cost: cost.call((name, first), slices))

    def _linear(self, rate: str, x: Tensor, type: Type) -> Trial:
        layout = Layout(type, 2 * self._scale.width, self._scale.width)
        matrix = op.Matrix(layout, self._weights(layout))
        return self._call(rate, "linear", x, matrix, self._halves(len(x), layout.rows))

    def _sort(self, tokens: int) -> Trial:
        routing, tiling = self._sorted(tokens)
        run = partial(self._kernels.sort, routing, tiling)
        return Trial("sort", run, lambda cost: cost.sort(routing.numel(), self._scale.experts))

    def _combine(self) -> Trial:
        tokens, width, _, experts, *_ = self._scale
        routing, whole, _, outputs = self._routed(tokens)
        weights, out, size = self._floats(*routing.shape), self._floats(tokens, width), experts // GROUPS
        windows = [replace(whole, experts=range(first, first + size)) for first in range(0, experts, size)]

        def run() -> None:
            for window in windows:
                self._kernels.combine(outputs, weights, window, out)

        return Trial("combine", run, lambda cost: cost.combine(width, tokens, routing.numel(), GROUPS))

    def _experts(self, rate: str, tokens: int, up_type: Type, down_type: Type) -> Trial:
        _, width, size, experts, *_ = self._scale
        layouts = [Layout(up_type, size, width), Layout(up_type, size, width), Layout(down_type, width, size)]
        gate = self._matrices(Layout(up_type, 2 * size, width))._replace(layout=layouts[0])
        up, down = gate._replace(addresses=gate.addresses + gate.layout.nbytes), self._matrices(layouts[2])
        x, (_, window, hidden, outputs) = self._halves(tokens, width), self._routed(tokens)
        tiles = int(window.tiling.first_tile[-1])

        def run() -> None:
            self._kernels.expert_up(x, "swiglu", gate, up, window, hidden)
            self._kernels.expert_down(hidden, down, window, outputs)

        return Trial(rate, run, lambda cost: cost.experts(self._spec, layouts, tokens, experts, tiles, 1))

    def _dequantize(self, type: Type) -> Trial:
        _, width, size, experts, *_ = self._scale
        matrices = self._matrices(Layout(type, size, width))
        counts, out = torch.ones_like(matrices.addresses).int(), self._halves(experts, size, width)
        run = partial(self._kernels.dequantize_experts, matrices, counts, out)
        return Trial(f"expand {type.name}", run, lambda cost: cost.dequantize(matrices.layout, experts))

    def _attention(self, size: int, past: int) -> Trial:
        tokens, heads, latent = self._scale.tokens, self._scale.heads, size > 512
        stored = self._normal(torch.float16, 2, past + tokens, 1 if latent else 2, size)
        keys, values = map(op.KVTensor, stored)
        q, out = self._halves(tokens, heads, size), self._halves(tokens, heads, min(size, 512))
        kv = keys, keys.head_prefix(512) if latent else values
        rate, params = f"{'prefix' if past else 'attend'} {size}", op.AttentionParams(size**-0.5)
        return self._call(rate, "attend", q, *kv, self._slices(past), params, out, past=past)

    def _recurrent(self) -> Iterator[Trial]:
        floats, halves, slices = self._floats, self._halves, self._slices(0)
        tokens, heads, size = self._scale.tokens, 2 * self._scale.heads, 128
        decay = op.Decay(floats(tokens, heads), floats(heads), -floats(heads).abs() / 64)
        states, out = floats(1, heads, size, size), halves(tokens, heads, size)
        scratch = halves(tokens, heads, 2, SSM_CHUNK), floats(tokens, heads)
        inputs = halves(tokens, 2 * heads, size) / size**0.5, floats(tokens, heads), decay, False
        yield self._call("delta_rule", "delta_rule", *inputs, states, slices, scratch, out)
        xbc, out = halves(tokens, 3 * heads // 2 * size), floats(tokens, heads, size)
        yield self._call("scan", "scan", xbc, decay, floats(heads), states, slices, out)

    def _large_gemv(self, type: Type) -> Trial:
        layout = Layout(type, 32 * self._scale.tokens, self._scale.width)
        x, out = self._halves(1, layout.width), self._floats(1, layout.rows)
        linears = [op.LinearArgs(op.Matrix(layout, self._weights(layout)), out)]

        def run() -> None:
            with self._backend.forward_scope(1):
                self._kernels.fused_gemv(x, linears)

        return Trial(f"gemv {type.name}", run, lambda cost: cost.gemv(layout, launches=0))

    def _small_kernels(self) -> Iterator[Trial]:
        """Chains of a decode step's kernels. The matrices together are too large for a GPU's cache."""
        width = self._scale.width
        layout, x, out = Layout(Type.Q8_0, width, width), self._halves(1, width), self._floats(1, width)
        linears = [op.LinearArgs(op.Matrix(layout, self._weights(layout)), out) for _ in range(CHAIN)]
        norm = partial(self._kernels.rms_norm, self._floats(1, width), self._floats(width), 1e-6, x)

        def norms() -> None:
            for _ in range(CHAIN):
                norm()

        def gemvs() -> None:
            for linear in linears:
                norm()
                self._kernels.fused_gemv(x, [linear])

        def cost_of_gemvs(cost: KernelCost) -> None:
            cost.small_kernels(CHAIN)
            cost.gemv(layout, CHAIN, CHAIN)

        yield Trial("graph", norms, lambda cost: cost.small_kernels(CHAIN), in_graph=True)
        yield Trial("gemvs", gemvs, cost_of_gemvs, in_graph=True)

    def _sorted(self, tokens: int) -> tuple[Tensor, op.ExpertTiling]:
        count = self._scale.experts
        routing = self._floats(tokens, count).topk(TOP_K).indices.sort().values.int()
        rows, tiles = tile_rows(self._spec, tokens), max_tiles(self._spec, tokens, count)
        sizes = count + 1, count, tiles, tiles * rows, routing.shape
        tiling = op.ExpertTiling(rows, *(routing.new_zeros(size) for size in sizes))
        self._kernels.sort(routing, tiling)
        return routing, tiling

    def _routed(self, tokens: int) -> tuple[Tensor, op.TileWindow, Tensor, Tensor]:
        """Return random routing, a window on all of it, and buffers for its hidden values and outputs."""
        (routing, tiling), scale = self._sorted(tokens), self._scale
        rows = partial(self._normal, self._backend.ffn_dtype, len(tiling.token_of_row))
        window = op.TileWindow(tiling, range(scale.experts), 0, len(tiling.expert_of_tile))
        return routing, window, rows(scale.hidden), rows(scale.width)

    def _matrices(self, layout: Layout) -> op.ExpertMatrices:
        """The groups share their bytes, which are still too many for a GPU's cache."""
        distinct = self._scale.experts // GROUPS
        store = self._weights(layout._replace(rows=distinct * layout.rows))
        addresses = torch.arange(distinct, device=store.device).repeat(GROUPS) * layout.nbytes
        return op.ExpertMatrices(layout, store, addresses)

    def _weights(self, layout: Layout) -> Tensor:
        """Random bytes, in a range that keeps any scale among them modest."""
        if dtype := FLOAT_DTYPES.get(layout.type):
            return self._normal(dtype, layout.rows * layout.width).div_(layout.width**0.5).view(torch.uint8)
        return torch.randint(0x20, 0x30, (layout.nbytes,), dtype=torch.uint8, device=self._backend.device)

    def _slices(self, past: int) -> op.SliceTable:
        sole = op.SequenceSlice(0, self._scale.tokens, 0, past, 0, 0)
        table = torch.tensor([sole], dtype=torch.int32, device=self._backend.device)
        return op.SliceTable(table, sole.tokens, sole)

    def _normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Random values: on zeros, a GPU draws less power and so runs faster."""
        return torch.randn(shape, dtype=dtype, device=self._backend.device)
