"""Adds speculative decoding to a memory plan: the MTP head, and room for steps with draft tokens."""

import logging
from collections.abc import Callable
from dataclasses import replace

from headrace.errors import BudgetError, HeadraceError
from headrace.kernels.backend import Backend
from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.models.model import Model
from headrace.models.registry import rebuild
from headrace.planner.footprint import GRAPH_BYTES, Footprint, measure
from headrace.planner.memory import Budget, MemoryPlan, plan_memory

log = logging.getLogger(__name__)

# The shares of the expert cache that may go to a head, to its longer drafts, and to drafts without a head,
# unless the user asks for them. A share of the cache adds about as large a share to the misses.
MTP_HEAD_SHARE, MTP_STEPS_SHARE, NGRAM_STEPS_SHARE = 1 / 5, 1 / 24, 1 / 64


def with_speculation(
    model: Model,
    plan: MemoryPlan,
    backend: Backend,
    budgets: Callable[[int], list[Budget]],
    *,
    has_draft_model: bool,
) -> tuple[Model, MemoryPlan]:
    """Add the MTP head and draft steps to the plan, where that pays or the user insists."""
    options = model.loader.options
    speculation = options.speculation

    def plans(model: Model, footprint: Footprint) -> list[MemoryPlan]:
        """Those that fit, for steps of two tokens, three, and so on."""
        found = list[MemoryPlan]()
        for tokens in range(2, 1 + min(MAX_GEMV_TOKENS, options.slots * (speculation.max_drafts + 1))):
            grown = _with_draft_steps(model, footprint, tokens)
            try:
                found.append(plan_memory(grown, plan.context, budgets(grown.outside_arena)))
            except BudgetError as error:
                if speculation.explicit and not found:
                    raise BudgetError(f"{error}; less with --spec-type none") from None
        return found

    def affordable(candidates: list[MemoryPlan], beside: MemoryPlan, share: float) -> list[MemoryPlan]:
        return [each for each in candidates if speculation.explicit or _costs_little(each, beside, share)]

    if speculation.mtp and not has_draft_model and (with_head := _with_mtp_head(model)):
        footprint = measure(with_head, backend).offloading(len(plan.footprint.offloaded))
        if found := affordable(plans(with_head, footprint), plan, MTP_HEAD_SHARE):
            return with_head, affordable(found, found[0], MTP_STEPS_SHARE)[-1]
        log.info("The draft head is skipped for lack of memory; --spec-type draft-mtp would load it")
    if not (speculation.ngram or has_draft_model):
        return model, plan
    found = affordable(plans(model, plan.footprint), plan, NGRAM_STEPS_SHARE)
    return model, found[-1] if found else plan


def _with_mtp_head(model: Model) -> Model | None:
    """Find the head in the file that the user names, in the model's own, or in `mtp-NAME` beside it."""
    loader, file = model.loader, model.loader.file
    speculation, beside = loader.options.speculation, file.path.with_name(f"mtp-{file.path.name}")
    try:
        if speculation.draft_path or (not loader.mtp_layer(file) and beside.exists()):
            file = file.companion(speculation.draft_path or beside)
        if loader.mtp_layer(file):
            with_head = rebuild(model, loader.options, file)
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
    rewinds = all(state.slack for state in model.whole.loader.states if state.per == "sequence")
    states = 0 if rewinds else max(0, needed - footprint.state_count)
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
    return alike and candidate.cache_bytes >= (1 - share) * plan.cache_bytes
