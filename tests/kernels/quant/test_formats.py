"""Every mainline dequantizer, compiled by LLVM and by Triton, bit for bit against `gguf`."""

import ast
import sys

import numpy as np
import pytest
import torch
from support import llama_cpp

from headrace.formats.types import IK_TYPES, Type
from headrace.kernels.backend import open_backend
from headrace.kernels.cpu import gemv
from headrace.kernels.cpu.launcher import run_calls
from headrace.kernels.operands import Layout, Matrix
from headrace.kernels.quant import QUANT_FORMATS
from headrace.kernels.quant.reference import dequantize

MAINLINE = [type for type in QUANT_FORMATS if type not in IK_TYPES]

# Alone and in pairs: zeros of both signs, subnormals, the largest numbers, infinities and NaN.
EXTREME_BYTES = [0x00, 0x01, 0x02, 0x7B, 0x7C, 0x7E, 0x7F, 0x80, 0xFC, 0xFE, 0xFF]


def blocks_of(type, count):
    """Random bytes, then extreme ones, then blocks of one byte repeated, for every byte."""
    random = np.random.default_rng(type)
    blocks = random.integers(0, 256, (count, type.block_bytes), np.uint8)
    blocks[: count // 4] = random.choice(EXTREME_BYTES, (count // 4, type.block_bytes))
    blocks[-256:] = np.arange(256)[:, None]
    return blocks


def patterns(values):
    """The bit patterns, with all NaNs made equal."""
    return np.where(np.isnan(values), np.float32(np.nan), values).view(np.uint32)


def assert_exact(backend, type, rows, width):
    layout = Layout(type, rows, width)
    data = blocks_of(type, rows * width // type.block_values).reshape(rows, -1)
    out = torch.full((rows, width), 7.0, device=backend.device)
    matrix = Matrix(layout, torch.from_numpy(data).flatten().to(backend.device))
    with np.errstate(all="ignore"):
        backend.kernels.dequantize(matrix, out)
        np.testing.assert_array_equal(patterns(out.cpu().numpy()), patterns(dequantize(data, type)))


every_type = pytest.mark.parametrize("type", MAINLINE, ids=lambda type: type.name)


@every_type
def test_llvm_dequantizes_exactly(type):
    assert_exact(open_backend("cpu"), type, 1024, 768)


@every_type
def test_triton_dequantizes_exactly(type, triton_backend):
    assert_exact(triton_backend, type, 208 if type.block_values == 256 else 96, 768)


def test_every_e4m3_byte_has_pytorchs_value(triton_backend):
    data = torch.arange(256, dtype=torch.uint8)
    right = data.view(torch.float8_e4m3fn).float()
    out = torch.empty(16, 16, device=triton_backend.device)
    triton_backend.kernels.dequantize(Matrix(Layout(Type.F8_E4M3, 16, 16), data.to(out.device)), out)
    np.testing.assert_array_equal(patterns(out.cpu().numpy().ravel()), patterns(right.numpy()))
    # The CPU's GEMV converts them for itself.
    kernels, products = open_backend("cpu").kernels, torch.empty(1, 256)
    matrix = Matrix(Layout(Type.F8_E4M3, 256, 16), data.repeat_interleave(16))
    x = torch.full((1, 16), 1 / 16)
    run_calls(calls := gemv.linear(kernels.launcher, x, matrix, products))
    assert calls
    np.testing.assert_array_equal(products[0], right)


_BY_LLAMA_CPP = """
import sys
sys.path.insert(0, sys.argv[1])
import gguf, numpy as np
blocks = np.load(sys.argv[2])
values = {name: gguf.dequantize(blocks[name], gguf.GGMLQuantizationType[name]) for name in blocks}
np.savez(sys.argv[3], **values)
print({type.name: (type.value, *gguf.GGML_QUANT_SIZES[type]) for type in gguf.GGMLQuantizationType})
"""


def test_the_types_and_their_reference_dequantizers_match_current_llama_cpp(tmp_path):
    """Its own copy of `gguf` is newer than the released one, which lacks Q1_0 and Q2_0."""
    blocks, files = (
        {type.name: blocks_of(type, 512) for type in MAINLINE},
        [tmp_path / "in.npz", tmp_path / "out.npz"],
    )
    np.savez(files[0], **blocks)
    table = llama_cpp.run(sys.executable, "-c", _BY_LLAMA_CPP, llama_cpp.source() / "gguf-py", *files)
    ours = {
        type.name: (type.value, type.block_values, type.block_bytes) for type in Type if type not in IK_TYPES
    }
    assert ast.literal_eval(table) | {"Q8_1": ours["Q8_1"]} == ours  # it keeps an old size for that one
    with np.errstate(all="ignore"), np.load(files[1]) as expected:
        for type in MAINLINE:
            np.testing.assert_array_equal(
                patterns(dequantize(blocks[type.name], type)), patterns(expected[type.name])
            )
