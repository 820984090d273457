"""A model's needs in bytes, from its header alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.operands import Layout, SequenceSlice
from headrace.kernels.quant.codebooks import GRIDS
from headrace.layers.moe import Experts
from headrace.layers.scratch import ALIGNMENT, aligned
from headrace.models.model import Model
from headrace.planner.dry_run import DryRun
from headrace.sizes import MIB

# Slots for carries: at least the one that a pass reads and the one it writes. Others wait on the host.
MIN_STATES, MAX_STATES, STATES_BYTES = 2, 16, 256 * MIB
GRAPH_BYTES = MIB // 2  # that the driver takes on the card, for each layer of each graph
PREFILL_GRAPHS = 5  # that always have room: up to 32 tokens, launching would take longer than the link
INDEX_BYTES = (
    1 + 3 * 8 + 2 * 4 * len(SequenceSlice._fields)
)  # for each token, which at worst is a span and a leg

# Expanding an expert once beats decoding it in every tile from so many tokens on: where the product is then
# in int8, where the decoder is slow because it reads a codebook, and otherwise.
ROUND_FROM, EXPAND_GRIDS_FROM, EXPAND_EXPERTS_FROM = 96, 176, 320


@dataclass(frozen=True)
class MoESpec:
    """One layer's experts."""

    count: int
    top_k: int
    expert_bytes: int  # in the cache or the ring
    expanded_bytes: int  # 0 where kernels never expand
    row_bytes: int  # of one (token, expert) pair's hidden values and answer
    quantized_input_bytes: int = 0  # of one token's input, if a long pass multiplies in int8
    busy_from: int = ROUND_FROM  # tokens for the average expert, from which it is expanded


@dataclass(frozen=True)
class LinearSize:
    """Bytes that grow with a count of tokens."""

    base: int
    slope: int

    def __call__(self, tokens: int) -> int:
        return self.base + self.slope * tokens


@dataclass(frozen=True)
class Footprint:
    weights: int  # all but the experts and the embeddings
    state: LinearSize  # by the context
    carried: LinearSize  # by the tokens of a pass: what lives from one step of a layer to the next
    piece: LinearSize  # by the tokens of a piece: a step's own scratch
    head: LinearSize  # by the rows of logits
    moe_specs: tuple[MoESpec, ...]
    state_count: int = MAX_STATES
    pads: bool = False  # whether passes are padded, to sizes that graphs can be recorded for
    decode_graphs: int = 0  # one for each number of sequences that may decode at once
    outside_arena: int = 0  # outside the arena
    distinct_layers: tuple[int, ...] = ()  # between them, these call every kernel that any layer does
    draft_tokens: int = 0  # the most in a step that checks guesses
    draft_states: int = 0  # of the `state_count`, those that only such a step needs
    offloadable: int = 0  # of the bytes carried for a token, those that may wait in RAM

    def with_carries(self, count: int, nbytes: int) -> "Footprint":
        """So many more slots, of that size."""
        state = replace(self.state, base=self.state.base + count * nbytes)
        return replace(self, state=state, state_count=self.state_count + count)

    @property
    def expert_bytes(self) -> int:
        return sum(spec.count * spec.expert_bytes for spec in self.moe_specs)


def stored_layouts(experts: Experts) -> dict[str, Layout]:
    """One expert's share of each tensor that holds experts. Gate and up may be in the same one."""
    return {
        w.tensor.name: w.layout._replace(rows=math.prod(w.tensor.shape[:-1]) // experts.count)
        for w in experts.matrices
    }


def measure(model: Model, backend: Backend) -> Footprint:
    loader = model.loader
    weights = sum(aligned(matrix.layout.nbytes) for matrix in loader.matrices)
    weights += sum(aligned(4 * vector.size) for vector in loader.vectors)
    size = {"token": 0, "sequence": 0}
    for state in loader.states:
        size[state.per] += state.nbytes
    moe_specs = tuple(moe_spec_of(layer.experts, backend) for layer in model.layers)
    width = model.expert_width
    residual, inputs, answer = 4 * math.prod(model.hidden_shape), backend.dtype.itemsize * width, 4 * width
    choices = 8 * max(spec.top_k for spec in moe_specs)
    # A ring can be rewound a little as it is. A recurrent state needs a slot for a snapshot.
    fewest = MIN_STATES + any(state.per == "sequence" and not state.slack for state in loader.states)
    slots = min(max(fewest, STATES_BYTES // max(1, size["sequence"])), MAX_STATES)
    slots += MIN_STATES * (loader.options.slots - 1)
    rehearsal, graphs = DryRun(model, backend), loader.options.slots + PREFILL_GRAPHS
    return Footprint(
        weights,
        state=LinearSize(slots * size["sequence"] + len(loader.states) * ALIGNMENT, size["token"]),
        carried=LinearSize(10 * ALIGNMENT, residual + inputs + answer + choices + INDEX_BYTES),
        piece=_line(rehearsal.piece_bytes),
        head=_line(rehearsal.head_bytes),
        moe_specs=moe_specs,
        state_count=slots,
        pads=backend.tensor_cores,
        decode_graphs=loader.options.slots,
        outside_arena=rehearsal.loose_bytes() + graphs * len(moe_specs) * GRAPH_BYTES,
        distinct_layers=rehearsal.distinct_layers,
        offloadable=residual if backend.tensor_cores and residual > 2 * (inputs + answer) else 0,
    )


def _line(nbytes: Callable[[int], int]) -> LinearSize:
    """One token shows what is fixed and what alignment wastes; at ALIGNMENT tokens nothing is wasted."""
    return LinearSize(nbytes(1), -(-nbytes(ALIGNMENT) // ALIGNMENT))


def moe_spec_of(experts: Experts, backend: Backend) -> MoESpec:
    layouts = [weight.layout for weight in experts.matrices]
    stored = sum(aligned(part.nbytes) for part in stored_layouts(experts).values())
    row_bytes = (experts.hidden + experts.width) * backend.ffn_dtype.itemsize
    if backend.uses_int8(*layouts):
        *_, up, down = rounded = [layout._replace(type=Type.I8) for layout in layouts]
        expanded = sum(layout.nbytes for layout in rounded)
        return MoESpec(
            experts.count, experts.top_k, stored, expanded, row_bytes + down.row_bytes, up.row_bytes
        )
    sizes = backend.dtype.itemsize * (len(layouts) - 1) + backend.ffn_dtype.itemsize
    expanded = sizes * experts.width * experts.hidden if backend.tensor_cores or backend.int8_gemm else 0
    busy_from = EXPAND_GRIDS_FROM if any(layout.type in GRIDS for layout in layouts) else EXPAND_EXPERTS_FROM
    return MoESpec(experts.count, experts.top_k, stored, expanded, row_bytes, busy_from=busy_from)
