from datetime import date

import pytest
from support import llama_cpp
from text.vocabularies import byte_pairs, metadata
from transformers.utils.chat_template_utils import render_jinja_template

from headrace import limits
from headrace.errors import HeadraceError
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "a"}]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is 1 < 2 & é {{ text }}?\n"},
    {"role": "assistant", "content": "<think>\nEasy.\n</think>\n\nYes."},
    {"role": "user", "content": "  The weather in Zürich?"},
]
CALL = {"name": "weather", "arguments": {"town": "Zürich <CH>"}}
CALLS = [
    *CHAT,
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "abcdefghi", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": "3 °C"},
]
TOWN = {
    "type": "object",
    "properties": {"town": {"type": "string", "description": "Où"}},
    "required": ["town"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "It's <now>", "parameters": TOWN}}
]


def build(source, **keys):
    file = metadata(byte_pairs(**keys), source)
    return ChatTemplate(file, Tokenizer(file))


def real_source(name):
    return (llama_cpp.source() / "models" / "templates" / f"{name}.jinja").read_text(encoding="utf-8")


def by_transformers(source, messages, **variables):
    (text,), _ = render_jinja_template(
        [messages],
        chat_template=source,
        add_generation_prompt=True,
        bos_token="<s>",
        eos_token="</s>",
        **variables,
    )
    return text


@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen3-Coder",
        "Qwen3.5-4B",
        "GLM-4.6",
        "GLM-4.7-Flash",
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
        "NVIDIA-Nemotron-Nano-v2",
        "deepseek-ai-DeepSeek-V3.1",
        "google-gemma-4-31B-it",
        "moonshotai-Kimi-K2",
        "HuggingFaceTB-SmolLM3-3B",
        "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B",
        "ibm-granite-granite-3.3-2B-Instruct",
        "meta-llama-Llama-3.2-3B-Instruct",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "openai-gpt-oss-120b",
    ],
)
def test_real_templates_render_as_in_transformers(name):
    source = real_source(name)
    template = build(source)
    assert template.render(CHAT) == by_transformers(source, CHAT)
    variables = {"tools": TOOLS, "enable_thinking": False}
    assert template.render(CALLS, **variables) == by_transformers(source, CALLS, **variables)


@pytest.mark.parametrize("name", ["Kimi-K2-Instruct", "Kimi-K2-Thinking"])
def test_kimi_pairs_each_result_with_its_call(name):
    """These keep the calls' ids in a list, which `transformers` forbids them to change."""
    source = real_source(name)
    template = build(source)
    assert template.render(CHAT) == by_transformers(source, CHAT)
    text = template.render(CALLS, tools=TOOLS)
    assert "<|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>" in text
    assert "## Return of functions.weather:0" in text


def test_a_template_cannot_change_what_it_is_given():
    messages, tools = [{"role": "user", "content": "a"}], [{"name": "b"}]
    template = build("{{ messages[0].pop('content') }}{{ tools[0].pop('name') }}")
    assert template.render(messages, tools=tools) == "ab"
    assert (messages, tools) == ([{"role": "user", "content": "a"}], [{"name": "b"}])


def test_the_extensions_of_transformers():
    source = """
        {% for message in messages %}
            {% if loop.first %}{% continue %}{% elif loop.index > 3 %}{% break %}{% endif %}
            {% generation %}{% set inner = 1 %}{{ message | tojson(indent=1) }}{% endgeneration %}{{ inner }}
        {% endfor %}
        {{ tools is none }}
        {{ messages[1] | tojson(ensure_ascii=true, sort_keys=true, separators=(",", ":")) }}
    """
    assert build(source).render(CHAT) == by_transformers(source, CHAT)
    assert build("{{ strftime_now('%Y') }}").render(HELLO) == str(date.today().year)


@pytest.mark.parametrize(
    ("source", "add_bos", "expected"),
    [
        ("{{ bos_token }}a", True, "<s>a"),
        ("a", True, "<s>a"),
        ("{{ bos_token }}a", False, "<s>a"),
        ("a", False, "a"),
    ],
)
def test_one_bos_at_most_and_no_eos(source, add_bos, expected):
    keys = {"add_bos_token": add_bos, "add_eos_token": True}
    tokenizer = Tokenizer(metadata(byte_pairs(**keys)))
    template = build(source.removesuffix("a") + "{{ messages[0].content }}", **keys)
    assert template.encode(HELLO) == tokenizer.encode(expected, add_special=False)


@pytest.mark.parametrize(
    ("name", "messages", "error"),
    [
        ("Qwen-Qwen3-0.6B", "Hello", "must be a list like"),
        ("Qwen-Qwen3-0.6B", HELLO[0], "must be a list like"),
        ("Qwen-Qwen3-0.6B", [], "must be a list like"),
        ("Qwen-Qwen3-0.6B", ["Hello"], r"messages\[0\] has no role"),
        ("Qwen-Qwen3-0.6B", [{"role": "human", "content": "a"}], "has the role 'human'"),
        ("Qwen-Qwen3-0.6B", [{"role": "user", "text": "a"}], "has no content"),
        (
            "Qwen-Qwen3-0.6B",
            [{"role": "developer", "content": "b"}, *HELLO],
            r"leave messages\[0\] .*developer",
        ),
        ("openai-gpt-oss-120b", [*HELLO, CHAT[0], *HELLO], r"leave messages\[1\] .*system"),
        ("GLM-4.6", [{"role": "user", "content": [{"type": "input_text", "text": "a"}]}], "as one string"),
        ("GLM-4.6", [{"role": "user", "content": [{"type": "image_url"}]}], "is not text"),
        ("microsoft-Phi-3.5-mini-instruct", CALLS, r"leave a tool call of messages\[4\]"),
    ],
)
def test_no_message_is_dropped_in_silence(name, messages, error):
    with pytest.raises(HeadraceError, match=error):
        build(real_source(name)).encode(messages)


@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B", "GLM-4.6", "Kimi-K2-Instruct", "openai-gpt-oss-120b"])
def test_a_template_may_drop_old_reasoning(name):
    template = build(real_source(name))
    assert template.encode(CALLS, tools=TOOLS) == template.tokenize(template.render(CALLS, tools=TOOLS))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "has no chat template"),
        ("{% if %}", "is broken"),
        ("{% break %}", "is broken"),
        ("{{" + "(" * 5000 + "}}", "is broken"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "failed on these messages"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
    ids=range(8),
)
def test_a_bad_template_fails_only_when_used(source, message):
    template = build(source)
    assert template.present == (source is not None)
    with pytest.raises(HeadraceError, match=f"made-up.gguf.*{message}"):
        template.encode(HELLO)


EVERY_PAIR = "{% for a in messages %}{% for b in messages %}{{ b.content }}{% endfor %}{% endfor %}"


@pytest.mark.parametrize(("limit", "what"), [("TEMPLATE_STEPS", "steps"), ("TEXT_CHARACTERS", "characters")])
def test_each_rendering_has_its_own_limit(monkeypatch, limit, what):
    monkeypatch.setattr(limits, limit, 100)
    render, message = build(EVERY_PAIR).render, {"role": "user", "content": "a"}
    with pytest.raises(HeadraceError, match=f"more than the limit of 100 {what}"):
        render([message] * 11)
    assert render([message] * 10) == "a" * 100


def test_a_namespace_shows_only_what_the_template_put_in_it():
    source = "{% set ns = namespace(a=1) %}{{ ns.a }}{{ ns.__class__ }}{{ ns._Namespace__attrs }}"
    assert build(source).render([]) == "1"
