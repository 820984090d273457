import math

import gguf
import numpy as np
import pytest
from support import llama_cpp

from headrace.cli.synth import NAMES
from headrace.errors import HeadraceError
from headrace.measure import standin
from headrace.measure.standin import write_standin
from headrace.measure.standin_shapes import SHAPES


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
    monkeypatch.setattr(standin, "POOL_BYTES", 1 << 20)


# The makers' own counts, in billions of parameters.
@pytest.mark.parametrize(
    ("name", "billions"),
    [("qwen3moe-30b", 30.5), ("mixtral-8x7b", 46.7), ("gpt-oss-20b", 20.9), ("gpt-oss-120b", 116.8)],
)
def test_shapes_add_up_to_the_real_model(name, billions):
    shape = SHAPES[name]
    tensors = shape.tensors(shape.layers, shape.vocabulary_size)
    assert round(sum(math.prod(tensor.shape) for tensor in tensors) / 1e9, 1) == billions


def test_help_lists_every_name():
    assert all(name in NAMES for name in SHAPES)


@pytest.mark.parametrize("name", ["qwen3moe-30b", "gpt-oss-20b"])  # between them, every type
def test_values_have_the_planned_statistics_and_llama_cpp_runs_them(name, tmp_path):
    path = tmp_path / "standin.gguf"
    write_standin(name, path, layers=2, vocabulary_size=300)  # a layer of each kind
    planned = {tensor.name: tensor for tensor in SHAPES[name].tensors(2, 300)}
    stored = gguf.GGUFReader(path).tensors
    assert [tensor.name for tensor in stored] == list(planned)
    for tensor in stored:
        plan = planned[tensor.name]
        assert (tuple(tensor.shape[::-1]), tensor.tensor_type) == (plan.shape, plan.type)
        if len(plan.shape) == 1:
            continue
        rows = gguf.dequantize(tensor.data.reshape(-1, tensor.data.shape[-1])[:128], plan.type)
        assert abs(rows.mean()) < 0.05 * plan.std
        if plan.router:  # each row has a log-normal scale of its own; allow three standard errors
            scales, error = np.log(rows.std(axis=1) / plan.std), 0.25 / math.sqrt(len(rows))
            assert scales.mean() == pytest.approx(0, abs=3 * error)
            assert scales.std() == pytest.approx(0.25, abs=3 * error / math.sqrt(2))
        else:  # MXFP4's scale is a power of two, so its spread can be off by the root of two
            assert abs(math.log2(rows.std() / plan.std)) < (0.5 if plan.type.name == "MXFP4" else 0.2)
    command = [llama_cpp.tool("llama-bench"), "-m", path, "-p", "1", "-n", "0", "-r", "1", "-t", "1"]
    assert "pp1" in llama_cpp.run(*command)
    path.unlink()


def test_the_seed_decides_the_weights(tmp_path):
    def router(seed):
        path = tmp_path / "standin.gguf"
        write_standin("qwen3moe-30b", path, layers=1, vocabulary_size=300, seed=seed)
        (tensor,) = (tensor for tensor in gguf.GGUFReader(path).tensors if "gate_inp" in tensor.name)
        path.unlink()
        return tensor.data.tobytes()

    assert router(1) == router(1) != router(2)


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    def interrupt(stage, done, total):
        if done > 1 << 20:
            raise KeyboardInterrupt

    path = tmp_path / "standin.gguf"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_standin("qwen3moe-30b", path, layers=1, vocabulary_size=300, progress=interrupt)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_a_vocabulary_must_hold_the_bytes(tmp_path):
    with pytest.raises(HeadraceError, match="258 is too small; a stand-in needs 259"):
        write_standin("qwen3moe-30b", tmp_path / "standin.gguf", vocabulary_size=258)
