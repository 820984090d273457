"""How one pass over the layers is cut up, and the workspace that it needs.

Kernels are chosen by the count of tokens alone. The budget decides only sizes that cannot change a
result: how many experts make a group, and how many rows a window.
"""

from dataclasses import dataclass

from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.layers.ops import DEQUANT_MIN_TOKENS
from headrace.layers.scratch import ALIGNMENT, aligned
from headrace.planner.footprint import Footprint, MoESpec
from headrace.sizes import MIB

CHUNK_TOKENS = 4096  # enough to fill a card; a mixer's scratch does not grow beyond it
ACTIVATION_BUFFERS = 2  # for pieces on the card, if the residual is parked: one is worked on, and one travels
HEAD_ROWS = 128  # rows of logits made at once
UNIT_STEP = 3 * ALIGNMENT  # a slot is a third of a unit; rounded up, the ring would hold one fewer
USUAL_UNIT, UNIT_PER_TOKEN = 321 * MIB, 54 * UNIT_STEP  # only a long pass gains by a larger one
TABLE_ENTRY_BYTES = 3 * 8  # an expert's gate, up and down addresses

# Thresholds, in tokens per average expert.
HOST_SENDS_FROM = 4  # below, the card fetches for itself: slower than a copy, but it waits for nobody
AHEAD_FROM = 32  # nearly every expert is chosen, so waiting for the router would save nothing


def padded(tokens: int) -> int:
    """Up to a piece, a pass has one of a few sizes: eight to each doubling, so that padding costs little."""
    if tokens > CHUNK_TOKENS:
        return tokens
    doubled = 1 << (tokens - 1).bit_length()
    step = min(doubled, max(16, doubled // 16))
    return -(-tokens // step) * step


PADDED_SIZES = len(set(map(padded, range(1, CHUNK_TOKENS + 1))))


def tile_rows(spec: MoESpec, tokens: int) -> int:
    """Sized for the average expert: a busy one takes several tiles, and a quiet one wastes little."""
    average = tokens * spec.top_k / spec.count
    if tokens <= MAX_GEMV_TOKENS:
        return 4 if average >= 2 else 1
    return 128 if _is_busy(spec, tokens) else 64 if average > 48 else 32 if average > 14 else 16


def dequantizes(spec: MoESpec, tokens: int) -> bool:
    return spec.expanded_bytes > 0 and _is_busy(spec, tokens)


def _is_busy(spec: MoESpec, tokens: int) -> bool:
    if spec.top_k == spec.count:
        return tokens >= DEQUANT_MIN_TOKENS
    return tokens * spec.top_k >= spec.busy_from * spec.count


def max_tiles(spec: MoESpec, tokens: int, experts: int) -> int:
    """The most tiles that so many of the bank's experts can have, whatever the routing."""
    pairs = tokens * min(spec.top_k, experts)
    return min(pairs, pairs // tile_rows(spec, tokens) + experts)


@dataclass(frozen=True)
class WorkspacePlan:
    tokens: int  # padding included
    prefetch: bool  # every absent expert is sent, before the router has spoken
    sparse: bool  # so few are chosen that the card had better fetch them for itself
    stream_buffers: int
    buffer_bytes: int
    dequant_bytes: int
    window_bytes: int
    nbytes: int
    activation_offload: bool  # the residual is in RAM, and comes to the card a piece at a time

    def group_size(self, spec: MoESpec) -> int:
        """The most experts to compute at once."""
        return self.dequant_bytes // spec.expanded_bytes if dequantizes(spec, self.tokens) else spec.count

    def is_one_group(self, spec: MoESpec) -> bool:
        """Whether a layer is one group, even if no expert finds room in the cache."""
        sent = spec.count if self.prefetch else min(spec.count, self.tokens * spec.top_k)
        return sent * spec.expert_bytes <= self.buffer_bytes and self.group_size(spec) >= spec.count

    def window_tiles(self, spec: MoESpec) -> int:
        fitting = self.window_bytes // (spec.row_bytes * tile_rows(spec, self.tokens))
        return min(fitting, max_tiles(spec, self.tokens, spec.count))


def plan_workspace(
    footprint: Footprint, tokens: int, unit: int, activation_offload: bool = False
) -> WorkspacePlan:
    """`unit` is the size of the expansion buffer; the ring and the windows are sized in proportion.

    The result never shrinks as `tokens` or `unit` grows.
    """
    moe_specs, tokens = set(footprint.moe_specs), padded(tokens) if footprint.pads else tokens
    unit = min(unit, max(USUAL_UNIT, tokens * UNIT_PER_TOKEN))
    prefetch = all(b.top_k == b.count or tokens * b.top_k >= AHEAD_FROM * b.count for b in moe_specs)
    sparse = any(b.top_k < b.count and tokens * b.top_k < HOST_SENDS_FROM * b.count for b in moe_specs)

    def between(least: int, share: int, most: int) -> int:
        return aligned(max(least, min(share, most)))

    # A quantised expert is about a third of an expanded one, so a slot holds about one group.
    slot = max(
        between(b.expert_bytes, unit // 3, min(b.count, tokens * b.top_k) * b.expert_bytes) for b in moe_specs
    )
    # Running ahead, the link needs room for all it can deliver while the card does the mixer: a layer.
    layer = max(b.count * b.expert_bytes for b in moe_specs)
    ring = between(2 * slot, 5 * unit // 3, layer + slot) if prefetch else 2 * slot

    # Until the experts need it, a small buffer will do: other matrices can be expanded in slabs.
    expansion = max(max(b.expanded_bytes, unit) * dequantizes(b, tokens) for b in moe_specs)
    if tokens >= DEQUANT_MIN_TOKENS and any(b.expanded_bytes for b in moe_specs):
        expansion = aligned(max(expansion, unit // 4, *(b.expanded_bytes for b in moe_specs)))

    def padded_rows(spec: MoESpec) -> int:
        pairs = tokens * spec.top_k
        return pairs + min(pairs, spec.count) * tile_rows(spec, tokens)

    window = max(
        between(tile_rows(b, tokens) * b.row_bytes, 2 * unit // 3, padded_rows(b) * b.row_bytes)
        for b in moe_specs
    )
    tiling = max(4 * (3 * padded_rows(b) + 2 * b.count) + tokens * b.quantized_input_bytes for b in moe_specs)
    step = max(
        footprint.piece(min(tokens, CHUNK_TOKENS)), footprint.head(min(tokens, HEAD_ROWS)), tiling + window
    )
    tables = 2 * TABLE_ENTRY_BYTES * sum(b.count for b in footprint.moe_specs)
    away = activation_offload * footprint.offloadable * max(0, tokens - ACTIVATION_BUFFERS * CHUNK_TOKENS)
    nbytes = aligned(tables + ring + expansion + footprint.carried(tokens) - away + step + 16 * ALIGNMENT)
    return WorkspacePlan(tokens, prefetch, sparse, ring // slot, slot, expansion, window, nbytes, away > 0)
