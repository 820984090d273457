from dataclasses import replace
from functools import cache

import pytest
import torch
from support.golden import golden
from support.paper import header_of
from support.serving import RECURRENT

from headrace.config import AUTO_SLOTS, ModelConfig, OffloadConfig, SpeculativeConfig
from headrace.errors import BudgetError
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.models.registry import build
from headrace.offload.budgets import host_memory
from headrace.planner.fit import fit
from headrace.planner.memory import Budget
from headrace.sizes import GIB, MIB

GPU = replace(open_backend("cpu"), dtype=torch.float16, ffn_dtype=torch.bfloat16, tensor_cores=True)
HOST = host_memory(torch.device("cuda"), OffloadConfig(), free=64 * GIB)


def test_only_spare_memory_keeps_the_state_of_idle_conversations():
    def plan_in(nbytes):
        with GgufFile(golden(RECURRENT).path) as file:
            model = build(
                file, ModelConfig(256, slots=4, speculation=SpeculativeConfig.parse("none", 0, None))
            )
            return fit(model, GPU, lambda overhead: [Budget("--vram", nbytes, overhead)], HOST)[1]

    roomy, tight = plan_in(8 * GIB), plan_in(64 * MIB)
    assert (roomy.offloads, tight.offloads) == (False, False)
    assert roomy.footprint.state_count == tight.footprint.state_count + 3


@cache
def planned(name, vram, ram, context=None, slots=1):
    """In so many GiB. Returns the plan, the slots, the experts' placement and the spare RAM."""
    host = host_memory(torch.device("cuda"), OffloadConfig(), free=ram * GIB)
    model = build(header_of(name), ModelConfig(context, slots=slots))
    model, plan = fit(model, GPU, lambda overhead: [Budget("--vram", vram * GIB, overhead)], host)
    return plan, model.loader.options.slots, *host(model, plan)


@pytest.mark.parametrize("context", [None, 262144])
def test_a_long_context_takes_nothing_from_short_prompts(context):
    short, *_ = planned("qwen35moe-35b", 8, 64, 32768)
    plan, _, placement, spare = planned("qwen35moe-35b", 8, 64, context)
    assert plan.context == (context or 131072) and placement.diskless
    for name in ("arena_bytes", "cache_bytes", "unit", "longest_pass"):
        assert getattr(plan, name) == getattr(short, name)
    assert plan.footprint.outside_arena == short.footprint.outside_arena
    assert plan.host_kv_bytes <= spare


def test_the_default_context_shrinks_with_ram_and_keeps_experts_where_they_are():
    contexts = []
    for ram in (16, 28, 64):
        plan, _, placement, spare = planned("qwen3moe-30b", 12, ram)
        assert placement.diskless and plan.host_kv_bytes <= spare / 2
        contexts.append(plan.context)
    assert 32768 <= contexts[0] < contexts[1] <= contexts[2] == 131072
    plan, *_ = planned("qwen3moe-30b", 24, 64)
    assert plan.context == 131072 and not plan.offloads


def test_a_context_beyond_the_gpu_and_ram_is_refused():
    assert planned("qwen3moe-30b", 8, 32, 131072)[0].host_kv_bytes > 6 * GIB
    with pytest.raises(BudgetError, match="with a context of 131072"):
        planned("qwen3moe-30b", 8, 20, 131072)


@pytest.mark.parametrize(("name", "vram", "slots"), [("qwen35moe-35b", 8, 4), ("llama4-scout", 16, 1)])
def test_there_are_four_slots_unless_their_states_cost_too_much(name, vram, slots):
    assert planned(name, vram, 96, slots=AUTO_SLOTS)[1] == slots
