"""The time that kernels take. Calibration times the same kernels, and solves these formulas for the rates."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.gpu.tiles import expert_tile, linear_tile
from headrace.kernels.operands import (
    DEQUANTIZED_TYPES,
    FLOAT_TYPES,
    MAX_GEMV_TOKENS,
    KVTensor,
    Layout,
    Matrix,
    SequenceSlice,
)
from headrace.layers.ops import should_dequantize
from headrace.models.model import Model
from headrace.planner import fitted
from headrace.planner.dry_run import DryRun, KernelCall
from headrace.planner.flops import RECURRENT_KERNELS, keys_seen, mixer_flops
from headrace.planner.footprint import MoESpec
from headrace.planner.machine import Machine
from headrace.planner.routing import Router, loads
from headrace.planner.workspace import CHUNK_TOKENS, WorkspacePlan, dequantizes, max_tiles, tile_rows

START_SECONDS = 2.5e-6  # that a GPU spends on an empty kernel
MASKED_KEYS = 64  # that a query's tile computes and masks, at each edge of what it sees
MAX_VALUE_SIZE = 256  # attention recomputes its scores for each such part of a value head
SCORE_BYTES = 24  # the cost of an indexer's score, which is written once and read often from cache
GATHER_COST = 0.7  # of a byte of selected KV entries, most of which are in cache
CHANNEL_COST = 2.0  # of a delta rule with per-channel decay, relative to per-head decay
GEMV_BITS = 4.25  # a weight of fewer bits takes as long as one of so many, since dequantizing sets the pace
IN_PLACE = (
    *("add", "scale", "sigmoid_gate", "softplus_gate", "soft_cap"),
    *("scale_by_position", "rope", "hc_write", "hc_mix"),
)


class Slices(NamedTuple):
    """The tokens of a pass: so many sequences, each at these positions."""

    positions: range
    sequences: int = 1

    @property
    def tokens(self) -> int:
        return len(self.positions) * self.sequences


class KernelCost:
    """Accumulates the device's seconds and the host's launches. A `short` pass multiplies by GEMV."""

    def __init__(self, machine: Machine, backend: Backend, *, short: bool = False) -> None:
        self.seconds = self.launches = 0.0
        self._gpu, self._rate, self._backend, self._short = machine.gpu, machine.rate, backend, short
        self._start = fitted.SMALL_KERNEL / machine.rate("graph") if short else START_SECONDS
        self._gemv_input: Tensor | None = None  # of the latest call, which the next may share a launch with

    def launch(self, count: float, nbytes: float = 0, busy: float = 0) -> None:
        """Add `count` kernels that move `nbytes` and compute for `busy` seconds, which partly overlap."""
        self.launches += count
        self.seconds += count * self._start + math.hypot(nbytes / self._rate("memory"), busy)

    def call(self, call: KernelCall, slices: Slices) -> None:
        """Add a call that was recorded with one token, as if made with these."""
        (name, arguments), (positions, sequences), tokens = call, slices, slices.tokens
        previous, self._gemv_input = self._gemv_input, None
        if name == "linear" and self._short:
            self._gemv_input = arguments[0]
            self.gemv(arguments[1].layout, launches=arguments[0] is not previous)
        elif name == "linear":
            self._linear(tokens, *arguments[:3])
        elif name in ("attend", "attend_sliding_window"):
            self._attend(call, slices)
        elif name == "select_blocks":
            q, scores = arguments[0], sequences * keys_seen(call, positions) / arguments[2].block
            self.launch(2, SCORE_BYTES * scores, 2 * q.numel() * scores / self._rate("attend", q.shape[2]))
        elif name == "attend_sparse":
            self._gather(call, slices, sum(kv.values.nbytes for kv in arguments[1:3] if kv))
        elif name == "attend_compressed":
            self._gather(call, slices, arguments[2][0, 0].nbytes)
        elif name in RECURRENT_KERNELS:
            state = arguments[RECURRENT_KERNELS[name][0]][0]
            weight, kind = (CHANNEL_COST, "delta_rule") if name == "channel_delta_rule" else (1, name)
            copies = sequences + (tokens if self._short else sequences)  # each draft token leaves a state
            self.launch(1, copies * state.nbytes, weight * tokens * state.numel() / self._rate(kind))
        else:  # bound by memory bandwidth
            x, *others = (value for value in arguments if isinstance(value, Tensor))
            alike = sum(y.nbytes for y in others if y.dim() > 1 and y.numel() == x.numel())
            self.launch(1, tokens * (x.nbytes * (1 + (name in IN_PLACE)) + alike))

    def small_kernels(self, count: float) -> None:
        """Add kernels of a decode step that have next to nothing to do."""
        self.launches += count
        self.seconds += count / self._rate("graph")

    def gemv(self, layout: Layout, count: float = 1, launches: float = 1) -> None:
        """Add GEMVs with `count` such matrices."""
        nbytes = count * max(layout.nbytes, layout.rows * layout.width * GEMV_BITS / 8)
        self.launches += launches
        self.seconds += launches / self._rate("gemvs") + nbytes / self._rate("gemv", layout.type.name)

    def dequantize(self, layout: Layout, count: float = 1, launches: float = 1) -> None:
        weights = count * layout.rows * layout.width
        self.launch(launches, busy=weights / self._rate("expand", layout.type.name))

    def experts(
        self, spec: MoESpec, layouts: Sequence[Layout], tokens: int, used: float, tiles: float, windows: float
    ) -> None:
        """Add the two grouped GEMMs of the `used` experts, whose pairs take `tiles` tiles."""
        pairs, tile = tokens * spec.top_k, tile_rows(spec, tokens)
        for same in (layouts[:-1], layouts[-1:]):
            (_, rows, width), covered = same[0], tiles * tile if self._gpu else pairs
            nbytes = used * sum(layout.nbytes for layout in same) + 2 * covered * (width + rows)
            if gpu := self._gpu:  # a launch ends with half the SMs idle
                shape = expert_tile(gpu, same[0], tile, tokens, spec.top_k, gated=len(same) > 1)
                covered += windows * gpu.processors / 2 * tile * shape.rows / rows
            dequantizations = max(tiles, covered / tile)
            busy = sum(self._gemm_seconds(m, covered, dequantizations, "grouped") for m in same)
            self.launch(windows, nbytes, busy)

    def combine(self, width: int, tokens: int, pairs: float, windows: float) -> None:
        """Each window reads and writes the sums of the tokens that have a pair in it."""
        touched = windows * tokens * -math.expm1(-pairs / tokens / windows)
        self.launch(windows, busy=width * (2 * pairs + 8 * touched) / self._rate("combine"))

    def sort(self, pairs: int, experts: int) -> None:
        programs = max(experts, self._gpu.processors) if self._gpu else experts
        self.launch(1 if self._short else 2, busy=pairs * programs / self._rate("sort"))

    def _attend(self, call: KernelCall, slices: Slices) -> None:
        (q, keys, values, _, params, out), (positions, sequences) = call[1], slices
        (_, heads, size), value_size, tokens = q.shape, out.shape[2], len(positions)
        per_key = 2 * heads * (size * math.ceil(value_size / MAX_VALUE_SIZE) + value_size)
        blocks = []  # of earlier keys, which PyTorch's attention takes
        if self._gpu and isinstance(keys, KVTensor) and prefix.supports(keys, values, params):
            blocks = list(prefix.key_blocks(SequenceSlice(0, tokens, 0, positions.start, 0, 0)))
        in_blocks = tokens * sum(map(len, blocks))
        seen = keys_seen(call, positions) - in_blocks
        seen += tokens * MASKED_KEYS * (1 + bool(params.window))
        nbytes = tokens * (q[0].nbytes + out[0].nbytes)
        nbytes += keys_seen(call, positions[-1:]) * _entry_bytes(keys, values)
        launches = 1 + self._short  # few queries have their keys split, and the parts merged
        self.launch(launches, sequences * nbytes, sequences * per_key * seen / self._rate("attend", size))
        if blocks:  # each block's output is made contiguous, then merged
            parts = len(blocks) * math.ceil(tokens / prefix.QUERY_BLOCK)
            self.launch(parts, busy=per_key * in_blocks / self._rate("prefix", size))
            self.launch(3 * parts, 5 * len(blocks) * tokens * out[0].nbytes)

    def _gather(self, call: KernelCall, slices: Slices, entry_bytes: int) -> None:
        """Add sparse attention, in which each query gathers its own KV entries."""
        positions, sequences = slices
        busy = sequences * mixer_flops(call, positions) / self._rate("attend", call[1][0].shape[2])
        self.launch(1 + self._short, sequences * GATHER_COST * keys_seen(call, positions) * entry_bytes, busy)

    def _linear(self, tokens: int, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        layout, tokens, plain = matrix.layout, tokens * len(x), FLOAT_TYPES.get(x.dtype, Type.I8)
        nbytes = tokens * (x[0].nbytes + out[0].nbytes)
        int8 = x.dim() == 2 and layout.type is not Type.I8 and self._backend.uses_int8(layout)
        if should_dequantize(layout, tokens) and layout.type != plain and (self._gpu or int8):
            self.dequantize(layout)
            layout = layout._replace(type=DEQUANTIZED_TYPES[torch.int8 if int8 else x.dtype])
            if int8:
                self.launch(1, tokens * (x[0].nbytes + x[0].numel()))
        step, covered = tokens, float(tokens)
        if gpu := self._gpu:  # whole tiles, in waves of one per SM
            tile, step = linear_tile(gpu, layout, layout.type == plain, tokens)
            count = math.ceil(tokens / step) * math.ceil(layout.rows / tile.rows)
            waves = math.ceil(count / gpu.processors)
            covered = waves * gpu.processors * step * tile.rows / layout.rows
        self.launch(1, nbytes + layout.nbytes, self._gemm_seconds(layout, covered, covered / step, "dense"))

    def _gemm_seconds(self, layout: Layout, tokens: float, dequantizations: float, kind: str) -> float:
        """Quantized weights are dequantized again for each tile of tokens."""
        weights = layout.rows * layout.width
        seconds = 2 * weights * tokens / self._rate("integer" if layout.type is Type.I8 else kind)
        if layout.type in DEQUANTIZED_TYPES.values():
            return seconds
        return seconds + weights * dequantizations / self._rate("decode", layout.type.name)


def _entry_bytes(keys: KVTensor | tuple[Tensor, Tensor], values: KVTensor) -> int:
    """Of one token's keys and values. A sliding window's call has both first, and latents are both."""
    if not isinstance(keys, KVTensor):
        return sum(new[0].nbytes for new in keys)
    is_latent = keys.values.shape[1] == 1 and values.values.shape[2] < keys.values.shape[2]
    return sum(part[0].nbytes for part in (keys if is_latent else (*keys, *values)) if part is not None)


class LayerCosts:
    """The `KernelCost` of each layer, wherever its experts come from. An MTP head's follows the model's."""

    def __init__(self, model: Model, backend: Backend, machine: Machine) -> None:
        dry_run = DryRun(model, backend)
        self.first_alike = [*dry_run.first_alike, len(model.layers)]
        self.model, self.backend, self._machine = model, backend, machine
        self._calls = {index: dry_run.calls(model.layers[index]) for index in dry_run.distinct_layers}
        if model.mtp_head:
            self._calls[len(model.layers)] = dry_run.calls(model.mtp_head.layer)
        self._head_calls, self.mixer = dry_run.calls(None), lru_cache(maxsize=256)(self._mixer)

    def head(self, rows: int) -> KernelCost:
        """The cost of so many rows of logits."""
        return self._cost(self._head_calls, Slices(range(rows)))

    def experts(
        self, layer: int, spec: MoESpec, plan: WorkspacePlan, groups: float, sequences: int, share: float = 1
    ) -> KernelCost:
        """The cost of a `share` of the routed experts, computed in `groups` groups."""
        tokens, experts = plan.tokens, self.model.experts[layer]
        cost, layouts = self._empty(tokens), [weight.layout for weight in experts.matrices]
        chosen, rows = loads(Router.of(spec), -(-tokens // sequences), sequences), tile_rows(spec, tokens)
        used, tiles = (share * float(each.sum(1).mean()) for each in (chosen > 0, np.ceil(chosen / rows)))
        cost.sort(pairs := tokens * spec.top_k, spec.count)
        if tokens <= MAX_GEMV_TOKENS:  # gate and up share a launch. A CPU reads the weights for each token
            count = tiles * (1 if spec.dense or not self._machine.gpu else fitted.EXPERT_GEMV)
            for layout in layouts:
                cost.gemv(layout, count, 2 * groups / len(layouts))
            cost.combine(experts.width, tokens, pairs, groups)
            return cost
        if dequantizes(spec, tokens):
            for layout in layouts:
                cost.dequantize(layout, used, groups)
            plain = Type.I8 if spec.quantized_input_bytes else FLOAT_TYPES[self.backend.dtype]
            layouts = [layout._replace(type=plain) for layout in layouts]

        # The host launches windows for the worst routing, and most of them find nothing to do.
        window = plan.window_tiles(spec)
        busy = max(groups, tiles / window + groups / 2 * (tiles > window))
        worst = groups * max(1, max_tiles(spec, tokens, math.ceil(spec.count / groups)) / window)
        cost.launch(3 * max(0, worst - busy))
        if layouts[0].type is Type.I8:  # inputs and hidden values are quantized
            cost.launch(1 + max(worst, busy), 3 * (tokens * experts.width + tiles * rows * experts.hidden))
        cost.experts(spec, layouts, tokens, used, tiles, busy)
        cost.combine(experts.width, tokens, pairs, busy)
        return self._in_a_pass(cost, tokens)

    def _mixer(self, layer: int, slices: Slices) -> KernelCost:
        """The cost of the whole layer except its routed experts."""
        return self._cost(self._calls[layer], slices)

    def _cost(self, calls: list[KernelCall], slices: Slices) -> KernelCost:
        cost, (positions, sequences) = self._empty(slices.tokens), slices
        for first in range(0, len(positions), CHUNK_TOKENS):
            for call in calls:
                cost.call(call, Slices(positions[first : first + CHUNK_TOKENS], sequences))
        return self._in_a_pass(cost, slices.tokens)

    def _empty(self, tokens: int) -> KernelCost:
        return KernelCost(self._machine, self.backend, short=tokens <= MAX_GEMV_TOKENS)

    def _in_a_pass(self, cost: KernelCost, tokens: int) -> KernelCost:
        if self._machine.gpu and tokens > MAX_GEMV_TOKENS:
            cost.seconds *= fitted.PREFILL_KERNELS
        return cost
