"""`headrace image`, and the server."""

import base64
import io
import threading
from contextlib import contextmanager, nullcontext

import httpx
import numpy as np
import openai
import pytest
from cli.conftest import cli  # noqa: F401
from cli.test_serve import started
from diffusion.test_model import PROMPT, load, made
from PIL import Image
from server.scripted import PATIENCE

from headrace.diffusion.server import ImageServer

SETTINGS = {"size": "48x32", "extra_body": {"seed": 7, "steps": 4}}


def pixels(item):
    return np.array(Image.open(io.BytesIO(base64.b64decode(item.b64_json))), int)


def test_the_command_repeats_itself_and_replaces_nothing_unasked(cli, pipelines, tmp_path):  # noqa: F811
    at, out = pipelines.folder, tmp_path / "out.png"
    command = [
        "image",
        at / "z-turbo-Q8_0.gguf",
        "--vae",
        at / "ae.safetensors",
        "--text-encoder",
        at / "qwen3.gguf",
    ]
    command += ["-p", PROMPT, "-o", out, "--size", "48x32", "--steps", 4, "--device", "cpu"]
    assert "with the seed 7" in cli(*command, "--seed", 7).err
    with load(pipelines, "z-turbo-Q8_0.gguf") as model:
        assert (np.array(Image.open(out)) == made(model)).all()
    first = out.read_bytes()
    assert "will not overwrite" in cli(*command, status=1).err and out.read_bytes() == first
    seed = cli(*command, "--force").err.split()[-1]
    assert (second := out.read_bytes()) != first
    cli(*command, "--force", "--seed", seed)
    assert out.read_bytes() == second
    assert "must end in one of" in cli(*command, "-o", tmp_path / "out.txt", status=1).err


@contextmanager
def serving(model):
    server = ImageServer("mill")
    with server.listening("127.0.0.1", 0) as url:
        assert httpx.get(f"{url}/health", trust_env=False).status_code == 503
        (thread := threading.Thread(target=server.run, args=[lambda: nullcontext(model)])).start()
        try:
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=PATIENCE, max_retries=3)
        finally:
            server.stop()
            thread.join()


def test_openais_client_gets_pictures(pipelines):
    with load(pipelines, "sdxl") as model, serving(model) as client:
        reply = client.images.generate(prompt=PROMPT, n=2, **SETTINGS)
        assert [(pixels(item) == made(model, seed=item.seed)).all() for item in reply.data] == [True, True]
        assert [item.seed for item in reply.data] == [7, 8]
        (item,) = client.images.generate(prompt=PROMPT, output_format="webp", **SETTINGS).data
        assert base64.b64decode(item.b64_json)[8:12] == b"WEBP"
        for settings, message in (
            ({"n": 11}, "n: Input should be less than or equal to 10"),
            ({"size": "8192x64"}, "4,096 pixels on a side"),
            ({"size": "large"}, "the size must be like 1024x768"),
            ({"extra_body": {"steps": 151}}, "from 1 to 150 steps"),
            ({"response_format": "url"}, "response_format: Input should be 'b64_json'"),
        ):
            with pytest.raises(openai.BadRequestError, match=message):
                client.images.generate(prompt=PROMPT, **SETTINGS | settings)


def test_a_client_that_leaves_stops_the_work(pipelines):
    steps, left = [], threading.Event()
    with load(pipelines, "z-turbo") as model, serving(model) as client:
        client.models.list()
        model.pipeline.transformer.register_forward_hook(lambda *_: steps.append(left.wait(PATIENCE)))
        with pytest.raises(openai.APITimeoutError):
            client.with_options(max_retries=0, timeout=0.5).images.generate(
                prompt=PROMPT, size="48x32", n=10, extra_body={"steps": 150}
            )
        left.set()
        client.images.generate(prompt=PROMPT, **SETTINGS)
    assert 4 < len(steps) < 150


@pytest.mark.thorough
def test_behind_a_router_it_takes_turns_with_a_language_model(pipelines, tiny_gguf, tmp_path):
    (tmp_path / "text.gguf").symlink_to(tiny_gguf)
    (tmp_path / "z-turbo").symlink_to(pipelines.folder / "z-turbo")
    with started(tmp_path, patience=120) as (_, http):
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none", timeout=120)

        def loaded():
            return [model.id for model in client.models.list() if model.status["value"] == "loaded"]

        first = client.images.generate(model="z-turbo", prompt=PROMPT, **SETTINGS).data[0]
        assert loaded() == ["z-turbo"]
        assert client.completions.create(model="text", prompt="Hi", max_tokens=2).usage.completion_tokens
        assert loaded() == ["text"]
        assert client.images.generate(model="z-turbo", prompt=PROMPT, **SETTINGS).data[0] == first
