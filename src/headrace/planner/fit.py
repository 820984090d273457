"""From a header and budgets to a plan: the one way to it, for the engine and for `headrace plan`."""

import logging
from collections.abc import Callable
from dataclasses import replace

from headrace.errors import BudgetError, HeadraceError
from headrace.kernels.backend import Backend
from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.layers.scratch import aligned
from headrace.models.model import Model
from headrace.models.registry import build
from headrace.planner.footprint import GRAPH_BYTES, Footprint, measure
from headrace.planner.memory import Budget, MemoryPlan, plan_default_context, plan_memory
from headrace.planner.workspace import PADDED_SIZES

NARROWEST_STEP = 16  # tensor cores sum over this many columns at a time


def fit(draft: Model, backend: Backend, budgets: Callable[[int], list[Budget]]) -> tuple[Model, MemoryPlan]:
    """`budgets` is told what kernels allocate for themselves.

    A window layer chooses its kind of cache by the context, so the model is built anew for each.
    """
    loader, models = draft.loader, {}
    for weight in (*loader.matrices, *(w for layer in draft.layers for w in layer.experts.matrices)):
        if backend.tensor_cores and weight.layout.width % NARROWEST_STEP:
            loader.refuse(
                f"tensor {weight.tensor.name} has rows of {weight.layout.width}, and the GPU kernels need a "
                f"multiple of {NARROWEST_STEP}; use --device cpu"
            )

    def plan_for(context: int) -> MemoryPlan:
        models[context] = build(loader.file, replace(loader.options, context=context))
        footprint = measure(models[context], backend)
        return plan_memory(footprint, context, budgets(footprint.outside_arena))

    if loader.options.context is None:
        plan = plan_default_context(plan_for, draft.trained_context)
    else:
        plan = plan_for(loader.options.context or draft.trained_context)
    model, plan = with_drafts(models[plan.context], plan, backend, budgets)
    return model, _with_resting_carries(model, plan) if backend.tensor_cores else plan


def _with_resting_carries(model: Model, plan: MemoryPlan) -> MemoryPlan:
    """Memory that even graphs have no use for keeps the recurrent state of conversations between turns.

    Otherwise the replies that are under way would wait while it goes to the host.
    """
    footprint, slots = plan.footprint, model.loader.options.slots
    each = sum(state.nbytes for state in model.loader.states if state.per == "sequence")
    idle = plan.spare_bytes - PADDED_SIZES * len(footprint.moe_specs) * GRAPH_BYTES
    count = min(slots - 1, max(0, idle) // each) if each else 0
    spare = plan.spare_bytes - aligned(count * each)
    return replace(plan, footprint=footprint.with_carries(count, each), spare_bytes=spare)


# MERGED: Room for drafting, in a plan that was made without it. Unless the user insists, it takes what is cheap.
log = logging.getLogger(__name__)

HEAD_SHARE, STEPS_SHARE = 1 / 16, 1 / 64  # of the expert cache, that each may take unasked


def with_drafts(
    model: Model, plan: MemoryPlan, backend: Backend, budgets: Callable[[int], list[Budget]]
) -> tuple[Model, MemoryPlan]:
    options = model.loader.options
    wishes = options.speculation

    def deepest(model: Model, footprint: Footprint, share: float) -> MemoryPlan | None:
        for tokens in range(min(MAX_GEMV_TOKENS, options.slots * (wishes.depth + 1)), 1, -1):
            grown = _with_steps(model, footprint, tokens)
            try:
                candidate = plan_memory(grown, plan.context, budgets(grown.outside_arena))
            except BudgetError as error:
                if wishes.insists and tokens == 2:
                    raise BudgetError(f"{error}; less with --spec-type none") from None
            else:
                if wishes.insists or _costs_little(candidate, plan, share):
                    return candidate
        return None

    if wishes.head and (headed := _with_head(model)):
        if found := deepest(headed, measure(headed, backend), HEAD_SHARE):
            return headed, found
        log.info("The draft head is left out for want of memory; --spec-type draft-mtp would load it")
    return model, (deepest(model, plan.footprint, STEPS_SHARE) if wishes.lookup else None) or plan


def _with_head(model: Model) -> Model | None:
    """From the file that the user names, or the model's own, or `mtp-` and the model's name beside it."""
    loader, file = model.loader, model.loader.file
    wishes, beside = loader.options.speculation, file.path.with_name(f"mtp-{file.path.name}")
    try:
        if wishes.head_path or (not loader.mtp_layer(file) and beside.exists()):
            file = file.companion(wishes.head_path or beside)
        if loader.mtp_layer(file):
            headed = build(loader.file, loader.options, file)
            if not headed.mtp_head:
                loader.refuse(f"the draft head of {loader.architecture} is not implemented")
            return headed
        if wishes.insists:
            raise HeadraceError(f"{file.path} has no draft head (MTP) for {loader.architecture}")
    except HeadraceError as error:
        if wishes.insists:
            raise
        log.info("The draft head is left out: %s", error)
    return None


def _with_steps(model: Model, footprint: Footprint, tokens: int) -> Footprint:
    """A graph for each count of tokens and, since recurrent state cannot be rewound, a carry for each."""
    carried = [state for state in model.loader.states if state.per == "sequence"]
    needed = tokens + min(model.loader.options.slots, tokens - 1)
    carries = max(0, needed - footprint.state_count) if any(not state.slack for state in carried) else 0
    graphs = max(footprint.decode_graphs, tokens)
    layers = (graphs - footprint.decode_graphs) * len(footprint.moe_specs) + 2 * bool(model.mtp_head)
    return replace(
        footprint.with_carries(carries, sum(state.nbytes for state in carried)),
        decode_graphs=graphs,
        outside_arena=footprint.outside_arena + layers * GRAPH_BYTES,
        draft_tokens=tokens,
        draft_states=carries,
    )


def _costs_little(candidate: MemoryPlan, plan: MemoryPlan, share: float) -> bool:
    """Prompts must be read just as they would have been."""
    alike = (candidate.longest_pass, candidate.offloads) == (plan.longest_pass, plan.offloads)
    return alike and candidate.pool_bytes >= (1 - share) * plan.pool_bytes
