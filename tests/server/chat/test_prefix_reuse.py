"""An agent's turns, over HTTP, on models that cannot rewind and with a template that drops old reasoning."""

import httpx
import pytest
from server.scripted import PATIENCE
from support import llama_cpp
from support.gguf_edit import rewrite
from support.golden import golden
from support.serving import RECURRENT, WINDOWED, serving

from headrace.engine.checkpoints import TAIL_TOKENS
from headrace.kv_cache.entry import common_prefix_length
from headrace.server.app import listening

SYSTEM = {"role": "system", "content": "Be brief. " * 10}
CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
THOUGHT = "Hm. " * 80  # longer than a sliding-window cache's slack


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize("name", [RECURRENT, WINDOWED])
def test_only_the_changed_tail_is_prefilled_whatever_comes_between(name, tmp_path):
    template = (llama_cpp.source() / "models/templates/Qwen3.5-4B.jinja").read_text()
    model = rewrite(golden(name).path, tmp_path / "model.gguf", {"tokenizer.chat_template": template})
    with (
        serving(model, context=2048) as async_engine,
        listening(async_engine, "127.0.0.1", 0) as url,
        httpx.Client(base_url=url, timeout=PATIENCE, trust_env=False) as client,
    ):
        assert async_engine.engine.kv_cache.state_pool.count

        def ask(*messages):
            """Returns the prompt's ids, and how many were reused."""
            body = {"messages": messages, "max_tokens": 1}
            text = client.post("/apply-template", json=body).json()["prompt"]
            reused = client.post("/v1/chat/completions", json=body).json()["timings"]["cache_n"]
            return async_engine.engine.template.tokenize(text), reused

        turn = [SYSTEM, user("Rain?")]
        first, _ = ask(*turn)
        ask(user("Write a title."))
        turn += [
            {"role": "assistant", "reasoning_content": THOUGHT, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "Wet."},
        ]
        second, reused = ask(*turn)
        assert reused == len(first)

        for earlier, messages in (
            (first, [SYSTEM, user("You are a sub-agent.")]),
            (second, [*turn, {"role": "assistant", "content": "Yes."}, user("Snow?")]),
        ):
            ids, reused = ask(*messages)
            assert 0 <= common_prefix_length(earlier, ids) - reused < TAIL_TOKENS < reused < len(first)
