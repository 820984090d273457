"""How one forward pass runs. The runner, warm-up and the cost model all get their plan here."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from headrace.kernels.operands import MAX_GEMV_TOKENS
from headrace.planner.cpu_costs import CpuRates
from headrace.planner.memory import MemoryPlan
from headrace.planner.workspace import CHUNK_TOKENS, WorkspacePlan


class TransferMode(Enum):
    RESIDENT = auto()  # every expert is on the device
    PREFETCH = auto()  # the host sends every offloaded expert, ahead of the routers
    HOST_ON_DEMAND = auto()  # the host waits for each router, and sends the experts that miss the cache
    DEVICE_ON_DEMAND = auto()  # a kernel fetches the misses, and the host never learns the routing


class GraphMode(Enum):
    """A pass whose shape was not captured runs eagerly in any mode."""

    EAGER = auto()
    FULL = auto()
    PIECEWISE = auto()  # a graph from each router to the next, with the host's transfers between them


class Capabilities(NamedTuple):
    """What the machine can do at present."""

    gpu: bool
    device_fetch: bool = False  # a kernel can reach every offloaded expert
    staged: bool = False  # some of those only once the CPU has copied them into pinned memory
    cpu_expert_tokens: int = 0  # the longest pass that CPU experts can serve
    cpu_rates: CpuRates | None = None  # if measured, and no expert is on disk


@dataclass(frozen=True)
class ExecutionPlan:
    workspace: WorkspacePlan  # with the padded token count, and whether activations are offloaded
    transfer: TransferMode
    cpu_experts: bool  # the CPU computes some of the misses
    graph: GraphMode
    read_only_cache: bool  # it is interleaved with a prefill, which relies on the expert cache


def plan_execution(
    memory: MemoryPlan,
    machine: Capabilities,
    workspace: WorkspacePlan,
    *,
    decode: bool = False,
    interleaved: bool = False,
) -> ExecutionPlan:
    """Plans a pass of the `workspace`'s size. In a `decode` step each token is a slice of its own."""
    specs, tokens = memory.footprint.moe_specs, workspace.tokens
    cpu_can = memory.offloads and tokens <= machine.cpu_expert_tokens
    if cpu_can and machine.cpu_rates and not machine.staged:
        workspace = machine.cpu_rates.extended(workspace, specs)
    cpu_experts = cpu_can and not workspace.prefetch

    # Misses that are staged, or left by the CPU, lie scattered, and would cost the host a copy each.
    scattered = (cpu_experts or machine.staged) and not workspace.prefetch
    if not memory.offloads:
        transfer = TransferMode.RESIDENT
    elif machine.device_fetch and (workspace.sparse or scattered):
        transfer = TransferMode.DEVICE_ON_DEMAND
    else:
        transfer = TransferMode.PREFETCH if workspace.prefetch else TransferMode.HOST_ON_DEMAND

    if memory.footprint.offloaded:  # the launches hide behind the copies, which may be from pageable memory
        graph = GraphMode.EAGER
    elif not machine.gpu:
        still = not (memory.offloads or memory.elastic)  # the recorded calls hold addresses
        graph = GraphMode.FULL if still and tokens <= MAX_GEMV_TOKENS else GraphMode.EAGER
    elif transfer in (TransferMode.RESIDENT, TransferMode.DEVICE_ON_DEMAND):
        graph = GraphMode.FULL if tokens <= CHUNK_TOKENS else GraphMode.EAGER
    else:  # the launches must not depend on how many experts miss
        graph = GraphMode.PIECEWISE if decode and all(map(workspace.is_one_group, specs)) else GraphMode.EAGER
    return ExecutionPlan(workspace, transfer, cpu_experts, graph, interleaved)
