"""The kernels compile for GPUs that are not present, fit in their shared memory, and spill little.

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

from headrace.bench.kernel_checks.attention import attend
from headrace.bench.kernel_checks.cases import BY_TYPE, CASES
from headrace.bench.kernel_checks.moe import experts
from headrace.formats.types import IK_TYPES, Type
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


# Bytes of stack, which is where registers spill. A few take some for the range reduction of sin and cos.
SMALL_STACK = 64
KNOWN_SPILLS = {  # by kernel and a part of the case's name; the first that matches
    ("attend_kernel", "cache=q4_0"): 1100,
    ("attend_kernel", "cache=q8_0"): 520,
    ("attend_kernel", "size=256"): 320,
    ("scan_chunked_kernel", ""): 256,
    ("channel_chunked_kernel", ""): 96,
    ("expert_up_kernel", "type=F8_E4M3"): 176,
    ("expert_up_kernel", "tokens=100"): 120,
}
# ik_llama.cpp's types share much of their code, so one of each kind stands for the others.
IK_SAMPLE = {Type.IQ6_K, Type.IQ4_KSS, Type.IQ2_KL, Type.IQ3_KT, Type.IQ4_K_R4, Type.Q6_0}


def allowed_stack(binary):
    known = (
        n
        for (kernel, case), n in KNOWN_SPILLS.items()
        if kernel == binary["kernel"] and case in binary["case"]
    )
    return next(known, SMALL_STACK)


def assert_all_fit(capability, cases):
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, SCRIPT, str(capability), *(str(CASES.index(case)) for case in cases)]
    done = subprocess.run(command, env=compiling, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = [json.loads(line) for line in done.stdout.splitlines()]
    assert [binary for binary in binaries if binary["shared"] > SHARED_BYTES[capability]] == []
    if capability in GEFORCE:
        assert [binary for binary in binaries if binary["stack"] > allowed_stack(binary)] == []
    # Dequantized weights must reach the tensor cores in the thread that made them.
    quantized = [binary for binary in binaries if "type=Q4_K" in binary["case"]]
    assert [each for each in quantized if each["kernel"].startswith("expert_") and each["shuffles"]] == []
    return {binary["kernel"] for binary in binaries}


def test_every_tile_shape():
    assert assert_all_fit(min(GEFORCE), [case for case in CASES if case not in BY_TYPE]) == KERNELS


def test_attention_for_the_newest():
    cases = [case for case in CASES if case.problem is attend and case.settings["tokens"] > MAX_GEMV_TOKENS]
    assert "attend_kernel" in assert_all_fit(max(GEFORCE), cases)


@pytest.mark.parametrize("target", range(len(GEFORCE)))
def test_every_type(target):
    """In the grouped GEMMs, which dequantize both directly to float16 and through float32."""
    cases = [
        case for case in BY_TYPE if case.problem is experts and case.settings["tokens"] > MAX_GEMV_TOKENS
    ]
    cases = [case for case in cases if case.settings["type"] in {*Type} - IK_TYPES | IK_SAMPLE]
    assert "expert_up_kernel" in assert_all_fit(GEFORCE[target], cases[target :: len(GEFORCE)])


@pytest.mark.thorough
@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_everything(capability):
    assert assert_all_fit(capability, CASES) == KERNELS
