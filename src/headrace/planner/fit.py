"""Fits a model to its memory budgets. The engine and `headrace plan` both get their `MemoryPlan` here.

The memory is divided for a context of up to 32,768 tokens. A longer one changes nothing of that: its KV
entries borrow from the expert cache as they come to be used, and go to RAM when that is not enough.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache

from headrace.config import AUTO_SLOTS, DEFAULT_CONTEXTS, DEFAULT_SLOTS, ModelConfig
from headrace.errors import BudgetError
from headrace.kernels.backend import Backend
from headrace.layers.loader import WeightLoader
from headrace.layers.scratch import aligned
from headrace.layers.weights import Weight
from headrace.models.model import Model
from headrace.models.registry import build, rebuild
from headrace.planner.draft_model import open_draft_model, plan_draft_model
from headrace.planner.footprint import GRAPH_BYTES, MIN_STATES, Footprint, measure
from headrace.planner.memory import Budget, MemoryPlan, plan_default_context, plan_memory
from headrace.planner.placement import Placement
from headrace.planner.speculation import with_speculation
from headrace.planner.workspace import DEFAULT_UNIT, PADDED_SIZES
from headrace.sizes import MIB

MIN_GEMM_STEP = 16  # tensor cores sum over this many columns at a time
CONTEXT_STEP = 4096  # a default context that memory limits is a multiple of this
MIN_OVERFLOW = 256 * MIB  # a context that was asked for gets memory of its own if it needs no more
MIN_DENSE_OFFLOAD = 256 * MIB  # dense weights stay on the device if they are no more than this
# Tokens. They also stay if passes can have the first length, and otherwise make room for the second.
TOLERABLE_PASS, OFFLOADED_PASS = 1024, 8192
SLOTS_SHARE = 1 / 8  # of the expert cache, that the recurrent states of the default slots may take

Budgets = Callable[[int], list[Budget]]
"""The limits on the arena, given the bytes that are needed outside it."""
HostMemory = Callable[[Model, MemoryPlan], tuple[Placement, int]]
"""Where a plan's experts would be, and the bytes of RAM that they would leave."""


def fit(model: Model, backend: Backend, budgets: Budgets, host: HostMemory) -> tuple[Model, MemoryPlan]:
    """Choose the context and the slots, unless the model's options give them, and plan the memory."""
    options = model.loader.options
    if options.slots != AUTO_SLOTS:
        return _Fitter(model, options, backend, budgets, host).fit()
    for slots in DEFAULT_SLOTS:
        fitter = _Fitter(model, replace(options, slots=slots), backend, budgets, host)
        if slots == 1 or fitter.slots_cost_little():
            break
    return fitter.fit()


class _Fitter:
    def __init__(
        self, model: Model, options: ModelConfig, backend: Backend, budgets: Budgets, host: HostMemory
    ) -> None:
        self._model, self._options = model, options
        self._draft_file = open_draft_model(model.loader)
        self._backend, self._budgets, self._host = backend, cache(budgets), host
        for each in (model, *([build(self._draft_file, ModelConfig())] if self._draft_file else [])):
            experts = (weight for own in each.experts for weight in own.matrices)
            check_widths(each.loader, [*each.loader.matrices, *experts], backend)
        self._wanted = options.context or model.trained_context
        if options.context is None and self._draft_file:  # whose KV cache has memory of its own
            self._wanted = min(self._wanted, DEFAULT_CONTEXTS[0])
        self._measured: dict[int, tuple[Model, Footprint]] = {}

    def fit(self) -> tuple[Model, MemoryPlan]:
        if self._options.context is not None:
            return self._fit_given()
        model, plan = self._complete(*self._base())
        return model, self._longest(model, plan) if model.loader.options.context == self._wanted else plan

    def slots_cost_little(self) -> bool:
        """Whether the plan is about as good as with one slot."""
        model, footprint = self._measure(self._wanted)
        each = sum(state.nbytes for state in model.loader.states if state.per == "sequence")
        alone = footprint.with_states(-MIN_STATES * (self._options.slots - 1), each)
        try:
            one = plan_default_context(lambda context: self._plan(alone, context), self._wanted)
            plan = self._plan(footprint, one.context)
        except BudgetError:
            return False
        alike = plan.passes(one.context) <= one.passes(one.context) and self._placed_as_well(model, plan, one)
        return alike and plan.cache_bytes >= (1 - SLOTS_SHARE) * one.cache_bytes

    def _base(self) -> tuple[Model, MemoryPlan]:
        """The plan for the longest default context that is prefilled in one pass.

        Where memory is short, a sliding-window layer that is built for a shorter context may need less.
        """
        models = {}

        def plan_for(context: int) -> MemoryPlan:
            with suppress(BudgetError):
                models[context], footprint = self._measure(self._wanted)
                if (plan := self._plan(footprint, context)).passes(context) == 1:
                    return plan
            model, shorter = self._measure(context)
            if shorter.state(context) < self._measure(self._wanted)[1].state(context) or self._draft_file:
                models[context] = model
            return self._plan(self._measure(models[context].loader.options.context or 0)[1], context)

        plan = plan_default_context(plan_for, self._wanted)
        return models[plan.context], plan

    def _fit_given(self) -> tuple[Model, MemoryPlan]:
        """The whole context has memory of its own, unless that would slow down short prompts."""
        model, footprint = self._measure(self._wanted)
        if footprint.state.slope * self._wanted > MIN_OVERFLOW:
            with suppress(BudgetError):
                base = plan_default_context(lambda context: self._plan(footprint, context), self._wanted)
                if not self._whole_is_as_good(model, base) and (found := self._overflowing(model, base)):
                    return found
        return self._complete(model, self._plan(footprint, self._wanted))

    def _whole_is_as_good(self, model: Model, base: MemoryPlan) -> bool:
        try:
            whole = self._plan(base.footprint, self._wanted)
        except BudgetError:
            return False
        # Where experts come from disk, each pass that is saved counts for more than the unit.
        quick = whole.unit >= min(base.unit, DEFAULT_UNIT) or not self._host(model, base)[0].diskless
        return quick and whole.longest_pass >= base.longest_pass and self._placed_as_well(model, whole, base)

    def _overflowing(self, model: Model, base: MemoryPlan) -> tuple[Model, MemoryPlan] | None:
        """Experts leave the device before a decode step's KV entries do: they are not all read each time."""
        model, base = self._complete(model, base)
        plan = self._extended(base, self._wanted, self._kept(model, base))
        if plan.footprint.kv.nbytes(plan.context) > plan.kv_room or not self._holds(model, plan, 1):
            plan = self._extended(base, self._wanted, 0)
        return (model, plan) if self._holds(model, plan, 1) else None

    def _longest(self, model: Model, base: MemoryPlan) -> MemoryPlan:
        """The most context that costs short prompts nothing, and at most half of the RAM that is left."""
        kept, spare = self._kept(model, base), self._host(model, base)[1]

        def fails(context: int) -> bool:
            plan = self._extended(base, context, kept)
            if not (self._backend.tensor_cores or plan.offloads):  # a CPU, whose arena is in RAM
                return bool(plan.overflow) or plan.state_bytes - base.state_bytes > spare // 2
            return not self._holds(model, plan, 1 / 2)

        contexts = [*range(base.context, self._wanted, CONTEXT_STEP), self._wanted]
        count = bisect_left(contexts, True, 1, key=fails)
        return self._extended(base, contexts[count - 1], kept) if count > 1 else base

    def _extended(self, base: MemoryPlan, context: int, kept: int) -> MemoryPlan:
        """Memory that is idle goes to the KV cache for good, and the rest of the `context` overflows."""
        if not ((slope := base.footprint.state.slope) and base.lends_kv):
            return replace(base, context=context)
        idle = _idle_bytes(base) if self._backend.tensor_cores else base.spare_bytes
        own = min(context, base.context + idle // aligned(slope))
        plan = replace(
            base, context=context, overflow=context - own, most_kept=kept if own < context else None
        )
        return replace(plan, spare_bytes=base.spare_bytes + base.state_bytes - plan.state_bytes)

    def _holds(self, model: Model, plan: MemoryPlan, share: float) -> bool:
        """Whether the device and this share of the spare RAM hold the whole context, during any pass."""
        return plan.resident_kv is not None and plan.host_kv_bytes <= share * self._host(model, plan)[1]

    def _kept(self, model: Model, plan: MemoryPlan) -> int:
        """The bytes of experts that stay on the device because RAM lacks them."""
        placement, specs = self._host(model, plan)[0], plan.footprint.moe_specs
        counts = zip(placement.first_in_ram, specs, strict=True)
        return sum(count * spec.expert_bytes for count, spec in counts) if placement.diskless else 0

    def _placed_as_well(self, model: Model, plan: MemoryPlan, other: MemoryPlan) -> bool:
        ours, theirs = (self._host(model, each)[0].diskless for each in (plan, other))
        return plan.offloads <= other.offloads and ours >= theirs

    def _complete(self, model: Model, plan: MemoryPlan) -> tuple[Model, MemoryPlan]:
        model, plan = with_speculation(
            model, plan, self._backend, self._budgets, has_draft_model=bool(self._draft_file)
        )
        return model, _with_idle_states(model, plan) if self._backend.tensor_cores else plan

    def _measure(self, context: int) -> tuple[Model, Footprint]:
        """The model is built for a context, by which a sliding-window layer picks its kind of cache."""
        if context not in self._measured:
            model = rebuild(self._model, replace(self._options, context=context))
            footprint = measure(model, self._backend)
            if self._draft_file:
                draft = plan_draft_model(self._draft_file, self._options, context, self._backend)
                footprint = draft.beside(footprint)
            # A CPU's arena is in RAM too, unless it stands in for a GPU's.
            if self._backend.tensor_cores or any(each.name == "--vram" for each in self._budgets(0)):
                footprint = with_dense_offloaded(footprint, context, self._plan)
            self._measured[context] = model, footprint
        return self._measured[context]

    def _plan(self, footprint: Footprint, context: int) -> MemoryPlan:
        try:
            return plan_memory(footprint, context, self._budgets(footprint.outside_arena))
        except BudgetError as error:
            hint = "; less without its draft model (-md)" if self._draft_file else ""
            raise BudgetError(f"{error}{hint}") from None


def with_dense_offloaded(
    footprint: Footprint, context: int, plan_for: Callable[[Footprint, int], MemoryPlan]
) -> Footprint:
    """Every step reads all of the dense weights, so they are the last to leave the device."""

    def longest_pass(layers: int, tokens: int) -> float:
        try:
            plan = plan_for(footprint.offloading(layers), min(tokens, context))
        except BudgetError:
            return 0
        return plan.longest_pass if plan.longest_pass < plan.context else math.inf

    worthwhile = sum(layer.nbytes for layer in footprint.dense_layers) >= MIN_DENSE_OFFLOAD
    if not worthwhile or longest_pass(0, DEFAULT_CONTEXTS[-1]) >= TOLERABLE_PASS:
        return footprint
    counts = range(len(footprint.dense_layers))
    return footprint.offloading(
        bisect_left(counts, True, key=lambda n: longest_pass(n, OFFLOADED_PASS) >= OFFLOADED_PASS)
    )


def check_widths(loader: WeightLoader, weights: list[Weight], backend: Backend) -> None:
    for weight in weights:
        if backend.tensor_cores and weight.layout.width % MIN_GEMM_STEP:
            loader.refuse(
                f"tensor {weight.tensor.name} has rows of {weight.layout.width}, and the GPU kernels need a "
                f"multiple of {MIN_GEMM_STEP}; use --device cpu"
            )


def _idle_bytes(plan: MemoryPlan) -> int:
    """The memory that even CUDA graphs do not need."""
    return max(0, plan.spare_bytes - PADDED_SIZES * len(plan.footprint.moe_specs) * GRAPH_BYTES)


def _with_idle_states(model: Model, plan: MemoryPlan) -> MemoryPlan:
    """Use idle memory for the recurrent states of idle conversations.

    Otherwise running requests would stall while such a state is copied to the host.
    """
    each = sum(state.nbytes for state in model.loader.states if state.per == "sequence")
    count = min(model.loader.options.slots - 1, _idle_bytes(plan) // each) if each else 0
    spare = plan.spare_bytes - aligned(count * each)
    return replace(plan, footprint=plan.footprint.with_states(count, each), spare_bytes=spare)
