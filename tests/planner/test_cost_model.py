from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.paper import on_paper
from support.placement import STORED_BYTES, load_with, random_ids

from headrace.calibration.probe import this_machine
from headrace.config import OffloadConfig
from headrace.engine.prediction import cost_model_of
from headrace.kernels.backend import find_device
from headrace.planner.cost_model import Phases, overlapped
from headrace.planner.decode import Drafting
from headrace.planner.memory import SHORT_PASS, Budget
from headrace.planner.workspace import plan_workspace
from headrace.platforms.files import BLOCK
from headrace.sizes import GIB, MIB

seeded = settings(derandomize=True, deadline=None, max_examples=80, database=None)

TOLERANCE = 1.005  # whole experts and tiles make steps in what is otherwise a slope

machines = st.sampled_from(
    [
        ("qwen35moe-35b", "h100"),
        ("gpt-oss-120b", "rtx-3060"),
        ("glm47-flash", "rtx-4090"),
        ("qwen35-27b", "h100"),
    ]
)
sizes = st.floats(22, 36).map(lambda power: int(2**power))


def with_spare(scenario, spare, ram=512 * GIB, link=25e9, disk=3e9):
    """The scenario with `spare` bytes of VRAM beyond the least that works."""
    needs = scenario.footprint
    least = needs.weights + needs.state(scenario.context) + plan_workspace(needs, SHORT_PASS, 0).nbytes + 256
    budget = Budget("--vram", least + 700 * MIB + spare, 700 * MIB)
    return replace(
        scenario, budgets=[budget], ram=ram, machine=scenario.machine.with_rates(link=link, disk=disk)
    )


@seeded
@given(machines, sizes, sizes)
def test_a_plan_is_within_its_budgets_and_every_expert_is_somewhere(machine, spare, ram):
    placed = with_spare(on_paper(*machine), spare, GIB + ram).memory_report()
    for place in ("card", "ram"):
        assert placed[place].pop("budget") >= sum(placed[place].values())
    experts = sum(placed[place]["experts"] for place in ("card", "ram", "disk"))
    assert experts == placed["all_experts"] or (
        experts > placed["all_experts"] and not placed["disk"]["experts"]
    )


@seeded
@given(
    machines,
    sizes,
    sizes,
    sizes,
    st.floats(0, 15),
    st.sampled_from([6e9, 43e9]),
    st.sampled_from([1e9, 14e9]),
)
def test_more_memory_never_predicts_a_slower_run(machine, spare, ram, more, power, link, disk):
    def seconds(spare, ram):
        return (
            with_spare(on_paper(*machine), spare, ram, link, disk).cost_model.prefill(int(2**power)).seconds
        )

    assert seconds(spare, ram + more) <= seconds(spare, ram)
    assert seconds(spare + more, ram) <= seconds(spare, ram) * TOLERANCE


def test_prefetch_leads_only_as_far_as_its_buffers_allow():
    layers, source = [Phases(independent=3, dependent=1, parts=4)] * 10, [4] * 10
    assert overlapped(layers, source, max_lead=0) == 10 * (3 + 4 + 1 / 4)
    assert overlapped(layers, source, max_lead=2) == 10 * (3 + 2 + 1 / 4)
    assert overlapped(layers, source, max_lead=99) == 10 * 4 + 1 / 4
    assert overlapped(layers, [1] * 10, max_lead=99) == 10 * (3 + 1)


@pytest.mark.parametrize(
    ("link", "disk", "ram", "limit"), [(1e9, 7e9, 99 * GIB, "link"), (25e9, 1e9, 0, "disk")]
)
def test_a_slow_source_takes_its_bytes_over_its_rate_once_or_for_each_micro_batch(link, disk, ram, limit):
    scenario = with_spare(on_paper("qwen35moe-35b"), 4 * GIB, ram, link, disk)
    prediction, resident = (
        scenario.cost_model.prefill(8192),
        on_paper("qwen35moe-35b").cost_model.prefill(8192),
    )
    assert (prediction.limit, resident.limit, resident.moved_bytes) == (limit, "compute", 0)
    assert 14 * GIB < prediction.moved_bytes < 16 * GIB  # of 18.2, as the pass borrows over one of the four
    assert prediction.seconds == pytest.approx(prediction.moved_bytes / 1e9, rel=0.01)
    assert scenario.micro_batched(8193, 2048) == pytest.approx(
        5 * prediction.seconds + resident.seconds, rel=0.03
    )
    if_doubled = {
        name: other.cost_model.prefill(8192).seconds / prediction.seconds
        for name, other in scenario.doubled().items()
    }
    assert if_doubled["drives" if limit == "disk" else "link"] == pytest.approx(0.5, abs=0.01)
    assert if_doubled["link" if limit == "disk" else "drives"] == 1


def test_cpu_experts_shorten_a_turn_and_fade_out_without_a_cliff():
    scenario = with_spare(on_paper("qwen35moe-35b"), 4 * GIB, link=43e9)
    gpu_only = replace(scenario, machine=scenario.machine.with_cpu_rates(None))
    assert scenario.cost_model.prefill(512).seconds < 0.8 * gpu_only.cost_model.prefill(512).seconds
    assert scenario.cost_model.prefill(2048) == gpu_only.cost_model.prefill(2048)
    seconds = np.array([scenario.cost_model.prefill(tokens).seconds for tokens in range(512, 2300, 32)])
    assert np.abs(seconds[1:] / seconds[:-1] - 1).max() < 0.1


def test_cached_tokens_cost_attention_only():
    scenario = on_paper("qwen35moe-35b")
    whole, first, second = (
        scenario.cost_model.prefill(32768),
        scenario.cost_model.prefill(16384),
        scenario.cost_model.prefill(16384, past=16384),
    )
    assert first.seconds < second.seconds < whole.seconds < first.seconds + second.seconds
    operations = 10 * 16 * 256 * 4 * 16384**2  # ten layers of 16 heads of 256
    assert second.seconds - first.seconds == pytest.approx(
        operations / scenario.machine.rate("prefix"), rel=0.1
    )


def test_a_resident_step_reads_its_weights_and_its_kv_cache():
    scenario = on_paper("llama31-8b", "rtx-4060-ti-16gb", 16384)
    shallow, deep = (scenario.cost_model.step(depth) for depth in (0, 16384))
    assert (shallow.limit, shallow.hit_rate, shallow.moved_bytes) == ("compute", 1, 0)
    assert 1 < shallow.seconds / (8e9 / 288e9) < 1.5  # 7.5 billion weights in Q8_0, over the bandwidth
    assert 1 < (deep.seconds - shallow.seconds) / (16384 * 32 * 2 * 8 * 128 * 2 / 288e9) < 1.5


def test_each_slower_path_slows_a_step():
    in_ram = with_spare(on_paper("qwen35moe-35b"), 4 * GIB, link=12e9, disk=1e9)
    no_cpu = replace(in_ram, machine=in_ram.machine.with_cpu_rates(None))
    unpinned = replace(no_cpu, pinned=0, machine=no_cpu.machine.with_rates(staging=5e9))
    on_disk = replace(no_cpu, ram=2 * GIB)
    steps = [each.cost_model.step(0) for each in (in_ram, no_cpu, unpinned, on_disk)]
    assert all(1.1 * faster.seconds < slower.seconds for faster, slower in pairwise(steps))
    assert [(step.cpu_share > 0, step.read_bytes > 0) for step in steps] == [(1, 0), (0, 0), (0, 0), (0, 1)]
    missed = 40 * 8 * (1 - steps[1].hit_rate) * no_cpu.footprint.expert_bytes / (40 * 256)
    assert (steps[1].moved_bytes, steps[1].busy["link"]) == pytest.approx((missed, missed / 12e9), rel=0.01)


def test_drafts_gain_most_where_a_step_is_not_bound_by_its_misses():
    def gains(scenario):
        return np.array(Drafting(scenario.cost_model).rates(0)) * scenario.cost_model.step(0).seconds

    resident = on_paper("qwen35moe-35b", head=True)
    (blind, informed), from_disk = gains(resident), gains(with_spare(resident, 4 * GIB, 2 * GIB))
    assert 1 <= from_disk[0] < from_disk[1] < informed and from_disk[0] < blind < informed < 4
    assert Drafting(on_paper("qwen35moe-35b").cost_model).rates(0) is None


def test_an_engine_moves_and_reads_what_was_predicted(heavy_gguf, device, profiles):
    offload, machine = (
        OffloadConfig(link_limit=2 * 10**9, disk_limit=10**8, cpu_share=0),
        this_machine(find_device(device)),
    )
    with (
        load_with(heavy_gguf, device, 0.6, ram=0, offload=offload) as engine,
        engine.session() as session,
    ):
        predicted = cost_model_of(engine, machine).prefill(400)
        session.prefill(random_ids(400))
        assert predicted.moved_bytes == predicted.read_bytes == engine.bytes_moved > 0
        assert 1 <= engine.tiers.bytes_read / predicted.read_bytes <= 1 + 2 * BLOCK / (STORED_BYTES / 3)
    assert predicted.busy["disk"] >= predicted.read_bytes / 1e8 * 0.999
