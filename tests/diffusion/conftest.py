"""`diffusers` is imported only when a test asks for a pipeline, since that takes seconds."""

from types import SimpleNamespace

import pytest

from headrace.formats.types import Type


@pytest.fixture(scope="session")
def pipelines(tmp_path_factory):
    """Each plain pipeline, and the files that hold the same weights."""
    from safetensors.torch import save_file
    from support import pipelines as tiny

    at = tmp_path_factory.mktemp("pipelines")
    plain = {
        "sd": tiny.stable_diffusion(xl=False),
        "sdxl": tiny.stable_diffusion(xl=True),
        "z": tiny.z_image(),
    }
    for model in (plain["z"].transformer, plain["z"].text_encoder):
        tiny.round_to(model, Type.Q8_0)
    for name, folder in (("sd", "sd"), ("sdxl", "sdxl"), ("z", "z-turbo")):
        plain[name].set_progress_bar_config(disable=True)
        plain[name].save_pretrained(at / folder)
    tiny.save_checkpoint(plain["sd"], at / "sd.safetensors")
    transformer = tiny.original_z_image(plain["z"].transformer)
    save_file(tiny.renamed(transformer, {}, "model.diffusion_model."), at / "z-turbo.safetensors")
    tiny.save_gguf(at / "z-turbo-Q8_0.gguf", "lumina2", {}, transformer, Type.Q8_0)
    save_file(tiny.original_vae(plain["z"].vae), at / "ae.safetensors")
    tiny.save_qwen3(plain["z"], at / "qwen3.gguf", Type.Q8_0)
    return SimpleNamespace(plain=plain, folder=at)
