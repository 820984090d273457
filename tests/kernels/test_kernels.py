from dataclasses import replace

import numpy as np
import pytest
import torch

from headrace.bench.kernel_checks.attention import attend_after_prefix
from headrace.bench.kernel_checks.cases import BY_TYPE, CASES, Case
from headrace.bench.kernel_checks.compare import check, check_kernels
from headrace.bench.kernel_checks.rig import Rig
from headrace.formats.types import Type
from headrace.kernels.backend import open_backend
from headrace.kernels.gpu import gemm, tiles
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.gpu.triton_kernels import TritonKernels
from headrace.kernels.operands import ExpertMatrices, Gating, Layout, TileWindow
from headrace.kernels.reference import Kernels

# Every decoder is held to `gguf` in test_decoders.py, so the interpreter meets each kernel with only a few.
FEW_TYPES = Type.F16, Type.Q4_K, Type.IQ2_XS
SLOW = [case for case in BY_TYPE if case.settings["type"] not in FEW_TYPES and not torch.cuda.is_available()]
MARKED = [pytest.param(case, marks=[pytest.mark.thorough] * (case in SLOW)) for case in CASES]
every_case = pytest.mark.parametrize("case", MARKED, ids=lambda case: f"{case.problem.__name__} {case.name}")


@every_case
def test_triton_matches_float64(case, triton_backend):
    if case.problem is attend_after_prefix and not torch.cuda.is_available():
        pytest.skip("too long for the interpreter, which gets the smaller twin below")
    outcome = check(case, triton_backend)
    assert outcome.error <= outcome.tolerance


@pytest.mark.skipif(not torch.cuda.is_available(), reason="without a card, the test above runs these tiles")
@every_case
def test_geforce_tiles_match_float64(case, triton_backend):
    geforce = TritonKernels(replace(triton_backend.kernels.gpu, hopper=False), triton_backend.device)
    assert check(case, replace(triton_backend, kernels=geforce)).passed


def test_blocks_of_a_prefix_merge_into_the_whole(triton_backend, monkeypatch):
    monkeypatch.setattr(prefix, "QUERY_BLOCK", 32)
    monkeypatch.setattr(prefix, "KEY_BLOCKS", (128, 64))
    case = Case(attend_after_prefix, {"size": 64, "tokens": 75, "past": 333})
    assert check(case, triton_backend).passed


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


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_broken_logits_still_choose_distinct_real_experts(value, triton_backend):
    for backend in (triton_backend, open_backend("cpu")):
        rig = Rig(backend)
        experts, weights = rig.tensor(np.full((1, 3), -7), torch.int32), rig.normal(torch.float32, 1, 3)
        with np.errstate(invalid="ignore"):
            rig.kernels.route(
                rig.tensor(np.full((1, 6), value), torch.float32), Gating(), None, experts, weights
            )
        assert experts.tolist() == [[0, 1, 2]]
        assert weights.isnan().all()  # so that the logits are not finite either


@pytest.mark.skipif(not torch.cuda.is_available(), reason="in the interpreter, NumPy orders the sums")
@pytest.mark.parametrize(
    ("type", "rows", "width"),
    [(Type.Q8_0, 16, 4096), (Type.Q4_K, 16, 512), (Type.MXFP4, 24, 2880), (Type.F32, 3, 2048)],
)
@pytest.mark.parametrize("many_rows", [1, 9999])
def test_a_token_among_a_few_gets_the_bits_that_it_would_alone(
    type, rows, width, many_rows, triton_backend, monkeypatch
):
    monkeypatch.setattr(tiles, "MANY_ROWS", many_rows)
    rig = Rig(triton_backend)
    x, matrix = rig.normal(rig.dtype, 8, width), rig.matrix(Layout(type, rows, width))
    outs = [rig.poisoned(torch.float32, tokens, rows) for tokens in (1, 3, 8)]
    for out in outs:
        rig.kernels.linear(x[-len(out) :], matrix, out)
    assert all(torch.equal(out, outs[-1][-len(out) :]) for out in outs)


def test_a_product_with_enough_tiles_keeps_no_partial_sums(triton_backend, monkeypatch):
    rig = Rig(triton_backend)
    x = rig.normal(rig.dtype, 64 * 4 * rig.kernels.gpu.processors, 256)
    matrix, out = rig.matrix(Layout(Type.F32, 16, 256)), rig.poisoned(rig.dtype, len(x), 16)
    monkeypatch.setattr(gemm, "add_up", None)
    rig.kernels.linear(x, matrix, out)
    assert out.isfinite().all()


def test_an_expert_beyond_4_gib_is_found(triton_backend):
    rig, layout, address = Rig(triton_backend), Layout(Type.Q4_K, 64, 256), (1 << 32) + 256
    matrix = rig.matrix(layout)
    store = torch.empty(address + layout.nbytes, dtype=torch.uint8, device=rig.device)
    store[address:] = matrix.data
    tiling = rig.tiling(rig.tensor(np.zeros((1, 1)), torch.int32), 1)
    x, out, right = rig.normal(rig.dtype, 1, 256), *rig.poisoned(torch.float32, 2, 1, 64)
    stack = ExpertMatrices(layout, store, rig.tensor(np.array([address]), torch.int64))
    rig.kernels.expert_down(x, stack, TileWindow(tiling, range(1), 0, 1), out)
    Kernels().linear(x, matrix, right)
    assert (out - right).abs().max() < 4 * 2**-11 * right.abs().max()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")
def test_the_last_rows_are_right_past_2_to_the_31_values(triton_backend):
    rig, tokens, width = Rig(triton_backend), (1 << 19) + 3, 4096
    tiling = rig.tiling(torch.zeros(tokens, 1, dtype=torch.int32, device=rig.device), 1)
    window = TileWindow(tiling, range(1), 0, len(tiling.expert_of_tile))
    (stack,) = rig.expert_matrices(1, Layout(Type.Q8_0, width, 32))
    x = torch.randn(len(tiling.token_of_row), 32, device=rig.device).to(rig.ffn_dtype)
    answers, out = x.new_empty(len(x), width), torch.zeros(tokens, width, device=rig.device)
    rig.kernels.expert_down(x, stack, window, answers)
    rig.kernels.combine(answers, torch.ones(tokens, 1, device=rig.device), window, out)
    weights = rig.poisoned(torch.float32, 1, width, 32)
    Kernels().dequantize_experts(stack, tiling.counts, weights)
    right = x[tokens - 4 : tokens].float() @ weights[0].T
    assert (out[-4:] - right).abs().max() < 4 * 2**-8 * right.abs().max()
