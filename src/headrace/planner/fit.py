"""Fits a model to its memory budgets. The engine and `headrace plan` both get their `MemoryPlan` here."""

from collections.abc import Callable
from dataclasses import replace

from headrace.config import ModelConfig
from headrace.errors import BudgetError
from headrace.kernels.backend import Backend
from headrace.layers.scratch import aligned
from headrace.models.model import Model
from headrace.models.registry import build
from headrace.planner.draft_model import open_draft_model, plan_draft_model
from headrace.planner.footprint import GRAPH_BYTES, measure
from headrace.planner.memory import Budget, MemoryPlan, plan_default_context, plan_memory
from headrace.planner.speculation import with_speculation
from headrace.planner.workspace import PADDED_SIZES

MIN_GEMM_STEP = 16  # tensor cores sum over this many columns at a time


def fit(model: Model, backend: Backend, budgets: Callable[[int], list[Budget]]) -> tuple[Model, MemoryPlan]:
    """Choose the context, and plan the memory. `budgets` is given the bytes needed outside the arena.

    The model is rebuilt for each context, since a sliding-window layer picks its kind of cache by it.
    """
    loader, models = model.loader, {}
    draft_file = open_draft_model(loader)
    for each in (model, *([build(draft_file, ModelConfig())] if draft_file else [])):
        _check_widths(each, backend)

    def plan_for(context: int) -> MemoryPlan:
        models[context] = build(loader.file, replace(loader.options, context=context))
        footprint = measure(models[context], backend)
        if draft_file:
            footprint = plan_draft_model(draft_file, loader.options, context, backend).beside(footprint)
        try:
            return plan_memory(footprint, context, budgets(footprint.outside_arena))
        except BudgetError as error:
            raise BudgetError(f"{error}{'; less without its draft model (-md)' * bool(draft_file)}") from None

    if loader.options.context is None:
        plan = plan_default_context(plan_for, model.trained_context)
    else:
        plan = plan_for(loader.options.context or model.trained_context)
    model, plan = with_speculation(
        models[plan.context], plan, backend, budgets, has_draft_model=bool(draft_file)
    )
    return model, _with_idle_states(model, plan) if backend.tensor_cores else plan


def _check_widths(model: Model, backend: Backend) -> None:
    for weight in (*model.loader.matrices, *(w for experts in model.experts for w in experts.matrices)):
        if backend.tensor_cores and weight.layout.width % MIN_GEMM_STEP:
            model.loader.refuse(
                f"tensor {weight.tensor.name} has rows of {weight.layout.width}, and the GPU kernels need a "
                f"multiple of {MIN_GEMM_STEP}; use --device cpu"
            )


def _with_idle_states(model: Model, plan: MemoryPlan) -> MemoryPlan:
    """Use memory that even CUDA graphs do not need for the recurrent states of idle conversations.

    Otherwise running requests would stall while such a state is copied to the host.
    """
    footprint, slots = plan.footprint, model.loader.options.slots
    each = sum(state.nbytes for state in model.loader.states if state.per == "sequence")
    idle = plan.spare_bytes - PADDED_SIZES * len(footprint.moe_specs) * GRAPH_BYTES
    count = min(slots - 1, max(0, idle) // each) if each else 0
    spare = plan.spare_bytes - aligned(count * each)
    return replace(plan, footprint=footprint.with_states(count, each), spare_bytes=spare)
