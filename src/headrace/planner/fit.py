"""Fits a model to its memory budgets. The engine and `headrace plan` both get their `MemoryPlan` here."""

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

log = logging.getLogger(__name__)

MIN_GEMM_STEP = 16  # tensor cores sum over this many columns at a time
# The shares of the expert cache that speculative decoding may take, unless the user asks for it.
MTP_HEAD_SHARE, DRAFT_STEPS_SHARE = 1 / 16, 1 / 64


def fit(model: Model, backend: Backend, budgets: Callable[[int], list[Budget]]) -> tuple[Model, MemoryPlan]:
    """Choose the context, and plan the memory. `budgets` is given the bytes needed outside the arena.

    The model is rebuilt for each context, since a sliding-window layer picks its kind of cache by it.
    """
    loader, models = model.loader, {}
    for weight in (*loader.matrices, *(w for layer in model.layers for w in layer.experts.matrices)):
        if backend.tensor_cores and weight.layout.width % MIN_GEMM_STEP:
            loader.refuse(
                f"tensor {weight.tensor.name} has rows of {weight.layout.width}, and the GPU kernels need a "
                f"multiple of {MIN_GEMM_STEP}; use --device cpu"
            )

    def plan_for(context: int) -> MemoryPlan:
        models[context] = build(loader.file, replace(loader.options, context=context))
        footprint = measure(models[context], backend)
        return plan_memory(footprint, context, budgets(footprint.outside_arena))

    if loader.options.context is None:
        plan = plan_default_context(plan_for, model.trained_context)
    else:
        plan = plan_for(loader.options.context or model.trained_context)
    model, plan = _with_speculation(models[plan.context], plan, backend, budgets)
    return model, _with_idle_states(model, plan) if backend.tensor_cores else plan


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


def _with_speculation(
    model: Model, plan: MemoryPlan, backend: Backend, budgets: Callable[[int], list[Budget]]
) -> tuple[Model, MemoryPlan]:
    """Add the MTP head and draft steps to the plan, where that costs little or the user insists."""
    options = model.loader.options
    speculation = options.speculation

    def deepest(model: Model, footprint: Footprint, share: float) -> MemoryPlan | None:
        for tokens in range(min(MAX_GEMV_TOKENS, options.slots * (speculation.max_drafts + 1)), 1, -1):
            grown = _with_draft_steps(model, footprint, tokens)
            try:
                candidate = plan_memory(grown, plan.context, budgets(grown.outside_arena))
            except BudgetError as error:
                if speculation.explicit and tokens == 2:
                    raise BudgetError(f"{error}; less with --spec-type none") from None
            else:
                if speculation.explicit or _costs_little(candidate, plan, share):
                    return candidate
        return None

    if speculation.mtp and (with_head := _with_mtp_head(model)):
        if found := deepest(with_head, measure(with_head, backend), MTP_HEAD_SHARE):
            return with_head, found
        log.info("The draft head is skipped for lack of memory; --spec-type draft-mtp would load it")
    return model, (deepest(model, plan.footprint, DRAFT_STEPS_SHARE) if speculation.ngram else None) or plan


def _with_mtp_head(model: Model) -> Model | None:
    """Find the head in the file that the user names, in the model's own, or in `mtp-NAME` beside it."""
    loader, file = model.loader, model.loader.file
    speculation, beside = loader.options.speculation, file.path.with_name(f"mtp-{file.path.name}")
    try:
        if speculation.mtp_path or (not loader.mtp_layer(file) and beside.exists()):
            file = file.companion(speculation.mtp_path or beside)
        if loader.mtp_layer(file):
            with_head = build(loader.file, loader.options, file)
            if not with_head.mtp_head:
                loader.refuse(f"the draft head of {loader.architecture} is not implemented")
            return with_head
        if speculation.explicit:
            raise HeadraceError(f"{file.path} has no draft head (MTP) for {loader.architecture}")
    except HeadraceError as error:
        if speculation.explicit:
            raise
        log.info("The draft head is skipped: %s", error)
    return None


def _with_draft_steps(model: Model, footprint: Footprint, tokens: int) -> Footprint:
    """Add a graph for each token count and, as recurrent state cannot be rewound, a state per token."""
    recurrent = [state for state in model.loader.states if state.per == "sequence"]
    needed = tokens + min(model.loader.options.slots, tokens - 1)
    states = max(0, needed - footprint.state_count) if any(not state.slack for state in recurrent) else 0
    graphs = max(footprint.decode_graphs, tokens)
    layers = (graphs - footprint.decode_graphs) * len(footprint.moe_specs) + 2 * bool(model.mtp_head)
    return replace(
        footprint.with_states(states, sum(state.nbytes for state in recurrent)),
        decode_graphs=graphs,
        outside_arena=footprint.outside_arena + layers * GRAPH_BYTES,
        draft_tokens=tokens,
        draft_states=states,
    )


def _costs_little(candidate: MemoryPlan, plan: MemoryPlan, share: float) -> bool:
    """Whether prefill is unchanged, and the expert cache loses at most `share`."""
    alike = (candidate.longest_pass, candidate.offloads) == (plan.longest_pass, plan.offloads)
    return alike and candidate.pool_bytes >= (1 - share) * plan.pool_bytes
