"""From a header and budgets to a plan: the one way to it, for the engine and for `headrace plan`."""

from collections.abc import Callable
from dataclasses import replace

from headrace.kernels.backend import Backend
from headrace.models.families import build
from headrace.models.model import Model
from headrace.plan.drafting import with_drafts
from headrace.plan.footprint import measure
from headrace.plan.memory import Budget, MemoryPlan, plan_default_context, plan_memory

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
    return with_drafts(models[plan.context], plan, backend, budgets)
