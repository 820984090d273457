"""How the arena is divided:

| weights | state | short-pass workspace | expert cache ...   <- a long pass borrows from this end |

If the plan is `elastic`, the KV cache too lies within the expert cache, and takes only what it uses:

| weights | recurrent state | short-pass workspace | kept experts | KV ->   experts   <- a long pass |
"""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from headrace.config import DEFAULT_CONTEXTS
from headrace.errors import BudgetError
from headrace.layers.scratch import ALIGNMENT, aligned
from headrace.planner.footprint import GRAPH_BYTES, Footprint
from headrace.planner.kv_memory import KV_PAGE
from headrace.planner.workspace import DEFAULT_UNIT, PADDED_SIZES, UNIT_STEP, WorkspacePlan, plan_workspace
from headrace.sizes import GIB, MIB, format_size

SHORT_PASS = 32  # tokens; decode and short prompts have a workspace of their own, and borrow nothing
MAX_UNIT = 1280 * MIB  # larger groups of experts gain next to nothing
MIN_UNIT = 128 * MIB  # below this, small launches cost more than an extra pass would
MAX_ACTIVATION_OFFLOAD = 4 * GIB  # beyond this, a pass's residual outweighs a layer's experts
IDLE_SHARE = 1 / 8  # of the expert cache, that idle conversations may take beyond the longest default context


@dataclass(frozen=True)
class Budget:
    name: str  # what to call it in an error
    nbytes: int
    overhead: int = 0  # spent outside the arena
    counts_state: bool = True

    def arena_bytes(self, state_bytes: int) -> int:
        return self.nbytes - self.overhead + (0 if self.counts_state else state_bytes)


@dataclass(frozen=True)
class MemoryPlan:
    footprint: Footprint
    context: int
    unit: int  # see `plan_workspace`
    short_bytes: int
    pool_bytes: int  # the expert cache, and what long passes borrow
    longest_pass: int
    spare_bytes: int  # of the budget, beyond the arena
    longest_resident: int  # a longer pass offloads its activations
    lends_kv: bool = False  # whether experts may use KV memory that is idle
    overflow: int = 0  # tokens of the context that have no memory of their own, and take the pool's or RAM
    most_kept: int | None = None  # of the pool, that they must leave to the experts
    encoder_bytes: int = 0  # that a vision encoder borrows between passes

    @property
    def reserved_context(self) -> int:
        return self.context - self.overflow

    @property
    def state_bytes(self) -> int:
        return aligned(self.footprint.state(self.reserved_context))

    @property
    def elastic(self) -> bool:
        lends = self.lends_kv and self.offloads and self.context > KV_PAGE
        return bool(self.footprint.kv.row_bytes) and (lends or self.overflow > 0)

    @property
    def cache_bytes(self) -> int:
        """The expert cache, with no long pass and no KV entry in it."""
        return self.pool_bytes + self.elastic * self.footprint.kv.nbytes(self.reserved_context)

    @property
    def kept_bytes(self) -> int:
        """The start of the expert cache, which nothing ever borrows."""
        kept = max(0, self.pool_bytes - self.largest_workspace)
        return kept if self.most_kept is None else min(kept, self.most_kept)

    @property
    def kv_room(self) -> int:
        """The rest of it, which elastic KV arrays share with a long pass's workspace."""
        return self.cache_bytes - self.kept_bytes

    @cached_property
    def resident_kv(self) -> int | None:
        """How many of the KV arrays are on the device at the worst. None if the context cannot fit."""
        if not self.overflow:
            return len(self.footprint.kv.row_bytes)
        borrowed = self.largest_workspace if self.longest_pass > SHORT_PASS else 0
        return self.footprint.kv.resident(self.context, self.kv_room - borrowed, staged=True)

    @property
    def host_kv_bytes(self) -> int:
        """The most that the others take in RAM."""
        return self.footprint.kv.nbytes(self.context, slice(self.resident_kv, None))

    @property
    def idle_tokens(self) -> int:
        """The KV entries in use, beyond which idle conversations are better off in RAM."""
        share = int(IDLE_SHARE * self.cache_bytes) // max(1, self.footprint.state.slope)
        return min(self.reserved_context, max(DEFAULT_CONTEXTS[0], share) if self.offloads else self.context)

    @property
    def arena_bytes(self) -> int:
        return self.footprint.weights + self.state_bytes + self.short_bytes + self.pool_bytes

    @cached_property
    def offloads(self) -> bool:
        """Whether any expert can ever be missing from the device."""
        return self.kept_bytes < self.footprint.expert_bytes

    @cached_property
    def largest_workspace(self) -> int:
        lengths = self.longest_resident, self.longest_pass
        return max(self.encoder_bytes, *(self.workspace_for(tokens).nbytes for tokens in lengths))

    def workspace_for(self, tokens: int) -> WorkspacePlan:
        return plan_workspace(self.footprint, tokens, self.unit, self.offloads_activations(tokens))

    def offloads_activations(self, tokens: int) -> bool:
        return self.longest_resident < min(tokens, self.longest_pass)

    @property
    def activation_offload_bytes(self) -> int:
        return self.offloads_activations(self.longest_pass) * self.longest_pass * self.footprint.offloadable

    def passes(self, tokens: int) -> int:
        """Choose how many passes prefill `tokens`.

        Activation offload moves the residual once per layer, but each pass that it saves moves the experts.
        """
        resident, offloaded = (-(-tokens // size) for size in (self.longest_resident, self.longest_pass))
        moved = tokens * self.footprint.offloadable * len(self.footprint.moe_specs)
        return offloaded if moved < (resident - offloaded) * self.footprint.expert_bytes else resident


def tightest(budgets: list[Budget], state_bytes: int) -> Budget:
    return min(budgets, key=lambda budget: budget.arena_bytes(state_bytes))


def plan_memory(footprint: Footprint, context: int, budgets: list[Budget]) -> MemoryPlan:
    """Divide the tightest budget. More memory first lengthens the passes, and then enlarges the unit."""
    state = aligned(footprint.state(context))
    budget = tightest(budgets, state)
    room = budget.arena_bytes(state) - footprint.weights - state
    spare = room - plan_workspace(footprint, SHORT_PASS, 0).nbytes
    if spare < 0:
        remedy = ", or a smaller context (-c)" if budget.counts_state else ""
        raise BudgetError(
            f"{budget.name} ({format_size(budget.nbytes)}) is too small for this model with a context of "
            f"{context}: it needs at least {format_size(budget.nbytes - spare)}{remedy}"
        )
    smallest = min(MIN_UNIT, spare // 10) // UNIT_STEP * UNIT_STEP
    units = range(smallest, min(MAX_UNIT, spare // 7) + 1, UNIT_STEP)

    def workspaces(unit: int) -> int:
        return sum(plan_workspace(footprint, tokens, unit).nbytes for tokens in (SHORT_PASS, context))

    unit = units[max(0, bisect_right(units, room, key=workspaces) - 1)]
    if unit > DEFAULT_UNIT and (beside := room - footprint.expert_bytes) >= workspaces(DEFAULT_UNIT):
        # A larger unit is worth less than holding every expert, or than a resident model's CUDA graphs.
        beside -= PADDED_SIZES * len(footprint.moe_specs) * GRAPH_BYTES
        unit = max(DEFAULT_UNIT, units[max(0, bisect_right(units, beside, key=workspaces) - 1)])
    return replace(_divide(footprint, context, room, unit), lends_kv=budget.counts_state)


def plan_default_context(plan_for: Callable[[int], MemoryPlan], trained: int) -> MemoryPlan:
    """Pick the longest default context that prefills in one pass, or else the shortest."""
    *longer, shortest = (min(context, trained) for context in DEFAULT_CONTEXTS)
    for context in longer:
        try:
            plan = plan_for(context)
        except BudgetError:
            continue
        if plan.passes(context) == 1:
            return plan
    return plan_for(shortest)


def _divide(footprint: Footprint, context: int, room: int, unit: int) -> MemoryPlan:
    def workspace(tokens: int, activation_offload: bool = False) -> int:
        return plan_workspace(footprint, tokens, unit, activation_offload).nbytes

    short = workspace(SHORT_PASS)
    pool = min((room - short) // ALIGNMENT * ALIGNMENT, footprint.expert_bytes + workspace(context))
    resident = max(bisect_right(range(1, context + 1), pool, key=workspace), SHORT_PASS)
    limit = MAX_ACTIVATION_OFFLOAD // footprint.offloadable if footprint.offloadable else 0
    lengths = range(1, min(context, limit) + 1)
    longest = max(resident, bisect_right(lengths, pool, key=partial(workspace, activation_offload=True)))
    plan = MemoryPlan(footprint, context, unit, short, pool, longest, room - short - pool, resident)
    return plan if plan.passes(context) < -(-context // resident) else replace(plan, longest_pass=resident)
