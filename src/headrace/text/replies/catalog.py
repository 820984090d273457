"""The formats, and what in a chat template gives each away."""

# ruff: noqa: RUF001 (DeepSeek's markers are written with full-width bars)

from dataclasses import replace

from headrace.text.replies.format import Format, Harmony, Marked
from headrace.text.replies.syntax import DSML, Calls, Envelope, Field, Maybe, Tags, Thinking

HERMES = Calls(("<tool_call>\n", Envelope(), "\n</tool_call>"), between="\n")

QWEN_XML = Calls(
    (
        "<tool_call>\n<function=",
        Field.NAME,
        ">",
        Tags("<parameter=", ">", "</parameter>", end="</function>", padding="\n"),
        "\n</tool_call>",
    ),
    between="\n",
)

GLM = Calls(
    ("<tool_call>", Field.NAME, Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "</tool_call>")),
    between="\n",
)

DEEPSEEK_V3 = Calls(
    (
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        Field.NAME,
        "\n```json\n",
        Field.JSON,
        "\n```<｜tool▁call▁end｜>",
    ),
    opening="<｜tool▁calls▁begin｜>",
    between="\n",
    closing="<｜tool▁calls▁end｜>",
)

DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    call=("<｜tool▁call▁begin｜>", Field.NAME, "<｜tool▁sep｜>", Field.JSON, "<｜tool▁call▁end｜>"),
)


def _dsml(block: str, gap: str = "") -> Calls:
    start, end = f"<{DSML}{gap}", f"</{DSML}{gap}"
    tags = Tags(
        f'{start}parameter name="', '" string="true">', f"{end}parameter>", f"{end}invoke>",
        json_middle='" string="false">',
    )  # fmt: skip
    call = f'{start}invoke name="', Field.NAME, '">\n', tags
    return Calls(call, opening=f"{start}{block}>\n", between="\n", closing=f"\n{end}{block}>")


DEEPSEEK_V4, DEEPSEEK_V41 = _dsml("tool_calls"), _dsml("calls", " ")

KIMI = Calls(
    (
        "<|tool_call_begin|>",
        Field.NUMBERED_NAME,
        "<|tool_call_argument_begin|>",
        Field.JSON,
        "<|tool_call_end|>",
    ),
    opening="<|tool_calls_section_begin|>",
    closing="<|tool_calls_section_end|>",
)

LLAMA_3 = Calls(
    (Envelope("parameters"),),
    between="; ",
    bare=('{"name"', '{"type"', '{ "', "{\n"),
    dividers=("<|python_tag|>",),
    parallel=False,  # its template refuses a turn with two
)

LLAMA_4 = replace(LLAMA_3, dividers=("<|python_start|>", "<|python_end|>"))

MISTRAL = Calls(("[TOOL_CALLS]", Field.NAME, Maybe("[CALL_ID]", Field.ID), "[ARGS]", Field.JSON))

MISTRAL_NEMO = Calls((Envelope(identified=True),), opening="[TOOL_CALLS][", between=", ", closing="]")

GRANITE_3 = Calls(
    (Envelope(),), opening="<|tool_call|>[", between=", ", closing="]", aliases=("<tool_call>",)
)

NEMOTRON_2 = Calls((Envelope(),), opening="<TOOLCALL>[", between=", ", closing="]</TOOLCALL>")

GEMMA = Calls(("<|tool_call>call:", Field.NAME, Field.GEMMA, "<tool_call|>"))

# The first whose signs are all in the template.
_CALLS = (
    (("<tool_call>", "<function=", "<parameter="), QWEN_XML),
    (("<tool_call>", "<arg_key>"), GLM),
    (("<｜tool▁calls▁begin｜>", "```json"), DEEPSEEK_V3),
    (("<｜tool▁calls▁begin｜>",), DEEPSEEK_V31),
    ((f"{DSML} calls>",), DEEPSEEK_V41),
    ((DSML, "tool_calls>"), DEEPSEEK_V4),
    (("<|tool_calls_section_begin|>",), KIMI),
    (("[TOOL_CALLS]", "[ARGS]"), MISTRAL),
    (("[TOOL_CALLS]",), MISTRAL_NEMO),
    (("<|tool_call>",), GEMMA),
    (("<|tool_call|>",), GRANITE_3),
    (("<TOOLCALL>",), NEMOTRON_2),
    (("<tool_call>",), HERMES),
    (("<|python_start|>",), LLAMA_4),
    (("<|start_header_id|>", '"parameters"'), LLAMA_3),
)

_THINK = Thinking("<think>", "</think>")
_THINKING = (Thinking("<|channel>thought", "<channel|>"), Thinking("[THINK]", "[/THINK]"), _THINK)


def format_of(template_source: str) -> Format:
    """A template of no known family gets a format that knows `<think>` and no calls."""
    if "<|channel|>" in template_source and "<|message|>" in template_source:
        return Harmony()
    calls = next((calls for signs, calls in _CALLS if all(sign in template_source for sign in signs)), None)
    for thinking in _THINKING:
        if thinking.opening in template_source or thinking.closing in template_source:
            return Marked(calls, thinking, reasons=True)
    return Marked(calls, _THINK, reasons=False)
