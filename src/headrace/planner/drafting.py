"""Room for drafting, in a plan that was made without it. Unless the user insists, it takes what is cheap."""

import logging
from collections.abc import Callable
from dataclasses import replace

from headrace.errors import BudgetError, HeadraceError
from headrace.kernels.backend import Backend
from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.models.families import build
from headrace.models.model import Model
from headrace.planner.footprint import GRAPH_BYTES, Footprint, measure
from headrace.planner.memory import Budget, MemoryPlan, plan_memory

log = logging.getLogger(__name__)

HEAD_SHARE, STEPS_SHARE = 1 / 16, 1 / 64  # of the expert cache, that each may take unasked


def with_drafts(
    model: Model, plan: MemoryPlan, backend: Backend, budgets: Callable[[int], list[Budget]]
) -> tuple[Model, MemoryPlan]:
    options = model.source.options
    wishes = options.speculation

    def deepest(model: Model, footprint: Footprint, share: float) -> MemoryPlan | None:
        for tokens in range(min(MAX_GEMV_TOKENS, options.slots * (wishes.depth + 1)), 1, -1):
            grown = _with_steps(model, footprint, tokens)
            try:
                candidate = plan_memory(grown, plan.context, budgets(grown.loose))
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
    source, file = model.source, model.source.file
    wishes, beside = source.options.speculation, file.path.with_name(f"mtp-{file.path.name}")
    try:
        if wishes.head_path or (not source.draft_block(file) and beside.exists()):
            file = file.companion(wishes.head_path or beside)
        if source.draft_block(file):
            headed = build(source.file, source.options, file)
            if not headed.draft_head:
                source.refuse(f"the draft head of {source.architecture} is not implemented")
            return headed
        if wishes.insists:
            raise HeadraceError(f"{file.path} has no draft head (MTP) for {source.architecture}")
    except HeadraceError as error:
        if wishes.insists:
            raise
        log.info("The draft head is left out: %s", error)
    return None


def _with_steps(model: Model, footprint: Footprint, tokens: int) -> Footprint:
    """A graph for each count of tokens and, since recurrent state cannot be rewound, a carry for each."""
    carried = [state for state in model.source.states if state.per == "sequence"]
    needed = tokens + min(model.source.options.slots, tokens - 1)
    carries = max(0, needed - footprint.carry_slots) if any(not state.slack for state in carried) else 0
    graphs = max(footprint.step_graphs, tokens)
    layers = (graphs - footprint.step_graphs) * len(footprint.banks) + 2 * bool(model.draft_head)
    return replace(
        footprint.with_carries(carries, sum(state.nbytes for state in carried)),
        step_graphs=graphs,
        loose=footprint.loose + layers * GRAPH_BYTES,
        draft_tokens=tokens,
        draft_carries=carries,
    )


def _costs_little(candidate: MemoryPlan, plan: MemoryPlan, share: float) -> bool:
    """Prompts must be read just as they would have been."""
    alike = (candidate.longest_pass, candidate.streams) == (plan.longest_pass, plan.streams)
    return alike and candidate.pool_bytes >= (1 - share) * plan.pool_bytes
