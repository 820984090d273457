"""What the probe times: each of our kernels that matters, on made-up operands of a usual model's shapes.

On a card each trial takes several times as long as launching it does, and all take about 1 GiB.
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
from headrace.kernels.operands import (
    FLOAT_DTYPES,
    FLOAT_TYPES,
    SSM_CHUNK,
    ExpertMatrices,
    ExpertTiling,
    KVTensor,
    Layout,
    TileWindow,
)
from headrace.planner.footprint import MoESpec
from headrace.planner.kernel_costs import KernelCost
from headrace.planner.workspace import max_tiles, tile_rows

TOP_K, GROUPS = 8, 4


class Scale(NamedTuple):
    tokens: int
    width: int
    hidden: int
    experts: int
    heads: int
    types: tuple[Type, ...]
    attention: tuple[tuple[int, int], ...]  # the size of a head, and the tokens before
    seconds: float  # that each trial is timed for


CARD_SCALE = Scale(
    4096, 2048, 768, 128, 16,
    (Type.Q4_K, Type.Q6_K, Type.Q8_0, Type.MXFP4),
    ((64, 0), (128, 0), (256, 0), (512, 0), (576, 0), (64, 16384), (128, 16384), (256, 16384)),
    0.09,
)  # fmt: skip
CPU_SCALE = Scale(256, 768, 256, 8, 4, (Type.Q8_0,), ((128, 0),), 0.003)


class Trial(NamedTuple):
    rate: str  # the only one that its tally needs and no earlier trial has found
    run: Callable[[], object]
    tally: Callable[[KernelCost], object]  # the same work, as a prediction sees it


class Trials:
    def __init__(self, backend: Backend, scale: Scale) -> None:
        self._backend, self._kernels, self._scale = backend, backend.kernels, scale
        self._floats, self._halves = (
            partial(self._normal, dtype) for dtype in (torch.float32, backend.dtype)
        )
        self._plain = FLOAT_TYPES[backend.dtype], FLOAT_TYPES[backend.ffn_dtype]

    def __iter__(self) -> Iterator[Trial]:
        tokens, width, *_ = scale = self._scale
        yield self._call("memory", "add", *self._floats(2, tokens, 2 * width))
        yield self._linear("dense", self._halves(tokens, width), self._plain[0])
        rounded = self._weights(Layout(Type.I8, tokens, width)).view(torch.int8).view(tokens, -1)
        yield self._linear("integer", rounded, Type.I8)
        yield self._sort(4 * tokens)
        yield self._combine()
        yield self._experts("grouped", tokens, *self._plain)
        for type in scale.types:
            yield self._expand(type)
            yield self._experts(f"decode {type.name}", tokens // 8, type, type)
        for size, past in scale.attention:
            yield self._attention(size, past)
        yield from self._recurrent()

    def idle_launch(self) -> Callable[[], object]:
        """A window past the end, which costs only the host."""
        _, window, hidden, answers = self._routed(self._scale.tokens)
        down = self._stack(Layout(self._plain[1], self._scale.width, self._scale.hidden))
        return lambda: self._kernels.expert_down(hidden, down, replace(window, skip=window.tiles), answers)

    def _call(self, rate: str, name: str, *arguments: Any, past: int = 0) -> Trial:
        first = tuple(value[:1] if isinstance(value, Tensor) else value for value in arguments)
        run = partial(getattr(self._kernels, name), *arguments)
        return Trial(rate, run, lambda tally: tally.call(name, first, range(past, past + self._scale.tokens)))

    def _linear(self, rate: str, x: Tensor, type: Type) -> Trial:
        layout = Layout(type, 2 * self._scale.width, self._scale.width)
        matrix = op.Matrix(layout, self._weights(layout))
        return self._call(rate, "linear", x, matrix, self._halves(len(x), layout.rows))

    def _sort(self, tokens: int) -> Trial:
        choices, tiling = self._sorted(tokens)
        run = partial(self._kernels.sort, choices, tiling)
        return Trial("sort", run, lambda tally: tally.sort(choices.numel(), self._scale.experts))

    def _combine(self) -> Trial:
        tokens, width, _, experts, *_ = self._scale
        choices, whole, _, answers = self._routed(tokens)
        shares, out, size = self._floats(*choices.shape), self._floats(tokens, width), experts // GROUPS
        windows = [replace(whole, experts=range(first, first + size)) for first in range(0, experts, size)]

        def run() -> None:
            for window in windows:
                self._kernels.combine(answers, shares, window, out)

        return Trial("combine", run, lambda tally: tally.combine(width, tokens, choices.numel(), GROUPS))

    def _experts(self, rate: str, tokens: int, inward: Type, outward: Type) -> Trial:
        _, width, size, experts, *_ = self._scale
        layouts = [Layout(inward, size, width), Layout(inward, size, width), Layout(outward, width, size)]
        gate = self._stack(Layout(inward, 2 * size, width))._replace(layout=layouts[0])
        up, down = gate._replace(addresses=gate.addresses + gate.layout.nbytes), self._stack(layouts[2])
        x, (_, window, hidden, answers) = self._halves(tokens, width), self._routed(tokens)
        tiles = int(window.tiling.first_tile[-1]), window.tiling.tile_rows

        def run() -> None:
            self._kernels.expert_up(x, "swiglu", gate, up, window, hidden)
            self._kernels.expert_down(hidden, down, window, answers)

        return Trial(rate, run, lambda tally: tally.experts(layouts, experts, (tokens, TOP_K), *tiles, 1))

    def _expand(self, type: Type) -> Trial:
        _, width, size, experts, *_ = self._scale
        stack = self._stack(Layout(type, size, width))
        counts, out = torch.ones_like(stack.addresses).int(), self._halves(experts, size, width)
        run = partial(self._kernels.dequantize_experts, stack, counts, out)
        return Trial(f"expand {type.name}", run, lambda tally: tally.expand(stack.layout, experts))

    def _attention(self, size: int, past: int) -> Trial:
        tokens, heads, latent = self._scale.tokens, self._scale.heads, size > 512
        keys, values = map(KVTensor, self._normal(torch.float16, 2, past + tokens, 1 if latent else 2, size))
        q, out = self._halves(tokens, heads, size), self._halves(tokens, heads, min(size, 512))
        cells = keys, keys.head_prefix(512) if latent else values
        rate, sight = f"{'prefix' if past else 'attend'} {size}", op.AttentionParams(size**-0.5)
        return self._call(rate, "attend", q, *cells, self._spans(past), sight, out, past=past)

    def _recurrent(self) -> Iterator[Trial]:
        floats, halves, spans = self._floats, self._halves, self._spans(0)
        tokens, heads, size = self._scale.tokens, 2 * self._scale.heads, 128
        decay = op.Decay(floats(tokens, heads), floats(heads), -floats(heads).abs() / 64)
        states, notes = (
            floats(1, heads, size, size),
            (halves(tokens, heads, 2, SSM_CHUNK), floats(tokens, heads)),
        )
        inputs = halves(tokens, 2 * heads, size) / size**0.5, floats(tokens, heads), decay, False
        yield self._call(
            "delta_rule", "delta_rule", *inputs, states, spans, notes, halves(tokens, heads, size)
        )
        xbc, out = halves(tokens, 3 * heads // 2 * size), floats(tokens, heads, size)
        yield self._call("scan", "scan", xbc, decay, floats(heads), states, spans, out)

    def _sorted(self, tokens: int) -> tuple[Tensor, ExpertTiling]:
        count = self._scale.experts
        choices, spec = (
            self._floats(tokens, count).topk(TOP_K).indices.sort().values.int(),
            MoESpec(count, TOP_K, 0, 0, 0),
        )
        rows, tiles = tile_rows(spec, tokens), max_tiles(spec, tokens, count)
        sizes = count + 1, count, tiles, tiles * rows, choices.shape
        self._kernels.sort(
            choices, tiling := ExpertTiling(rows, *(choices.new_zeros(size) for size in sizes))
        )
        return choices, tiling

    def _routed(self, tokens: int) -> tuple[Tensor, TileWindow, Tensor, Tensor]:
        """Random choices, a window on them all, and room for its hidden values and answers."""
        (choices, tiling), scale = self._sorted(tokens), self._scale
        rows = partial(self._normal, self._backend.ffn_dtype, len(tiling.token_of_row))
        window = TileWindow(tiling, range(scale.experts), 0, len(tiling.expert_of_tile))
        return choices, window, rows(scale.hidden), rows(scale.width)

    def _stack(self, layout: Layout) -> ExpertMatrices:
        """The groups share their bytes, which are still too many for a card's cache."""
        distinct = self._scale.experts // GROUPS
        store = self._weights(layout._replace(rows=distinct * layout.rows))
        return ExpertMatrices(
            layout, store, torch.arange(distinct, device=store.device).repeat(GROUPS) * layout.nbytes
        )

    def _weights(self, layout: Layout) -> Tensor:
        """Any scale that these bytes make is of a modest size."""
        if dtype := FLOAT_DTYPES.get(layout.type):
            return self._normal(dtype, layout.rows * layout.width).div_(layout.width**0.5).view(torch.uint8)
        return torch.randint(0x20, 0x30, (layout.nbytes,), dtype=torch.uint8, device=self._backend.device)

    def _spans(self, past: int) -> op.SliceTable:
        span = op.SequenceSlice(0, self._scale.tokens, 0, past, 0, 0)
        return op.SliceTable(
            torch.tensor([span], dtype=torch.int32, device=self._backend.device), span.tokens, span
        )

    def _normal(self, dtype: torch.dtype, *shape: int) -> Tensor:
        """Not zeros, on which a card draws less power and so runs faster."""
        return torch.randn(shape, dtype=dtype, device=self._backend.device)
