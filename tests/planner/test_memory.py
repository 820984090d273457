import re
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from server.scripted import running
from support.golden import golden
from support.placement import load_with, random_ids
from support.serving import RECURRENT, WINDOWED, Asker, ids, together, watch_passes

import headrace
from headrace.engine.async_engine import AsyncEngine
from headrace.errors import BudgetError
from headrace.planner.footprint import Footprint, LinearSize, MoESpec
from headrace.planner.memory import SHORT_PASS, Budget, plan_default_context, plan_memory
from headrace.planner.workspace import plan_workspace
from headrace.sizes import GIB, MIB, parse_size

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@st.composite
def footprints(draw):
    def spec():
        count, size = draw(st.sampled_from([1, 8, 128, 512])), 256 * draw(st.integers(1, 400_000))
        size = size // count // 256 * 256 + 256
        return MoESpec(
            count, min(count, draw(st.integers(1, 10))), size, 3 * size, draw(st.integers(64, 40_000))
        )

    def linear_size():
        return LinearSize(draw(st.integers(0, MIB)), draw(st.integers(1, 100_000)))

    return Footprint(
        256 * draw(st.integers(0, 4_000_000)),
        linear_size(),
        linear_size(),
        linear_size(),
        linear_size(),
        (spec(), spec()) * 8,
        pads=draw(st.booleans()),
    )


@seeded
@given(footprints(), st.integers(1, 131072), st.integers(0, 24 * GIB))
def test_no_plan_exceeds_its_budget_and_every_pass_fits(footprint, context, nbytes):
    try:
        plan = plan_memory(footprint, context, [Budget("--vram", nbytes, 500 * MIB)])
    except BudgetError as error:
        nbytes = parse_size(re.search(r"at least (\S+?),", str(error))[1])
        plan = plan_memory(footprint, context, [Budget("--vram", nbytes, 500 * MIB)])
    assert plan.arena_bytes + 500 * MIB <= nbytes
    assert plan.workspace_for(SHORT_PASS).nbytes <= plan.short_bytes
    assert plan.longest_pass == SHORT_PASS or plan.workspace_for(plan.longest_pass).nbytes <= plan.pool_bytes


@seeded
@given(footprints(), st.integers(1, 20_000), st.integers(1, 300), st.integers(0, 320 * MIB))
def test_a_shorter_pass_never_needs_more_and_every_pass_can_work(footprint, tokens, more, unit):
    plan = plan_workspace(footprint, tokens, unit)
    assert plan.nbytes <= plan_workspace(footprint, tokens + more, unit).nbytes
    assert plan.stream_buffers >= 2
    for spec in footprint.moe_specs:
        assert (
            min(plan.group_size(spec), plan.window_tiles(spec), plan.buffer_bytes // spec.expert_bytes) >= 1
        )


def test_the_default_context_is_the_longest_that_fits():
    footprint = Footprint(
        GIB, LinearSize(0, GIB // 8192), *[LinearSize(0, 1024)] * 3, (MoESpec(8, 2, MIB, 0, 1024),)
    )
    planners = [partial(plan_memory, footprint, budgets=[Budget("", int(n * GIB))]) for n in (9, 3.2, 1.6)]
    contexts = [plan_default_context(planner, 20_000).context for planner in planners]
    assert contexts == [20_000, 16384, 4096]


@pytest.mark.parametrize("flag", ["vram", "ram"])
def test_the_smallest_budget_that_an_error_names_works(heavy_gguf, flag):
    with pytest.raises(BudgetError, match=rf"--{flag} \(1MiB\) is too small") as refusal:
        headrace.load(heavy_gguf, device="cpu", context=128, **{flag: "1M"})
    least = parse_size(re.search(r"at least ([\d.]+\wiB)", str(refusal.value))[1])
    with headrace.load(heavy_gguf, device="cpu", context=128, **{flag: least}) as engine:
        assert engine.logits(random_ids(128)).isfinite().all()
    with pytest.raises(BudgetError):
        headrace.load(heavy_gguf, device="cpu", context=128, **{flag: least - 11 * 1024})


@pytest.mark.parametrize("name", [RECURRENT, WINDOWED])
def test_every_slot_fills_the_context_together_in_the_least_memory_that_loads(name, device):
    """Scratch refuses to hand out a byte beyond its plan, so a right answer shows that the plan held."""
    path, engine = golden(name).path, AsyncEngine()
    with running(engine, lambda: load_with(path, device, 0, 4 * (8 + 24), slots=4)):
        passes = watch_passes(engine)
        with together(engine):
            askers = [Asker(engine, ids(8, seed), 24) for seed in range(4)]
        assert [asker.checked().reason for asker in askers] == ["max_tokens"] * 4
    assert passes == [[8] * 4] + [[1] * 4] * 23
    with pytest.raises(BudgetError):
        load_with(path, device, -0.01, 4 * (8 + 24), slots=4)
