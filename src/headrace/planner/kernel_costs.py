"""The time that kernels take. The probe times the same kernels, and solves these formulas for its rates."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.gpu.tiles import expert_tile, linear_tile
from headrace.kernels.operands import (
    DEQUANTIZED_TYPES,
    FLOAT_TYPES,
    AttentionParams,
    KVTensor,
    Layout,
    Matrix,
    SequenceSlice,
)
from headrace.layers.ops import should_dequantize
from headrace.models.model import Model
from headrace.planner.dry_run import Calls, DryRun
from headrace.planner.flops import entries_seen, keys_seen
from headrace.planner.footprint import MoESpec
from headrace.planner.machine import Machine
from headrace.planner.workspace import CHUNK_TOKENS, WorkspacePlan, dequantizes, max_tiles, tile_rows

START_SECONDS = 2.5e-6  # that a card spends on a kernel with nothing to do
MASKED_KEYS = 64  # that a query's tile computes in vain, at each edge of what it sees
WIDEST_VALUE = 256  # attention works out its scores again for each such part of a value
SCORE_BYTES = 24  # what an indexer's score costs: it is written, and read again and again from the cache
GATHER_COST = 0.7  # of a byte of chosen cells, most of which are in the cache
CHANNEL_COST = 2.0  # of a delta rule that decays by channel, against one that decays by head
IN_PLACE = ("add", "scale", "sigmoid_gate", "soft_cap", "scale_by_position", "rope", "hc_write", "hc_mix")


class KernelCost:
    """The device's seconds and the host's launches, added up."""

    def __init__(self, machine: Machine, backend: Backend) -> None:
        self.seconds = self.launches = 0.0
        self._card, self._rate, self._backend = machine.gpu, machine.rate, backend

    def launch(self, count: float, nbytes: float = 0, busy: float = 0) -> None:
        """Kernels that between them move `nbytes` and compute for `busy` seconds. The two overlap in part."""
        self.launches += count
        self.seconds += count * START_SECONDS + math.hypot(nbytes / self._rate("memory"), busy)

    def call(self, name: str, arguments: tuple[Any, ...], positions: range) -> None:
        """A call that was rehearsed with one token, made with those at these positions."""
        tokens = len(positions)
        if name in ("attend", "attend_sliding_window"):
            self._attend(arguments, positions)
        elif name == "select_blocks":
            self._choose(positions, arguments[0], arguments[2].block)
        elif name == "attend_sparse":
            q, keys, values, chosen = arguments[:4]
            cell = keys.values.nbytes + (values.values.nbytes if values else 0)
            self._gather(keys_seen(positions, chosen.shape[1], False), cell, q, arguments[-1])
        elif name == "attend_compressed":
            q, _, ring, entries, chosen, _, sight = arguments[:7]
            seen = keys_seen(positions, sight.window, False)
            if entries:
                seen += entries_seen(positions, entries.block, None if chosen is None else chosen.shape[1])
            self._gather(seen, ring[0, 0].nbytes, q, q)
        elif name == "linear":
            self._linear(tokens, *arguments[:3])
        elif name in ("delta_rule", "scan"):
            states = arguments[4 if name == "delta_rule" else 3]
            self.launch(1, busy=tokens * states[0].numel() / self._rate(name))
        elif name == "channel_delta_rule":
            self.launch(1, busy=CHANNEL_COST * tokens * arguments[3][0].numel() / self._rate("delta_rule"))
        else:  # as fast as its rows can be read and written
            x, *others = (value for value in arguments if isinstance(value, Tensor))
            alike = sum(y.nbytes for y in others if y.dim() > 1 and y.numel() == x.numel())
            self.launch(1, tokens * (x.nbytes * (1 + (name in IN_PLACE)) + alike))

    def expand(self, layout: Layout, count: float = 1, launches: float = 1) -> None:
        weights = count * layout.rows * layout.width
        self.launch(launches, busy=weights / self._rate("expand", layout.type.name))

    def experts(
        self,
        layouts: Sequence[Layout],
        count: float,
        choices: tuple[int, int],
        tiles: float,
        tile: int,
        windows: float,
    ) -> None:
        """Both products of `count` experts. Tokens times experts chosen take `tiles` of `tile` rows."""
        tokens, pairs = choices[0], math.prod(choices)
        for same in (layouts[:-1], layouts[-1:]):
            (_, rows, width), covered = same[0], tiles * tile if self._card else pairs
            nbytes = count * sum(layout.nbytes for layout in same) + 2 * covered * (width + rows)
            if card := self._card:  # a launch ends with half the processors idle
                shape = expert_tile(card, same[0], tile, tokens, gated=len(same) > 1)
                covered += windows * card.processors / 2 * tile * shape.rows / rows
            decodings = max(tiles, covered / tile)
            self.launch(windows, nbytes, sum(self._product(m, covered, decodings, "grouped") for m in same))

    def combine(self, width: int, tokens: int, pairs: float, windows: float) -> None:
        """Each window reads and writes the sums of the tokens that have a pair in it."""
        touched = windows * tokens * -math.expm1(-pairs / tokens / windows)
        self.launch(windows, busy=width * (2 * pairs + 8 * touched) / self._rate("combine"))

    def sort(self, pairs: int, experts: int) -> None:
        programs = max(experts, self._card.processors) if self._card else experts
        self.launch(2, busy=pairs * programs / self._rate("sort"))

    def _attend(self, arguments: tuple[Any, ...], positions: range) -> None:
        q, keys, values, _, sight, out = arguments
        (_, heads, size), value_size, tokens = q.shape, out.shape[2], len(positions)
        per_key = 2 * heads * (size * math.ceil(value_size / WIDEST_VALUE) + value_size)
        blocks = self._prefix_blocks(keys, values, sight, positions)
        known = tokens * sum(map(len, blocks))
        seen = keys_seen(positions, sight.window, sight.chunked) - known
        seen += tokens * MASKED_KEYS * (1 + bool(sight.window))
        self.launch(1, tokens * (q[0].nbytes + out[0].nbytes), per_key * seen / self._rate("attend", size))
        if blocks:  # each block's answer is made contiguous, then merged
            parts = len(blocks) * math.ceil(tokens / prefix.QUERY_BLOCK)
            self.launch(parts, busy=per_key * known / self._rate("prefix", size))
            self.launch(3 * parts, 5 * len(blocks) * tokens * out[0].nbytes)

    def _choose(self, positions: range, q: Tensor, block: int) -> None:
        scores = keys_seen(positions, 0, False) / block
        self.launch(2, SCORE_BYTES * scores, 2 * q.numel() * scores / self._rate("attend", q.shape[2]))

    def _gather(self, seen: int, cell_bytes: int, q: Tensor, out: Tensor) -> None:
        """Each query gathers cells of its own."""
        work = 2 * (q.numel() + out.numel()) * seen
        self.launch(1, GATHER_COST * seen * cell_bytes, work / self._rate("attend", q.shape[2]))

    def _linear(self, tokens: int, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        layout, tokens, plain = matrix.layout, tokens * len(x), FLOAT_TYPES.get(x.dtype, Type.I8)
        nbytes = tokens * (x[0].nbytes + out[0].nbytes)
        rounds = x.dim() == 2 and layout.type is not Type.I8 and self._backend.uses_int8(layout)
        if should_dequantize(layout, tokens) and layout.type != plain and (self._card or rounds):
            self.expand(layout)
            layout = layout._replace(type=DEQUANTIZED_TYPES[torch.int8 if rounds else x.dtype])
            if rounds:
                self.launch(1, tokens * (x[0].nbytes + x[0].numel()))
        step, covered = tokens, float(tokens)
        if card := self._card:  # whole tiles, in waves of one for each processor
            tile, step = linear_tile(card, layout, layout.type == plain, tokens)
            count = math.ceil(tokens / step) * math.ceil(layout.rows / tile.rows)
            waves = math.ceil(count / card.processors)
            covered = waves * card.processors * step * tile.rows / layout.rows
        self.launch(1, nbytes + layout.nbytes, self._product(layout, covered, covered / step, "dense"))

    def _product(self, layout: Layout, tokens: float, decodings: float, kind: str) -> float:
        """Quantised weights are decoded again for each tile of tokens."""
        weights = layout.rows * layout.width
        seconds = 2 * weights * tokens / self._rate("integer" if layout.type is Type.I8 else kind)
        if layout.type in DEQUANTIZED_TYPES.values():
            return seconds
        return seconds + weights * decodings / self._rate("decode", layout.type.name)

    def _prefix_blocks(
        self, keys: object, values: KVTensor, sight: AttentionParams, positions: range
    ) -> list[range]:
        if self._card and isinstance(keys, KVTensor) and prefix.supports(keys, values, sight):
            return list(prefix.key_blocks(SequenceSlice(0, len(positions), 0, positions.start, 0, 0)))
        return []


# MERGED: What each layer of a pass asks of the device and the host, wherever its experts come from.
def routed_share(spec: MoESpec, tokens: float) -> float:
    """Of a layer's experts, how many some token chooses.

    Routing is uneven. Taking an expert's chance with each token to follow Beta(1, b), about an exponential,
    is exact for one token and for a dense layer.
    """
    chance = spec.top_k / spec.count
    return tokens * chance / (tokens * chance + 1 - chance)


def busy_tiles(spec: MoESpec, tokens: int) -> float:
    """How many tiles the layer's pairs can be expected to take, with the same unevenness."""
    rows, mean = tile_rows(spec, tokens), tokens * spec.top_k / spec.count
    if spec.top_k == spec.count:
        return spec.count * math.ceil(tokens / rows)
    return spec.count * min(mean, routed_share(spec, tokens) / (1 - (mean / (1 + mean)) ** rows))


class LayerCosts:
    def __init__(self, model: Model, backend: Backend, machine: Machine) -> None:
        rehearsal = DryRun(model, backend)
        self.likes = rehearsal.likes
        self.model, self.backend, self._machine = model, backend, machine
        self._calls = {index: rehearsal.calls(model.layers[index]) for index in rehearsal.distinct_layers}
        self.mixer = lru_cache(maxsize=256)(self._mixer)
        self.head = self._tally(rehearsal.calls(None), range(1))

    def _mixer(self, layer: int, positions: range) -> KernelCost:
        """All of the layer but its routed experts."""
        return self._tally(self._calls[layer], positions)

    def experts(self, layer: int, spec: MoESpec, plan: WorkspacePlan, groups: float) -> KernelCost:
        """The routed experts, in so many groups."""
        tally, experts = KernelCost(self._machine, self.backend), self.model.layers[layer].experts
        tokens, layouts = plan.tokens, [weight.layout for weight in experts.matrices]
        pairs, used = tokens * spec.top_k, spec.count * routed_share(spec, tokens)
        tiles, rows = busy_tiles(spec, tokens), tile_rows(spec, tokens)
        tally.sort(pairs, spec.count)
        if dequantizes(spec, tokens):
            for layout in layouts:
                tally.expand(layout, used, groups)
            plain = Type.I8 if spec.quantized_input_bytes else FLOAT_TYPES[self.backend.dtype]
            layouts = [layout._replace(type=plain) for layout in layouts]

        # The host launches windows for the worst routing, and most of them find nothing to do.
        window = plan.window_tiles(spec)
        busy = max(groups, tiles / window + groups / 2 * (tiles > window))
        worst = groups * max(1, max_tiles(spec, tokens, math.ceil(spec.count / groups)) / window)
        tally.launch(3 * max(0, worst - busy))
        if layouts[0].type is Type.I8:  # inputs and hidden values are rounded
            tally.launch(1 + max(worst, busy), 3 * (tokens * experts.width + tiles * rows * experts.hidden))
        tally.experts(layouts, used, (tokens, spec.top_k), tiles, rows, busy)
        tally.combine(experts.width, tokens, pairs, busy)
        return tally

    def _tally(self, calls: Calls, positions: range) -> KernelCost:
        tally = KernelCost(self._machine, self.backend)
        for first in range(0, len(positions), CHUNK_TOKENS):
            piece = positions[first : first + CHUNK_TOKENS]
            for name, arguments in calls:
                tally.call(name, arguments, piece)
        return tally
