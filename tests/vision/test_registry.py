import shutil

import numpy as np
import pytest
from support.gguf_edit import planned, rewrite, values_of
from support.logits import error
from support.vision_models import seeing

import headrace
from headrace.errors import ModelError
from headrace.formats.gguf_names import GgufIndex
from headrace.formats.types import Type


@pytest.mark.parametrize(
    ("others", "found"),
    [
        ("mmproj-F32 mmproj-F16 Qwen3.6-35B-Q8_0", "mmproj-F16"),
        ("mmproj-model-f16", "mmproj-model-f16"),
        ("mmproj-F16 Qwen3.5-35B-Q8_0", None),  # it may be either's, and both have the same sizes
        ("mmproj-Qwen3.5-35B-f16", None),
        ("mmproj-Qwen3.6-f16 Qwen3.6-Q8_0", None),
        (
            "mmproj-F16 Qwen3.6-35B.mmproj-Q8_0 mmproj-Qwen3.5-35B-f16 Qwen3.5-35B-Q8_0",
            "Qwen3.6-35B.mmproj-Q8_0",
        ),
    ],
)
def test_only_a_projector_that_is_surely_the_models_is_found(others, found):
    model = "Qwen3.6-35B-UD-Q4_K_M-00001-of-00002.gguf"
    index = GgufIndex(dict.fromkeys([model, *(f"{name}.gguf" for name in others.split())], 1))
    assert index.projectors_for(model)[:1] == ([f"{found}.gguf"] if found else [])


def test_it_is_found_above_a_quants_folder(tmp_path):
    (tmp_path / "UD-Q4_K_XL").mkdir()
    path = shutil.copy((model := seeing("qwen35")).path, tmp_path / "UD-Q4_K_XL")
    shutil.copy(model.mmproj, tmp_path)
    with headrace.load(path, device="cpu", context=64) as engine:
        assert engine.images.tokens == (8, 4096)
    with headrace.load(path, device="cpu", context=64, mmproj=False) as engine:
        assert engine.images is None


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("gemma4v", {}, "it is for gemma4, not qwen35"),
        ("qwen3vl", {}, "it has 2 deepstack layers, not 0"),
        ("qwen35", {"keys": {"clip.projector_type": "pixtral"}}, "the projector 'pixtral' is not supported"),
        ("qwen35", {"drop": ["mm.2.weight"]}, "tensor mm.2.weight is missing"),
        ("qwen35", {"add": [planned("v.class_embd", np.ones(48, "f"))]}, "v.class_embd belongs to a feature"),
    ],
)
def test_a_projector_that_does_not_fit_is_refused_if_it_was_named(source, changes, message, tmp_path):
    path = shutil.copy(seeing("qwen35").path, tmp_path)
    mmproj = rewrite(seeing(source).mmproj, tmp_path / "mmproj-F32.gguf", **changes)
    with pytest.raises(ModelError, match=message):
        headrace.load(path, device="cpu", context=64, mmproj=mmproj)
    with headrace.load(path, device="cpu", context=64) as engine:
        assert engine.images is None


@pytest.mark.parametrize(("type", "rounding"), [(Type.F16, 2**-11), (Type.BF16, 2**-8), (Type.Q8_0, 2**-7)])
def test_projectors_of_other_types(type, rounding, tmp_path):
    weights = values_of((model := seeing("qwen35")).mmproj)
    matrices = [planned(name, x, type) for name, x in weights.items() if x.ndim == 2 and x.shape[1] % 32 == 0]
    with model.load(mmproj=rewrite(model.mmproj, tmp_path / "m.gguf", add=matrices)) as engine:
        ours = engine.runner.image_encoder(model.prompt(engine).images[0].tile)[0]
    assert error(ours, model.embeddings[0]) < 4 * rounding
