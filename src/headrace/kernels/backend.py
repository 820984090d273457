"""Selects a device, with its kernels and activation dtypes."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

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
    # Normalized activations and attention's are bounded, so they use the more precise 16-bit `dtype`. A
    # feed-forward network's are not: real experts exceed float16's 65,504, so they use `ffn_dtype`.
    dtype: torch.dtype
    ffn_dtype: torch.dtype
    tensor_cores: bool  # GEMMs are padded to whole tiles, and gain from weights dequantized to 16 bits
    int8_gemm: bool = False  # long passes multiply quantized weights in int8; a CPU only emulates this
    cpu_int8: bool = False  # the CPU rounds the inputs of quantized weights to 8 bits, in any pass

    def uses_int8(self, *layouts: Layout) -> bool:
        """Whether a long pass multiplies these weights in int8. Float weights, like routers', never are."""
        return self.int8_gemm and not any(layout.type in FLOAT_DTYPES for layout in layouts)

    def as_gpu(self, *, int8_gemm: bool) -> "Backend":
        """One that plans as a GPU's does, but cannot compute."""
        return replace(
            self, dtype=torch.float16, ffn_dtype=torch.bfloat16, tensor_cores=True, int8_gemm=int8_gemm
        )

    def forward_scope(self, tokens: int) -> AbstractContextManager[None]:
        """Wraps a forward pass, so that the CPU's thread pool stays awake during a decode step."""
        if isinstance(self.kernels, CpuKernels) and tokens <= MAX_GEMV_TOKENS:
            return self.kernels.launcher.decode_step()
        return nullcontext()

    def activate(self) -> None:
        """Makes this the calling thread's current GPU, which is where Triton launches."""
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    @contextmanager
    def current(self) -> Iterator[None]:
        """`activate`, until the block ends."""
        before = torch.cuda.current_device() if self.device.type == "cuda" else None
        self.activate()
        try:
            yield
        finally:
            if before is not None:
                torch.cuda.set_device(before)


def find_device(name: str) -> torch.device:
    """Parses `auto`, `cpu`, `cuda` or `cuda:N`. With an unusable GPU, `auto` is an error, not the CPU."""
    if name == "auto":
        name = "cuda" if count_gpus() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::([0-9]{1,3}))?", name)
    if not match:
        raise HeadraceError(f"unknown device {name!r}; use auto, cpu, cuda or cuda:N")
    index, gpus = int(match[1] or 0), count_gpus()
    if index >= gpus:
        build = "" if torch.version.cuda else f", and PyTorch {torch.__version__} is built without CUDA"
        raise HeadraceError(f"device {name} does not exist: {gpus} NVIDIA GPUs were found{build}")
    check_architecture(index)
    return torch.device("cuda", index)


def open_backend(name: str, products: str = "fp16") -> Backend:
    """`products` is the GEMM precision: `fp16`, `int8`, or `auto` for whichever is faster on the device."""
    if products not in ("auto", "fp16", "int8"):
        raise HeadraceError(f"unknown products {products!r}; use auto, fp16 or int8")
    if (device := find_device(name)).type == "cuda":
        return _gpu_backend(device, products)
    floats, fast = (torch.float32, torch.float32), products == "auto"
    return Backend(
        device, CpuKernels(fast), *floats, tensor_cores=False, int8_gemm=products == "int8", cpu_int8=fast
    )


def gpu_spec(device: torch.device) -> GpuSpec:
    properties = torch.cuda.get_device_properties(device)
    return GpuSpec(properties.multi_processor_count, hopper=properties.major == 9)


def _gpu_backend(device: torch.device, products: str) -> Backend:
    check_toolchain()
    from headrace.kernels.gpu.int8 import MIN_INT8_SPEEDUP, int8_speedup
    from headrace.kernels.gpu.triton_kernels import TritonKernels

    kernels = TritonKernels(gpu_spec(device), device)
    torch.cuda.set_device(device)
    int8 = int8_speedup(kernels.gpu, device) > MIN_INT8_SPEEDUP if products == "auto" else products == "int8"
    halves = torch.float16, torch.bfloat16
    return Backend(device, kernels, *halves, tensor_cores=True, int8_gemm=int8, cpu_int8=products != "fp16")
