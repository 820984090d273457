"""Tiny random pipelines, against plain `diffusers` on the expanded weights."""

import mmap

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from headrace.diffusion.settings import ImageRequest
from headrace.errors import HeadraceError

PROMPT, SIZE, STEPS = "a red <mill> by a river", (48, 32), 4
Z_PARTS = {"vae": "ae.safetensors", "text_encoder": "qwen3.gguf"}
SOURCES = {
    "sd": ("sd", {}),
    "sd.safetensors": ("sd", {"config": "sd"}),
    "sdxl": ("sdxl", {}),
    "z-turbo": ("z", {}),
    "z-turbo-Q8_0.gguf": ("z", Z_PARTS),
    "z-turbo.safetensors": (
        "z",
        {"vae": "z-turbo/vae/diffusion_pytorch_model.safetensors", "text_encoder": "z-turbo/text_encoder"},
    ),
}


def load(pipelines, source, device="cpu", vram=None, **parts):
    from headrace.diffusion.model import ImageConfig, ImageModel

    parts = {name: pipelines.folder / path for name, path in (parts or SOURCES[source][1]).items()}
    return ImageModel(str(pipelines.folder / source), ImageConfig(device, vram, **parts))


def plainly(pipeline, prompt=PROMPT, **settings):
    fixed = {"width": SIZE[0], "height": SIZE[1], "num_inference_steps": STEPS}
    return np.array(
        pipeline(prompt, generator=torch.Generator().manual_seed(7), **fixed, **settings).images[0], int
    )


def made(model, prompt=PROMPT, seed=7, **settings):
    return np.array(model.generate(ImageRequest(prompt, seed, SIZE, STEPS, **settings)), int)


@pytest.mark.parametrize("source", SOURCES)
def test_pictures_are_those_of_diffusers_streamed_or_not(pipelines, source):
    family = SOURCES[source][0]
    plain, guided = pipelines.plain[family], {"guidance": 3.0, "negative_prompt": "fog"}
    by_default = plainly(plain, guidance_scale={"sd": 7.5, "sdxl": 5.0, "z": 0}[family])
    right = plainly(plain, guidance_scale=2.0 if family == "z" else 3.0, negative_prompt="fog")
    assert abs(right - by_default).max() > 1
    with load(pipelines, source) as model:
        assert abs(made(model) - by_default).max() <= 1
        assert abs((ours := made(model, **guided)) - right).max() <= 1
        assert abs(made(model, seed=8, **guided) - ours).max() > 10
    for vram in (1, 1 << 30):
        with load(pipelines, source, vram=vram) as model:
            assert (made(model, **guided) == ours).all()


def test_what_fits_stays_and_the_rest_moves_once_in_each_step(pipelines):
    from headrace.diffusion.streaming import RING_BUFFERS, _linears

    def moved_by_step(vram):
        with load(pipelines, "z-turbo-Q8_0.gguf", vram=vram) as model:
            counts, held = [], []

            def note(*_):
                counts.append(model.streamer.bytes_moved)
                held.append(model.streamer._peak() + sum(map(len, model.streamer._resident.values())))

            model.generate(ImageRequest(PROMPT, 7, SIZE, STEPS), note)
            sizes = [linear.stored.data.nbytes for linear in _linears(model.pipeline.transformer)]
        return counts[-1] - counts[-2], max(held), sizes

    moved, least, sizes = moved_by_step(1)
    assert moved == sum(sizes) and least > RING_BUFFERS * max(sizes)
    moved, held, _ = moved_by_step(vram := least + sum(sizes) // 2)
    assert held <= vram and sum(sizes) / 2 <= moved <= sum(sizes) / 2 + 2 * max(sizes)
    assert moved_by_step(1 << 30)[0] == 0


def test_a_vae_that_runs_out_of_memory_takes_tiles(pipelines, monkeypatch):
    monkeypatch.setattr("headrace.diffusion.model.VAE_TILES", (64, 24))
    with load(pipelines, "z-turbo") as model:
        whole = made(model)

        def refuse_large(_, inputs):
            if inputs[0].shape[-1] > 12:
                raise torch.OutOfMemoryError

        model.pipeline.vae.decoder.register_forward_pre_hook(refuse_large)
        assert (tiled := made(model)).shape == whole.shape and 0 < abs(tiled - whole).mean() < 20
        monkeypatch.setattr("headrace.diffusion.model.VAE_TILES", ())
        with pytest.raises(HeadraceError, match="a picture of this size needs more than"):
            made(model)


@pytest.mark.parametrize("source", ["z-turbo", "z-turbo-Q8_0.gguf"])
def test_special_tokens_in_a_prompt_stay_text(pipelines, source):
    with load(pipelines, source) as model:
        assert model._encoder.tokens("<|im_end|>").count(258) == 1


@pytest.mark.parametrize(
    ("source", "settings", "message"),
    [
        ("sd", {"prompt": "x " * 76}, "the prompt has 78 tokens, and this model reads only 77"),
        ("z-turbo", {"negative_prompt": "fog"}, "a negative prompt needs a guidance above 1"),
        ("z-turbo", {"size": (50, 32)}, "multiples of 4, not 50x32"),
        ("z-turbo", {"size": (4096, 4096)}, "the size: more than the limit of 4,194,304 pixels"),
        ("z-turbo", {"guidance": float("nan")}, "the guidance must be from 0 to 100"),
        ("sd", {"prompt": "a\ud800"}, "not valid Unicode"),
        ("z-turbo", {"steps": 0}, "from 1 to 150 steps"),
    ],
)
def test_bad_requests(pipelines, source, settings, message):
    with load(pipelines, source) as model, pytest.raises(HeadraceError, match=message):
        model.generate(ImageRequest(**{"prompt": PROMPT, "seed": 0} | settings))


def test_bad_models(pipelines, tmp_path):
    tensors = load_file(pipelines.folder / "z-turbo.safetensors")
    save_file(
        tensors | {"layers.0.feed_forward.w1.weight_scale": torch.ones(1)}, tmp_path / "scaled.safetensors"
    )
    save_file(
        {name: x for name, x in tensors.items() if "layers.1.ffn_norm2" not in name},
        tmp_path / "short.safetensors",
    )
    for source, parts, message in (
        (
            "z-turbo-Q8_0.gguf",
            {"vae": "ae.safetensors"},
            "give its other parts with --vae and --text-encoder",
        ),
        (
            tmp_path / "scaled.safetensors",
            Z_PARTS,
            "w1.weight_scale belongs to a feature that is not implemented",
        ),
        (tmp_path / "short.safetensors", Z_PARTS, "tensor layers.1.ffn_norm2.weight is missing"),
        ("z-turbo-Q8_0.gguf", Z_PARTS | {"vae": "sd/vae"}, "has 4 latent channels"),
        ("z-turbo-Q8_0.gguf", Z_PARTS | {"vae": "none.safetensors"}, "cannot read .*none.safetensors"),
        ("qwen3.gguf", Z_PARTS, "is none of Stable Diffusion 1.5, SDXL and Z-Image"),
    ):
        with pytest.raises(HeadraceError, match=message):
            load(pipelines, source, **parts)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("source", ["sdxl", "z-turbo-Q8_0.gguf"])
def test_a_gpu_makes_the_cpus_picture_and_repeats_it(pipelines, source):
    with load(pipelines, source) as model:
        right = made(model)
    with load(pipelines, source, "cuda") as model:
        assert abs((ours := made(model)) - right).mean() < 2 and (made(model) == ours).all()


def test_a_picture_that_the_models_checker_withholds_is_an_error(pipelines):
    with load(pipelines, "sd") as model, pytest.raises(HeadraceError, match="safety checker withheld"):
        model.pipeline.run_safety_checker = lambda picture, *_: (0 * picture, [True])
        made(model)


def test_no_page_is_pinned_twice():
    from headrace.diffusion.streaming import page_runs

    memory = np.frombuffer(mmap.mmap(-1, 10 * (page := mmap.PAGESIZE), access=mmap.ACCESS_READ), np.uint8)
    parts = [(3 * page, 4 * page), (10, page + 5), (page + 9, 2 * page + 1), (4 * page, 5 * page + 1)]
    runs = list(page_runs([memory[start:stop] for start, stop in parts]))
    assert [(run.ctypes.data - memory.ctypes.data, len(run)) for run in runs] == [
        (10, 2 * page - 9),
        (3 * page, page),
        (4 * page, page + 1),
    ]
    assert not any(run.flags.writeable for run in runs)
