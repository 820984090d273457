"""Predicts the speed of decode with draft tokens, from the times of steps."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from headrace.planner import fitted
from headrace.planner.cost_model import CostModel
from headrace.planner.draft_model import open_draft_model, plan_draft_model
from headrace.planner.kernel_costs import LayerCosts
from headrace.planner.routing import REPLY

ACCEPTANCE = 0.75  # of a draft token, if those before it were accepted: as published for Qwen's MTP heads
MOST_DRAFTS = 3  # at that rate, a step verifies no more on average


class DraftedRates(NamedTuple):
    """Tokens a second, of all sequences. A trained drafter's confidence puts it between the two."""

    blind: float  # if it cannot tell which of its tokens will be accepted
    informed: float  # if it always can, so that only those are verified


class Drafting:
    """The plan's MTP head or draft model. What n-gram lookup gains depends on the text, and is left out."""

    def __init__(self, model: CostModel) -> None:
        self._model = model

    def rates(self, past: int, sequences: int = 1, reply: int = REPLY) -> DraftedRates | None:
        """At the best draft length, as the draft policy finds it. None if nothing would be drafted."""
        model, speculation = self._model, self._model.costs.model.loader.options.speculation
        limit = min(speculation.max_drafts, model.plan.footprint.draft_tokens // sequences - 1)
        if limit < 1 or not self._drafter:
            return None
        launch, lengths = 1 / model.machine.rate("launches"), np.arange(limit + 1)
        call = self._drafter(past, reply) + launch * (fitted.DRAFT_LAUNCHES - fitted.STEP_LAUNCHES)
        timed = lengths[: MOST_DRAFTS + 1]
        steps = [model.step(past, sequences, drafts, reply).seconds for drafts in timed.tolist()]
        tokens = np.cumsum(ACCEPTANCE**lengths)  # that a step yields for each sequence
        calls = np.r_[0, tokens[:-1]]  # an informed drafter stops at its first doubt
        blind = tokens[timed] / (steps + sequences * call * timed)
        informed = tokens / (np.interp(tokens - 1, timed, steps) + sequences * call * calls)
        return DraftedRates(sequences * float(blind.max()), sequences * float(informed.max()))

    @cached_property
    def _drafter(self) -> Callable[[int, int], float] | None:
        """The seconds of its pass, by the depth and the reply's length."""
        target, costs = self._model, self._model.costs
        if costs.model.mtp_head:
            return lambda past, reply: target.mtp_step(past, reply).seconds
        if not (file := open_draft_model(costs.model.loader)):
            return None
        draft = plan_draft_model(file, costs.model.loader.options, target.plan.context, costs.backend)
        own = CostModel(LayerCosts(draft.model, costs.backend, target.machine), target.machine, draft.plan, 0)
        return lambda past, reply: own.step(past, reply=reply).seconds
