"""From a header and budgets to a plan: the one way to it, for the engine and for `headrace plan`."""

from collections.abc import Callable
from dataclasses import replace

from headrace.kernels.backend import Backend
from headrace.layers.scratch import aligned
from headrace.models.families import build
from headrace.models.model import Model
from headrace.planner.drafting import with_drafts
from headrace.planner.footprint import GRAPH_BYTES, measure
from headrace.planner.memory import Budget, MemoryPlan, plan_default_context, plan_memory
from headrace.planner.passes import PADDED_SIZES

NARROWEST_STEP = 16  # tensor cores sum over this many columns at a time


def fit(draft: Model, backend: Backend, budgets: Callable[[int], list[Budget]]) -> tuple[Model, MemoryPlan]:
    """`budgets` is told what kernels allocate for themselves.

    A window layer chooses its kind of cache by the context, so the model is built anew for each.
    """
    source, models = draft.source, {}
    for weight in (*source.matrices, *(w for layer in draft.layers for w in layer.experts.matrices)):
        if backend.tensor_cores and weight.layout.width % NARROWEST_STEP:
            source.refuse(
                f"tensor {weight.tensor.name} has rows of {weight.layout.width}, and the GPU kernels need a "
                f"multiple of {NARROWEST_STEP}; use --device cpu"
            )

    def plan_for(context: int) -> MemoryPlan:
        models[context] = build(source.file, replace(source.options, context=context))
        footprint = measure(models[context], backend)
        return plan_memory(footprint, context, budgets(footprint.loose))

    if source.options.context is None:
        plan = plan_default_context(plan_for, draft.trained_context)
    else:
        plan = plan_for(source.options.context or draft.trained_context)
    model, plan = with_drafts(models[plan.context], plan, backend, budgets)
    return model, _with_resting_carries(model, plan) if backend.tensor_cores else plan


def _with_resting_carries(model: Model, plan: MemoryPlan) -> MemoryPlan:
    """Memory that even graphs have no use for keeps the recurrent state of conversations between turns.

    Otherwise the replies that are under way would wait while it goes to the host.
    """
    footprint, slots = plan.footprint, model.source.options.slots
    each = sum(state.nbytes for state in model.source.states if state.per == "sequence")
    idle = plan.spare_bytes - PADDED_SIZES * len(footprint.banks) * GRAPH_BYTES
    count = min(slots - 1, max(0, idle) // each) if each else 0
    spare = plan.spare_bytes - aligned(count * each)
    return replace(plan, footprint=footprint.with_carries(count, each), spare_bytes=spare)
