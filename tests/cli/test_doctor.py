"""`headrace doctor` on this machine's CPU, and on a GPU whose driver and NVML are mocks."""

import re
from types import SimpleNamespace

import pynvml
import pytest
import torch

from headrace.bench import doctor
from headrace.errors import HeadraceError
from headrace.offload import pinning
from headrace.platforms.cuda import PinError
from headrace.sizes import GIB, MIB


def findings(out):
    """By subject: the verdict, and the text with any remedy."""
    rows = re.findall(r"(?m)^(\w+) +(\w+) +(.*(?:\n +.*)?)", out)
    return {subject: (verdict, " ".join(text.split())) for verdict, subject, text in rows}


@pytest.fixture
def gpu(monkeypatch):
    """A sound RTX 4090, until a test changes it."""
    gpu = SimpleNamespace(free=23 * GIB, generation=4, width=16, rate=25e9, pins=9 * GIB, pins_files=True)

    class Driver:
        def register(self, memory):
            if memory.nbytes > gpu.pins or not (memory.flags.writeable or gpu.pins_files):
                raise PinError("the driver answers CUDA_ERROR_OUT_OF_MEMORY")
            gpu.pins -= memory.nbytes

        def unregister(self, memory):
            gpu.pins += memory.nbytes

    def generation(_):
        if gpu.generation is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return gpu.generation

    properties = SimpleNamespace(name="RTX 4090", major=8, minor=9)
    for owner, mocks in {
        doctor: {
            "find_device": lambda _: torch.device("cuda", 0),
            "nvml_handle": lambda _: None,
            "free_ram": lambda: 32 * GIB,
            "transfer_buffer": lambda size, **_: SimpleNamespace(nbytes=size),
            "time_calls": lambda *_, **__: 128 * MIB / gpu.rate,
            "check_toolchain": lambda: None,
            "open_backend": lambda *_: SimpleNamespace(int8_gemm=True),
        },
        pinning: {"Driver": Driver},
        torch: {"empty_like": lambda *_, **__: torch.empty(0)},
        torch.cuda: {
            "get_device_properties": lambda _: properties,
            "mem_get_info": lambda _: (gpu.free, 24 * GIB),
        },
        pynvml: {
            "nvmlInit": lambda: None,
            "nvmlSystemGetDriverVersion": lambda: "580.65",
            "nvmlSystemGetCudaDriverVersion": lambda: 13000,
            "nvmlDeviceGetCurrPcieLinkGeneration": generation,
            "nvmlDeviceGetCurrPcieLinkWidth": lambda _: gpu.width,
            "nvmlDeviceGetGpuMaxPcieLinkGeneration": lambda _: 4,
            "nvmlDeviceGetMaxPcieLinkWidth": lambda _: 16,
        },
    }.items():
        for name, mock in mocks.items():
            monkeypatch.setattr(owner, name, mock)
    return gpu


def test_a_report_without_a_gpu_hides_the_home_folder(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(doctor, "TIMED_BYTES", MIB)
    (tmp_path / "model.gguf").write_bytes(bytes(MIB))
    found = findings(cli("doctor", tmp_path / "model.gguf", "--device", "cpu").out)
    assert " ".join(found) == "Software System CPU RAM Disk Driver GPU Compiler"
    assert re.match(r"~/model.gguf on \S+, \S+ free, reads \S+B/s", found["Disk"][1])
    assert found["GPU"] == ("ok", "none in use")


def test_a_sound_gpu_needs_no_remedy(cli, gpu, tmp_path):
    found = findings(cli("doctor", tmp_path).out)
    assert found["Driver"] == ("ok", "580.65, for CUDA 13.0")
    assert found["GPU"] == ("ok", "RTX 4090 (sm_89), 23GiB free of 24GiB")
    assert found["PCIe"] == ("ok", "4.0 x16, copies 25GB/s")
    assert found["Pinning"] == ("ok", "a file's own pages; 8GiB granted of 8GiB tried")
    assert found["Compiler"][1].endswith("multiply in int8")
    assert gpu.pins == 9 * GIB


@pytest.mark.parametrize(
    ("fault", "subject", "verdict", "words"),
    [
        ({"free": 12 * GIB}, "GPU", "warn", "Other programs hold memory"),
        ({"width": 4, "rate": 6.5e9}, "PCIe", "warn", "4.0 x4, copies 6.5GB/s The GPU reports up to x16"),
        ({"generation": 3, "rate": 12e9}, "PCIe", "warn", "The GPU can do 4.0"),
        ({"rate": 11e9}, "PCIe", "warn", "Copies are slow for this link"),
        ({"generation": None}, "PCIe", "ok", "copies 25GB/s"),
        ({"pins": GIB + MIB}, "Pinning", "warn", "1GiB granted of 8GiB tried CPU threads will stage"),
        ({"pins_files": False}, "Pinning", "ok", "a copy, since a file cannot be pinned (the driver"),
    ],
)
def test_what_slows_a_gpu_has_a_remedy(cli, gpu, tmp_path, fault, subject, verdict, words):
    vars(gpu).update(fault)
    found = findings(cli("doctor", tmp_path).out)[subject]
    assert found[0] == verdict
    assert words in found[1]


@pytest.mark.parametrize(
    ("broken", "error", "subject"),
    [
        ("find_device", HeadraceError("Update the driver"), "GPU"),
        ("check_toolchain", HeadraceError("install gcc"), "Compiler"),
        ("time_calls", RuntimeError("CUDA error: unknown error"), "PCIe"),
    ],
)
def test_what_stops_a_gpu_fails_and_the_report_goes_on(
    cli, gpu, tmp_path, monkeypatch, broken, error, subject
):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(doctor, broken, fail)
    found = findings(cli("doctor", tmp_path, status=1).out)
    assert [name for name, (verdict, _) in found.items() if verdict == "FAIL"] == [subject]
    assert found[subject][1].endswith(str(error))
    assert "Compiler" in found


def test_a_windows_drive_and_scarce_ram_have_remedies(cli, tmp_path, monkeypatch):
    mounts = [
        SimpleNamespace(mountpoint=at, fstype=kind) for at, kind in (("/", "ext4"), (str(tmp_path), "9p"))
    ]
    monkeypatch.setattr(doctor.psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(doctor, "is_wsl", lambda: True)
    monkeypatch.setattr(doctor, "available_ram", lambda: MIB)
    found = findings(cli("doctor", tmp_path, "--device", "cpu").out)
    assert (found["Disk"][0], found["RAM"][0]) == ("warn", "warn")
    assert "not under /mnt" in found["Disk"][1]
    assert ".wslconfig" in found["RAM"][1]
