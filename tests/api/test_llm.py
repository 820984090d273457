import json
import weakref

import httpx
import pytest
from server.scripted import PATIENCE
from support.dictation import dictate, with_template
from support.gguf_edit import rewrite
from support.golden import golden
from support.placement import random_ids
from support.serving import RECURRENT, serving

import headrace
from headrace import HeadraceError
from headrace.engine.request import Request
from headrace.server.app import listening

GREEDY = {"temperature": 0, "ignore_eos": True, "max_tokens": 6}
RAIN = {"name": "rain", "parameters": {"properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": RAIN}]


def user(text):
    return {"role": "user", "content": text}


def call(city):
    return f'<tool_call>\n{{"name": "rain", "arguments": {{"city": "{city}"}}}}\n</tool_call>'


@pytest.fixture
def engine(tiny_gguf):
    with headrace.load(tiny_gguf, device="cpu", context=128, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def qwen(tiny_gguf, tmp_path_factory):
    model = with_template(tiny_gguf, "Qwen-Qwen3-0.6B", tmp_path_factory.mktemp("qwen"))
    with headrace.load(model, device="cpu", context=1024, threads=1, spec_type="none") as engine:
        yield engine


def test_a_reply_is_the_servers_with_the_files_sampling_defaults(tiny_gguf, tmp_path):
    model = rewrite(tiny_gguf, tmp_path / "hot.gguf", {"general.sampling.temp": 3.0})
    fields = {"messages": [user("a<|im_end|>")], "seed": 3, "max_tokens": 12, "logit_bias": {70: 2}}
    with serving(model, context=128) as server, listening(server, "127.0.0.1", 0) as url:
        right = httpx.post(f"{url}/chat/completions", json=fields, timeout=PATIENCE, trust_env=False).json()
    with headrace.load(model, device="cpu", context=128) as engine:
        reply, cooler = engine.chat(**fields), engine.chat(**fields, temperature=0.8)
    assert reply.text == right["choices"][0]["message"]["content"] != cooler.text
    assert (reply.finish_reason, reply.usage) == (right["choices"][0]["finish_reason"], right["usage"])
    assert reply.timings.keys() >= {"cache_n", "predicted_per_second"}


def test_a_stream_has_whole_characters_and_no_part_of_a_stop_string(qwen, monkeypatch):
    dictate(monkeypatch, qwen.tokenizer, "<think>\nEND?\n</think>\n\n水🌊 EN END more")
    reply = qwen.chat("Hi", stop="END", stream=True)
    assert (reply.text, reply.finish_reason) == ("", None)
    deltas = list(reply)
    assert [delta.text for delta in deltas if delta.text][:2] == ["水", "🌊"]
    assert "".join(delta.text for delta in deltas) == reply.text == "水🌊 EN "
    assert "".join(delta.reasoning for delta in deltas) == reply.reasoning == "END?"
    assert reply.message == {"role": "assistant", "content": "水🌊 EN ", "reasoning_content": "END?"}
    assert reply.finish_reason == "stop"


def test_a_round_of_tool_calls_reuses_all_before_the_results(qwen, monkeypatch):
    calls = f"<think>\nHm.\n</think>\n\n{call('Oslo')}\n{call('Ås')}"
    dictate(monkeypatch, qwen.tokenizer, calls, "Yes.", calls)
    first = qwen.chat([user("Rain?")], tools=TOOLS)
    assert [(one.name, one.arguments["city"]) for one in first.tool_calls] == [
        ("rain", "Oslo"),
        ("rain", "Ås"),
    ]
    assert [one.id for one in first.tool_calls] == [one["id"] for one in first.message["tool_calls"]]
    assert (first.text, first.finish_reason) == ("", "tool_calls")

    results = [{"role": "tool", "tool_call_id": one.id, "content": "Wet"} for one in first.tool_calls]
    second = qwen.chat([user("Rain?"), first.message, *results], tools=TOOLS)
    assert second.text == "Yes."
    assert second.timings["cache_n"] == first.usage["total_tokens"] - 1
    assert len(qwen.chat("Rain?", tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1


def test_a_schema_is_enforced(engine):
    schema = {"properties": {"wet": {"type": "boolean"}}, "required": ["wet"], "additionalProperties": False}
    for ask in (engine.chat, engine.complete):
        reply = ask("Rain?", schema=schema | {"type": "object"}, seed=1)
        assert json.loads(reply.text) in ({"wet": True}, {"wet": False})


def test_a_completion_is_what_a_session_generates(engine):
    with engine.session() as session:
        session.prefill(engine.tokenizer.encode("The wheel<|im_end|>"))
        right = engine.tokenizer.decode(list(session.generate(**GREEDY)))
    assert engine.complete("The wheel<|im_end|>", **GREEDY).text == right


def test_a_recurrent_model_resumes_from_a_checkpoint_if_the_prompts_end_is_rewritten():
    def answer(ids, **fields):
        _, *tokens, end = engine.answer(Request(ids, 1, n_probs=1, **fields))
        return end.cached, tokens[0].top_logprobs[0]

    ids = list(range(100))
    with headrace.load(golden(RECURRENT).path, device="cpu", context=256, threads=1) as engine:
        answer(ids, boundaries=[90])
        cached, resumed = answer(changed := ids[:95] + ids[:10])
        assert cached == 90
        assert answer(changed, cache_prompt=False) == (0, pytest.approx(resumed, abs=1e-3))


def test_a_session_takes_the_context_that_a_chat_has_left_cached(engine):
    first = engine.chat("Hi", **GREEDY)
    with engine.session() as session:
        session.prefill(random_ids(8))
        assert engine.chat("Hi", **GREEDY).timings["prompt_n"] == 1
        session.prefill(random_ids(118))
        with pytest.raises(HeadraceError, match="exceeds the available context"):
            engine.chat("Hi", **GREEDY)
    again = engine.chat("Hi", **GREEDY)
    assert (again.text, again.timings["cache_n"]) == (first.text, 0)


def test_a_later_call_ends_an_unfinished_stream(engine):
    right = engine.chat("Two", **GREEDY).text
    begun, waiting = (engine.chat(text, stream=True, **GREEDY) for text in ("One", "Two"))
    next(begun)
    assert "".join(delta.text for delta in waiting) == right
    with pytest.raises(HeadraceError, match="lost its context to a later call"):
        list(begun)


def test_a_closed_engine_frees_its_cache_though_a_stream_is_unfinished(engine):
    next(stream := engine.chat("Hi", stream=True, **GREEDY))
    kv_cache = weakref.ref(engine.kv_cache)
    engine.close()
    assert kv_cache() is None
    with pytest.raises(HeadraceError, match="the engine is closed"):
        list(stream)


def test_a_reranker_does_not_generate(tiny_gguf, tmp_path):
    model = rewrite(tiny_gguf, tmp_path / "ranker.gguf", {"qwen3moe.pooling_type": 4})
    with (
        headrace.load(model, device="cpu", context=64) as engine,
        pytest.raises(HeadraceError, match="reranker"),
    ):
        engine.chat("Hi")


@pytest.mark.parametrize(
    ("messages", "settings", "message"),
    [
        ("Hi", {"temprature": 0}, "no setting temprature; did you mean temperature?"),
        ("Hi", {"n": 2}, "no setting n; there are cache_prompt"),
        ("Hi", {"top_p": 2}, "top_p must be"),
        ("Hi", {"stop": {"a"}}, "values that JSON has: Object of type set"),
        ("Hi", {"schema": "object"}, "schema: Input should be a valid dictionary"),
        ("Hi", {"tool_choice": "required"}, "no usable tool"),
        ([], {}, "messages: List should have at least 1 item"),
        ([{"role": "robot", "content": "Hi"}], {}, "messages.0.role"),
        ("?" * 2000, {}, "exceeds the available context"),
    ],
)
def test_a_mistake_is_named_before_a_stream_begins(qwen, messages, settings, message):
    with pytest.raises(HeadraceError, match=message):
        qwen.chat(messages, stream=True, **settings)
