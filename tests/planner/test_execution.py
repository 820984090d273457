"""The plans of a model like Qwen3.5-35B, whose average expert gets one of every 32 tokens."""

import pytest

from headrace.planner.cpu_costs import CpuRates
from headrace.planner.execution import Capabilities, GraphMode, TransferMode, plan_execution
from headrace.planner.footprint import Footprint, LinearSize, MoESpec
from headrace.planner.memory import Budget, plan_memory
from headrace.sizes import GIB, MIB

RESIDENT, PREFETCH = TransferMode.RESIDENT, TransferMode.PREFETCH
HOST, DEVICE = TransferMode.HOST_ON_DEMAND, TransferMode.DEVICE_ON_DEMAND
EAGER, FULL, PIECEWISE = GraphMode.EAGER, GraphMode.FULL, GraphMode.PIECEWISE


def memory_plan(gibibytes, experts=256, top_k=8, expert_bytes=2 * MIB, pads=True):
    size, specs = LinearSize(0, 16 << 10), (MoESpec(experts, top_k, expert_bytes, 0, 4096),) * 40
    footprint = Footprint(2 * GIB, size, size, size, size, specs, pads=pads)
    return plan_memory(footprint, 8192, [Budget("the GPU", gibibytes * GIB)])


def planned(memory, machine, tokens, decode=False):
    plan = plan_execution(memory, machine, memory.workspace_for(tokens), decode=decode)
    assert plan.workspace.prefetch == (plan.transfer is PREFETCH) or plan.transfer is RESIDENT
    return plan.transfer, plan.cpu_experts, plan.graph


PINNED = Capabilities(gpu=True, device_fetch=True)
STAGED = PINNED._replace(staged=True)
ON_DISK = Capabilities(gpu=True)  # or with nothing pinned
CPU_EXPERTS = PINNED._replace(cpu_expert_tokens=2048)
FAST_CPU = CPU_EXPERTS._replace(cpu_rates=CpuRates(pcie=6e9, first=60e9, further=600e9))
SLOW_CPU = CPU_EXPERTS._replace(cpu_rates=CpuRates(pcie=50e9, first=5e9, further=5e9))


@pytest.mark.parametrize(("tokens", "graph"), [(1, FULL), (200, FULL), (4096, FULL), (4097, EAGER)])
@pytest.mark.parametrize("machine", [ON_DISK, PINNED, FAST_CPU])
def test_a_resident_model_is_one_graph_for_up_to_a_chunk(machine, tokens, graph):
    assert planned(memory_plan(32), machine, tokens) == (RESIDENT, False, graph)


@pytest.mark.parametrize(
    ("machine", "tokens", "transfer", "cpu_experts", "graph"),
    [
        # Under 4 tokens for the average expert a kernel fetches, and from 32 all are prefetched.
        (PINNED, 1, DEVICE, False, FULL),
        (PINNED, 112, DEVICE, False, FULL),
        (PINNED, 113, HOST, False, EAGER),  # padded to 128
        (PINNED, 960, HOST, False, EAGER),
        (PINNED, 961, PREFETCH, False, EAGER),  # padded to 1024
        (PINNED, 8192, PREFETCH, False, EAGER),
        # Scattered misses are a kernel's, for as long as the pass waits for its routers.
        (STAGED, 960, DEVICE, False, FULL),
        (STAGED, 961, PREFETCH, False, EAGER),
        (CPU_EXPERTS, 1, DEVICE, True, FULL),
        (CPU_EXPERTS, 960, DEVICE, True, FULL),
        (CPU_EXPERTS, 961, PREFETCH, False, EAGER),
        (CPU_EXPERTS._replace(cpu_expert_tokens=64), 64, DEVICE, True, FULL),
        (CPU_EXPERTS._replace(cpu_expert_tokens=64), 65, DEVICE, False, FULL),
        (CPU_EXPERTS._replace(cpu_expert_tokens=64), 113, HOST, False, EAGER),
        # A CPU that is measured to take enough puts prefetching off, until 64 tokens for the average expert.
        (FAST_CPU, 961, DEVICE, True, FULL),
        (FAST_CPU, 1920, DEVICE, True, FULL),
        (FAST_CPU, 1921, PREFETCH, False, EAGER),
        (FAST_CPU._replace(staged=True), 961, PREFETCH, False, EAGER),
        (FAST_CPU._replace(cpu_expert_tokens=0), 961, PREFETCH, False, EAGER),  # suspended
        (SLOW_CPU, 960, DEVICE, True, FULL),
        (SLOW_CPU, 961, PREFETCH, False, EAGER),
        # The host sends what no kernel can reach.
        (ON_DISK, 2, HOST, False, EAGER),
        (ON_DISK, 961, PREFETCH, False, EAGER),
        (ON_DISK._replace(cpu_expert_tokens=2048), 200, HOST, True, EAGER),
    ],
)
def test_a_prefill_with_offloaded_experts(machine, tokens, transfer, cpu_experts, graph):
    assert planned(memory_plan(8), machine, tokens) == (transfer, cpu_experts, graph)


@pytest.mark.parametrize(
    ("machine", "tokens", "transfer", "cpu_experts", "graph"),
    [
        (PINNED, 1, DEVICE, False, FULL),
        (STAGED, 8, DEVICE, False, FULL),
        (FAST_CPU, 32, DEVICE, True, FULL),
        (ON_DISK, 1, HOST, False, PIECEWISE),
        (ON_DISK, 4, HOST, False, PIECEWISE),
        (ON_DISK, 8, HOST, False, EAGER),  # 64 misses would overflow a stream buffer
        (ON_DISK._replace(cpu_expert_tokens=2048), 1, HOST, True, PIECEWISE),
    ],
)
def test_a_decode_step_with_offloaded_experts(machine, tokens, transfer, cpu_experts, graph):
    assert planned(memory_plan(8), machine, tokens, decode=True) == (transfer, cpu_experts, graph)


@pytest.mark.parametrize(("decode", "graph"), [(True, PIECEWISE), (False, EAGER)])
def test_a_dense_model_always_prefetches(decode, graph):
    memory = memory_plan(8, experts=1, top_k=1, expert_bytes=256 * MIB)
    assert planned(memory, PINNED, 2, decode) == (PREFETCH, False, graph)


@pytest.mark.parametrize(
    ("gibibytes", "tokens", "transfer", "graph"),
    [(32, 8, RESIDENT, FULL), (32, 9, RESIDENT, EAGER), (8, 1, HOST, EAGER)],
)
def test_the_cpu_device_has_graphs_only_for_gemv_on_resident_experts(gibibytes, tokens, transfer, graph):
    memory = memory_plan(gibibytes, pads=False)
    assert planned(memory, Capabilities(gpu=False), tokens, decode=True) == (transfer, False, graph)


@pytest.mark.parametrize("interleaved", [False, True])
def test_only_an_interleaved_step_leaves_the_cache_alone(interleaved):
    memory = memory_plan(8)
    plan = plan_execution(memory, PINNED, memory.workspace_for(1), decode=True, interleaved=interleaved)
    assert (plan.read_only_cache, plan.transfer, plan.graph) == (interleaved, DEVICE, FULL)
