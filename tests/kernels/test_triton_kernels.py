from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from headrace.bench.kernel_checks import attention, sparse
from headrace.bench.kernel_checks.attention import attend_after_prefix
from headrace.bench.kernel_checks.cases import BY_TYPE, CASES, Case
from headrace.bench.kernel_checks.compare import check
from headrace.bench.kernel_checks.rig import Rig
from headrace.formats.types import Type
from headrace.kernels.backend import open_backend
from headrace.kernels.gpu import gemm, tiles
from headrace.kernels.gpu.attention import prefix
from headrace.kernels.gpu.triton_kernels import TritonKernels
from headrace.kernels.operands import CompressedKV, ExpertMatrices, Gating, KVTensor, Layout, TileWindow
from headrace.kernels.reference import Kernels

# Every dequantizer has its own test against `gguf`, so the interpreter runs each kernel with only a few
# types.
FEW_TYPES = Type.F16, Type.Q4_K, Type.IQ2_XS
SLOW = [case for case in BY_TYPE if case.settings["type"] not in FEW_TYPES and not torch.cuda.is_available()]
MARKED = [pytest.param(case, marks=[pytest.mark.thorough] * (case in SLOW)) for case in CASES]
every_case = pytest.mark.parametrize("case", MARKED, ids=lambda case: f"{case.problem.__name__} {case.name}")


def test_every_kernel_has_a_launcher_or_is_a_listed_fallback():
    """An inherited one would silently run in PyTorch: slowly, and perhaps not within a CUDA graph."""
    names, listed = {name for name in dir(Kernels) if not name.startswith("_")}, vars(TritonKernels)
    assert {name for name in listed if not name.startswith("_")} == names
    fallbacks = {name for name in names if listed[name] is getattr(Kernels, name)}
    assert fallbacks == {"copy", "scale", "soft_cap", "clamp", "gelu", "attend_bidirectional"}


def test_every_kernel_that_takes_a_kv_array_is_checked_with_one_that_has_moved(triton_backend):
    """One that ignored the anchor would read stale memory, but only in a CUDA graph."""
    backend = replace(triton_backend, kernels=Mock())
    for case in CASES:
        if case.problem.__module__ in (attention.__name__, sparse.__name__):
            case.run(Rig(backend))
    checked = {
        name
        for name, arguments, _ in backend.kernels.mock_calls
        if any(isinstance(each, KVTensor | CompressedKV) and each.anchor for each in arguments)
    }
    types = {name: str(getattr(Kernels, name).__annotations__) for name in dir(Kernels) if name[0] != "_"}
    assert checked == {name for name, own in types.items() if "KVTensor" in own or "CompressedKV" in own}


@every_case
def test_triton_matches_float64(case, triton_backend):
    if case.problem is attend_after_prefix and case.settings["past"] > 4096 and not torch.cuda.is_available():
        pytest.skip("too long for the interpreter, which runs the smaller version below")
    outcome = check(case, triton_backend)
    assert outcome.error <= outcome.tolerance


@pytest.mark.skipif(not torch.cuda.is_available(), reason="without a GPU, the test above runs these tiles")
@every_case
def test_geforce_tiles_match_float64(case, triton_backend):
    geforce = TritonKernels(replace(triton_backend.kernels.gpu, hopper=False), triton_backend.device)
    assert check(case, replace(triton_backend, kernels=geforce)).passed


@pytest.mark.parametrize("processors", [3, 9, 200])
def test_a_short_prompt_splits_its_keys_among_any_number_of_processors(triton_backend, processors):
    kernels = TritonKernels(replace(triton_backend.kernels.gpu, processors=processors), triton_backend.device)
    case = Case(attend_after_prefix, {"size": 64, "tokens": 150, "past": 700, "sinks": True})
    assert check(case, replace(triton_backend, kernels=kernels)).passed


@pytest.mark.parametrize(("hopper", "sinks"), [(True, False), (False, False), (False, True)])
def test_a_long_prefix_goes_to_pytorchs_attention(triton_backend, monkeypatch, hopper, sinks):
    kernels = TritonKernels(replace(triton_backend.kernels.gpu, hopper=hopper), triton_backend.device)
    monkeypatch.setattr(prefix, "QUERY_BLOCK", 32)
    monkeypatch.setattr(prefix, "KEY_BLOCKS", (128, 64))
    case = Case(attend_after_prefix, {"size": 64, "tokens": 75, "past": 333, "sinks": sinks})
    assert check(case, replace(triton_backend, kernels=kernels)).passed


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, torch.inf])
def test_non_finite_logits_still_select_distinct_valid_experts(value, triton_backend):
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
@pytest.mark.parametrize("launch_warps", [1, 9999])
def test_gemv_is_batch_invariant(type, rows, width, launch_warps, triton_backend, monkeypatch):
    monkeypatch.setattr(tiles, "LAUNCH_WARPS", launch_warps)
    rig = Rig(triton_backend)
    x, matrix = rig.normal(rig.dtype, 8, width), rig.matrix(Layout(type, rows, width))
    outs = [rig.poisoned(torch.float32, tokens, rows) for tokens in (1, 3, 8)]
    for out in outs:
        rig.kernels.linear(x[-len(out) :], matrix, out)
    assert all(torch.equal(out, outs[-1][-len(out) :]) for out in outs)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="in the interpreter, NumPy orders the sums")
@pytest.mark.parametrize("type", [Type.Q4_K, Type.BF16])
def test_experts_are_batch_invariant(type, triton_backend):
    rig, count, width, results = Rig(triton_backend), 6, 1024, []
    gate, up, down = rig.expert_matrices(count, *[Layout(type, width, width)] * 3)
    x, routed = rig.normal(rig.dtype, 8, width), rig.routing(8, count, 3)
    for tokens in (1, 3, 8):
        tiling = rig.tiling(routed[-tokens:].clone(), count)
        window = TileWindow(tiling, range(count), 0, len(tiling.expert_of_tile))
        hidden, outputs = rig.poisoned(rig.ffn_dtype, 2, len(tiling.token_of_row), width)
        rig.kernels.expert_up(x[-tokens:], "swiglu", gate, up, window, hidden)
        rig.kernels.expert_down(hidden, down, window, outputs)
        results.append(outputs[tiling.row_of_pair.long()])
    assert all(torch.equal(result, results[-1][-len(result) :]) for result in results)


def test_a_gemm_with_enough_tiles_does_not_split_k(triton_backend, monkeypatch):
    rig = Rig(triton_backend)
    x = rig.normal(rig.dtype, 64 * 4 * rig.kernels.gpu.processors, 256)
    matrix, out = rig.matrix(Layout(Type.F32, 16, 256)), rig.poisoned(rig.dtype, len(x), 16)
    monkeypatch.setattr(gemm, "reduce_split_k_kernel", None)
    rig.kernels.linear(x, matrix, out)
    assert out.isfinite().all()


def test_an_expert_beyond_4_gib_is_found(triton_backend):
    rig, layout, address = Rig(triton_backend), Layout(Type.Q4_K, 64, 256), (1 << 32) + 256
    matrix = rig.matrix(layout)
    store = torch.empty(address + layout.nbytes, dtype=torch.uint8, device=rig.device)
    store[address:] = matrix.data
    tiling = rig.tiling(rig.tensor(np.zeros((1, 1)), torch.int32), 1)
    x, out, expected = rig.normal(rig.dtype, 1, 256), *rig.poisoned(torch.float32, 2, 1, 64)
    matrices = ExpertMatrices(layout, store, rig.tensor(np.array([address]), torch.int64))
    rig.kernels.expert_down(x, matrices, TileWindow(tiling, range(1), 0, 1), out)
    Kernels().linear(x, matrix, expected)
    assert (out - expected).abs().max() < 4 * 2**-11 * expected.abs().max()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_last_rows_are_right_past_2_to_the_31_values(triton_backend):
    rig, tokens, width = Rig(triton_backend), (1 << 19) + 3, 4096
    tiling = rig.tiling(torch.zeros(tokens, 1, dtype=torch.int32, device=rig.device), 1)
    window = TileWindow(tiling, range(1), 0, len(tiling.expert_of_tile))
    (matrices,) = rig.expert_matrices(1, Layout(Type.Q8_0, width, 32))
    x = torch.randn(len(tiling.token_of_row), 32, device=rig.device).to(rig.ffn_dtype)
    outputs, out = x.new_empty(len(x), width), torch.zeros(tokens, width, device=rig.device)
    rig.kernels.expert_down(x, matrices, window, outputs)
    rig.kernels.combine(outputs, torch.ones(tokens, 1, device=rig.device), window, out)
    weights = rig.poisoned(torch.float32, 1, width, 32)
    Kernels().dequantize_experts(matrices, tiling.counts, weights)
    expected = x[tokens - 4 : tokens].float() @ weights[0].T
    assert (out[-4:] - expected).abs().max() < 4 * 2**-8 * expected.abs().max()
