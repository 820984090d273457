import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from headrace.kernels.gpu.tiles import GEFORCE_SHARED_BYTES

SCRIPT = Path(__file__).parents[1] / "support" / "cross_compile.py"
KERNELS = {"rms_norm", "rotate", "attend", "merge", "expand", "linear", "route", "count", "place"}
KERNELS |= {"expert_up", "expert_down", "combine"}
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10} | dict.fromkeys((86, 89, 120), GEFORCE_SHARED_BYTES)


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_configuration_compiles_and_fits_in_shared_memory(capability):
    compiling = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, SCRIPT, str(capability)], env=compiling, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    binaries = [json.loads(line) for line in done.stdout.splitlines()]
    assert {binary["kernel"] for binary in binaries} == KERNELS
    assert [binary for binary in binaries if binary["shared"] > SHARED_BYTES[capability]] == []
