"""Machines whose GPU PyTorch cannot use, with NVML and `torch.cuda` replaced."""

import warnings

import pynvml
import pytest
import torch

import headrace
from headrace.errors import HeadraceError
from headrace.kernels.backend import find_device

CUDA_12_6 = ["sm_50", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def machine(monkeypatch):
    """Sets up one GPU. PyTorch can start CUDA if it is given the `architectures` that it was built for."""

    def set_up(cuda="13.2", driver=("595.71", 13020), capability=(8, 6), architectures=(), nvml_error=None):
        def is_available():
            if not architectures:
                warnings.warn("CUDA initialization failed", stacklevel=1)
            return bool(architectures)

        def init():
            if nvml_error:
                raise pynvml.NVMLError(nvml_error)

        nvml = {
            "Init": init,
            "ErrorString": lambda code: f"error {code}",
            "DeviceGetCount": lambda: 1,
            "DeviceGetHandleByIndex": lambda index: index,
            "DeviceGetName": lambda handle: "GeForce",
            "DeviceGetCudaComputeCapability": lambda handle: capability,
            "SystemGetDriverVersion": lambda: driver[0],
            "SystemGetCudaDriverVersion": lambda: driver[1],
        }
        for name, function in nvml.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)
        monkeypatch.setattr(torch, "__version__", "2.16.0")
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)  # it asks NVML, so it counts unusable ones
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "GeForce")
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: list(architectures))

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return set_up


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("device", ["auto", "cuda"])
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"driver": ("550.120", 12040)},
            r"2\.16\.0, built for CUDA 13\.2.*driver 550\.120 \(CUDA 12\.4\).*580 or later.*for CUDA 12 ",
        ),
        ({"cuda": None}, r"2\.16\.0, built without CUDA.*driver 595\.71.*Install a build .* for CUDA 13 "),
        ({}, r"CUDA 13\.2.*driver 595\.71.*restart"),
        ({"driver": ("550.120", 12040), "capability": (6, 1)}, r"\(sm_61\) is too old"),
        ({"capability": (7, 5), "architectures": CUDA_12_6}, r"\(sm_75\) is too old"),
        (
            {"cuda": "12.6", "capability": (12, 0), "architectures": CUDA_12_6},
            r"2\.16\.0, built for CUDA 12\.6.*\(sm_120\), only for sm_50.*newer CUDA",
        ),
        ({"capability": (8, 0), "architectures": ["sm_86", "compute_90"]}, r"no kernels .* \(sm_80\)"),
        ({"nvml_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "does not answer.*restart"),
    ],
)
def test_an_unusable_gpu_is_an_error_with_the_remedy(machine, device, settings, message):
    machine(**settings)
    with pytest.raises(HeadraceError, match=f"{message}.*--device cpu"):
        headrace.load("a.gguf", device=device)
    assert find_device("cpu").type == "cpu"


@pytest.mark.parametrize(
    ("capability", "architectures"), [((8, 9), CUDA_12_6), ((9, 0), ["sm_90a"]), ((12, 0), ["compute_90"])]
)
def test_a_gpu_runs_kernels_built_for_an_earlier_one(machine, capability, architectures):
    machine(capability=capability, architectures=architectures)
    assert find_device("auto") == torch.device("cuda", 0)


@pytest.mark.parametrize("error", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED])
def test_without_a_driver_auto_is_the_cpu(machine, error):
    machine(nvml_error=error)
    assert find_device("auto").type == "cpu"


@pytest.mark.parametrize("visible", ["", "-1"])
def test_with_every_gpu_hidden_auto_is_the_cpu(machine, monkeypatch, visible):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert find_device("auto").type == "cpu"
    with pytest.raises(HeadraceError, match="device cuda does not exist"):
        find_device("cuda")


def test_naming_a_gpu_that_is_not_there_is_an_error(machine, monkeypatch):
    machine()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(HeadraceError, match="CUDA_VISIBLE_DEVICES=1"):
        find_device("auto")
