"""A model's needs in bytes, from its header alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.operands import Layout, SequenceSlice
from headrace.kernels.quant.codebooks import GRIDS
from headrace.layers.experts import Experts
from headrace.layers.scratch import ALIGNMENT, aligned
from headrace.models.model import Model
from headrace.planner.rehearsal import Rehearsal
from headrace.sizes import MIB

# Slots for carries: at least the one that a pass reads and the one it writes. Others wait on the host.
FEWEST_CARRIES, MOST_CARRIES, CARRIES_BYTES = 2, 16, 256 * MIB
GRAPH_BYTES = MIB // 2  # that the driver takes on the card, for each layer of each graph
PROMPT_GRAPHS = 5  # that always have room: up to 32 tokens, launching would take longer than the link
INDEX_BYTES = (
    1 + 3 * 8 + 2 * 4 * len(SequenceSlice._fields)
)  # for each token, which at worst is a span and a leg

# Expanding an expert once beats decoding it in every tile from so many tokens on: where the product is then
# in int8, where the decoder is slow because it reads a codebook, and otherwise.
ROUND_FROM, EXPAND_GRIDS_FROM, EXPAND_EXPERTS_FROM = 96, 176, 320


@dataclass(frozen=True)
class Bank:
    """One layer's experts."""

    count: int
    chosen: int
    expert_bytes: int  # in the cache or the ring
    expanded_bytes: int  # 0 where kernels never expand
    row_bytes: int  # of one (token, expert) pair's hidden values and answer
    rounded_bytes: int = 0  # of one token's input, if a long pass multiplies in int8
    busy_from: int = ROUND_FROM  # tokens for the average expert, from which it is expanded


@dataclass(frozen=True)
class Line:
    """Bytes that grow with a count of tokens."""

    base: int
    slope: int

    def __call__(self, tokens: int) -> int:
        return self.base + self.slope * tokens


@dataclass(frozen=True)
class Footprint:
    weights: int  # all but the experts and the embeddings
    state: Line  # by the context
    carried: Line  # by the tokens of a pass: what lives from one step of a layer to the next
    piece: Line  # by the tokens of a piece: a step's own scratch
    head: Line  # by the rows of logits
    banks: tuple[Bank, ...]
    carry_slots: int = MOST_CARRIES
    pads: bool = False  # whether passes are padded, to sizes that graphs can be recorded for
    step_graphs: int = 0  # one for each number of sequences that may decode at once
    loose: int = 0  # outside the arena
    distinct_layers: tuple[int, ...] = ()  # between them, these call every kernel that any layer does
    draft_tokens: int = 0  # the most in a step that checks guesses
    draft_carries: int = 0  # of the `carry_slots`, those that only such a step needs
    parkable: int = 0  # of the bytes carried for a token, those that may wait in RAM

    def with_carries(self, count: int, nbytes: int) -> "Footprint":
        """So many more slots, of that size."""
        state = replace(self.state, base=self.state.base + count * nbytes)
        return replace(self, state=state, carry_slots=self.carry_slots + count)

    @property
    def expert_bytes(self) -> int:
        return sum(bank.count * bank.expert_bytes for bank in self.banks)


def stored_layouts(experts: Experts) -> dict[str, Layout]:
    """One expert's share of each tensor that holds experts. Gate and up may be in the same one."""
    return {
        w.tensor.name: w.layout._replace(rows=math.prod(w.tensor.shape[:-1]) // experts.count)
        for w in experts.matrices
    }


def measure(model: Model, backend: Backend) -> Footprint:
    source = model.source
    weights = sum(aligned(matrix.layout.nbytes) for matrix in source.matrices)
    weights += sum(aligned(4 * vector.size) for vector in source.vectors)
    size = {"token": 0, "sequence": 0}
    for state in source.states:
        size[state.per] += state.nbytes
    banks = tuple(bank_of(layer.experts, backend) for layer in model.layers)
    width = model.expert_width
    residual, inputs, answer = 4 * math.prod(model.carried_shape), backend.dtype.itemsize * width, 4 * width
    choices = 8 * max(bank.chosen for bank in banks)
    # A ring can be rewound a little as it is. A recurrent state needs a slot for a snapshot.
    fewest = FEWEST_CARRIES + any(state.per == "sequence" and not state.slack for state in source.states)
    slots = min(max(fewest, CARRIES_BYTES // max(1, size["sequence"])), MOST_CARRIES)
    slots += FEWEST_CARRIES * (source.options.slots - 1)
    rehearsal, graphs = Rehearsal(model, backend), source.options.slots + PROMPT_GRAPHS
    return Footprint(
        weights,
        state=Line(slots * size["sequence"] + len(source.states) * ALIGNMENT, size["token"]),
        carried=Line(10 * ALIGNMENT, residual + inputs + answer + choices + INDEX_BYTES),
        piece=_line(rehearsal.piece_bytes),
        head=_line(rehearsal.head_bytes),
        banks=banks,
        carry_slots=slots,
        pads=backend.tensor_cores,
        step_graphs=source.options.slots,
        loose=rehearsal.loose_bytes() + graphs * len(banks) * GRAPH_BYTES,
        distinct_layers=rehearsal.distinct_layers,
        parkable=residual if backend.tensor_cores and residual > 2 * (inputs + answer) else 0,
    )


def _line(nbytes: Callable[[int], int]) -> Line:
    """One token shows what is fixed and what alignment wastes; at ALIGNMENT tokens nothing is wasted."""
    return Line(nbytes(1), -(-nbytes(ALIGNMENT) // ALIGNMENT))


def bank_of(experts: Experts, backend: Backend) -> Bank:
    layouts = [weight.layout for weight in experts.matrices]
    stored = sum(aligned(part.nbytes) for part in stored_layouts(experts).values())
    row_bytes = (experts.hidden + experts.width) * backend.ffn_dtype.itemsize
    if backend.uses_int8(*layouts):
        *_, up, down = rounded = [layout._replace(type=Type.I8) for layout in layouts]
        expanded = sum(layout.nbytes for layout in rounded)
        return Bank(experts.count, experts.chosen, stored, expanded, row_bytes + down.row_bytes, up.row_bytes)
    sizes = backend.dtype.itemsize * (len(layouts) - 1) + backend.ffn_dtype.itemsize
    expanded = sizes * experts.width * experts.hidden if backend.tensor_cores or backend.int8_gemm else 0
    busy_from = EXPAND_GRIDS_FROM if any(layout.type in GRIDS for layout in layouts) else EXPAND_EXPERTS_FROM
    return Bank(experts.count, experts.chosen, stored, expanded, row_bytes, busy_from=busy_from)
