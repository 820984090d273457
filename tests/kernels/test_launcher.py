"""`Kernel` launches Triton's binaries itself, so each release of Triton is checked against it."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import triton

from headrace.kernels.gpu.launcher import compile_only, kernel
from headrace.progress import silent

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
    assert (len(ours), len({launch["binary"] for launch in ours})) == (13, 7)
    assert ours[0]["grid, block and shared memory"] == [3, 2, 1, 128, 1, 1, 0]


def test_binaries_get_their_launchers_while_no_other_thread_loads_one(monkeypatch):
    """Otherwise a binary may get the launcher of another, which takes other arguments."""
    events = []

    class Binary:
        src = metadata = None

        def __getitem__(self, grid):
            events.append(("load", threading.current_thread()))

    @kernel()
    def empty(SIZE: triton.language.constexpr):
        pass

    driver = SimpleNamespace(launcher_cls=lambda *_: events.append(("build", threading.current_thread())))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(empty, "_compiler", SimpleNamespace(warmup=lambda *_, **__: Binary()))
    with compile_only(lambda: None, silent):
        for size in (*range(20), 7):
            empty[(1,)](size)
    here = threading.current_thread()
    on_this_thread = [(kind, thread is here) for kind, thread in events]
    assert on_this_thread == [("build", False)] * 20 + [("load", True)] * 20


def test_a_command_that_loaded_triton_exits_quietly():
    """Its objects are frozen here as `serve` freezes them."""
    program = "import gc, triton; gc.freeze(); from headrace.__main__ import main; main()"
    done = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
