import pytest
import torch
from support.golden import golden
from torch.utils.flop_counter import FlopCounterMode

import headrace
from headrace.bench.throughput import HardwareBaseline
from headrace.bench.workloads import Workload
from headrace.calibration.rates import PeakRates
from headrace.planner.flops import FlopCounter


def count_flops(path):
    with headrace.load(path, device="cpu", context=4096) as engine:
        return FlopCounter(engine.model, engine.backend), engine.model


@pytest.mark.parametrize("name", ["qwen3", "mixtral"])
def test_one_token_costs_what_pytorch_counts_in_transformers(tiny, name):
    model = tiny.model(name)
    model.set_experts_implementation("eager")
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(torch.tensor([[5]]))
    counts = counter.get_flop_counts()
    rotation = sum(sum(ops.values()) for module, ops in counts.items() if module.endswith("rotary_emb"))
    flops, _ = count_flops(tiny.gguf(name))
    assert flops.gemm_flops(1, 1) + flops.mixer_flops(range(1)) == counter.get_total_flops() - rotation


def test_a_window_layer_costs_no_more_past_its_window():
    flops, model = count_flops(golden("gpt-oss").path)
    one_key, window = flops.mixer_flops(range(1)) // 2, model.layers[0].mixer.params.window
    assert flops.mixer_flops(range(1000, 1002)) == one_key * (1001 + 1002 + 2 * window)


def test_past_its_budget_sparse_attention_grows_by_its_indexer_alone():
    flops, _ = count_flops(golden("qwen4exp").path)
    heads, size, block = 5, 32, 4
    assert (
        flops.mixer_flops(range(2000, 2001)) - flops.mixer_flops(range(1000, 1001))
        == 2 * heads * size * 1000 / block
    )


def test_the_floor_is_the_longer_of_transfer_and_compute(tiny_gguf, profiles):
    baseline, (flops, _) = HardwareBaseline("cpu"), count_flops(tiny_gguf)
    operations = flops.gemm_flops(12, outputs=3) + flops.mixer_flops(range(5, 17))
    baseline.rates = PeakRates(pcie=1000, flops=operations / 2, int8_ops=1)
    with headrace.load(tiny_gguf, device="cpu", context=32) as engine:
        floors = [baseline.floor_seconds(engine, Workload(10, 2, 5), nbytes) for nbytes in (1000, 3000)]
    assert floors == pytest.approx([2, 3])
