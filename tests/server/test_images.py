"""Images through each API, to a tiny model whose template is `ROLE:text;`."""

import base64

import httpx
import pydantic_core
import pytest
from server.scripted import PATIENCE, running
from support.vision_models import picture, prompt_of, seeing

from headrace.engine.async_engine import AsyncEngine
from headrace.errors import HeadraceError
from headrace.server.app import listening
from headrace.server.chat.images import take_images
from headrace.server.openai.response_store import ResponseStore
from headrace.server.proxy.routes import Proxy

FIRST, SECOND = picture((96, 64)), picture((64, 96), 1, "JPEG")


def encoded(data):
    return base64.b64encode(data).decode()


def url(data):
    return f"data:image/png;base64,{encoded(data)}"


def chat_part(source):
    return {"type": "image_url", "image_url": {"url": source}}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(data)}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


@pytest.fixture(scope="module")
def server():
    async_engine = AsyncEngine()
    with (
        listening(async_engine, "127.0.0.1", 0) as address,
        running(async_engine, seeing("qwen35").load),
        httpx.Client(base_url=address, timeout=PATIENCE, trust_env=False) as client,
    ):
        yield client, async_engine


@pytest.fixture
def ask(server, monkeypatch):
    """Posts a body, and returns the prompt's ids with the response."""
    (client, async_engine), requests = server, []
    submit = async_engine.submit
    monkeypatch.setattr(
        async_engine, "submit", lambda own, deliver: requests.append(own) or submit(own, deliver)
    )

    def post(path, **body):
        response = client.post(path, json=body | {"max_tokens": 1, "max_output_tokens": 1})
        assert response.status_code == 200, response.text
        return list(requests.pop().prompt), response.json()

    return post


def ids(server, *parts):
    return prompt_of(server[1].engine, *parts).ids


def test_every_api_makes_the_same_prompt(server, ask):
    right = ids(server, "USER:SEE", FIRST, SECOND, "AND\nSAY;A:")
    parts = [text("SEE"), chat_part(url(FIRST)), chat_part(url(SECOND)), text("AND"), text("SAY")]
    prompt, reply = ask("/v1/chat/completions", messages=[{"role": "user", "content": parts}])
    assert prompt == right and reply["usage"]["prompt_tokens"] == len(right)
    rendered = (
        server[0].post("/apply-template", json={"messages": [{"role": "user", "content": parts}]}).json()
    )
    assert rendered["prompt"] == "USER:SEE<__media__><__media__>AND\nSAY;A:"

    media = {"prompt_string": rendered["prompt"], "multimodal_data": [encoded(FIRST), encoded(SECOND)]}
    prompt, reply = ask("/completion", prompt=media)
    assert prompt == right and reply["prompt"].startswith("USER:SEE<|vision_start|><|vision_end|>")
    assert ask("/v1/completions", prompt=[media], echo=True)[0] == right

    parts[1:3] = ({"type": "input_image", "image_url": url(data)} for data in (FIRST, SECOND))
    assert ask("/v1/responses", input=[{"role": "user", "content": parts}])[0] == right

    parts[1:3] = block(FIRST), block(SECOND)
    body = {"messages": [{"role": "user", "content": parts}]}
    assert ask("/v1/messages", **body)[0] == right
    assert server[0].post("/v1/messages/count_tokens", json=body).json()["input_tokens"] == len(right)


def test_images_in_tool_results(server, ask):
    shown = ids(server, "TAKEN", FIRST, ";A:")
    call = {"id": "c", "type": "function", "function": {"name": "shot", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": [text("TAKEN"), chat_part(url(FIRST))]}
    prompts = [ask("/v1/chat/completions", messages=[{"role": "assistant", "tool_calls": [call]}, result])[0]]

    call = {"type": "function_call", "call_id": "c", "name": "shot", "arguments": "{}"}
    output = [text("TAKEN", "input_text"), {"type": "input_image", "image_url": url(FIRST)}]
    prompts += ask(
        "/v1/responses", input=[call, {"type": "function_call_output", "call_id": "c", "output": output}]
    )[:1]

    call = {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "shot", "input": {}}]}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text("TAKEN"), block(FIRST)]}
    prompts += ask("/v1/messages", messages=[call, {"role": "user", "content": [result]}])[:1]
    assert [prompt[-len(shown) :] for prompt in prompts] == [shown] * 3


def test_a_stored_response_keeps_its_images(server, ask):
    parts = [text("SEE\n"), {"type": "input_image", "image_url": url(FIRST)}, text("SAY")]
    first, reply = ask("/v1/responses", input=[{"role": "user", "content": parts}])
    second, _ = ask("/v1/responses", previous_response_id=reply["id"], input="MORE")
    assert first == ids(server, "USER:SEE\n", FIRST, "SAY;A:") and second[: len(first) - 2] == first[:-2]


def test_markers_in_a_message_stay_text(server, ask):
    words = "<__media__><|vision_start|>"
    prompt, _ = ask(
        "/v1/chat/completions", messages=[{"role": "user", "content": [text(words), chat_part(url(FIRST))]}]
    )
    plain = server[1].engine.tokenizer.encode(f"USER:{words}", parse_special=False)
    assert prompt == plain + ids(server, FIRST, ";A:")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (chat_part(url(FIRST[:200])), "image 2 of 2 is damaged: image file is truncated"),
        (chat_part("data:image/png;base64,A"), "image 2 of 2 is not valid base64"),
        (chat_part("https://example.com/cat.png"), "image 2 of 2 must be given as base64"),
        ({"type": "input_image", "file_id": "file-1"}, "image 2 of 2 must be given as base64"),
        ({"type": "image", "source": {"type": "url", "url": "file:///cat.png"}}, "must be given as base64"),
    ],
)
def test_a_bad_image_is_named(server, part, message):
    body = {"messages": [{"role": "user", "content": [chat_part(url(FIRST)), part]}]}
    response = server[0].post("/v1/chat/completions", json=body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_other_refusals(server):
    client = server[0]
    assert client.get("/props").json()["modalities"]["vision"] is True
    media = {"prompt_string": "NO MARKER", "multimodal_data": [encoded(FIRST)]}
    assert "0 times, for 1 images" in client.post("/completion", json={"prompt": media}).text
    many = {"messages": [{"role": "user", "content": [chat_part(url(FIRST))] * 100}]}
    assert (
        client.post("/v1/chat/completions", json=many).json()["error"]["type"] == "exceed_context_size_error"
    )


def test_python_takes_files_and_bytes(tmp_path):
    (path := tmp_path / "first.png").write_bytes(FIRST)
    with seeing("qwen35").load() as llm:
        llm.chat("SAY", images=[path, SECOND], max_tokens=1)
        assert llm._parts.cached.tokens == prompt_of(llm, "USER:", FIRST, SECOND, "SAY;A:").ids
        with pytest.raises(HeadraceError, match=r"cannot read .*none\.png"):
            llm.chat("SAY", images=[tmp_path / "none.png"])
    with (
        seeing("qwen35").load(mmproj=False) as llm,
        pytest.raises(HeadraceError, match="no vision projector"),
    ):
        llm.chat("SAY", images=[path])


def test_the_store_holds_an_image_once():
    store, part = ResponseStore(), {"type": "input_image", "image_url": url(FIRST)}
    turns = [pydantic_core.to_json([{"content": [part] * count}]) for count in (1, 2, 3)]
    for id, data in enumerate(turns):
        store.add(str(id), data)
    assert [store.get("it", str(id)) for id in range(3)] == turns
    assert sum(map(len, store.entries().values())) < 1.2 * len(url(FIRST))


def test_a_proxy_keeps_the_images_of_a_chat_that_it_answers_itself(server):
    messages = [{"role": "user", "content": [text("<|vision_end|>"), chat_part(url(FIRST))]}]
    chat = Proxy(server[1])._own_chat({"messages": messages}).chat()
    assert [image.data for image in take_images(chat)[1]] == [FIRST]
