import os
from unittest.mock import patch

import pytest
import torch

HAS_CARD = torch.cuda.is_available()

if not HAS_CARD:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as kernels are defined
os.environ["OMP_NUM_THREADS"] = "1"  # tests run side by side, and idle OpenMP threads spin
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--require-llama-cpp", action="store_true", help="fail tests that would be skipped without it"
    )


def pytest_configure(config):
    if config.getoption("--require-llama-cpp"):
        from support import llama_cpp

        llama_cpp.give_up = pytest.fail


@pytest.fixture(params=["cpu", "cuda"] if HAS_CARD else ["cpu"])
def device(request):
    return request.param


def keep_conditions_boolean():
    """The interpreter broadcasts a comparison of integer scalars as integers, which 3.9 refuses as a mask."""
    from triton.runtime.interpreter import InterpreterBuilder

    splat = InterpreterBuilder.create_splat

    def create_splat(self, type, scalar):
        block = splat(self, type, scalar)
        block.data = block.data.astype(bool) if scalar.data.dtype == bool else block.data
        return block

    InterpreterBuilder.create_splat = create_splat


def call_device_functions_directly():
    """The interpreter patches the language anew for each call, though the launch has done so already."""
    from triton.runtime.interpreter import InterpretedFunction

    call = InterpretedFunction.__call__

    def direct(self, *arguments, **keywords):
        if self.fn.__module__.startswith("headrace"):
            return self.rewrite()(*arguments, **keywords)
        return call(self, *arguments, **keywords)

    InterpretedFunction.__call__ = direct


@pytest.fixture(scope="session")
def triton_backend():
    """The card, or else its kernels in Triton's interpreter, whose bfloat16 arithmetic is silently wrong."""
    from headrace.kernels.backend import Backend, open_backend
    from headrace.kernels.gpu.tiles import GpuSpec
    from headrace.kernels.gpu.triton_kernels import TritonKernels

    if HAS_CARD:
        return open_backend("cuda")
    keep_conditions_boolean()
    call_device_functions_directly()
    kernels = TritonKernels(GpuSpec(processors=4, hopper=False), torch.device("cpu"))
    return Backend(torch.device("cpu"), kernels, torch.float16, torch.float32, tensor_cores=True)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.tiny import TinyModels

    return TinyModels(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_gguf(tiny):
    """A tiny random F32 qwen3moe model with a tokenizer and a chat template."""
    return tiny.gguf("qwen3moe")


@pytest.fixture(scope="session")
def heavy_gguf(tiny_gguf, tmp_path_factory):
    from support.placement import write_heavy

    return write_heavy(tiny_gguf, tmp_path_factory.mktemp("heavy") / "heavy.gguf")


@pytest.fixture(scope="session")
def profiles(tmp_path_factory):
    """Keeps what a busy test machine measures out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    with patch("headrace.calibration.probe.cache_folder", lambda: folder):
        yield folder / "profiles"
