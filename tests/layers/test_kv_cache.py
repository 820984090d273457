import gguf
import numpy as np
import pytest
import torch
from support.golden import golden
from support.logits import GAIN, LAYERS, error, error_in_chunks, tolerance

import headrace
from headrace.errors import HeadraceError
from headrace.formats.types import Type
from headrace.kernels.backend import open_backend
from headrace.kernels.operands import KV_DTYPES, KVTensor

# Rounding to 127 steps of a block's maximum, which for normal values is about 2.3 standard deviations.
Q8_0 = 2.3 / 127 / 12**0.5
Q4_0 = Q8_0 * 127 / 8
BOTH = {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}


def q8_tolerance(device):
    return (tolerance(device) ** 2 + GAIN**2 * LAYERS * 2 * Q8_0**2) ** 0.5


@pytest.mark.parametrize("name", ["qwen35moe", "glm4moe", "glm4-moe-lite", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("flags", [BOTH, {"cache_type_k": "q8_0"}], ids=["both", "keys"])
def test_logits_stay_within_the_rounding(name, flags, device):
    model = golden(name)
    with headrace.load(model.path, device=device, context=256, **flags) as engine:
        assert error(engine.logits(model.prompt), model.by_transformers) < q8_tolerance(device)
        chunked = error_in_chunks(engine, model.prompt, [30, 1, 1, 80], model.by_transformers)
        assert chunked < q8_tolerance(device)


@pytest.mark.parametrize("name", ["qwen35moe", "glm4-moe-lite"])
def test_logits_stay_within_the_rounding_of_q4_0(name, device):
    model = golden(name)
    with headrace.load(
        model.path, device=device, context=256, cache_type_k="q4_0", cache_type_v="q4_0"
    ) as engine:
        chunked = error_in_chunks(engine, model.prompt, [30, 1, 1, 80], model.by_transformers)
    assert chunked < GAIN * (LAYERS * 2) ** 0.5 * Q4_0


@pytest.mark.parametrize("type", [Type.Q8_0, Type.Q4_0], ids=str)
def test_kv_entries_hold_the_bytes_of_ggml(type, triton_backend):
    x = torch.randn(5, 2, 64, generator=torch.Generator().manual_seed(0)).half()
    x[0, 0, :32] = torch.arange(32) - 15.5  # ties, once the largest value makes the scale 1
    x[0, 0, 0] = 127
    x[1, 0, [3, 7]], x[1, 1, [3, 7]] = torch.tensor(
        [[9, -9], [-9, 9]]
    ).half()  # the first of them gives the sign
    right = gguf.quantize(x.float().numpy(), gguf.GGMLQuantizationType(type)).reshape(-1, type.block_bytes)
    for backend in (triton_backend, open_backend("cpu")):
        inputs = x.to(backend.device)
        kv = KVTensor(
            inputs.new_empty(5, 2, 2 * type.block_bytes - 4, dtype=KV_DTYPES[type]), inputs.new_empty(5, 2, 2)
        )
        backend.kernels.store_kv(inputs, torch.arange(5, device=backend.device), kv)
        parts = [part.cpu().numpy().view(np.uint8).reshape(len(right), -1) for part in (kv.scales, kv.values)]
        assert np.array_equal(np.hstack(parts), right)


def test_it_takes_34_bytes_for_64_and_keys_are_rotated(tiny):
    def load(**flags):
        with headrace.load(tiny.gguf("qwen3moe-wide"), device="cpu", context=64, **flags) as engine:
            engine.logits([5, 6, 7])
            keys, arrays = engine.model.layers[0].mixer.cache.keys, engine.runner.arena.places.arrays
            scales = arrays[keys.scales].repeat_interleave(32, -1) if keys.scales else 1
            return engine.plan.footprint.state.slope, (arrays[keys.values].float() * scales)[:3]

    (plain_bytes, plain), (quantized_bytes, rotated) = load(), load(**BOTH)
    assert quantized_bytes * 64 == plain_bytes * 34
    sylvester = torch.ones(1, 1)
    for _ in range(6):
        sylvester = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), sylvester)
    assert error(rotated, plain @ sylvester / 8) < 2 * Q8_0


def test_another_type_is_refused(tiny_gguf):
    with pytest.raises(HeadraceError, match="'q5_0' is not implemented; use f16, q8_0 or q4_0"):
        headrace.load(tiny_gguf, cache_type_v="q5_0")
