"""What compressed attention remembers: the latest tokens, and one entry for each block of earlier ones."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from headrace.formats.slot import Compression
from headrace.kernels.operands import CompressedKV, NormRope
from headrace.layers import kv_cache
from headrace.layers.basic import Linear, Norm, project_into
from headrace.layers.blueprint import Blueprint
from headrace.layers.ops import Batch, Ops
from headrace.layers.rope import Rope
from headrace.layers.weights import Record, State, Turned, Vector

ALIGNED_VALUES = 16  # kernels read rows that are so far apart in wide pieces


class Ring:
    """The latest `tokens` of each sequence, each at its position modulo the length."""

    def __init__(self, source: Blueprint, tokens: int, width: int) -> None:
        shape = tokens + kv_cache.RING_SLACK, 1, width
        self.state = source.state(State("sequence", shape, torch.float16, kv_cache.RING_SLACK))

    @contextmanager
    def taking(self, ops: Ops, x: Tensor, batch: Batch) -> Iterator[Tensor]:
        ring = ops[self.state]
        with kv_cache.remembering(ops, [x[:, None]], [ring], batch):
            yield ring[:, :, 0]


class EntryStore:
    """An entry lies across the cells of its block's tokens, so the pool needs no other kind of state."""

    def __init__(self, source: Blueprint, kind: Compression, size: int, turned: Turned) -> None:
        self.block, self.size = kind.block, size
        share = -(-size // (kind.block * ALIGNED_VALUES)) * ALIGNED_VALUES
        self.state = source.state(State("token", (share,), torch.float16))
        source.records.append(
            Record("entries", source.index, self.state, turned=turned, compression=kind, size=size)
        )

    def entries(self, ops: Ops, columns: slice = slice(None)) -> CompressedKV:
        cells = ops[self.state]
        shape = max(0, len(cells) + 1 - self.block), self.size
        return CompressedKV(cells.as_strided(shape, cells.stride())[:, columns], self.block)


class Finisher:
    """Makes entries of rows."""

    def __init__(self, source: Blueprint, norm: str, size: int, rope: Rope) -> None:
        self.weight, self.epsilon = source.vector(f"{norm}.weight", size), Norm.bare(source).epsilon
        self.frequencies = rope.frequencies

    def __call__(
        self, ops: Ops, x: Tensor, batch: Batch, out: CompressedKV,
        pooling: tuple[Tensor, Tensor] | None = None, unrotated: Tensor | None = None,
    ) -> None:  # fmt: skip
        finish = NormRope(ops[self.weight], self.epsilon, ops[self.frequencies])
        ops.kernels.compress(x, pooling, finish, batch.spans, out, unrotated)


class Compressor:
    """An entry is a gated mean of its block's tokens. `placed` gates depend on the place in the block too."""

    def __init__(self, source: Blueprint, name: str, kind: Compression, rope: Rope, *, placed: bool) -> None:
        block, width, name = kind.block, kind.width, f"{name}_compressor"
        self.finish = Finisher(source, f"{name}_norm", width * block // kind.reach, rope)
        self.projections = [
            Linear.load(source, f"{name}_{part}", width, source.count("embedding_length"))
            for part in ("kv", "gate")[:block]
        ]
        self.ring = None
        if block > 1:
            zeros = Vector(block * width, lambda: np.zeros(block * width, np.float32))
            self.biases = (
                source.vector(f"{name}_ape.weight", block, width) if placed else source.computed(zeros)
            )
            self.ring = Ring(source, kind.reach, 2 * width)
            source.records.append(
                Record("unfinished", source.index, self.ring.state, compression=kind, biases=self.biases)
            )

    def __call__(
        self, ops: Ops, x: Tensor, batch: Batch, out: CompressedKV, unrotated: Tensor | None = None
    ) -> None:
        with ops.scratch.scope():
            width = self.projections[0].weight.rows
            rows = ops.scratch.take(ops.dtype, len(x), len(self.projections) * width)
            project_into(ops, x, self.projections, rows.split(width, 1))
            if self.ring is None:
                self.finish(ops, rows, batch, out, None, unrotated)
                return
            with self.ring.taking(ops, rows, batch) as ring:
                self.finish(ops, rows, batch, out, (ring, ops[self.biases].view(-1, width)), unrotated)
