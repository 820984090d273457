"""Compares every kernel on a device with its float64 reference."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.bench.kernel_checks.cases import CASES, Case
from headrace.bench.kernel_checks.rig import Rig
from headrace.kernels.backend import Backend, open_backend
from headrace.progress import Progress, silent

# Relative to the largest value, by the least precise dtype that a case computes in: four rounding errors for
# 16 bits, and for float32 the error that a sum of a thousand terms accumulates.
TOLERANCES = {torch.float16: 4 * 2**-11, torch.bfloat16: 4 * 2**-8, torch.float32: 1e-5, None: 0.0}


@dataclass(frozen=True)
class Outcome:
    kernel: str
    case: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # false for NaN


def check_kernels(device: str, progress: Progress = silent) -> Iterator[Outcome]:
    backend = open_backend(device)
    backend.activate()
    for done, case in enumerate(CASES, 1):
        yield check(case, backend)
        progress("Checking kernels", done, len(CASES))


def check(case: Case, backend: Backend) -> Outcome:
    """Runs the case on the same seeded inputs on the device and in the reference."""
    actual, precision = case.run(Rig(backend))
    expected, _ = case.run(Rig(backend, reference=True))
    error = _error(actual.cpu().double(), expected.double())
    return Outcome(case.problem.__name__, case.name, error, TOLERANCES[precision])


def _error(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).abs().max() / expected.abs().max())
