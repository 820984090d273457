"""Takes one device's part of a model. To the planner and the runner, a part is a model like any other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import chain

from headrace.kernels.backend import Backend
from headrace.kernels.operands import NO_EXPERT
from headrace.layers.expert_parallel import ExpertsOnlyLayer
from headrace.layers.moe import Experts
from headrace.layers.weights import State, Vector
from headrace.models.model import Model, Part
from headrace.planner.dry_run import DryRun


def layer_groups(model: Model, backend: Backend) -> list[set[int]]:
    """Return the layers that must share a device, because they share state. The first group has both ends.

    Those embed tokens and images, feed the output head, and fill an MTP head's cache.
    """
    count, users = len(model.layers), dict[State, set[int]]()
    for index, used in enumerate(DryRun(model, backend).arrays_used):
        for state in (handle for handle in used if isinstance(handle, State)):
            users.setdefault(state, set()).add(index)
    ends = {*range(min(count, model.loader.count("n_deepstack_layers", 1))), count - 1}
    groups = [{index} for index in range(count)]
    for tied in (ends, *users.values()):
        joined = set[int]().union(*(group for group in groups if group & tied))
        groups = [joined, *(group for group in groups if not group & tied)]
    return sorted(groups, key=min)


def with_layers(model: Model, layers: Sequence[int], backend: Backend) -> Model:
    """The part with layer 0 also has the embeddings, the output head and any MTP head."""
    dry_run, loader, first = DryRun(model, backend), model.loader, 0 in layers
    others = [index for index in range(len(model.layers)) if index not in layers]
    uses = dry_run.arrays_used, dry_run.matrices_before_experts, dry_run.matrices_after_experts
    used_here, used_there = ({*chain(*(use[n] for use in uses for n in own))} for own in (layers, others))

    def is_named_for(name: str, indices: Iterable[int]) -> bool:
        return name.startswith(tuple(f"blk.{index}." for index in indices))

    def has_matrix(name: str) -> bool:
        return not is_named_for(name, others) if first else is_named_for(name, layers)

    part = copy(model) if first else _without_ends(model)
    part.part = Part(model, tuple(layers), partial(with_layers, layers=layers, backend=backend))
    part.layers = [model.layers[index] for index in layers]
    part.experts = [model.experts[index] for index in layers] + model.experts[len(model.layers) :] * first
    part.loader = own = copy(loader)
    own.matrices = [w for w in loader.matrices if w in used_here or has_matrix(w.tensor.name)]
    own.states = [
        state for state in loader.states if state in used_here or (first and state not in used_there)
    ]
    unneeded = _vectors_of(model.experts[index] for index in others)  # the rest are small
    own.vectors = [vector for vector in loader.vectors if vector not in unneeded]
    return part


def with_experts(model: Model, experts: Mapping[int, range]) -> Model:
    """A part that has nothing but these experts of these layers."""
    part, layers = (
        _without_ends(model),
        [ExpertsOnlyLayer(model.experts[n], own) for n, own in experts.items()],
    )
    part.part = Part(model, tuple(experts), partial(with_experts, experts=experts))
    part.layers, part.experts = layers, [layer.experts for layer in layers]
    part.hidden_shape, part.blank_word = (max(layer.words for layer in layers),), NO_EXPERT
    part.loader = own = copy(model.loader)
    own.matrices, own.states, own.vectors = [], [], list(_vectors_of(part.experts))
    return part


def _without_ends(model: Model) -> Model:
    part = copy(model)
    part.embeddings, part.ngrams, part.mtp_head = [], None, None
    return part


def _vectors_of(experts: Iterable[Experts]) -> Collection[Vector]:
    projections = chain.from_iterable(own.projections for own in experts)
    return dict.fromkeys(vector for own in projections for vector in (own.scale, own.bias) if vector)
