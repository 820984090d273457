"""The terms in which a format is declared. The parser and the grammar are two readings of them."""

# ruff: noqa: RUF001 (DeepSeek writes its markers with full-width bars)

import re

# ruff: noqa: RUF001 (DeepSeek's markers are written with full-width bars)
from dataclasses import dataclass, replace
from enum import Enum, auto

_ATOM = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\]|\s)")

GEMMA_QUOTE = '<|"|>'
DSML = "｜DSML｜"  # noqa: RUF001 (a token that is only part of a tag)


class Field(Enum):
    NAME = auto()
    NUMBERED_NAME = auto()  # functions.NAME:0, which is also the call's id
    ID = auto()
    JSON = auto()  # the arguments, as an object
    GEMMA = auto()  # the same, with bare keys, and raw strings between GEMMA_QUOTEs


@dataclass(frozen=True)
class Envelope:
    """One JSON object that holds the name, the arguments under `key`, and perhaps an id."""

    key: str = "arguments"
    identified: bool = False  # whether the template writes the id


@dataclass(frozen=True)
class Tags:
    """Arguments as raw text, each `opening` KEY `middle` VALUE `closing`, and then `end`."""

    opening: str
    middle: str
    closing: str
    end: str
    padding: str = ""  # on each side of a value
    json_middle: str = ""  # if the format tells values apart: what stands for `middle` before all but strings


@dataclass(frozen=True)
class Maybe:
    marker: str
    field: Field


Element = str | Field | Envelope | Tags | Maybe


@dataclass(frozen=True)
class Calls:
    """Strings are as the template writes them, but any white space will do for theirs."""

    call: tuple[Element, ...]
    opening: str = ""
    between: str = ""
    closing: str = ""
    aliases: tuple[str, ...] = ()  # other spellings of the marker that `opening` starts with
    bare: tuple[str, ...] = ()  # how a call starts where no marker announces it
    dividers: tuple[str, ...] = ()  # markers that say nothing, but that a bare call may follow
    parallel: bool = True

    @property
    def starts(self) -> tuple[str, ...]:
        """What one call starts with."""
        first = self.call[0]
        return (words(first)[0],) if isinstance(first, str) else self.bare or ("{",)

    @property
    def triggers(self) -> tuple[str, ...]:
        """What announces calls in the midst of text."""
        if self.opening:
            return (words(self.opening)[0], *self.aliases)
        return () if self.bare else self.starts


@dataclass(frozen=True)
class Thinking:
    opening: str
    closing: str

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_over(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)


def atoms(literal: str) -> list[str]:
    """Its markers, its white space, and what lies between them."""
    return [atom for atom in _ATOM.split(literal) if atom]


def words(literal: str) -> list[str]:
    return [atom for atom in atoms(literal) if not atom.isspace()]


# MERGED: The formats, and what in a chat template gives each away.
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
TOOL_CALL_SYNTAXES = (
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

THINK_TAGS = Thinking("<think>", "</think>")
REASONING_TAGS = (Thinking("<|channel>thought", "<channel|>"), Thinking("[THINK]", "[/THINK]"), THINK_TAGS)
