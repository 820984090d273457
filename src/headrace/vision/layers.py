"""The parts of a vision transformer. Their weights come to the device as they are needed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self

import numpy as np
import torch
from torch import Tensor

from headrace.kernels.backend import Backend
from headrace.kernels.operands import Activation, Matrix
from headrace.layers.linear import Linear, load_projections
from headrace.layers.loader import WeightLoader
from headrace.layers.norm import Norm
from headrace.layers.ops import Bindings, Ops
from headrace.layers.scratch import Scratch
from headrace.layers.weights import Vector, Weight

CHUNK_ROWS = 2048  # enough to fill a GPU
PYTORCH_EPSILON = 1e-5  # of the layer norms whose own the files do not state
_CLAMPS = ("input_min", "input_max", "output_min", "output_max")

Upload = Callable[[Mapping[Weight, Matrix]], None]


class EncoderOps(Ops):
    """`upload` fills the device memory of matrices. Without it, the run only measures the scratch."""

    def __init__(
        self, backend: Backend, vectors: Mapping[Vector, Tensor], scratch: Scratch,
        upload: Upload | None,
    ) -> None:  # fmt: skip
        self._matrices, self._upload = dict[Weight, Matrix](), upload
        super().__init__(backend, Bindings(self._matrices, dict(vectors.items())), scratch, None)

    def chunks(self, rows: int, linears: Sequence[Linear] = ()) -> Iterator[slice]:
        """Divides the rows evenly. Meanwhile the device holds `linears`, and each chunk has its own scope."""
        size, alloc = -(-rows // -(-rows // CHUNK_ROWS)), partial(self.scratch.alloc, torch.uint8)
        with self.scratch.scope():
            self._matrices.clear()
            for weight in (linear.weight for linear in linears):
                self._matrices[weight] = Matrix(weight.layout, alloc(weight.layout.nbytes))
            if self._upload:
                self._upload(self._matrices)
            else:  # the largest chunk that this or any smaller image can have
                rows, size = 1, CHUNK_ROWS
            for first in range(0, rows, size):
                with self.scratch.scope():
                    yield slice(first, first + size)


class VisionLoader(WeightLoader):
    """Reads an `mmproj` file, whose keys are all under `clip.`."""

    @property
    def width(self) -> int:
        return self.count("vision.embedding_length")

    @property
    def output_width(self) -> int:
        return self.count("vision.projection_dim")

    def blocks(self) -> list[Self]:
        count = self.count("vision.block_count", 0)
        if count > len(self.file.tensors):
            self.refuse(f"it claims {count} layers but has only {len(self.file.tensors)} tensors")
        return [self.within(f"v.blk.{index}.") for index in range(count)]

    def norm(self, name: str, size: int, epsilon: float = 0.0) -> Norm:
        """A layer norm if it has a bias, and else an RMS norm."""
        weight, bias = self.vector(f"{name}.weight", size), self.optional_vector(f"{name}.bias", size)
        return Norm(epsilon or self.plain_norm().epsilon, weight, bias)

    def optional_norm(self, name: str, size: int) -> Norm | None:
        return self.norm(name, size) if self.has(f"{name}.weight") else None

    def plain_norm(self) -> Norm:
        """An RMS norm with no weight."""
        return Norm(self.real("vision.attention.layer_norm_epsilon"))

    def linear(self, name: str, rows: int | None, width: int) -> Linear:
        linear = Linear.load(self, name, self.tensor(f"{name}.weight", rows, width).shape[0], width)
        if not self.has(f"{name}.{_CLAMPS[0]}"):
            return linear
        low, high, out_low, out_high = (self.raw_vector(f"{name}.{end}", 1).read().item() for end in _CLAMPS)
        return ClampedLinear(linear.weight, linear.scale, linear.bias, (low, high), (out_low, out_high))

    def check_all_used(self) -> None:
        for name in self.unused():
            if not name.startswith(("a.", "mm.a.")):  # an audio encoder's
                self.refuse(f"tensor {name} belongs to a feature that is not implemented")


@dataclass(frozen=True)
class ClampedLinear(Linear):
    """Gemma 4's, which was trained with limits on its inputs and outputs."""

    input_limits: tuple[float, float] = (-np.inf, np.inf)
    output_limits: tuple[float, float] = (-np.inf, np.inf)

    def into(self, ops: Ops, x: Tensor, out: Tensor) -> Tensor:
        with ops.scratch.scope():
            ops.kernels.clamp(x := ops.cast(x, x.dtype), *self.input_limits)
            ops.kernels.clamp(super().into(ops, x, out), *self.output_limits)
        return out


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation | Literal["gelu", "gelu_tanh"]
    gate: Linear | None = None

    @staticmethod
    def gated(loader: VisionLoader, prefix: str, width: int, activation: Activation) -> "Mlp":
        hidden = (up := loader.linear(f"{prefix}up", None, width)).weight.rows
        down, gate = (
            loader.linear(f"{prefix}down", width, hidden),
            loader.linear(f"{prefix}gate", hidden, width),
        )
        return Mlp(up, down, activation, gate)

    @staticmethod
    def plain(loader: VisionLoader, names: tuple[str, str], width: int, out: int, *, exact: bool) -> "Mlp":
        up = loader.linear(names[0], None, width)
        return Mlp(up, loader.linear(names[1], out, up.weight.rows), "gelu" if exact else "gelu_tanh")

    @property
    def linears(self) -> list[Linear]:
        return [self.up, self.down, *filter(None, [self.gate])]

    def into(self, ops: Ops, x: Tensor, out: Tensor) -> Tensor:
        with ops.scratch.scope():
            if self.activation in ("gelu", "gelu_tanh"):
                ops.kernels.gelu(hidden := self.up(ops, x, ops.ffn_dtype), exact=self.activation == "gelu")
            else:
                assert self.gate
                gate, up = self.gate(ops, x), self.up(ops, x)
                ops.kernels.activate(
                    self.activation, gate, up, hidden := ops.scratch.alloc(ops.ffn_dtype, *up.shape)
                )
            return self.down.into(ops, hidden, out)


class AxialRope:
    """Half of a head's pairs turn with the patch's row, and half with its column."""

    def __init__(self, loader: VisionLoader, base: float, *, by_halves: bool = False) -> None:
        """A pair spans the head, rows first. `by_halves`, it spans half of the head, columns first."""
        pairs = loader.width // loader.count("vision.attention.head_count") // 4
        frequencies, still = base ** -(np.arange(pairs) / pairs), np.zeros(pairs)
        tables = [frequencies] * 2 if by_halves else [np.r_[frequencies, still], np.r_[still, frequencies]]
        self._by_halves = by_halves
        self._tables = [loader.add_vector(Vector(len(table), table.copy)) for table in tables]

    def __call__(self, ops: Ops, x: Tensor, positions: Tensor) -> None:
        """`positions` is [2, patches]."""
        parts = x.chunk(2, -1)[::-1] if self._by_halves else (x, x)
        for part, own, table in zip(parts, positions, self._tables, strict=True):
            ops.kernels.rope(part, own, ops[table], 1.0, False)


class Block:
    """x += attention(norm(x)), then x += mlp(norm(x)). Further norms apply if the file has them."""

    def __init__(
        self, view: VisionLoader, mlp: Mlp, rope: AxialRope | None, *, scale: float = 0, v_norm: bool = False
    ) -> None:
        width, self.heads = view.width, view.count("vision.attention.head_count")
        self.size = size = width // self.heads
        if width % (8 * self.heads) or view.count("vision.attention.head_count_kv", self.heads) != self.heads:
            view.refuse("its heads must each have their own keys, and a size that is a multiple of 8")
        self.mlp, self.rope, self.scale = mlp, rope, scale or size**-0.5
        self.attn_norm, self.ffn_norm = view.norm("ln1", width), view.norm("ln2", width)
        if view.has("attn_qkv.weight"):
            self.qkv = load_projections(view, "attn_qkv", q=width, k=width, v=width)
        else:
            self.qkv = [view.linear(f"attn_{name}", width, width) for name in "qkv"]
        self.qkv_norms = [view.optional_norm(f"attn_{name}_norm", size) for name in "qk"]
        self.qkv_norms.append(view.plain_norm() if v_norm else None)
        self.output = view.linear("attn_out", width, width)
        self.post_attn_norm = view.optional_norm("attn_post_norm", width)
        self.post_ffn_norm = view.optional_norm("ffn_post_norm", width)
        self.gain = view.optional_vector("out_scale.weight", 1)

    def __call__(self, ops: EncoderOps, x: Tensor, positions: Tensor) -> None:
        with ops.scratch.scope():
            q, k, v = qkv = [ops.scratch.alloc(ops.dtype, len(x), self.heads, self.size) for _ in range(3)]
            for rows in ops.chunks(len(x), self.qkv):
                self._project(ops, x[rows], positions[:, rows], [part[rows] for part in qkv])
            for rows in ops.chunks(len(x), [self.output, *self.mlp.linears]):
                own, attended = x[rows], ops.scratch.alloc(ops.dtype, *q[rows].shape)
                ops.kernels.attend_bidirectional(q[rows], k, v, self.scale, attended)
                _add_normed(ops, own, out := self.output(ops, attended.flatten(1)), self.post_attn_norm)
                _add_normed(ops, own, self.mlp.into(ops, self.ffn_norm(ops, own), out), self.post_ffn_norm)
                if self.gain:
                    ops.kernels.scale(own, ops[self.gain])

    def _project(self, ops: Ops, x: Tensor, positions: Tensor, qkv: list[Tensor]) -> None:
        normed = self.attn_norm(ops, x)
        for linear, norm, out in zip(self.qkv, self.qkv_norms, qkv, strict=True):
            linear.into(ops, normed, out.flatten(1))
            if norm:
                norm(ops, out, out=out)
        if self.rope:
            self.rope(ops, qkv[0], positions)
            self.rope(ops, qkv[1], positions)


def _add_normed(ops: Ops, x: Tensor, branch: Tensor, norm: Norm | None) -> None:
    ops.kernels.add(x, norm(ops, branch, out=branch) if norm else branch)
