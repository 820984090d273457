"""Compile every configuration of every kernel for a GPU that is not present: `cross_compile.py 86 0 1 2`.

The check's cases of those numbers are launched as usual, so the compiler gets the alignment hints of a real
launch, on which the use of shared memory depends. Prints a JSON line for each binary, with its bytes of
shared memory, its registers, its bytes of stack (it has one if it spills registers), and its shuffles.
"""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from headrace.bench.kernel_checks.cases import CASES, Case
from headrace.bench.kernel_checks.rig import Rig
from headrace.kernels.backend import Backend
from headrace.kernels.gpu.int8 import mma_loop_kernel
from headrace.kernels.gpu.launcher import Kernel
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.gpu.triton_kernels import TritonKernels


def compile_instead_of_launching(capability):
    """Returns the backend to use, and the binaries by their hash, which fill as kernels are called."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    binaries = {}

    def only_compile(self, grid, *arguments, **settings):
        binary = self.jit.warmup(*arguments, grid=grid, **self.options(**settings))
        binaries[binary.hash] = binary

    Kernel._launch = only_compile
    kernels = TritonKernels(GpuSpec(processors=100, hopper=capability == 90), torch.device("cpu"))
    return Backend(torch.device("cpu"), kernels, torch.float16, torch.bfloat16, tensor_cores=True), binaries


def resources(binary):
    cubin = binary.metadata_group[f"{binary.name}.cubin"]
    usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    shuffles = binary.asm["ptx"].count("shfl.sync")
    return {"shared": binary.metadata.shared, "registers": registers, "stack": stack, "shuffles": shuffles}


def probe(rig):
    for dtype in (torch.float16, torch.int8):
        mma_loop_kernel[(1,)](torch.ones(128, 128, dtype=dtype), torch.empty(128, 128), 1, warps=8)


if __name__ == "__main__":
    backend, binaries = compile_instead_of_launching(int(sys.argv[1]))
    for case in [Case(probe, {}), *(CASES[int(number)] for number in sys.argv[2:])]:
        binaries.clear()
        case.run(Rig(backend))
        for binary in binaries.values():
            print(json.dumps({"kernel": binary.name, "case": case.name} | resources(binary)))
