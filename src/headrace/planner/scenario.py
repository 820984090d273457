"""What `headrace plan` reports: where the bytes go, how fast the model is, and which upgrade would help."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from headrace.planner.cost_model import CostModel
from headrace.planner.decode import Drafting
from headrace.planner.footprint import Footprint
from headrace.planner.kernel_costs import LayerCosts
from headrace.planner.machine import Machine
from headrace.planner.memory import Budget, MemoryPlan, plan_memory, tightest
from headrace.planner.placement import Placement, place_experts, ram_for_experts


@dataclass(frozen=True)
class Scenario:
    """A model on a machine, within budgets."""

    layer_costs: LayerCosts
    footprint: Footprint
    context: int
    machine: Machine
    budgets: list[Budget]
    ram: int
    pinned: float = math.inf  # see `CostModel`
    cpu_share: float | None = None
    overflow: int = 0  # this and the next are as in `MemoryPlan`
    most_kept: int | None = None

    @cached_property
    def plan(self) -> MemoryPlan:
        plan = plan_memory(self.footprint, self.context - self.overflow, self.budgets)
        return replace(plan, context=self.context, overflow=self.overflow, most_kept=self.most_kept)

    @cached_property
    def room(self) -> int:
        return ram_for_experts(self.layer_costs.model, self.plan, self.ram, on_gpu=bool(self.machine.gpu))

    @cached_property
    def placement(self) -> Placement:
        return place_experts(self.plan, self.room)

    @cached_property
    def cost_model(self) -> CostModel:
        return CostModel(self.layer_costs, self.machine, self.plan, self.room, self.pinned, self.cpu_share)

    def micro_batched(self, tokens: int, micro_batch: int, past: int = 0) -> float:
        """Seconds with the same kernels and memory, if each micro-batch copied every offloaded expert."""
        placement, rate = place_experts(self.plan, self.room, min(tokens, micro_batch)), self.machine.rate
        transfer = (self.footprint.expert_bytes - placement.gpu_bytes) / rate("link")
        if placement.disk_bytes:
            transfer = max(transfer, placement.disk_bytes / rate("disk"))
        compute = self.cost_model.prefill(tokens, past).busy["compute"]
        return math.ceil(tokens / micro_batch) * transfer + compute

    def doubled(self) -> dict[str, "Scenario"]:
        """Variants with twice the VRAM, RAM, disk or PCIe rate. On a CPU, only `--vram` is not RAM."""
        machine = self.machine

        def budgets(*, vram: bool) -> list[Budget]:
            grown = [each for each in self.budgets if vram == bool(machine.gpu or each.name == "--vram")]
            return [replace(each, nbytes=each.nbytes * (1 + (each in grown))) for each in self.budgets]

        return {
            "vram": replace(self, budgets=budgets(vram=True)),
            "ram": replace(self, budgets=budgets(vram=False), ram=2 * self.ram),
            "drives": replace(self, machine=machine.with_rates(disk=2 * machine.rate("disk"))),
            "link": replace(self, machine=machine.with_rates(link=2 * machine.rate("link"))),
        }

    def memory_report(self) -> dict[str, Any]:
        """Bytes during the longest pass. The keys are those of `plan --json`."""
        plan, placement, states = self.plan, self.placement, self.layer_costs.model.loader.states
        budget = tightest(self.budgets, plan.state_bytes)
        return {
            "card": {
                "budget": budget.nbytes,
                "experts": placement.gpu_bytes,
                "other_weights": self.footprint.weights,
                "state": plan.state_bytes,
                "workspace": plan.short_bytes + plan.pool_bytes - placement.gpu_bytes,
                "driver": budget.overhead,
            },
            "ram": {
                "budget": self.ram,
                "experts": placement.ram_bytes,
                "other_weights": self.footprint.offloaded_bytes,
                "embeddings": sum(table.tensor.nbytes for table in self.layer_costs.model.embeddings),
                "parked_streams": plan.activation_offload_bytes,
            },
            "disk": {"experts": placement.disk_bytes},
            "all_experts": self.footprint.expert_bytes,
            "state_per_token": self.footprint.state.slope,
            "state_per_sequence": sum(state.nbytes for state in states if state.per == "sequence"),
        }

    def prompts(self, lengths: Sequence[int], micro_batch: int, past: int) -> Iterator[dict[str, Any]]:
        """Yield a row of `plan --json` per length. The marginal rate is relative to the previous row."""
        doubled, last_tokens, last_seconds = self.doubled(), 0, 0.0
        for tokens in sorted(set(lengths)):
            seconds, busy, passes, moved, read, *_ = prediction = self.cost_model.prefill(tokens, past)
            marginal = (tokens - last_tokens) / (seconds - last_seconds) if seconds > last_seconds else None
            if_doubled = {
                part: other.cost_model.prefill(tokens, past).seconds for part, other in doubled.items()
            }
            yield {
                "tokens": tokens,
                "seconds": seconds,
                "tokens_per_s": tokens / seconds,
                "marginal_tokens_per_s": marginal,
                "limit": prediction.limit,
                "busy_seconds": busy,
                "passes": passes,
                "moved_bytes": moved,
                "read_bytes": read,
                "micro_batched_seconds": self.micro_batched(tokens, micro_batch, past),
                "seconds_with_twice": if_doubled,
            }
            last_tokens, last_seconds = tokens, seconds

    def replies(self, depths: Sequence[int]) -> Iterator[dict[str, Any]]:
        """Yield the `decode` rows of `plan --json`: at each depth one reply, and then one in every slot."""
        doubled, drafting = self.doubled(), Drafting(self.cost_model)
        for sequences in sorted({1, self.layer_costs.model.loader.options.slots}):
            for depth in sorted({min(depth, self.context // sequences) for depth in depths}):
                step, drafted = self.cost_model.step(depth, sequences), drafting.rates(depth, sequences)
                if_doubled = {
                    part: other.cost_model.step(depth, sequences) for part, other in doubled.items()
                }
                yield {
                    "depth": depth,
                    "sequences": sequences,
                    "seconds": step.seconds,
                    "tokens_per_s": sequences / step.seconds,
                    "drafted_tokens_per_s": drafted and drafted._asdict(),
                    "hit_rate": step.hit_rate,
                    "cpu_share": step.cpu_share,
                    "limit": step.limit,
                    "busy_seconds": step.busy,
                    "moved_bytes": step.moved_bytes,
                    "read_bytes": step.read_bytes,
                    "seconds_with_twice": {part: other.seconds for part, other in if_doubled.items()},
                }
