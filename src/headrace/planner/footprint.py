"""A model's memory needs, from its header alone."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import NamedTuple

from headrace.formats.types import Type
from headrace.kernels.backend import Backend
from headrace.kernels.operands import Layout, SequenceSlice
from headrace.kernels.quant import DEQUANTIZE_FROM, QUANT_FORMATS
from headrace.layers.loader import WeightLoader
from headrace.layers.moe import Experts
from headrace.layers.scratch import ALIGNMENT, aligned
from headrace.layers.weights import Weight
from headrace.models.model import Model
from headrace.planner.dry_run import DryRun
from headrace.planner.kv_memory import KVSpec, kv_arrays
from headrace.sizes import MIB

# Recurrent states on the device: at least one to read and one to write. Others wait on the host.
MIN_STATES, MAX_STATES, STATES_BYTES = 2, 16, 256 * MIB
GRAPH_BYTES = MIB // 2  # that the driver takes on the GPU, per layer of each CUDA graph
PREFILL_GRAPHS = 5  # always captured: up to 32 tokens, launches would take longer than the transfers
INDEX_BYTES = 1 + 3 * 8 + 2 * 4 * len(SequenceSlice._fields)  # per token, at worst a slice and a segment
INT8_FROM = 96  # tokens per expert from which converting it for an int8 GEMM pays; see `QuantFormat`


@dataclass(frozen=True)
class MoESpec:
    """The sizes of one layer's experts."""

    count: int
    top_k: int
    expert_bytes: int  # in the expert cache or a stream buffer
    dequantized_bytes: int  # 0 if the backend never dequantizes whole experts
    row_bytes: int  # of one (token, expert) pair's hidden values and output
    quantized_input_bytes: int = 0  # of one token's input, if prefill uses int8 GEMM
    dequantize_from: int = INT8_FROM  # tokens per average expert from which it is dequantized once
    tensor_cores: bool = True  # a decode step's tokens then share one tile for each expert

    @property
    def dense(self) -> bool:
        """A dense layer is one whose tokens all go to every expert."""
        return self.top_k == self.count


@dataclass(frozen=True)
class LinearSize:
    """Bytes as a linear function of a token count."""

    base: int
    slope: int

    def __call__(self, tokens: int) -> int:
        return self.base + self.slope * tokens


class DenseLayer(NamedTuple):
    """The dense matrices that could be brought to the device for one layer alone."""

    matrices: tuple[int, ...]  # their places among the loader's
    nbytes: int


@dataclass(frozen=True)
class Footprint:
    weights: int  # on the device, but for the experts
    state: LinearSize  # KV cache and recurrent state, by context length
    activations: LinearSize  # what lives between the phases of a layer, by tokens in the pass
    chunk: LinearSize  # the scratch of one phase, by tokens in the chunk
    head: LinearSize  # the LM head's scratch, by rows of logits
    moe_specs: tuple[MoESpec, ...]
    state_count: int = MAX_STATES  # recurrent states on the device
    pads: bool = False  # whether passes are padded to the sizes of CUDA graphs
    decode_graphs: int = 0  # one for each number of sequences that may decode at once
    outside_arena: int = 0  # CUDA graphs, and what kernels allocate for themselves
    distinct_layers: tuple[int, ...] = ()  # between them, these call every kernel that any layer does
    draft_tokens: int = 0  # the most in a decode step that verifies draft tokens
    draft_states: int = 0  # of the `state_count`, those that only such a step needs
    offloadable: int = 0  # activation bytes per token that may be offloaded to RAM
    kv: KVSpec = field(default_factory=KVSpec)
    dense_layers: tuple[DenseLayer, ...] = ()
    offloaded: tuple[DenseLayer, ...] = ()  # the first of those, which stay in RAM

    @property
    def offloaded_bytes(self) -> int:
        return sum(layer.nbytes for layer in self.offloaded)

    def offloading(self, layers: int) -> "Footprint":
        """Leave the dense matrices of so many layers in RAM. A buffer for the largest takes their place."""
        assert not self.offloaded
        sizes = [layer.nbytes for layer in self.dense_layers[:layers]]
        weights = self.weights - sum(sizes) + max(sizes, default=0)
        return replace(self, weights=weights, offloaded=self.dense_layers[:layers])

    def with_states(self, count: int, nbytes: int) -> "Footprint":
        """Add `count` recurrent states of `nbytes` each."""
        state = replace(self.state, base=self.state.base + count * nbytes)
        return replace(self, state=state, state_count=self.state_count + count)

    @property
    def expert_bytes(self) -> int:
        return sum(spec.count * spec.expert_bytes for spec in self.moe_specs)


def stored_layouts(experts: Experts) -> dict[str, Layout]:
    """Return one expert's slice of each expert tensor, by name. Gate and up may share a tensor."""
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
    moe_specs = tuple(moe_spec_of(experts, backend) for experts in model.experts)
    width = model.expert_width
    residual, inputs, output = 4 * math.prod(model.hidden_shape), backend.dtype.itemsize * width, 4 * width
    routing = 8 * max(spec.top_k for spec in moe_specs)
    states = _state_count(model.whole.loader)
    dry_run, graphs = DryRun(model, backend), loader.options.slots + PREFILL_GRAPHS
    return Footprint(
        weights,
        state=LinearSize(states * size["sequence"] + len(loader.states) * ALIGNMENT, size["token"]),
        activations=LinearSize(10 * ALIGNMENT, residual + inputs + output + routing + INDEX_BYTES),
        chunk=_linear_size(dry_run.chunk_bytes),
        head=_linear_size(dry_run.head_bytes),
        moe_specs=moe_specs,
        state_count=states,
        pads=backend.tensor_cores,
        decode_graphs=loader.options.slots,
        outside_arena=dry_run.bytes_outside_arena() + graphs * len(moe_specs) * GRAPH_BYTES,
        distinct_layers=dry_run.distinct_layers,
        offloadable=residual if backend.tensor_cores and residual > 2 * (inputs + output) else 0,
        kv=_kv_spec(model, dry_run),
        dense_layers=_dense_layers(model, dry_run),
    )


def _state_count(loader: WeightLoader) -> int:
    """A sliding-window cache can be rewound a little in place. A recurrent state needs a checkpoint."""
    recurrent = [state for state in loader.states if state.per == "sequence"]
    fewest = MIN_STATES + any(not state.slack for state in recurrent)
    fitting = STATES_BYTES // max(1, sum(state.nbytes for state in recurrent))
    return min(max(fewest, fitting), MAX_STATES) + MIN_STATES * (loader.options.slots - 1)


def _dense_layers(model: Model, dry_run: DryRun) -> tuple[DenseLayer, ...]:
    """An MTP head's matrices stay on the device, though it may hook into a layer."""
    places = {weight: place for place, weight in enumerate(model.loader.matrices)}
    users = Counter(chain(*dry_run.matrices_before_experts, *dry_run.matrices_after_experts))

    def layer(index: int, used: set[Weight]) -> DenseLayer:
        own = [w for w in used if users[w] == 1 and w.tensor.name.startswith(f"blk.{index}.")]
        return DenseLayer(tuple(sorted(places[w] for w in own)), sum(aligned(w.layout.nbytes) for w in own))

    return tuple(map(layer, model.layer_indices, dry_run.matrices_before_experts))


def _kv_spec(model: Model, dry_run: DryRun) -> KVSpec:
    arrays = kv_arrays(model.loader.states)
    movable = {state: index for index, state in enumerate(arrays) if not state.of_mtp_head}
    layers = (tuple(sorted(movable[own] for own in used if own in movable)) for used in dry_run.arrays_used)
    return KVSpec(tuple(state.nbytes for state in arrays), len(arrays) - len(movable), tuple(layers))


def _linear_size(nbytes: Callable[[int], int]) -> LinearSize:
    """One token shows the fixed part and the alignment waste; at ALIGNMENT tokens nothing is wasted."""
    return LinearSize(nbytes(1), -(-nbytes(ALIGNMENT) // ALIGNMENT))


def moe_spec_of(experts: Experts, backend: Backend) -> MoESpec:
    layouts = [weight.layout for weight in experts.matrices]
    stored = sum(aligned(part.nbytes) for part in stored_layouts(experts).values())
    row_bytes = (experts.hidden + experts.width) * backend.ffn_dtype.itemsize
    spec = partial(MoESpec, experts.count, experts.top_k, stored, tensor_cores=backend.tensor_cores)
    if backend.uses_int8(*layouts):
        *_, up, down = quantized = [layout._replace(type=Type.I8) for layout in layouts]
        dequantized = sum(layout.nbytes for layout in quantized)
        row_bytes += down.row_bytes
        return spec(dequantized, row_bytes, up.row_bytes)
    sizes = backend.dtype.itemsize * (len(layouts) - 1) + backend.ffn_dtype.itemsize
    dequantized = sizes * experts.width * experts.hidden if backend.tensor_cores or backend.int8_gemm else 0
    formats = [QUANT_FORMATS[layout.type] for layout in layouts if layout.type in QUANT_FORMATS]
    threshold = min((format.dequantize_from for format in formats), default=DEQUANTIZE_FROM)
    return spec(dequantized, row_bytes, dequantize_from=threshold)
