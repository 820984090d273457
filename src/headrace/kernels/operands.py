"""The constants and structured arguments that all kernel implementations share."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from headrace.formats.types import Type

FLOAT_TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
FLOAT_DTYPES = {type: dtype for dtype, type in FLOAT_TYPES.items()} | {Type.F8_E4M3: torch.float8_e4m3fn}
DEQUANTIZED_TYPES = FLOAT_TYPES | {torch.int8: Type.I8}

MAX_GEMV_TOKENS = 8  # passes up to this size use batch-invariant GEMV
TOP_LOGITS = 64  # the k of the top-k logits, which are all that most samplers need
LOGIT_BLOCK = 128  # logits in each block of `block_max`
SSM_CHUNK = 64  # tokens in a chunk of the delta rule and of Mamba-2
L2_NORM_EPSILON = 1e-6  # added to the squared norm
KV_QUANT_BLOCK = 32  # values of a quantized KV entry that share a scale
MIN_WEIGHT_SUM = 2.0**-14  # lower bound of the divisor that normalizes routing weights
MIN_SIMILARITY = 1e-6  # lower bound of |query . key| in `similarity_gate`, before the square root
SCORE_ALIGNMENT = 16  # a query's row of indexer scores is padded to a multiple of this
NO_INDEX = NO_EXPERT = -1  # the KV index and the expert id of padding

Scoring = Literal["softmax", "sigmoid", "root_softplus"]
PlainActivation = Literal["swiglu", "geglu", "clamped_swiglu", "squared_relu"]
GATELESS: PlainActivation = "squared_relu"


class LimitedActivation(NamedTuple):
    """A gated activation whose bounds come from the model's file."""

    # The first clamps the gate before its SiLU, the second after, and SiTU bounds both inputs by a tanh.
    formula: Literal["limited_swiglu", "capped_swiglu", "situ"]
    gate_limit: float
    up_limit: float

    def __str__(self) -> str:
        return f"{self.formula}({self.gate_limit:g}, {self.up_limit:g})"


Activation = PlainActivation | LimitedActivation


def formula_and_limits(activation: Activation) -> tuple[str, float, float]:
    return (activation, 0.0, 0.0) if isinstance(activation, str) else activation


class Layout(NamedTuple):
    """A matrix's type and shape. It is row-major, and each row is a whole number of quantization blocks.

    I8 is for int8 tensor cores: a row's signed bytes, followed by a float32 scale for each `group` of them.
    """

    type: Type
    rows: int
    width: int

    @property
    def group(self) -> int:
        return math.gcd(self.width, 128)

    @property
    def row_bytes(self) -> int:
        if self.type is Type.I8:
            return self.width + -(-self.width // self.group // 4) * 16
        return self.type.row_bytes(self.width)

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


class Matrix(NamedTuple):
    layout: Layout
    data: Tensor  # uint8 [layout.nbytes]

    def slice_rows(self, first: int, rows: int) -> "Matrix":
        """A view of up to `rows` rows, starting at `first`."""
        assert not first % self.layout.type.interleaved_rows
        layout = self.layout._replace(rows=min(rows, self.layout.rows - first))
        start = first * layout.row_bytes
        return Matrix(layout, self.data[start : start + layout.nbytes])


class Affine(NamedTuple):
    """A GEMM's epilogue: multiply by `scale`, then add `bias`. A dense matrix counts as one expert."""

    scale: Tensor | None = None  # float32 [experts]
    bias: Tensor | None = None  # float32 [experts * rows]


NO_AFFINE = Affine()


class LinearArgs(NamedTuple):
    """The arguments of `linear` that follow its input."""

    matrix: Matrix
    out: Tensor
    affine: Affine = NO_AFFINE


class ExpertMatrices(NamedTuple):
    """One projection (gate, up or down) of each expert in a group, scattered over a buffer."""

    layout: Layout
    store: Tensor  # uint8
    addresses: Tensor  # int64 [experts in the group], offsets into `store`; any stride
    affine: Affine = NO_AFFINE  # indexed by the expert's id in the layer, not in the group

    def at(self, address: int) -> Matrix:
        return Matrix(self.layout, self.store[address : address + self.layout.nbytes])


class Gating(NamedTuple):
    """How a router's logits become routing weights."""

    scoring: Scoring = "softmax"
    normalized: bool = True  # the top-k scores are divided by their sum
    scale: float = 1.0
    groups: int = 1  # of consecutive experts; a group's score is the sum of its two best
    kept_groups: int = 1


@dataclass(frozen=True)
class ExpertTiling:
    """The (token, expert) pairs as rows, sorted by expert, with each expert padded to whole tiles.

    Tiles are numbered across experts, so a grouped GEMM does no work for an expert without tokens.
    """

    tile_rows: int
    first_tile: Tensor  # int32 [experts + 1]
    counts: Tensor  # int32 [experts], pairs without the padding
    expert_of_tile: Tensor  # int32 [tiles]
    token_of_row: Tensor  # int32 [tiles * tile_rows], -1 in the padding
    row_of_pair: Tensor  # int32 [tokens, top_k]


@dataclass(frozen=True)
class TileWindow:
    """The tiles that one launch covers: up to `tiles` of a group of experts, after the first `skip`.

    The host does not know how many tiles a group has. It launches enough windows for the worst case, and
    those past the end do nothing.
    """

    tiling: ExpertTiling
    experts: range
    skip: int
    tiles: int


class DeviceLayerCache(NamedTuple):
    """One layer's expert cache and its row of the cache table, in device memory."""

    owners: Tensor  # int32 [entries]: the cached expert, or NO_EXPERT
    locked: Tensor  # int32 [entries]: 1 if it may not be replaced
    uses: Tensor  # int32 [experts], as `eviction` counts them
    totals: Tensor  # int32 [3]: misses, microseconds spent fetching them, and hits
    addresses: Tensor  # int64 [entries]: offsets into the arena
    offsets: Tensor  # int64 [matrices], within an entry
    parts: Tensor  # int64 [tensors, 2]: the bytes of one expert, and their offset in an entry
    sources: Tensor  # int64 [tensors, experts]: device addresses of the weights in pinned memory
    expert_bytes: int


Anchor = tuple[Tensor, Tensor]
"""Lets a CUDA graph follow a KV array that moves: its present address, as int64 [1] on the device, and the
array as the launch knew it. A kernel adds the difference to its views of the array."""


KV_DTYPES = {Type.F16: torch.float16, Type.Q8_0: torch.int8, Type.Q4_0: torch.uint8}


class KVTensor(NamedTuple):
    """Cached keys or values: float16, or ggml's codes with a scale for each `KV_QUANT_BLOCK` values.

    Q8_0's are int8. Q4_0's are uint8, with a block's first half in the low nibbles.
    """

    values: Tensor  # [context, heads, size / per_item]
    scales: Tensor | None = None  # float16 [context, heads, size / KV_QUANT_BLOCK]
    anchor: Anchor | None = None
    scales_anchor: Anchor | None = None

    @property
    def per_item(self) -> int:
        """The values in an item of the array."""
        return 2 if self.values.dtype == torch.uint8 else 1

    @property
    def size(self) -> int:
        return self.values.shape[2] * self.per_item

    @property
    def stride(self) -> int:
        """From one KV entry to the next, in values."""
        return self.values.stride(0) * self.per_item

    def head_prefix(self, size: int) -> "KVTensor":
        """A view of the first `size` values of each head."""
        scales = None if self.scales is None else self.scales[..., : size // KV_QUANT_BLOCK]
        return self._replace(values=self.values[..., : size // self.per_item], scales=scales)


class CompressedKV(NamedTuple):
    """One entry for each complete block of tokens, stored at the KV index of the block's first token."""

    values: Tensor  # float16 [context - block + 1, size]; rows may overlap
    block: int
    anchor: Anchor | None = None
    max_rows: int = 0  # that `values` may come to have, if it has an anchor


class NormRope(NamedTuple):
    """RMS norm of a compressed entry, then RoPE on its tail, at the position of the block's first token."""

    weight: Tensor  # float32 [size]
    epsilon: float
    frequencies: Tensor  # float32, one for each pair of adjacent values


class Shortlist(NamedTuple):
    """Groups of consecutive entries that one indexer selects, and to which later indexers are restricted."""

    groups: Tensor  # int32 [tokens, max groups], ascending, padded with NO_INDEX; rows may be strided
    size: int  # entries in a group
    new: bool  # this indexer writes the list, and is not restricted by it


class AttentionParams(NamedTuple):
    """The softmax scale and the mask of causal attention."""

    scale: float
    window: int = 0  # if not 0, a query attends to at most this many keys, including its own
    chunked: bool = False  # the window restarts at each multiple of its length instead of sliding
    sinks: Tensor | None = None  # float32 [heads]: an extra logit in the softmax, with no value
    # int64 [tokens]: the place in its sequence of the last key that each sees. It needs a window, and lets an
    # image's tokens see each other.
    last_visible: Tensor | None = None


class Decay(NamedTuple):
    """Each token multiplies a head's state by exp(rate * dt), where dt = softplus(logit + bias)."""

    logits: Tensor  # float32 [tokens, heads]
    bias: Tensor  # float32 [heads]
    rate: Tensor  # float32 [heads], negative


class ChannelDecay(NamedTuple):
    """Each token multiplies a key channel of the state by exp(floor * sigmoid(-rate * (logit + bias))).

    Without a floor, the exponent is that of `Decay`.
    """

    logits: Tensor  # float32 [tokens, heads, size]
    bias: Tensor  # float32 [heads * size]
    rate: Tensor  # float32 [heads], negative
    floor: float | None  # negative


class SequenceSlice(NamedTuple):
    """Consecutive tokens of one sequence within a batch."""

    row: int  # the batch row of the first token
    tokens: int
    kv_start: int  # the KV index of the sequence's position 0
    past: int  # the sequence's tokens before this slice
    source: int  # the index of the recurrent state to read, unless `past` is 0
    target: int  # the index of the recurrent state to write


@dataclass(frozen=True)
class SliceTable:
    """A ragged batch."""

    table: Tensor  # int32 [slices, fields]: a `SequenceSlice` in each row
    longest: int  # an upper bound on the tokens in a slice
    sole: SequenceSlice | None = None  # set if there is one slice, for kernels that need it on the host
