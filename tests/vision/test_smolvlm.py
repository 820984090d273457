"""A trained model on drawn pictures, through each API. Run with `pytest -m granite -s`."""

import base64
import io
import subprocess
import sys

import anthropic
import openai
import pytest
from cli.test_serve import started
from huggingface_hub import snapshot_download
from PIL import Image, ImageDraw
from support import llama_cpp
from support.granite import cached
from support.logits import error, tolerance
from support.vision_models import all_logits, prompt_of

import headrace

pytestmark = pytest.mark.granite

REPOSITORY = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image briefly."
FEW_TILES = "--image-max-tokens", 64


def checkpoint():
    return snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def model():
    cached("mmproj-smolvlm-f32.gguf", lambda out: _converted(out, "--mmproj"))
    return cached("smolvlm-f32.gguf", _converted)


def _converted(out, *flags):
    return llama_cpp.convert(checkpoint(), out, "f32", *flags)


def drawn(shape, color, size=(640, 480), format="PNG"):
    image, (x, y) = Image.new("RGB", size, "white"), (size[0] // 2, size[1] // 2)
    pen, box = ImageDraw.Draw(image), (x - 150, y - 150, x + 150, y + 150)
    if shape == "triangle":
        pen.regular_polygon((x, y, 180), 3, fill=color)
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)(box, color)
    image.save(file := io.BytesIO(), format)
    return file.getvalue()


def assert_describes(answer, shape, color):
    print(f"{color} {shape}: {answer}")
    assert shape in answer.lower() and color in answer.lower()


def test_each_api_describes_a_drawing(model):
    def encoded(*drawing, **options):
        return base64.b64encode(drawn(*drawing, **options)).decode()

    text, greedy = {"type": "text", "text": QUESTION}, {"model": "any", "extra_body": {"temperature": 0}}
    with started(model, "-c", 2048, *FEW_TILES, patience=600) as (_, http):
        client = openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="none")
        image = {
            "type": "image_url",
            "image_url": {"url": f"data:image/png;base64,{encoded('circle', 'red')}"},
        }
        messages = [{"role": "user", "content": [image, text]}]
        reply = client.chat.completions.create(messages=messages, max_tokens=30, **greedy)
        assert_describes(reply.choices[0].message.content, "circle", "red")

        image = {
            "type": "input_image",
            "image_url": f"data:image/jpeg;base64,{encoded('square', 'blue', format='JPEG')}",
        }
        reply = client.responses.create(
            input=[{"role": "user", "content": [image, text]}], max_output_tokens=30, **greedy
        )
        assert_describes(reply.output_text, "square", "blue")

        source = {
            "type": "base64",
            "media_type": "image/webp",
            "data": encoded("triangle", "green", format="WEBP"),
        }
        messages = [{"role": "user", "content": [{"type": "image", "source": source}, text]}]
        client = anthropic.Anthropic(base_url=str(http.base_url), api_key="none")
        assert_describes(
            client.messages.create(messages=messages, max_tokens=30, **greedy).content[0].text,
            "triangle",
            "green",
        )

        words = f"<|im_start|>User:<__media__>{QUESTION}<end_of_utterance>\nAssistant:"
        prompt = {"prompt_string": words, "multimodal_data": [encoded("circle", "yellow", format="GIF")]}
        reply = http.post(
            "/completion", json={"prompt": prompt, "n_predict": 30, "temperature": 0}, timeout=600
        )
        assert_describes(reply.json()["content"], "circle", "yellow")


def test_run_describes_a_drawing_in_tiles(model, tmp_path):
    (path := tmp_path / "drawing.png").write_bytes(drawn("circle", "blue", (900, 400)))
    command = [
        sys.executable,
        "-m",
        "headrace",
        "run",
        model,
        "--image",
        path,
        QUESTION,
        "--temp",
        "0",
        "-n",
        "30",
    ]
    assert_describes(subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True), "circle", "blue")


def test_tiles_and_logits_match_transformers(model):
    import torch
    import transformers

    data, folder = drawn("square", "red", (901, 403)), checkpoint()
    pixels = transformers.Idefics3ImageProcessorPil.from_pretrained(folder, size={"longest_edge": 1024})
    processor = transformers.Idefics3Processor(pixels, transformers.AutoTokenizer.from_pretrained(folder), 64)
    inputs = processor(text="User:<image>What?", images=[Image.open(io.BytesIO(data))], return_tensors="pt")
    with torch.no_grad():
        right = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)(
            **inputs
        ).logits[0]
    with headrace.load(model, device="cpu", products="fp16", image_max_tokens=5 * 64) as engine:
        prompt = prompt_of(engine, "User:", data, "What?")
        placeholder = processor.image_token_id
        assert [placeholder if id < 0 else id for id in prompt.ids] == inputs["input_ids"][0].tolist()
        assert error(all_logits(engine, prompt)[-8:], right[-8:]) < tolerance("cpu")
