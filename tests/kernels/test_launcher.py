"""`Kernel` launches Triton's binaries itself, so each release of Triton is checked against it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import triton

from headrace.kernels.gpu import binaries

SUPPORT = Path(__file__).parents[1] / "support"


def build_stub_driver(folder):
    """Builds a fake libcuda. Functions that Triton calls and the stub lacks just return success."""
    nvidia = Path(triton.__file__).parent / "backends" / "nvidia"
    callers = (nvidia / "driver.c").read_text() + (nvidia / "driver.py").read_text()
    names = {name + suffix for name in re.findall(r"\bcu[A-Z]\w+", callers) for suffix in ("", "_v2")}
    (folder / "rest.c").write_text(
        "".join(f"__attribute__((weak)) int {name}() {{ return 0; }}" for name in names)
    )
    sources = SUPPORT / "stub_cuda.c", folder / "rest.c"
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "libcuda.so.1", *sources], check=True)


def test_the_driver_gets_the_binary_and_arguments_that_triton_would_give_it(tmp_path):
    build_stub_driver(tmp_path)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= dict.fromkeys(["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"], str(tmp_path))
    command = [sys.executable, SUPPORT / "compare_launches.py", "120"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tritons, ours = zip(*map(json.loads, done.stdout.splitlines()), strict=True)
    assert ours == tritons
    assert (len(ours), len({launch["binary"] for launch in ours})) == (13, 4)
    assert ours[0]["grid, block and shared memory"] == [3, 2, 1, 128, 1, 1, 0]


def test_kernels_compile_in_other_processes_and_only_once(tmp_path):
    program = """
from types import SimpleNamespace
import torch, triton
from triton.backends.compiler import GPUTarget
from headrace.kernels.gpu import elementwise, launcher

triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 86, 32)))
launcher.Job.compile = None  # this process cannot
launcher.Kernel.load = lambda kernel, key, binary: print(binary.name)
with launcher.compile_only(lambda stage, done, total: print(stage, done, total)):
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int32, torch.float32):
        elementwise.fill(torch.empty(2, 64, dtype=dtype), 0)
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True).splitlines()
        for _ in range(2)
    )
    assert second == ["fill_kernel"] * 4
    assert first == [f"Compiling kernels {done} 4" for done in range(5)] + second


def test_a_damaged_binary_counts_as_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    key, binary = binaries.cache_key(__file__, 1), binaries.Binary("a", [0], "Q", 32, 0, True, b"\n\0" * 99)
    assert binaries.read(key) is None
    binaries.write(key, binary)
    assert binaries.read(key) == binary and binaries.read(binaries.cache_key(__file__, 2)) is None
    (path,) = tmp_path.rglob(binaries.FILE_NAME)
    path.write_bytes(path.read_bytes()[:-3])
    assert binaries.read(key) is None


def test_a_command_that_loaded_triton_exits_quietly():
    """Its objects are frozen here as `serve` freezes them."""
    program = "import gc, triton; gc.freeze(); from headrace.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
