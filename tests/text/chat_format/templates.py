"""Replies as llama.cpp's collection of real chat templates writes them."""

import json
import random
import re
from functools import cache
from itertools import pairwise

import pytest
from support import llama_cpp
from text.vocabularies import byte_pairs, metadata

from headrace.text.chat_format.format import Turn, detect_format
from headrace.text.grammar_matcher import GrammarCompiler
from headrace.text.parts import PartialCall, ToolCall
from headrace.text.template import ChatTemplate
from headrace.text.tokenizer import Tokenizer

QWEN, CODER, GPT_OSS = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "openai-gpt-oss-120b"
QWEN35, GEMMA, LLAMA = "Qwen3.5-4B", "google-gemma-4-31B-it", "meta-llama-Llama-3.1-8B-Instruct"
GRANITE_3, MINISTRAL = "ibm-granite-granite-3.3-2B-Instruct", "mistralai-Ministral-3-14B-Reasoning-2512"
DEEPSEEK_V4, GLM, LFM = "deepseek-ai-DeepSeek-V4", "GLM-4.7-Flash", "LFM2.5-8B-A1B"
MINIMAX_M3, FUNCTIONARY = "MiniMax-M3", "meetkai-functionary-medium-v3.2"

# One template for each way to write arguments, and then one for each other way to write a call.
NOTATIONS = [QWEN, CODER, GLM, DEEPSEEK_V4, GEMMA, LFM, MINIMAX_M3, GPT_OSS, LLAMA, MINISTRAL]
FORMATS = [
    *NOTATIONS,
    *("Apertus-8B-Instruct", "ByteDance-Seed-OSS", "Cohere2MoE", "CohereForAI-c4ai-command-r-plus-tool_use"),
    *("GLM-4.6", "GigaChat3-10B-A1.8B", "IFM-K2-Horizon", "Kimi-K2-Thinking", "Kimi-K3", "MiniMax-M1"),
    *(
        "MiniMax-M2",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "NVIDIA-Nemotron-Nano-v2",
        "llama-cpp-deepseek-r1",
    ),
    *("deepseek-ai-DeepSeek-V3.1", "fireworks-ai-llama-3-firefunction-v2", "meetkai-functionary-medium-v3.1"),
    *(
        FUNCTIONARY,
        "mistralai-Mistral-Nemo-Instruct-2407",
        "muse-spark",
        "openbmb-MiniCPM5-1B",
        "tencent-Hy3",
    ),
    *("thinkingmachines-Inkling-2-Small", "upstage-Solar-Open-100B"),
]
# These list tools, but render no call. Their models write what the other template's do, after any marker.
UNRENDERED = {GRANITE_3: "NVIDIA-Nemotron-Nano-v2", "LFM2-8B-A1B": LFM, "LFM2.5-Instruct": LFM}
WITHOUT_TOOLS = re.compile("-tts$|-ASR$|gemma-2|translategemma|Phi-3.5|rwkv|SmolLM3")
ONE_CALL = re.compile("Llama-3.[123]-.*Instruct|GigaChat|gpt-oss")

# The tokens with which models stop, and what else a template writes after a turn.
_STOP = re.compile(
    r"""</s>|<\|(im_end|eot_id|eom_id|eot|call|return|end_of_text|end_of_msg|role_end|observation)\|>
    |<\|(ifm\|im_end|END_OF_TURN_TOKEN|START_OF_TURN_TOKEN|content_model_end_sampling)\|>|<\|tool_response>
    |<turn\|>|<SPECIAL_12>|<seed:eos>|<end_of_sentence>|\[e~\[|</assistant>|<sep>|<\uff5c(end▁of|hy_eos)
    |<\|message_sep\|>\n\n\Z|\n<\|end\|>\n|<\|end\|>\Z""",
    re.VERBOSE,
)
_CONTROL = re.compile(
    r"""(</?(?:think|tool_call|arg_key|arg_value)>|\uff5cDSML\uff5c|<[|\uff5c](?!DSML)[^<>]+>|<[a-z_]+\|>
    |\[[A-Z_]+\]|\]<\]minimax\[>\[)""",
    re.VERBOSE,
)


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
    tool("run", ["cmd"], cmd=STRING, wait=INTEGER),
]
EDIT = {
    "code": '\n    if a < b: print("é", {[)\n    else: return [x for x in y if x > 0] or None\n\n',
    "dry": True,
    "line": -12,
    "mode": "cut",
    "spans": [{"at": 1, "why": "a, b: }"}, {"at": 2}],
    "version": "1.10",
}
QUESTION = [{"role": "user", "content": "Mend it."}]


def every_format(*quick):
    """Parameters for a test. Those that are not `quick` are marked as thorough."""
    return [*quick, *(pytest.param(one, marks=pytest.mark.thorough) for one in FORMATS if one not in quick)]


def all_names():
    return sorted(path.stem for path in (llama_cpp.source() / "models" / "templates").glob("*.jinja"))


def template_of(source):
    file = metadata(byte_pairs(), source)
    return ChatTemplate(file, Tokenizer(file))


@cache
def load(name):
    template = template_of((llama_cpp.source() / "models" / "templates" / f"{name}.jinja").read_text())
    return template, detect_format(template)


def render(name, calls, thought="", content="", tools=TOOLS):
    """The prompt, and what the model would write after it."""
    template, _ = load(name)
    variables = {"tools": tools, "enable_thinking": bool(thought), "thinking": bool(thought)}
    prompt = template.render(QUESTION, **variables)
    if calls and name in UNRENDERED:
        reply = render(UNRENDERED[name], calls, content=content, tools=tools)[1]
        return prompt, reply.replace("<TOOLCALL>", "<|tool_call|>").replace("</TOOLCALL>", "").rstrip()
    message = {
        "role": "assistant",
        "content": content or (None if re.search("Distill|Inkling", name) else ""),
    }
    message |= dict.fromkeys(
        ["reasoning_content", "thinking", "reasoning", "tool_plan"][: 4 if thought else 1], thought
    )
    for number, (function, arguments) in enumerate(calls):
        id = f"functions.{function}:{number}" if name == "moonshotai-Kimi-K2" else "abcdefghi"
        arguments = (
            json.dumps(arguments, ensure_ascii=False)
            if re.search("Distill-Llama|medium-v3.2", name)
            else arguments
        )
        call = {"id": id, "type": "function", "function": {"name": function, "arguments": arguments}}
        message.setdefault("tool_calls", []).append(call)
    whole = template.render([*QUESTION, message], add_generation_prompt=False, **variables)
    if "command-r-plus" in name:  # it moves its instructions to the end
        prompt = whole[: whole.index("<|CHATBOT_TOKEN|>")] + "<|CHATBOT_TOKEN|>"
    # Some prompts end with markers of reasoning that their template leaves out of a past turn.
    while not whole.startswith(prompt):
        prompt = prompt[: max(prompt.rindex("<"), prompt.rfind("Here are my"))]
    reply = _STOP.split(whole.removeprefix(prompt))[0]
    return prompt, reply.removesuffix("<|close|>message<|sep|>").rstrip("\n") if calls else reply


def calls_for(name):
    unescaped = {"code": "a\n"} if name == "LFM2.5-VL" else {}  # its template escapes no quote
    calls = [("edit", EDIT | unescaped), ("edit_undo", {})]
    return calls[:1] if ONE_CALL.search(name) else calls


def parse_pieces(format, turn, pieces, truncated=False):
    """The parts, joined. What was streamed of a call must be how its arguments begin."""
    parser, parts, streamed = format.parser(turn), [], ""
    for part in [part for piece in pieces for part in parser.push(piece)] + parser.flush(truncated):
        if isinstance(part, PartialCall):
            streamed += part.text
            continue
        if isinstance(part, ToolCall):
            assert json.dumps(part.arguments, ensure_ascii=False)[:-1].startswith(streamed)
        elif parts and type(part) is type(parts[-1]):
            part = type(part)(parts.pop().text + part.text)
        parts.append(part)
        streamed = ""
    assert not streamed
    return parts


def parse(format, reply, prompt="", tools=TOOLS, truncated=False, **turn):
    """The parts, which must not depend on where the reply is cut."""
    places = range(len(reply) + 1)
    results = [
        parse_pieces(
            format,
            Turn(prompt, tools, **turn),
            [reply[a:b] for a, b in pairwise([0, *cuts, len(reply)])],
            truncated,
        )
        for cuts in [[], places, sorted(random.Random(0).choices(places, k=12))]
    ]
    assert results == results[:1] * len(results)
    return results[0]


def calls_in(parts):
    return [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]


def start_matcher(grammar, controls=()):
    """Over a vocabulary of bytes, then `controls`, then a stop token."""
    pieces = [*(bytes([byte]) for byte in range(256)), *(text.encode() for text in controls), b"<stop>"]
    return GrammarCompiler(pieces, range(256, len(pieces)), [len(pieces) - 1]).start(grammar)


def accepts(name, reply, prompt="", controls=False, **turn):
    """Whether a sampler could write `reply`. Files differ in which markers are control tokens."""
    split = _CONTROL.split(reply) if controls else [reply]
    ids = {marker: 256 + number for number, marker in enumerate(dict.fromkeys(split[1::2]))}
    matcher = start_matcher(load(name)[1].grammar(Turn(prompt, **turn), ids), ids)
    for token in (one for piece in split for one in ([ids[piece]] if piece in ids else piece.encode())):
        if token not in matcher.allowed:
            return False
        matcher.advance(token)
    return 256 + len(ids) in matcher.allowed
