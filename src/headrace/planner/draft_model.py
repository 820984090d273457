"""Plans a separate draft model, which stays wholly on the device, in an arena of its own."""

from dataclasses import replace
from typing import NamedTuple

from headrace.config import MAX_DRAFT_TOKENS, ModelConfig
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import Backend
from headrace.layers.loader import WeightLoader
from headrace.models.model import Model
from headrace.models.registry import build
from headrace.planner.footprint import Footprint, measure
from headrace.planner.memory import SHORT_PASS, MemoryPlan
from headrace.planner.workspace import UNIT_STEP, plan_workspace
from headrace.sizes import MIB

LONGEST_PASS = 1024  # tokens; a small model gains little from longer ones, which need more memory
UNIT = 48 * MIB // UNIT_STEP * UNIT_STEP
# As in llama.cpp, vocabularies may differ in their padding, and in their first few special tokens.
MAX_EXTRA_TOKENS, FIRST_COMPARED = 128, 5
TOKENS_KEY = "tokenizer.ggml.tokens"


class DraftModel(NamedTuple):
    model: Model
    plan: MemoryPlan

    def beside(self, target: Footprint) -> Footprint:
        """To the target's plan, this arena is so many more weights."""
        outside = target.outside_arena + self.plan.footprint.outside_arena
        return replace(target, weights=target.weights + self.plan.arena_bytes, outside_arena=outside)

    def taken_from(self, target: MemoryPlan) -> MemoryPlan:
        """The plan of the target's own arena."""
        footprint = replace(target.footprint, weights=target.footprint.weights - self.plan.arena_bytes)
        return replace(target, footprint=footprint)


def open_draft_model(target: WeightLoader) -> GgufFile | None:
    """The file that the user named, unless that is to give an MTP head."""
    speculation = target.options.speculation
    if not (speculation.draft_model and speculation.draft_path):
        return None
    file = target.file.companion(speculation.draft_path)
    if not any(name.startswith("blk.0.") for name in file.tensors):
        if speculation.mtp:
            return None
        WeightLoader(file, target.options).refuse("it has no first layer; an MTP head needs draft-mtp")
    if speculation.mtp and (head := target.mtp_layer(file)) and head.width == target.width:
        return None
    _check_vocabulary(WeightLoader(file, target.options), target.file)
    return file


def plan_draft_model(file: GgufFile, options: ModelConfig, context: int, backend: Backend) -> DraftModel:
    """`options` are the target model's. The draft model runs one sequence at a time."""
    model = build(file, ModelConfig(context, options.cache_type_k, options.cache_type_v))
    footprint = replace(measure(model, backend), offloadable=0)
    # Each token of a step's drafts leaves a recurrent state, until the step shows which to keep.
    lacking = max(0, MAX_DRAFT_TOKENS + 2 * options.slots + 1 - footprint.state_count)
    recurrent = [state for state in model.loader.states if state.per == "sequence"]
    if any(not state.slack for state in recurrent):
        footprint = footprint.with_states(lacking, sum(state.nbytes for state in recurrent))
    longest = max(SHORT_PASS, min(context, LONGEST_PASS))
    short, long = (plan_workspace(footprint, tokens, UNIT).nbytes for tokens in (SHORT_PASS, longest))
    plan = MemoryPlan(footprint, context, UNIT, short, footprint.expert_bytes + long, longest, 0, longest)
    return DraftModel(model, plan)


def _check_vocabulary(draft: WeightLoader, target: GgufFile) -> None:
    ours, theirs = (file.metadata.texts(TOKENS_KEY) for file in (draft.file, target))
    rule = f"a draft model must have the vocabulary of {target.path.name}"
    if abs(len(ours) - len(theirs)) > MAX_EXTRA_TOKENS:
        draft.refuse(f"{rule}, but it has {len(ours)} tokens and not {len(theirs)}")
    for id, (own, other) in enumerate(zip(ours, theirs, strict=False)):
        if own != other and id >= FIRST_COMPARED:
            draft.refuse(f"{rule}, but its token {id} is {own!r} and not {other!r}")
