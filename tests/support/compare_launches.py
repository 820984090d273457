"""Launch kernels by Triton's path and by Headrace's, on a stub driver: `compare_launches.py 86 0 1 2`.

The arguments are those of `cross_compile.py`. Prints a JSON line for each call, with what the driver got
from each path. `stub_cuda.c` must be the libcuda that the process finds.
"""

import ctypes
import hashlib
import json
import re
import struct
import sys

import torch
import triton
import triton.language as tl
from triton.backends.nvidia.driver import CudaDriver

from headrace.bench.kernel_checks.cases import CASES
from headrace.bench.kernel_checks.rig import Rig
from headrace.kernels.backend import Backend
from headrace.kernels.gpu.launcher import Kernel, compile_only, kernel, pack_args, pdl_wait
from headrace.kernels.gpu.tiles import GpuSpec
from headrace.kernels.gpu.triton_kernels import TritonKernels
from headrace.progress import silent


@kernel(varying=["varying"], unaligned=["unaligned"])
def every_argument(pointer, unaligned, optional, count, varying, scale, pair, SIZE: tl.constexpr):
    pdl_wait()
    tl.store(pointer + tl.arange(0, SIZE), (count + varying) * scale + tl.load(unaligned) + tl.load(pair[0]))


def vary_each_argument():
    """With the values that Triton compiles a special binary for, and some that it does not."""
    x = torch.zeros(64)
    usual = [x, x, None, 32, 32, 0.5, pack_args(x, 3), 16]
    others = [[x[4:], x[1:]], [x[1:]], [x], [48, 17, 1, 1 << 31], [1, 17], [1.0], [pack_args(x[1:], 3)], []]
    every_argument[(3, 2)](*usual)
    for place, values in enumerate(others):
        for value in values:
            every_argument[(5,)](*usual[:place], value, *usual[place + 1 :])


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
def record(config, function, parameters):
    name, cubin, most_shared = loaded[function]
    declarations = re.search(r"\.entry[^)]*", assembly[cubin])[0]
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[a-z](\d+)", declarations)]
    *dimensions, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
    launches.append(
        {
            "kernel": name,
            "binary": hashlib.sha256(cubin).hexdigest(),
            "grid, block and shared memory": dimensions,
            "most shared memory": most_shared,
            "stream": stream,
            "attributes": [
                struct.unpack("i4xi", ctypes.string_at(attributes + 72 * n, 12)) for n in range(count)
            ],
            "parameters": [ctypes.string_at(parameters[n], size).hex() for n, size in enumerate(sizes)],
        }
    )


@ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int)
def note_loading(function, name, image, most_shared):
    """An ELF file ends with its program headers."""
    start, size, count = struct.unpack("<32xQ14xHH", ctypes.string_at(image, 58))
    loaded[function] = name.decode(), ctypes.string_at(image, start + size * count), most_shared


def launch_both_ways(self, grid, *arguments, **settings):
    binary = self.jit.warmup(*arguments, grid=grid, **self.options(**settings))
    assembly[binary.kernel] = binary.asm["ptx"]
    self.jit[grid](*arguments, **self.options(**settings))
    jit, self.jit = self.jit, None  # so that only Headrace's path can succeed
    launch(self, grid, *arguments, **settings)
    self.jit = jit
    print(json.dumps(launches))
    launches.clear()


def run_all():
    vary_each_argument()
    for number in sys.argv[2:]:
        CASES[int(number)].run(Rig(backend))


if __name__ == "__main__":
    capability, cpu = int(sys.argv[1]), torch.device("cpu")
    driver = CudaDriver()
    driver.get_current_device, driver.get_current_stream = lambda: 0, lambda device: 1 << 40
    driver.get_device_capability = lambda device: divmod(capability, 10)
    triton.runtime.driver.set_active(driver)
    loaded, assembly, launches = {}, {}, []
    for name, hook in ("on_launch", record), ("on_load", note_loading):
        ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), name).value = ctypes.cast(
            hook, ctypes.c_void_p
        ).value
    kernels = TritonKernels(GpuSpec(processors=100, hopper=capability == 90), cpu)
    backend = Backend(cpu, kernels, torch.float16, torch.bfloat16, tensor_cores=True)

    with compile_only(silent):
        run_all()
    launch, Kernel._launch = Kernel._launch, launch_both_ways
    run_all()
