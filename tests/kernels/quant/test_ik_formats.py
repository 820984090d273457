"""ik_llama.cpp's types, compiled by LLVM and by Triton, against that project's library."""

import numpy as np
import pytest
import torch
from support import ik_llama_cpp

from headrace.bench.synthetic.random_rows import random_rows, scales_of
from headrace.formats.types import IK_TYPES, Type
from headrace.kernels.backend import open_backend
from headrace.kernels.operands import Layout, Matrix
from headrace.kernels.quant.reference import dequantize

ROWS, WIDTH = 36, 768
TYPES = sorted(IK_TYPES)
every_type = pytest.mark.parametrize("type", TYPES, ids=lambda type: type.name)

# Its products apply these factors, and its `dequantize_row` does not.
GAINS = {Type.IQ2_KT: 1.05, Type.IQ3_KT: 1.01}


@pytest.fixture(scope="module")
def samples():
    """For each type, random rows and their values."""
    random = np.random.default_rng(0)
    data = [random_rows(random, Layout(type, ROWS, WIDTH), 1) for type in TYPES]
    values = ik_llama_cpp.dequantize([(type, WIDTH, own) for type, own in zip(TYPES, data, strict=True)])
    return dict(zip(TYPES, zip(data, values, strict=True), strict=True))


def assert_same(type, ours, data, theirs):
    if type is Type.IQ6_K:  # `dequantize_row` evaluates a cubic, and the products read it rounded to a table
        blocks = data.reshape(-1, type.block_bytes)
        units = (scales_of(data, type).astype(np.float32) * blocks[:, 4:20].view(np.int8)).repeat(16)
        theirs = np.round(theirs.ravel() / np.where(units, units, 1)).reshape(theirs.shape)
        theirs *= units.reshape(theirs.shape)
    if type in GAINS:
        np.testing.assert_allclose(ours, theirs.astype(float) * GAINS[type], rtol=6 * 2**-24)  # six roundings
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
