"""How a forward pass is divided into chunks, groups and tiles, and the workspace that it needs.

Kernels are chosen by the token count alone. The budget sets only sizes that cannot change a result: the
experts in a group, and the rows in a window.
"""

from dataclasses import dataclass

from headrace.kernels.gpu.tiles import gemv_tokens
from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.layers.ops import DEQUANT_MIN_TOKENS
from headrace.layers.scratch import ALIGNMENT, aligned
from headrace.planner.footprint import Footprint, MoESpec
from headrace.sizes import MIB

CHUNK_TOKENS = 4096  # enough to fill a GPU; a mixer's scratch does not grow beyond it
ACTIVATION_BUFFERS = 2  # with activation offload: one chunk is computed while another is copied
HEAD_ROWS = 128  # rows of logits computed at once
UNIT_STEP = 3 * ALIGNMENT  # a stream buffer is a third of a unit; if it were rounded up, one fewer would fit
DEFAULT_UNIT, UNIT_PER_TOKEN = 321 * MIB, 54 * UNIT_STEP  # only a long pass gains from a larger unit
TABLE_ENTRY_BYTES = 3 * 8  # an expert's gate, up and down addresses

# Thresholds, in tokens per average expert.
HOST_DRIVEN_FROM = 4  # below, the GPU fetches experts itself: slower than a copy, but it needs no sync
PREFETCH_FROM = 32  # nearly every expert is routed to, so waiting for the router would save nothing


def padded(tokens: int) -> int:
    """Round a pass of up to one chunk up to a graph size. Eight sizes per doubling keep the padding small."""
    if tokens > CHUNK_TOKENS:
        return tokens
    doubled = 1 << (tokens - 1).bit_length()
    step = min(doubled, max(16, doubled // 16))
    return -(-tokens // step) * step


PADDED_SIZES = len(set(map(padded, range(1, CHUNK_TOKENS + 1))))


def tile_rows(spec: MoESpec, tokens: int) -> int:
    """Rows per grouped-GEMM tile, for the average expert. A busy expert takes several tiles."""
    average = tokens * spec.top_k / spec.count
    if tokens <= MAX_GEMV_TOKENS:
        return gemv_tokens(tokens) if spec.tensor_cores else 1
    return 128 if _is_busy(spec, tokens) else 64 if average > 48 else 32 if average > 14 else 16


def dequantizes(spec: MoESpec, tokens: int) -> bool:
    """Whether experts are dequantized once into a buffer, rather than in each tile of the GEMM."""
    return spec.dequantized_bytes > 0 and _is_busy(spec, tokens)


def _is_busy(spec: MoESpec, tokens: int) -> bool:
    if spec.dense:
        return tokens >= DEQUANT_MIN_TOKENS
    return tokens * spec.top_k >= spec.dequantize_from * spec.count


def max_tiles(spec: MoESpec, tokens: int, experts: int) -> int:
    """The most tiles that `experts` of the layer's experts can have, whatever the routing."""
    pairs = tokens * min(spec.top_k, experts)
    return min(pairs, pairs // tile_rows(spec, tokens) + experts)


@dataclass(frozen=True)
class WorkspacePlan:
    tokens: int  # padding included
    prefetch: bool  # copy every offloaded expert, without waiting for the router
    sparse: bool  # so few experts are routed to that the GPU had better fetch them itself
    stream_buffers: int
    buffer_bytes: int
    dequant_bytes: int
    window_bytes: int
    nbytes: int
    activation_offload: bool  # the residual stays in RAM, and visits the GPU a chunk at a time

    def group_size(self, spec: MoESpec) -> int:
        """The most experts to compute at once."""
        return self.dequant_bytes // spec.dequantized_bytes if dequantizes(spec, self.tokens) else spec.count

    def is_one_group(self, spec: MoESpec) -> bool:
        """Whether a layer's experts make one group, even if none of them fits in the expert cache."""
        sent = spec.count if self.prefetch else min(spec.count, self.tokens * spec.top_k)
        return sent * spec.expert_bytes <= self.buffer_bytes and self.group_size(spec) >= spec.count

    def window_tiles(self, spec: MoESpec) -> int:
        """Tiles whose hidden values and outputs fit in the window at once."""
        fitting = self.window_bytes // (spec.row_bytes * tile_rows(spec, self.tokens))
        return min(fitting, max_tiles(spec, self.tokens, spec.count))


def plan_workspace(
    footprint: Footprint, tokens: int, unit: int, activation_offload: bool = False
) -> WorkspacePlan:
    """Size the workspace of a pass. The result never shrinks as `tokens` or `unit` grows.

    `unit` is the size of the dequantization buffer. The stream buffers and the window are in proportion.
    """
    specs, tokens = set(footprint.moe_specs), padded(tokens) if footprint.pads else tokens
    unit = min(unit, max(DEFAULT_UNIT, tokens * UNIT_PER_TOKEN))
    prefetch = all(s.dense or tokens * s.top_k >= PREFETCH_FROM * s.count for s in specs)
    sparse = any(not s.dense and tokens * s.top_k < HOST_DRIVEN_FROM * s.count for s in specs)

    def between(low: int, share: int, high: int) -> int:
        return aligned(max(low, min(share, high)))

    # A quantized expert is about a third of a dequantized one, so a buffer holds about one group.
    buffer = max(
        between(s.expert_bytes, unit // 3, min(s.count, tokens * s.top_k) * s.expert_bytes) for s in specs
    )
    # Prefetch needs room for all that PCIe delivers while the GPU runs the mixer: one layer.
    layer = max(s.count * s.expert_bytes for s in specs)
    buffers = between(2 * buffer, 5 * unit // 3, layer + buffer) if prefetch else 2 * buffer

    # Until the experts need it, a small buffer will do: other matrices can be dequantized in parts.
    dequant = max(max(s.dequantized_bytes, unit) * dequantizes(s, tokens) for s in specs)
    if tokens >= DEQUANT_MIN_TOKENS and any(s.dequantized_bytes for s in specs):
        dequant = aligned(max(dequant, unit // 4, *(s.dequantized_bytes for s in specs)))

    def padded_rows(spec: MoESpec) -> int:
        pairs = tokens * spec.top_k
        return pairs + min(pairs, spec.count) * tile_rows(spec, tokens)

    window = max(
        between(tile_rows(s, tokens) * s.row_bytes, 2 * unit // 3, padded_rows(s) * s.row_bytes)
        for s in specs
    )
    tiling = max(4 * (3 * padded_rows(s) + 3 * s.count) + tokens * s.quantized_input_bytes for s in specs)
    scratch = max(
        footprint.chunk(min(tokens, CHUNK_TOKENS)), footprint.head(min(tokens, HEAD_ROWS)), tiling + window
    )
    tables = 2 * TABLE_ENTRY_BYTES * sum(s.count for s in footprint.moe_specs)
    in_ram = max(0, tokens - ACTIVATION_BUFFERS * CHUNK_TOKENS) * footprint.offloadable * activation_offload
    activations = footprint.activations(tokens) - in_ram
    nbytes = aligned(tables + buffers + dequant + activations + scratch + 16 * ALIGNMENT)
    return WorkspacePlan(
        tokens, prefetch, sparse, buffers // buffer, buffer, dequant, window, nbytes, in_ram > 0
    )
