"""The native CPU kernels. The general kernel tests cannot tell whether one ran or fell back."""

from functools import partial

import numpy as np
import pytest
import torch

from headrace.bench.kernel_checks import attention, elementwise, gemm, moe
from headrace.bench.kernel_checks.cases import Case
from headrace.bench.kernel_checks.compare import check
from headrace.bench.kernel_checks.rig import Rig
from headrace.formats.types import Type
from headrace.kernels.backend import open_backend
from headrace.kernels.cpu.kernels import NATIVE_KERNELS
from headrace.kernels.operands import NO_INDEX, AttentionParams, SequenceSlice


def norm_of_heads(rig, weighted):
    x, out = rig.normal(torch.float32, 4, 3, 50)[..., :21], rig.poisoned(torch.float32, 4, 3, 24)[..., 3:]
    rig.kernels.rms_norm(x, rig.normal(torch.float32, 3 * 21) if weighted else None, 0.1, out)
    return out, torch.float32


def add_strided_rows(rig):
    x, y = rig.normal(torch.float32, 3, 50)[:, :21], rig.normal(torch.float32, 3, 24)[:, 3:]
    rig.kernels.add(x, y, 0.22)
    return x, torch.float32


def store_float32(rig):
    kv = attention.filled_kv(rig, np.arange(710), 3, 20, "f16")
    x = rig.normal(torch.float32, 3, 3, 32)[..., :20]
    rig.kernels.store_kv(x, rig.tensor(np.array([7, NO_INDEX, 708]), torch.int64), kv)
    return kv.values.half(), None


def attend_across_a_chunks_edge(rig):
    keys, values = (attention.filled_kv(rig, np.arange(5, 109), 2, 64, "f16") for _ in "kv")
    q, out = rig.normal(torch.float32, 6, 12, 64), rig.poisoned(torch.float32, 6, 12, 64)
    rig.kernels.attend(
        q, keys, values, rig.slices(SequenceSlice(0, 6, 5, 98, 0, 0)), AttentionParams(0.25, 50, True), out
    )
    return out, torch.float32


CASES = [
    ("add", Case(add_strided_rows, {})),
    *(("rms_norm", Case(norm_of_heads, {"weighted": weighted})) for weighted in (False, True)),
    *(
        ("rope", Case(elementwise.rope, {"size": 64, "pairs": 24, "adjacent": pairs}))
        for pairs in (False, True)
    ),
    ("store_kv", Case(store_float32, {})),
    ("attend", Case(attend_across_a_chunks_edge, {})),
    ("attend", Case(attention.attend, {"size": 21, "group": 5, "tokens": 8, "window": 37, "sinks": True})),
    ("attend", Case(attention.attend, {"size": 64, "group": 8, "tokens": 2, "cache": "q8_0"})),
    *(("linear", Case(gemm.linear_by_head, {"type": t, "tokens": 8})) for t in (Type.Q8_0, Type.BF16)),
    ("fused_gemv", Case(gemm.fused_gemv, {"tokens": 7})),
    ("expert_up", Case(moe.mixed_experts, {"activation": "clamped_swiglu", "tokens": 8})),
    ("expert_down", Case(moe.experts, {"type": Type.F32, "tokens": 1})),
    ("combine", Case(moe.experts, {"type": Type.F32, "tokens": 20})),
    *(
        ("route", Case(moe.route, {"count": 40, "top_k": 6, "biased": True, "scoring": scoring}))
        for scoring in ("softmax", "sigmoid", "root_softplus")
    ),
    ("sort", Case(moe.sort, {"tokens": 10, "count": 12, "top_k": 3})),
]


@pytest.mark.parametrize(("kernel", "case"), CASES, ids=[f"{kernel} {case.name}" for kernel, case in CASES])
def test_a_native_kernel_matches_float64(kernel, case, monkeypatch):
    prepare, made = NATIVE_KERNELS[kernel], []

    def watched(*arguments):
        made.append(prepare(*arguments))
        return made[-1]

    monkeypatch.setitem(NATIVE_KERNELS, kernel, watched)
    assert check(case, open_backend("cpu")).passed
    assert made and all(made)


def test_threads_change_no_bit(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))

    def outputs(threads):
        torch.set_num_threads(threads)
        return [case.run(Rig(backend))[0] for _, case in CASES]

    backend = open_backend("cpu")
    assert all(map(torch.equal, outputs(1), outputs(3)))
    assert backend.kernels.launcher.pool.size == 3
