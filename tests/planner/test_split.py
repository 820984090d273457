from dataclasses import replace

import pytest
from support.golden import golden
from support.paper import header_of

from headrace.config import ModelConfig, SplitConfig
from headrace.formats.gguf import GgufFile
from headrace.kernels.backend import open_backend
from headrace.models.registry import build
from headrace.offload.budgets import estimated_budgets
from headrace.planner.datasheets import estimate_machine, parse_gpu
from headrace.planner.parts import layer_groups
from headrace.planner.split import runs, split_layers
from headrace.planner.split_choice import choose_split
from headrace.planner.split_costs import Device, Network
from headrace.sizes import GIB

GIGABIT = Network(3e-4, 117e6)


def gpu(name, link, ram=64, disk=3e9, vram=None, network=None):
    machine = estimate_machine(name, parse_gpu(name)).with_rates(link=link, disk=disk).with_cpu_rates(None)
    return Device(name, machine, estimated_budgets(parse_gpu(name), vram, 0), ram * GIB, network)


def choose(*devices, model="qwen35moe-35b", **config):
    return choose_split(
        build(header_of(model), ModelConfig()), devices, SplitConfig(**config), open_backend("cpu")
    )


@pytest.mark.parametrize("in_turn", [False, True])
@pytest.mark.parametrize("weights", [(1, 1), (3, 1), (1, 0, 1), (1, 2, 3, 4)])
def test_layers_are_dealt_once_each_and_in_proportion(weights, in_turn):
    groups = [{0, 39}, *({layer} for layer in range(1, 39))]
    shares = [own.layers for own in split_layers(groups, weights, [in_turn] * len(weights)).shares]
    assert sorted(layer for own in shares for layer in own) == list(range(40)) and {0, 39} <= {*shares[0]}
    assert [len(own) for own in shares] == pytest.approx([40 * own / sum(weights) for own in weights], abs=1)
    assert (len(runs(shares[-1])) > 1) == in_turn


def test_layers_that_share_keys_stay_together():
    with GgufFile(golden("gemma4-edge").path) as file:
        model = build(file, ModelConfig())
        shared = file.metadata.integer("gemma4.attention.shared_kv_layers")
        groups = layer_groups(model, open_backend("cpu"))
    for layer in range(len(model.layers) - shared, len(model.layers)):
        assert min(next(group for group in groups if layer in group)) < len(model.layers) - shared


def test_two_links_read_a_prompt_faster_than_one():
    best, (alone, *_) = choose(*[gpu("h100", 12e9, vram=8 * GIB)] * 2)
    assert best.split.mode == "layer"
    assert alone.seconds(8192) > 1.8 * best.seconds(8192) and alone.seconds(1) > 1.4 * best.seconds(1)


def test_a_slow_gpu_in_a_narrow_slot_is_left_out_unless_the_user_insists():
    devices = gpu("rtx-5090", 50e9), gpu("rtx-5090", 50e9), gpu("rtx-3050", 0.8e9)
    assert choose(*devices, model="gpt-oss-120b").best.split.shares[2].is_empty
    assert choose(devices[0], devices[2]).best.split.mode == "none"
    assert choose(devices[0], devices[2], mode="layer", proportions=(3, 1)).best.split.shares[1].layers == (
        *range(1, 11),
    )


def test_a_worker_replaces_a_slow_disk_in_decode_but_not_in_long_prompts():
    first, worker = gpu("rtx-4060", 12e9, ram=4, disk=1e9), gpu("rtx-3090", 25e9, network=GIGABIT)
    experts = choose(first, worker).candidates[-1]
    assert experts.split.mode == "expert" and experts.is_used(1) and not experts.is_used(32768)
    assert (
        choose(replace(first, ram=64 * GIB), replace(worker, network=Network(5e-3, 1e7))).best.split.mode
        == "none"
    )


def test_a_first_device_that_offloads_dense_weights_is_still_a_candidate():
    slow = gpu("rtx-3090", 25e9, ram=500, network=Network(1e-2, 1e6))
    best = choose(gpu("rtx-4060", 12e9, ram=500), slow, model="glm53-flash").best
    assert best.split.mode == "none" and best.costs.parts[0].plan.footprint.offloaded
