import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from server.scripted import running
from support.golden import golden
from support.placement import load_with, random_ids
from support.serving import RECURRENT, WINDOWED, Asker, ids, together, watch_passes

import headrace
from headrace.config import ModelConfig, SpeculativeConfig
from headrace.engine.async_engine import AsyncEngine
from headrace.errors import BudgetError, HeadraceError
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.models.registry import build
from headrace.planner.fit import fit
from headrace.planner.footprint import Footprint, LinearSize, MoESpec
from headrace.planner.memory import SHORT_PASS, Budget, plan_default_context, plan_memory
from headrace.planner.workspace import plan_workspace
from headrace.sizes import GIB, MIB, format_size, parse_size

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


@st.composite
def footprints(draw):
    def spec():
        count, size = draw(st.sampled_from([1, 8, 128, 512])), 256 * draw(st.integers(1, 400_000))
        size = size // count // 256 * 256 + 256
        return MoESpec(
            count, min(count, draw(st.integers(1, 10))), size, 3 * size, draw(st.integers(64, 40_000))
        )

    def line():
        return LinearSize(draw(st.integers(0, MIB)), draw(st.integers(1, 100_000)))

    return Footprint(
        256 * draw(st.integers(0, 4_000_000)),
        line(),
        line(),
        line(),
        line(),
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


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 8 << 30), ("8G", 8 << 30), ("8000MB", 8 * 10**9), (" 1.5 gib", 3 << 29), (77, 77), ("0", 0)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size
    assert size <= parse_size(format_size(size)) <= size * 1.01


@pytest.mark.parametrize("text", ["", "-1G", "8 gallons", "1e9", "nan", "8,5G", "9" * 400])
def test_a_bad_size_is_named(text):
    with pytest.raises(HeadraceError, match="is not a size"):
        parse_size(text)


@pytest.mark.parametrize("name", [RECURRENT, WINDOWED])
def test_every_slot_fills_the_context_together_in_the_least_memory_that_loads(name, device):
    """Scratch refuses to hand out a byte beyond its plan, so a right answer shows that the plan held."""
    path, scheduler = golden(name).path, AsyncEngine()
    with running(scheduler, lambda: load_with(path, device, 0, 4 * (8 + 24), slots=4)):
        passes = watch_passes(scheduler)
        with together(scheduler):
            askers = [Asker(scheduler, ids(8, seed), 24) for seed in range(4)]
        assert [asker.checked().reason for asker in askers] == ["max_tokens"] * 4
    assert passes == [[8] * 4] + [[1] * 4] * 23
    with pytest.raises(BudgetError):
        load_with(path, device, -0.01, 4 * (8 + 24), slots=4)


def test_only_idle_memory_keeps_the_state_of_resting_conversations():
    card = replace(open_backend("cpu"), dtype=torch.float16, ffn_dtype=torch.bfloat16, tensor_cores=True)

    def plan_in(nbytes):
        with GgufFile(golden(RECURRENT).path) as file:
            model = build(
                file, ModelConfig(256, slots=4, speculation=SpeculativeConfig.parse("none", 0, None))
            )
            return fit(model, card, lambda loose: [Budget("--vram", nbytes, loose)])[1]

    roomy, tight = plan_in(8 * GIB), plan_in(64 * MIB)
    assert (roomy.offloads, tight.offloads) == (False, False)
    assert roomy.footprint.state_count == tight.footprint.state_count + 3
