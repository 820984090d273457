from dataclasses import replace

import pytest
import torch

from headrace.bench.kernel_checks.cases import CASES
from headrace.bench.kernel_checks.compare import check, check_kernels
from headrace.kernels.backend import open_backend
from headrace.kernels.reference import Kernels


def test_the_cpu_matches_float64():
    outcomes = list(check_kernels("cpu"))
    assert len(outcomes) == len(CASES)
    assert [outcome for outcome in outcomes if not outcome.passed] == []


@pytest.mark.parametrize("fault", [lambda out: out.mul_(1.001), lambda out: out[-1].fill_(torch.nan)])
def test_the_check_catches_a_wrong_kernel(fault):
    class Wrong(Kernels):
        def rms_norm(self, x, weight, epsilon, out):
            super().rms_norm(x, weight, epsilon, out)
            fault(out)

    assert not check(CASES[0], replace(open_backend("cpu"), kernels=Wrong())).passed
