"""Products with 8-bit activations, with each set of instructions that this CPU has."""

import numpy as np
import pytest
import torch
from llvmlite import ir
from support.int8 import rounded

from headrace.bench.kernel_checks import gemm, moe
from headrace.bench.kernel_checks.cases import Case
from headrace.bench.kernel_checks.compare import TOLERANCES
from headrace.bench.kernel_checks.rig import Rig
from headrace.formats.types import Type
from headrace.kernels.backend import open_backend
from headrace.kernels.cpu import int8
from headrace.kernels.cpu.int8 import LANE_VALUES, Codes, Simd, host_simd
from headrace.kernels.cpu.jit.builder import I32, JitFunction, cpu_has
from headrace.kernels.cpu.jit.values import Floats, Values
from headrace.kernels.cpu.microkernels import RUN, Row
from headrace.kernels.operands import Layout
from headrace.kernels.quant import QUANT_FORMATS
from headrace.kernels.quant.reference import dequantize

SIMDS = sorted({host_simd(), Simd("portable", 16), *[Simd("avx2", 8)] * cpu_has("avx2")})
SOME_TYPES = Type.Q4_K, Type.Q6_K, Type.MXFP4, Type.Q8_0, Type.Q5_1, Type.IQ3_KS, Type.IQ1_M_R4


def product(type, x):
    """Ours, and the values of the weights."""
    rig, out = Rig(open_backend("cpu", "auto")), torch.empty(len(x), 20)
    matrix = rig.matrix(Layout(type, 20, x.shape[1]))
    rig.kernels.linear(x, matrix, out)
    return out, torch.tensor(dequantize(matrix.data.numpy().reshape(20, -1), type)).double()


@pytest.mark.parametrize("simd", SIMDS, ids=str)
@pytest.mark.parametrize(
    "type",
    [t if t in SOME_TYPES else pytest.param(t, marks=pytest.mark.thorough) for t in QUANT_FORMATS],
    ids=lambda type: type.name,
)
def test_only_the_inputs_are_rounded(type, simd, monkeypatch):
    monkeypatch.setattr(int8, "host_simd", lambda: simd)
    random = torch.Generator().manual_seed(0)
    x = torch.randn(1, 512 + type.block_values, generator=random)
    x[0, 40] = 1000
    ours, weights = product(type, x)
    expected = rounded(x) @ weights.T
    assert (ours - expected).norm() <= TOLERANCES[torch.float32] * expected.norm()


@pytest.mark.parametrize("tokens", [2, 3, 5, 8, 77])
def test_a_token_gets_the_bits_that_it_would_get_alone(tokens):
    x = torch.randn(tokens, 512, generator=torch.Generator().manual_seed(0))
    alone = [product(Type.Q4_K, row)[0] for row in x.split(1)]
    assert torch.equal(product(Type.Q4_K, x)[0], torch.cat(alone))


@pytest.mark.parametrize("type", QUANT_FORMATS, ids=lambda type: type.name)
def test_no_code_passes_the_formats_bound(type):
    def levels(code, block, out):
        row = Row(type, block, code.word(0), code.word(type.block_values))
        _, codes, zero, _ = row.terms(*row.blocks(code.word(0), 1), 0, np.arange(8))
        out.store(codes.value)
        return code.word(zero)

    blocks = np.random.default_rng(0).integers(
        0, 256, (1000, type.interleaved_rows * type.row_bytes(type.block_values)), np.uint8
    )
    function, codes = JitFunction(levels), np.empty((len(blocks), RUN), np.uint8)
    (zero,) = {function.call(b.ctypes.data, c.ctypes.data) for b, c in zip(blocks, codes, strict=True)}
    assert abs(codes.astype(int) - zero).max() <= QUANT_FORMATS[type].max_level


@pytest.mark.parametrize("simd", SIMDS, ids=str)
@pytest.mark.parametrize(("zero", "level"), [(0, 31), (16, 16), (32, 32), (128, 43), (128, 62), (128, 255)])
def test_the_largest_sums_do_not_overflow(zero, level, simd):
    def dot(code, weights, x, out):
        registers = [Values(code, weights.load(ir.VectorType(I32, simd.lanes)))] * 4
        codes = Codes(simd, registers, zero, level)
        Floats(out, simd.lanes)[0] = codes.dot([x] * 4)
        return code.word(codes.zero)

    function, out = JitFunction(dot), np.empty(simd.lanes, np.float32)
    for extreme in (max(0, zero - level), min(255, zero + level)):
        for value in (-127, 127):
            codes, x = np.full(64, extreme, np.uint8), np.full(64, value, np.int8)
            own_zero = function.call(codes.ctypes.data, x.ctypes.data, out.ctypes.data)
            assert (out == LANE_VALUES * value * (extreme - zero + own_zero)).all()


@pytest.mark.parametrize(
    "case",
    [
        Case(gemm.linear_by_head, {"type": Type.Q8_0, "tokens": 70}),
        Case(moe.mixed_experts, {"activation": "clamped_swiglu", "tokens": 8}),
        Case(moe.experts, {"type": Type.Q4_K, "tokens": 20}),
        Case(moe.experts, {"type": Type.Q4_K, "tokens": 300}),
    ],
    ids=lambda case: case.name,
)
def test_kernels_stay_within_8_bits_of_exact_ones(case):
    ours, exact = (case.run(Rig(open_backend("cpu", products)))[0] for products in ("auto", "fp16"))
    assert 0 < (ours - exact).nan_to_num().norm() <= 4 / 127 * exact.nan_to_num().norm()
    assert torch.equal(ours.isnan(), exact.isnan())
