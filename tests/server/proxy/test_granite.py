"""`headrace serve --decode-on` with a trained model. Run with `pytest -m granite -s`."""

import anthropic
import numpy as np
import pytest
from cli.test_serve import started
from models.test_granite import REPOSITORY, TEXT
from server.samples import WEATHER
from support.handoff import Server, decode_server

from headrace.models.resolver import resolve
from headrace.progress import silent

pytestmark = pytest.mark.granite

CONTEXT = 2048


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    model, folder = resolve(REPOSITORY, silent), tmp_path_factory.mktemp("slots")
    flags = "-c", CONTEXT, "--slot-dir", folder, "--handoff-min-tokens", 16
    with (
        decode_server(model, folder, context=CONTEXT) as remote,
        started(model, *flags, "--decode-on", remote.url, patience=1200) as (_, client),
    ):
        client.timeout = remote.client.timeout = 600
        yield Server(client), remote


def test_the_decode_server_generates_what_it_would_have_alone(servers):
    proxy, remote = servers
    question = {"role": "user", "content": f"{TEXT[:2000]}\n\nWhat is this about?"}
    body = {"messages": [question], "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 200}
    handed, alone = (
        each.post("/v1/chat/completions", **body, cache_prompt=False) for each in (proxy, remote)
    )
    assert handed["timings"]["cache_n"] == alone["timings"]["prompt_n"] - 1
    ours, right = (
        {top["id"]: top["logprob"] for top in reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]}
        for reply in (handed, alone)
    )
    divergence = sum(np.exp(value) * (value - ours[id]) for id, value in list(right.items())[:50])
    print(f"{alone['timings']['prompt_n']} tokens: KL divergence {divergence:.1e}")
    assert abs(divergence) <= 0.02  # as for the engine's own logits
    assert next(iter(ours)) == next(iter(right))


def test_a_call_reaches_anthropics_client(servers):
    proxy, _ = servers
    tool = {
        "name": WEATHER["name"],
        "description": WEATHER["description"],
        "input_schema": WEATHER["parameters"],
    }
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with (
        anthropic.Anthropic(base_url=proxy.url, api_key="none", http_client=direct) as client,
        client.messages.stream(
            model="any", max_tokens=60, messages=messages, tools=[tool], extra_body={"temperature": 0}
        ) as stream,
    ):
        reply = stream.get_final_message()
    assert (reply.stop_reason, reply.usage.input_tokens) == ("tool_use", 1)
    assert "Oslo" in str(reply.content[-1].input)
