"""Declares each model family's syntax for tool calls and reasoning, for both the parser and the grammar."""

# ruff: noqa: RUF001 (DeepSeek writes its markers with full-width bars)

import re
from dataclasses import dataclass, replace
from enum import Enum, auto

_ATOM = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\]|\s)")

GEMMA_QUOTE = '<|"|>'
DSML = "｜DSML｜"  # a token that is only part of a tag


class Field(Enum):
    NAME = auto()
    NUMBERED_NAME = auto()  # functions.NAME:0, which is also the call's id
    ID = auto()
    JSON = auto()  # the arguments, as an object
    GEMMA = auto()  # the same, with bare keys, and raw strings between GEMMA_QUOTEs


@dataclass(frozen=True)
class JsonCall:
    """One JSON object that holds the name, the arguments under `key`, and perhaps an id."""

    key: str = "arguments"
    has_id: bool = False  # whether the template writes the id


@dataclass(frozen=True)
class TaggedArguments:
    """Arguments as raw text, each `opening` KEY `middle` VALUE `closing`, and then `end`."""

    opening: str
    middle: str
    closing: str
    end: str
    padding: str = ""  # on each side of a value
    json_middle: str = ""  # replaces `middle` before a value that is not a string, in formats that mark it


@dataclass(frozen=True)
class OptionalField:
    marker: str
    field: Field


Element = str | Field | JsonCall | TaggedArguments | OptionalField


@dataclass(frozen=True)
class CallSyntax:
    """The tool calls of one reply. Strings are as the template writes them, but match any whitespace."""

    call: tuple[Element, ...]
    opening: str = ""
    separator: str = ""
    closing: str = ""
    aliases: tuple[str, ...] = ()  # other spellings of the marker that `opening` starts with
    bare_starts: tuple[str, ...] = ()  # how a call starts where no marker announces it
    ignored: tuple[str, ...] = ()  # markers without meaning, which a bare call may follow
    parallel: bool = True

    @property
    def starts(self) -> tuple[str, ...]:
        """The strings that a single call can start with."""
        first = self.call[0]
        return (words(first)[0],) if isinstance(first, str) else self.bare_starts or ("{",)

    @property
    def triggers(self) -> tuple[str, ...]:
        """The markers that start tool calls in the middle of text."""
        if self.opening:
            return (words(self.opening)[0], *self.aliases)
        return () if self.bare_starts else self.starts


@dataclass(frozen=True)
class ReasoningTags:
    opening: str
    closing: str

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)

    def is_over(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closing)


def atoms(literal: str) -> list[str]:
    """Splits a literal into markers, whitespace characters and the text between them."""
    return [atom for atom in _ATOM.split(literal) if atom]


def words(literal: str) -> list[str]:
    return [atom for atom in atoms(literal) if not atom.isspace()]


HERMES = CallSyntax(("<tool_call>\n", JsonCall(), "\n</tool_call>"), separator="\n")

QWEN_XML = CallSyntax(
    (
        "<tool_call>\n<function=",
        Field.NAME,
        ">",
        TaggedArguments("<parameter=", ">", "</parameter>", end="</function>", padding="\n"),
        "\n</tool_call>",
    ),
    separator="\n",
)

GLM = CallSyntax(
    (
        "<tool_call>",
        Field.NAME,
        TaggedArguments("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", "</tool_call>"),
    ),
    separator="\n",
)

DEEPSEEK_V3 = CallSyntax(
    (
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        Field.NAME,
        "\n```json\n",
        Field.JSON,
        "\n```<｜tool▁call▁end｜>",
    ),
    opening="<｜tool▁calls▁begin｜>",
    separator="\n",
    closing="<｜tool▁calls▁end｜>",
)

DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    call=("<｜tool▁call▁begin｜>", Field.NAME, "<｜tool▁sep｜>", Field.JSON, "<｜tool▁call▁end｜>"),
)


def _dsml(block: str, gap: str = "") -> CallSyntax:
    start, end = f"<{DSML}{gap}", f"</{DSML}{gap}"
    tags = TaggedArguments(
        f'{start}parameter name="', '" string="true">', f"{end}parameter>", f"{end}invoke>",
        json_middle='" string="false">',
    )  # fmt: skip
    call = f'{start}invoke name="', Field.NAME, '">\n', tags
    return CallSyntax(call, opening=f"{start}{block}>\n", separator="\n", closing=f"\n{end}{block}>")


DEEPSEEK_V4, DEEPSEEK_V41 = _dsml("tool_calls"), _dsml("calls", " ")

KIMI = CallSyntax(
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

LLAMA_3 = CallSyntax(
    (JsonCall("parameters"),),
    separator="; ",
    bare_starts=('{"name"', '{"type"', '{ "', "{\n"),
    ignored=("<|python_tag|>",),
    parallel=False,  # its template rejects a turn with two calls
)

LLAMA_4 = replace(LLAMA_3, ignored=("<|python_start|>", "<|python_end|>"))

MISTRAL = CallSyntax(("[TOOL_CALLS]", Field.NAME, OptionalField("[CALL_ID]", Field.ID), "[ARGS]", Field.JSON))

MISTRAL_NEMO = CallSyntax((JsonCall(has_id=True),), opening="[TOOL_CALLS][", separator=", ", closing="]")

GRANITE_3 = CallSyntax(
    (JsonCall(),), opening="<|tool_call|>[", separator=", ", closing="]", aliases=("<tool_call>",)
)

NEMOTRON_2 = CallSyntax((JsonCall(),), opening="<TOOLCALL>[", separator=", ", closing="]</TOOLCALL>")

GEMMA = CallSyntax(("<|tool_call>call:", Field.NAME, Field.GEMMA, "<tool_call|>"))

# A template has the first syntax whose markers it all contains.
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

THINK_TAGS = ReasoningTags("<think>", "</think>")
REASONING_TAGS = (
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    THINK_TAGS,
)
