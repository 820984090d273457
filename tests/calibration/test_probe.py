import json
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from headrace.calibration import probe, trials
from headrace.kernels.backend import open_backend
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.reference import Kernels
from headrace.planner.datasheets import DATASHEETS, estimate_machine
from headrace.planner.kernel_costs import KernelCost
from headrace.planner.machine import HOST_KINDS

CPU = torch.device("cpu")
RTX_3090 = estimate_machine("GPU", DATASHEETS["rtx-3090"])


@pytest.fixture
def probed(monkeypatch, tmp_path):
    monkeypatch.setattr(probe, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(probe, "_probe", stub := Mock(return_value=RTX_3090))
    return stub


def test_the_probe_finds_the_rates_of_a_gpu_that_follows_the_formulas(monkeypatch):
    scale = trials.GPU_SCALE._replace(tokens=2048, width=256, hidden=256, experts=16, heads=2)
    scale = scale._replace(attention=((64, 0), (576, 0), (64, 4096)))
    kernels = Mock(Kernels, gpu=GpuSpec(82, hopper=False), sort=Kernels().sort)
    backend = replace(
        open_backend("cpu"), kernels=kernels, dtype=torch.float16, ffn_dtype=torch.bfloat16, tensor_cores=True
    )
    latest, every_trial = [], trials.Trials.__iter__

    def recording(self):
        for trial in every_trial(self):
            trial.cost(cost := KernelCost(RTX_3090, backend))
            latest[:] = [cost.seconds]
            yield trial

    monkeypatch.setattr(trials.Trials, "__iter__", recording)
    monkeypatch.setattr(probe, "_seconds", lambda *_: latest[0] if latest else 1)
    machine = probe.measure(backend, scale, "GPU")
    assert machine.is_complete()
    assert machine.rates.keys() >= {"graph", "gemvs", "gemv Q4_K", "staging"}
    for name in machine.rates.keys() - HOST_KINDS:
        assert machine.rates[name] == pytest.approx(RTX_3090.rate(*name.split()), rel=0.01), name


def test_only_the_gpus_own_rates_fall_in_a_whole_pass():
    machine = probe.sustained(RTX_3090)
    fallen = {name for name, rate in machine.rates.items() if rate < RTX_3090.rates[name]}
    assert fallen == RTX_3090.rates.keys() - {"link", "lookup", "launches", "lane", "lane_further", "gemv"}


def test_a_gpu_profile_has_the_keys_of_format_1(probed):
    probe.this_machine(CPU)
    stored = json.loads(probe.profile_path(CPU).read_text())["machine"]
    assert stored.keys() == {"name", "card", "integers", "rates"}
    assert stored["card"] == {"processors": 82, "hopper": False}


def test_a_profile_is_kept_until_a_new_one_is_asked_for(probed):
    assert [probe.this_machine(CPU), probe.this_machine(CPU), probed.call_count] == [RTX_3090, RTX_3090, 1]
    path = probe.profile_path(CPU)
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert (probe.this_machine(CPU), probed.call_count) == (RTX_3090, 1)
    probed.return_value = faster = RTX_3090.with_rates(link=1e12)
    assert [probe.this_machine(CPU, afresh=True), probe.this_machine(CPU)] == [faster, faster]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda profile: profile.update(format=2),
        lambda profile: profile.pop("machine"),
        lambda profile: profile["machine"]["rates"].pop("prefix"),
        lambda profile: profile["machine"]["rates"].update(link=0),
        lambda profile: profile["machine"]["rates"].update(link=float("nan")),
    ],
)
def test_a_profile_that_is_stale_or_damaged_is_made_again(probed, spoil):
    probe.this_machine(CPU)
    path = probe.profile_path(CPU)
    spoil(profile := json.loads(path.read_text()))
    path.write_text(json.dumps(profile))
    assert [probe.this_machine(CPU), probe.this_machine(CPU), probed.call_count] == [RTX_3090, RTX_3090, 2]


def test_a_profile_that_cannot_be_saved_is_still_used(probed, tmp_path, caplog):
    (tmp_path / "profiles").touch()
    assert probe.this_machine(CPU) == RTX_3090
    assert "profile was not saved" in caplog.text
