"""A device, with the kernels and number formats that serve it."""

import re
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from headrace.errors import HeadraceError
from headrace.kernels.compatibility import check_architecture, check_toolchain, count_gpus
from headrace.kernels.cpu.kernels import CpuKernels
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.operands import FLOAT_DTYPES, MAX_GEMV_TOKENS, Layout
from headrace.kernels.reference import Kernels


@dataclass(frozen=True)
class Backend:
    device: torch.device
    kernels: Kernels
    # Activations. Normalised values and attention's are bounded, and get the more exact 16-bit format.
    # What a feed-forward network makes of them is not: real experts pass float16's 65,504.
    dtype: torch.dtype
    ffn_dtype: torch.dtype
    tensor_cores: bool  # products need whole tiles, and gain by weights expanded to 16 bits
    int8_gemm: bool = False  # long passes multiply quantised weights in int8; on a CPU, only to mirror a card

    def uses_int8(self, *layouts: Layout) -> bool:
        """Whether a long pass multiplies by these in int8. Floats, as routers are, keep their digits."""
        return self.int8_gemm and not any(layout.type in FLOAT_DTYPES for layout in layouts)

    def forward_scope(self, tokens: int) -> AbstractContextManager[None]:
        """Around a pass."""
        if isinstance(self.kernels, CpuKernels) and tokens <= MAX_GEMV_TOKENS:
            return self.kernels.launcher.decode_step()
        return nullcontext()

    def activate(self) -> None:
        """Triton launches on the calling thread's current card."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def find_device(name: str) -> torch.device:
    """`auto`, `cpu`, `cuda` or `cuda:N`. `auto` is the CPU only if there is no GPU, not if it is unusable."""
    if name == "auto":
        name = "cuda" if count_gpus() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if not match:
        raise HeadraceError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    index, cards = int(match[1] or 0), count_gpus()
    if index >= cards:
        build = "" if torch.version.cuda else f", and PyTorch {torch.__version__} is built without CUDA"
        raise HeadraceError(f"device {name} does not exist: {cards} NVIDIA cards were found{build}")
    check_architecture(index)
    return torch.device("cuda", index)


def open_backend(name: str, products: str = "fp16") -> Backend:
    """`products` is `fp16`, `int8`, or `auto` for what the card is measured to favour."""
    if products not in ("auto", "fp16", "int8"):
        raise HeadraceError(f"unknown products {products!r}; use auto, fp16 or int8")
    if (device := find_device(name)).type == "cuda":
        return _card_backend(device, products)
    floats = torch.float32, torch.float32
    return Backend(device, CpuKernels(), *floats, tensor_cores=False, int8_gemm=products == "int8")


def gpu_spec(device: torch.device) -> GpuSpec:
    properties = torch.cuda.get_device_properties(device)
    return GpuSpec(properties.multi_processor_count, hopper=properties.major == 9)


def _card_backend(device: torch.device, products: str) -> Backend:
    check_toolchain()
    from headrace.kernels.gpu.int8 import WORTHWHILE_GAIN, integer_gain
    from headrace.kernels.gpu.triton_kernels import TritonKernels

    kernels = TritonKernels(gpu_spec(device), device)
    torch.cuda.set_device(device)
    int8_gemm = (
        integer_gain(kernels.gpu, device) > WORTHWHILE_GAIN if products == "auto" else products == "int8"
    )
    return Backend(device, kernels, torch.float16, torch.bfloat16, tensor_cores=True, int8_gemm=int8_gemm)
