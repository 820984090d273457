"""Every kernel against its float64 reference, on this device."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.bench.kernel_checks.cases import CASES, Case
from headrace.bench.kernel_checks.rig import Rig
from headrace.kernels.backend import Backend, open_backend
from headrace.progress import Progress, silent

# Of the largest value, by the coarsest format that a case computes in: four roundings of a 16-bit one,
# and for float32 the error that a sum of a thousand terms gathers.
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
    """Run the case twice on the same seeded inputs: once on the device, and once as the reference."""
    got, precision = case.run(Rig(backend))
    right, _ = case.run(Rig(backend, reference=True))
    return Outcome(
        case.problem.__name__, case.name, _error(got.cpu().double(), right.double()), TOLERANCES[precision]
    )


def _error(got: Tensor, right: Tensor) -> float:
    return float((got - right).abs().max() / right.abs().max())
