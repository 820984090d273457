"""A device, with the kernels and number formats that serve it."""

import re
import shutil
import sysconfig
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from headrace.errors import HeadraceError
from headrace.kernels.cpu.launch import CpuKernels
from headrace.kernels.reference import Kernels


@dataclass(frozen=True)
class Backend:
    device: torch.device
    kernels: Kernels
    # Activations. Normalised values and attention's are bounded, and get the more exact 16-bit format.
    # What a feed-forward network makes of them is not: real experts pass float16's 65,504.
    narrow: torch.dtype
    wide: torch.dtype
    tensor_cores: bool  # products need whole tiles, and gain by weights expanded to 16 bits

    def activate(self) -> None:
        """Triton launches on the calling thread's current card."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def open_backend(name: str) -> Backend:
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return Backend(torch.device("cpu"), CpuKernels(), torch.float32, torch.float32, tensor_cores=False)
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if not match:
        raise HeadraceError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    index, cards = int(match[1] or 0), torch.cuda.device_count()
    if index >= cards:
        build = "" if torch.version.cuda else f", and PyTorch {torch.__version__} is built without CUDA"
        raise HeadraceError(f"device {name} does not exist: {cards} NVIDIA cards were found{build}")
    return _card_backend(torch.device("cuda", index))


def _card_backend(device: torch.device) -> Backend:
    card = torch.cuda.get_device_properties(device)
    if card.major < 8:
        raise HeadraceError(
            f"{card.name} (sm_{card.major}{card.minor}) is too old: Headrace needs Ampere (RTX 30) or newer. "
            "--device cpu works without a card"
        )
    _check_toolchain()
    from headrace.kernels.gpu.launch import TritonKernels
    from headrace.kernels.gpu.tiles import Card

    kernels = TritonKernels(Card(card.multi_processor_count, hopper=card.major == 9), device)
    return Backend(device, kernels, torch.float16, torch.bfloat16, tensor_cores=True)


def _check_toolchain() -> None:
    """Triton builds a small launcher for each kernel, and fails obscurely without the means."""
    if not find_spec("triton"):
        raise HeadraceError(
            "the GPU kernels need Triton, which runs on Linux and WSL2 only; use --device cpu"
        )
    if not (shutil.which("gcc") or shutil.which("clang")):
        raise HeadraceError("Triton needs a C compiler; install gcc (Debian, Ubuntu: apt install gcc)")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise HeadraceError("Triton needs Python's headers (Debian, Ubuntu: apt install python3-dev)")
