"""Checks that PyTorch and Triton can use this machine's NVIDIA GPU, and tells the user how to fix it."""

import os
import re
import shutil
import sysconfig
import warnings
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pynvml
import torch

from headrace.errors import HeadraceError

OLDEST_CAPABILITY = (8, 0)
OLDEST_DRIVER = {12: 525, 13: 580}  # for each major version of CUDA

_BUILDS = "https://pytorch.org/get-started/locally"
_OR_CPU = "--device cpu runs without the GPU"


@dataclass(frozen=True)
class GpuInfo:
    """A GPU as NVML reports it, which works even when PyTorch does not."""

    name: str
    capability: tuple[int, int]
    driver: str
    cuda: tuple[int, int]  # the newest version that the driver supports


def count_gpus() -> int:
    """How many GPUs PyTorch can use. It is 0 only if there are none, or the user has hidden them all."""
    with warnings.catch_warnings(action="ignore"):  # the error below says more
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if re.fullmatch(r"\s*(-.*|none|NoDevFiles)?", os.environ.get("CUDA_VISIBLE_DEVICES", "0")):
        return 0
    if not (gpu := _best_gpu()):
        return 0
    _check_capability(gpu.name, gpu.capability)
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    raise HeadraceError(
        f"PyTorch {torch.__version__}, built {build}, cannot use the {gpu.name} with driver {gpu.driver} "
        f"(CUDA {gpu.cuda[0]}.{gpu.cuda[1]}). {_remedy(gpu)}. {_OR_CPU}"
    )


def check_architecture(index: int) -> None:
    """Refuses a GPU for which Headrace or this build of PyTorch has no kernels."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch only warns, then fails at the first kernel
        name, capability = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
    _check_capability(name, capability)
    built = torch.cuda.get_arch_list()
    if not any(_runs_on(architecture, capability) for architecture in built):
        raise HeadraceError(
            f"PyTorch {torch.__version__}, built for CUDA {torch.version.cuda}, has no kernels for the "
            f"{name} (sm_{capability[0]}{capability[1]}), only for {', '.join(built)}. "
            f"Install a build for a newer CUDA ({_BUILDS}). {_OR_CPU}"
        )


def check_toolchain() -> None:
    """Checks for what Triton needs to compile its C launcher; Triton's own errors are obscure."""
    if not find_spec("triton"):
        raise HeadraceError(
            "the GPU kernels need Triton, which runs on Linux and WSL2 only; use --device cpu"
        )
    if not ("CC" in os.environ or shutil.which("gcc") or shutil.which("clang")):
        raise HeadraceError("Triton needs a C compiler; install gcc (Debian, Ubuntu: apt install gcc)")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise HeadraceError("Triton needs Python's headers (Debian, Ubuntu: apt install python3-dev)")


def _check_capability(name: str, capability: tuple[int, int]) -> None:
    if capability < OLDEST_CAPABILITY:
        raise HeadraceError(
            f"{name} (sm_{capability[0]}{capability[1]}) is too old: Headrace needs Ampere (RTX 30) "
            f"or newer. {_OR_CPU}"
        )


def _runs_on(architecture: str, capability: tuple[int, int]) -> bool:
    """A binary, like sm_86, runs on later GPUs of its major version. PTX, like compute_86, on any later."""
    if not (match := re.match(r"(sm|compute)_(\d+)", architecture)):
        return False
    major, minor = divmod(int(match[2]), 10)
    return (major, minor) <= capability and (match[1] == "compute" or major == capability[0])


def _best_gpu() -> GpuInfo | None:
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        handle = max(handles, key=pynvml.nvmlDeviceGetCudaComputeCapability, default=None)
        if handle is None:
            return None
        return GpuInfo(
            pynvml.nvmlDeviceGetName(handle),
            pynvml.nvmlDeviceGetCudaComputeCapability(handle),
            pynvml.nvmlSystemGetDriverVersion(),
            divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100),  # 12080 is 12.8
        )
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED):
            return None
        raise HeadraceError(
            f"NVIDIA's driver is installed but does not answer ({error}). After an update of the driver, "
            f"restart the machine; `nvidia-smi` must list the GPU. {_OR_CPU}"
        ) from error


def _remedy(gpu: GpuInfo) -> str:
    if not torch.version.cuda:
        return f"Install a build of PyTorch for CUDA {gpu.cuda[0]} ({_BUILDS})"
    needed = int(torch.version.cuda.partition(".")[0])
    if gpu.cuda[0] < needed:
        driver = f"{OLDEST_DRIVER[needed]} or later" if needed in OLDEST_DRIVER else f"one for CUDA {needed}"
        return (
            f"Update the driver to {driver} (under WSL2, the one in Windows), "
            f"or install a build of PyTorch for CUDA {gpu.cuda[0]} ({_BUILDS})"
        )
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"Check that CUDA_VISIBLE_DEVICES={visible} names a GPU that `nvidia-smi -L` lists"
    return "CUDA does not start; after a suspend or an update of the driver, restart the machine"
