"""Each projector and its language model, against `transformers` and llama.cpp."""

import base64

import httpx
import pytest
import torch
from support import llama_cpp
from support.logits import error, tolerance
from support.vision_models import PLACEHOLDER, VARIANTS, all_logits, picture, prompt_of, seeing

from headrace.layers.scratch import Scratch
from headrace.planner.images import EncoderPlan

FLOAT32 = 1e-5  # what sums of a few thousand terms accumulate


@pytest.mark.parametrize("name", VARIANTS)
def test_embeddings_and_logits_match_transformers(name, device):
    model = seeing(name)
    with model.load(device=device, products="fp16") as engine:
        prompt = model.prompt(engine)
        assert [PLACEHOLDER if id < 0 else id for id in prompt.ids] == model.ids
        for span, right in zip(prompt.images, model.embeddings, strict=True):
            ours = engine.runner.image_encoder(span.tile)[0]
            assert error(ours, right) < (FLOAT32 if device == "cpu" else tolerance(device))
        assert error(all_logits(engine, prompt), model.logits) < tolerance(device)


@pytest.mark.parametrize("name", ["qwen3vl", "gemma4v"])
def test_chunks_of_patches_change_nothing(name, monkeypatch):
    monkeypatch.setattr("headrace.vision.layers.CHUNK_ROWS", 7)
    with (model := seeing(name)).load(products="fp16") as engine:
        assert error(all_logits(engine, model.prompt(engine)), model.logits) < tolerance("cpu")


@pytest.mark.parametrize(
    ("name", "part", "value"),
    [
        ("qwen3vl", "deepstack", 0),
        ("qwen3vl", "mrope", False),
        ("glm4v", "mrope", False),
        ("gemma4v", "bidirectional", False),
    ],
)
def test_the_check_fails_without(name, part, value, monkeypatch):
    with (model := seeing(name)).load(products="fp16") as engine:
        prompt = model.prompt(engine)
        embeddings = {span.tile: engine.runner.image_encoder(span.tile) for span in prompt.images}
        monkeypatch.setattr(type(engine.runner.image_encoder), "__call__", lambda _, tile: embeddings[tile])
        monkeypatch.setattr(engine.images.projector, part, value)
        assert error(all_logits(engine, prompt), model.logits) > 10 * tolerance("cpu")


@pytest.mark.parametrize(
    "name", [name if name == "glm5v" else pytest.param(name, marks=pytest.mark.thorough) for name in VARIANTS]
)
def test_encoders_on_the_triton_kernels(name, triton_backend):
    with (model := seeing(name)).load() as engine:
        projector, tile = engine.images.projector, model.prompt(engine).images[1].tile
        patches, plan = projector.patches(engine.images.pixels(tile)), EncoderPlan(projector, triton_backend)
        memory = torch.empty(
            plan.measure(tile.rows * tile.columns), dtype=torch.uint8, device=triton_backend.device
        )
        vectors = (scratch := Scratch(memory)).alloc(torch.uint8, plan.vector_bytes)
        for vector, values in plan.vectors_in(vectors).items():
            values.copy_(torch.tensor(vector.read()))

        def upload(matrices):
            for weight, matrix in matrices.items():
                matrix.data.copy_(
                    torch.tensor(weight.tensor.bytes.ravel()[weight.start :][: weight.layout.nbytes])
                )

        ours = plan.run(scratch, patches, vectors, upload)[0].cpu()
    assert error(ours, model.embeddings[1]) < tolerance("cuda")


# Build 9222 normalizes Gemma's embeddings after their projection, not before.
@pytest.mark.parametrize(
    "name",
    [
        "qwen3vl",
        "glm4v",
        *(pytest.param(own, marks=pytest.mark.recent) for own in ("gemma4v", "gemma4uv", "glm5v")),
    ],
)
def test_replies_match_llama_server(name):
    """At a size that neither scales. It rounds pixels and activations to float16, as a GPU does."""
    model, unit = seeing(name), {"qwe": 32, "glm": 28, "gem": 48}[name[:3]]
    image, settings = (
        picture((4 * unit, 3 * unit)),
        {"n_predict": 1, "n_probs": 264, "logit_bias": [[70, 99]]},
    )
    flags = "--mmproj", model.mmproj, "-t", 1, "-c", 256, "--no-warmup", "--image-min-tokens", 8, "-fa", "off"
    with llama_cpp.server(model.path, *flags, "--image-max-tokens", 16) as url:
        marker = httpx.get(f"{url}/props", trust_env=False).json()["media_marker"]
        prompt = {"prompt_string": f"SEE{marker}WHAT?", "multimodal_data": [base64.b64encode(image).decode()]}
        reply = httpx.post(f"{url}/completion", json={"prompt": prompt, **settings}, trust_env=False).json()
    top = sorted(reply["completion_probabilities"][0]["top_logprobs"], key=lambda entry: entry["id"])
    theirs = torch.tensor([entry["logprob"] for entry in top])
    with model.load(products="fp16") as engine:
        ours = all_logits(engine, prompt_of(engine, "SEE", image, "WHAT?"))[-1]
    assert error(theirs + (ours - theirs).mean(), ours) < tolerance("cuda")
