"""ik_llama.cpp's types, compiled by LLVM and by Triton, against that project's library."""

import numpy as np
import pytest
import torch
from support import ik_llama_cpp

from headrace.bench.synthetic.random_rows import random_rows
from headrace.formats.types import IK_TYPES
from headrace.kernels.backend import open_backend
from headrace.kernels.operands import Layout, Matrix
from headrace.kernels.quant.reference import dequantize

ROWS, WIDTH = 36, 768
TYPES = sorted(IK_TYPES)
every_type = pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)


@pytest.fixture(scope="module")
def samples():
    """For each type, random rows and their values."""
    random = np.random.default_rng(0)
    data = [random_rows(random, Layout(type, ROWS, WIDTH), 1) for type in TYPES]
    values = ik_llama_cpp.dequantize([(type, WIDTH, own) for type, own in zip(TYPES, data, strict=True)])
    return dict(zip(TYPES, zip(data, values, strict=True), strict=True))


def assert_same(type, ours, data, theirs):
    theirs = ik_llama_cpp.as_multiplied(type, data, theirs)
    if type in ik_llama_cpp.GAINS:
        np.testing.assert_allclose(ours, theirs, rtol=6 * 2**-24)  # six roundings
    else:
        np.testing.assert_array_equal(ours, theirs)


def dequantized_by(backend, type, data):
    out = torch.full((ROWS, WIDTH), torch.nan, device=backend.device)
    matrix = Matrix(Layout(type, ROWS, WIDTH), torch.from_numpy(data).flatten().to(backend.device))
    backend.kernels.dequantize(matrix, out)
    return out.cpu().numpy()


@every_type
def test_llvm_and_the_reference_dequantize_exactly(type, samples):
    data, theirs = samples[type]
    assert_same(type, dequantized_by(open_backend("cpu"), type, data), data, theirs)
    assert_same(type, dequantize(data, type), data, theirs)


@every_type
def test_triton_dequantizes_exactly(type, samples, triton_backend):
    assert_same(type, dequantized_by(triton_backend, type, samples[type][0]), *samples[type])
