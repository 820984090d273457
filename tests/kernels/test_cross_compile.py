"""The kernels compile for GPUs that are not present, and fit in their shared memory.

To save time, every tile shape is compiled for the oldest GeForce target, and attention's for the newest too.
The quant types, which share their tiles, are divided among all three.
`pytest -m thorough` compiles everything for each GPU.
"""

import importlib
import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.bench.kernel_checks.cases import BY_TYPE, CASES
from headrace.bench.kernel_checks.moe import experts
from headrace.kernels import gpu
from headrace.kernels.gpu.launcher import Kernel
from headrace.kernels.gpu.tiles import GEFORCE_SHARED_BYTES
from headrace.kernels.operands import MAX_GEMV_TOKENS

SCRIPT = Path(__file__).parents[1] / "support" / "cross_compile.py"
GEFORCE = (86, 89, 120)
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10} | dict.fromkeys(GEFORCE, GEFORCE_SHARED_BYTES)
KERNELS = {
    name
    for module in pkgutil.walk_packages(gpu.__path__, f"{gpu.__name__}.")
    for name, value in vars(importlib.import_module(module.name)).items()
    if isinstance(value, Kernel)
}


def assert_all_fit(capability, cases):
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, SCRIPT, str(capability), *(str(CASES.index(case)) for case in cases)]
    done = subprocess.run(command, env=compiling, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = [json.loads(line) for line in done.stdout.splitlines()]
    assert [binary for binary in binaries if binary["shared"] > SHARED_BYTES[capability]] == []
    # Dequantized weights must reach the tensor cores in the thread that made them.
    quantized = [binary for binary in binaries if "type=Q4_K" in binary["case"]]
    assert [each for each in quantized if each["kernel"].startswith("expert_") and each["shuffles"]] == []
    return {binary["kernel"] for binary in binaries}


@pytest.mark.parametrize("capability", [min(GEFORCE), max(GEFORCE)])
def test_every_tile_shape(capability):
    assert assert_all_fit(capability, [case for case in CASES if case not in BY_TYPE]) == KERNELS


@pytest.mark.parametrize("target", range(len(GEFORCE)))
def test_every_type(target):
    """In the grouped GEMMs, which dequantize both directly to float16 and through float32."""
    cases = [
        case for case in BY_TYPE if case.problem is experts and case.settings["tokens"] > MAX_GEMV_TOKENS
    ]
    assert "expert_up_kernel" in assert_all_fit(GEFORCE[target], cases[target :: len(GEFORCE)])


@pytest.mark.thorough
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_everything(capability):
    assert assert_all_fit(capability, CASES) == KERNELS
