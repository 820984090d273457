"""What kernels are given besides plain tensors."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from headrace.formats.types import Type

FLOAT_TYPES = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
FLOAT_DTYPES = {type: dtype for dtype, type in FLOAT_TYPES.items()}
DEQUANTIZED_TYPES = FLOAT_TYPES | {torch.int8: Type.I8}

MAX_GEMV_TOKENS = (
    8  # up to here each token has products of its own, and so the same bits whatever is beside it
)
TOP_LOGITS = 64  # of a row of logits: the highest, which are all that most samplers need
LOGIT_BLOCK = 128  # logits that have one peak between them
SSM_CHUNK = 64  # tokens that a recurrent rule takes at once
L2_NORM_EPSILON = 1e-6  # added to a squared length before dividing by its root
KV_QUANT_BLOCK = 32  # values of a quantised cell that share a scale
MIN_WEIGHT_SUM = 2.0**-14  # a floor under what a token's routing weights are divided by
MIN_SIMILARITY = 1e-6  # and one under the size of a match, before its root is taken
SCORE_ALIGNMENT = 16  # an indexer's scores for a query take a multiple of this many places
NO_INDEX = NO_EXPERT = -1  # the cell and the experts of a row that is padding
NEVER_USED, LOCKED = -1, 2**31 - 1  # as the times at which a slot of the cache was used

Activation = Literal["swiglu", "geglu", "clamped_swiglu", "limited_swiglu", "squared_relu"]
SWIGLU_LIMIT = 10.0  # of the limited one's inputs
GATELESS: Activation = "squared_relu"
Scoring = Literal["softmax", "sigmoid", "root_softplus"]


class Layout(NamedTuple):
    """How a matrix lies in memory: row after row, each a whole number of blocks.

    I8 is for integer tensor cores: a row's signed bytes, then a float32 scale for each `group` of them.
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
        return self.width // self.type.block_values * self.type.block_bytes

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


class Matrix(NamedTuple):
    layout: Layout
    data: Tensor  # uint8 [layout.nbytes]

    def slice_rows(self, first: int, rows: int) -> "Matrix":
        """Up to `rows` rows, from `first` on."""
        layout = self.layout._replace(rows=min(rows, self.layout.rows - first))
        start = first * layout.row_bytes
        return Matrix(layout, self.data[start : start + layout.nbytes])


class Affine(NamedTuple):
    """What follows a product: times `scale`, plus `bias`. A lone matrix counts as one expert."""

    scale: Tensor | None = None  # float32 [experts]
    bias: Tensor | None = None  # float32 [experts * rows]


NO_AFFINE = Affine()


class LinearArgs(NamedTuple):
    """The arguments of `linear`, but for its input."""

    matrix: Matrix
    out: Tensor
    affine: Affine = NO_AFFINE


class ExpertMatrices(NamedTuple):
    """The same matrix of each expert in a group, wherever each one lies."""

    layout: Layout
    store: Tensor  # uint8
    addresses: Tensor  # int64 [experts in the group], offsets into `store`; any stride
    affine: Affine = NO_AFFINE  # of all the layer's experts

    def at(self, address: int) -> Matrix:
        return Matrix(self.layout, self.store[address : address + self.layout.nbytes])


class Gating(NamedTuple):
    """How a router's logits become weights."""

    scoring: Scoring = "softmax"
    normalized: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0
    groups: int = 1  # of neighbouring experts; a group scores the sum of its two best
    kept_groups: int = 1


@dataclass(frozen=True)
class ExpertTiling:
    """Every (token, expert) pair as a row, sorted by expert, each expert padded to whole tiles.

    Tiles are numbered across experts, so a product launches no work for an expert that nobody chose.
    """

    tile_rows: int
    first_tile: Tensor  # int32 [experts + 1]
    counts: Tensor  # int32 [experts], pairs without the padding
    expert_of_tile: Tensor  # int32 [tiles]
    token_of_row: Tensor  # int32 [tiles * tile_rows], -1 in the padding
    row_of_pair: Tensor  # int32 [tokens, top_k]


@dataclass(frozen=True)
class TileWindow:
    """Up to `tiles` tiles of a group of experts, after its first `skip`.

    The host does not know how many tiles a group has. It launches windows for the worst case, and
    those past the end do nothing.
    """

    tiling: ExpertTiling
    experts: range
    skip: int
    tiles: int


class DeviceLayerCache(NamedTuple):
    """One layer's part of the expert cache, as the card keeps it."""

    owners: Tensor  # int32 [slots]: the expert in each, or NOBODY
    used: Tensor  # int32 [slots]: when it was last wanted; NEVER if it is empty, BARRED if it must not change
    totals: Tensor  # int32 [3]: experts fetched, the microseconds that it took, and experts found in slots
    addresses: Tensor  # int64 [slots]
    offsets: Tensor  # int64 [matrices], within a slot
    parts: Tensor  # int64 [tensors, 2]: the bytes of one expert, and their offset in a slot
    sources: Tensor  # int64 [tensors, experts]: where kernels find those in pinned memory
    expert_bytes: int


class KVTensor(NamedTuple):
    """Keys or values: float16, or int8 with a scale for each `KV_QUANT_BLOCK`."""

    values: Tensor  # [context, heads, size]
    scales: Tensor | None = None  # float16 [context, heads, size / CELL_RUN]

    def head_prefix(self, size: int) -> "KVTensor":
        """The start of each head."""
        scales = None if self.scales is None else self.scales[..., : size // KV_QUANT_BLOCK]
        return KVTensor(self.values[..., :size], scales)


class CompressedKV(NamedTuple):
    """One row for each finished block of a sequence's tokens, which the cell of its first token finds."""

    values: Tensor  # float16 [context - block + 1, size]; rows may overlap
    block: int


class NormRope(NamedTuple):
    """An entry is normalised, and then its end is rotated by its block's first position."""

    weight: Tensor  # float32 [size]
    epsilon: float
    frequencies: Tensor  # float32, one for each pair of neighbours


class Shortlist(NamedTuple):
    """The groups of neighbouring entries that one indexer leaves for later ones to choose from."""

    groups: Tensor  # int32 [tokens, most], ascending, then NOWHERE; rows are evenly spaced
    size: int  # of a group
    new: bool  # it is to be written, and does not bind the indexer that does so


class AttentionParams(NamedTuple):
    """Which earlier keys a query sees, and how it weighs them."""

    scale: float
    window: int = 0  # if not 0, it sees at most this many, its own included
    chunked: bool = False  # the window does not slide, but starts anew at each multiple of its length
    sinks: Tensor | None = None  # float32 [heads]: one more logit, which has no value


class Decay(NamedTuple):
    """Before each token a head's state shrinks by exp(rate * step), with step = softplus(logit + bias)."""

    logits: Tensor  # float32 [tokens, heads]
    bias: Tensor  # float32 [heads]
    rate: Tensor  # float32 [heads], negative


class ChannelDecay(NamedTuple):
    """With each token, a channel of a head's keys shrinks by exp(floor * sigmoid(-rate * (logit + bias)))."""

    logits: Tensor  # float32 [tokens, heads, size]
    bias: Tensor  # float32 [heads * size]
    rate: Tensor  # float32 [heads], negative
    floor: float  # negative


class SequenceSlice(NamedTuple):
    """A run of consecutive tokens from one sequence."""

    row: int  # its first, in the batch
    tokens: int
    kv_start: int  # the sequence's first
    past: int  # tokens before the span
    source: int  # the slot that carried state is read from, unless there is no past
    target: int  # and the one it is written to


@dataclass(frozen=True)
class SliceTable:
    """A ragged batch."""

    table: Tensor  # int32, a `SequenceSlice` in each row
    longest: int  # or more
    sole: SequenceSlice | None = None  # the only row, for kernels that need a long span's lengths on the host
