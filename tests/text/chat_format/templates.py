"""Replies as the real chat templates write them."""

import random
from functools import cache
from itertools import pairwise

from support import llama_cpp
from text.vocabularies import byte_pairs, metadata

from headrace.text.chat_format.format import detect_format
from headrace.text.parts import ToolCall
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

QWEN, CODER, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "openai-gpt-oss-120b"
QWEN35, GEMMA, LLAMA = "Qwen3.5-4B", "google-gemma-4-31B-it", "meta-llama-Llama-3.1-8B-Instruct"
GRANITE_3, MINISTRAL = "ibm-granite-granite-3.3-2B-Instruct", "mistralai-Ministral-3-14B-Reasoning-2512"
DEEPSEEK_V4 = "deepseek-ai-DeepSeek-V4"

# Each template, and the token with which its model stops after a call.
STOPS = {
    **dict.fromkeys([QWEN, CODER, QWEN35, "Qwen-Qwen2.5-7B-Instruct"], "<|im_end|>"),
    **dict.fromkeys(["Kimi-K2-Instruct", "Kimi-K2-Thinking"], "<|im_end|>"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": "<|im_end|>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "\n<|im_end|>",
    "NVIDIA-Nemotron-Nano-v2": "<SPECIAL_12>",
    **dict.fromkeys(["GLM-4.6", "GLM-4.7-Flash"], "<|observation|>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    "deepseek-ai-DeepSeek-V3.1": "<｜end▁of▁sentence｜>",  # noqa: RUF001
    DEEPSEEK_V4: "<｜end▁of▁sentence｜>",  # noqa: RUF001
    **dict.fromkeys([MINISTRAL, "Mistral-Small-3.2-24B-Instruct-2506"], "</s>"),
    "mistralai-Mistral-Nemo-Instruct-2407": "</s>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    GEMMA: "<|tool_response>",
    LLAMA: "<|eot_id|>",
    GPT_OSS: "<|call|>",
}


def tool(name, required=(), **properties):
    described = {key: {**schema, "description": key} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


STRING, INTEGER = {"type": "string"}, {"type": "integer"}
SPAN = {"type": "object", "properties": {"at": INTEGER, "why": STRING}, "required": ["at"]}
TOOLS = [
    tool(
        "edit",
        ["code", "line"],
        code=STRING,
        dry={"type": "boolean"},
        line=INTEGER,
        mode={"type": "string", "enum": ["add", "cut"]},
        spans={"type": "array", "items": SPAN},
        version=STRING,
    ),
    tool("edit_undo"),
]
EDIT = {
    "code": '\n    if a < b: print("é\\n", {[)\n\n',
    "dry": True,
    "line": -12,
    "mode": "cut",
    "spans": [{"at": 1, "why": "a, b: }"}, {"at": 2}],
    "version": "1.10",
}
QUESTION = [{"role": "user", "content": "Mend it."}]


@cache
def load(name):
    source = (llama_cpp.source() / "models" / "templates" / f"{name}.jinja").read_text()
    file = metadata(byte_pairs(), source)
    return ChatTemplate(file, Tokenizer(file)), detect_format(source)


def render(name, calls, thought="", **message):
    """The prompt, and what the model would write after it."""
    template, _ = load(name)
    variables = {"tools": TOOLS, "bos_token": "<s>", "eos_token": "</s>"}
    variables |= {"enable_thinking": bool(thought), "thinking": bool(thought)}
    message = {"role": "assistant", "content": "", **message}
    if thought:
        message |= {"reasoning_content": thought, "thinking": thought}
    if calls:
        functions = [{"name": function, "arguments": arguments} for function, arguments in calls]
        message["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": f} for f in functions]
    prompt = template.render(QUESTION, **variables)
    whole = template.render([*QUESTION, message], add_generation_prompt=False, **variables)
    # Some prompts end with markers of reasoning that their template leaves out of a past turn.
    while not whole.startswith(prompt):
        prompt = prompt[: prompt.rindex("<")]
    return prompt, whole.removeprefix(prompt).split(STOPS[name])[0]


def calls_for(name):
    calls = [("edit", EDIT), ("edit_undo", {})]
    return calls[:1] if name in (LLAMA, GPT_OSS) else calls


def parse(format, reply, prompt="", tools=TOOLS):
    """The parts, which must not depend on where the reply is cut."""
    places, draw = range(len(reply) + 1), random.Random(0)
    results = []
    for cuts in [[], places, *(sorted(draw.choices(places, k=8)) for _ in range(4))]:
        parser, parts = format.parser(prompt, tools), []
        pushed = [part for a, b in pairwise([0, *cuts, len(reply)]) for part in parser.push(reply[a:b])]
        for part in pushed + parser.flush():
            if parts and type(part) is type(parts[-1]) is not ToolCall:
                part = type(part)(parts.pop().text + part.text)
            parts.append(part)
        results.append(parts)
    assert results == results[:1] * len(results)
    return results[0]
