"""Derives the syntax of a model's replies from how its chat template renders sample messages."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product, takewhile
from typing import Any, TypeVar

from headrace.errors import HeadraceError
from headrace.text.chat_format.parser import MarkerParser
from headrace.text.chat_format.syntax import (
    CDATA,
    GEMMA_QUOTE,
    THINK_TAGS,
    CallSyntax,
    Element,
    Field,
    JsonCall,
    NestedArguments,
    ReasoningTags,
    ReplySyntax,
    TaggedArguments,
    markers,
    pieces,
)
from headrace.text.parts import ToolCall
from headrace.text.template import ChatTemplate

_Value = TypeVar("_Value")

# Marks are letters and digits, which no template trims or escapes. Mistral's need ids of nine.
_QUESTION, _THOUGHT, _ANSWER = "MarkQuestion", "MarkThought", "MarkAnswer"
_NAMES, _IDS = ("MarkName0", "MarkName1"), ("MarkCall0", "MarkCall1")
_ARGUMENTS = {"MarkKey0": "MarkValue0", "MarkKey1": "MarkValue1"}
_FIELD = re.compile(r"((?:functions\.)?MarkName\d(?::\d)?|MarkCall\d|\0)")  # NUL: the arguments
_OTHER_VALUES = {"number": 7, "boolean": True, "null": None, "array": [7], "object": {"MarkInner": 7}}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "A"} for key in _ARGUMENTS},
}
_TOOLS = [
    {"type": "function", "function": {"name": n, "description": "A", "parameters": _PARAMETERS}}
    for n in _NAMES
]
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "tool_plan")

# For templates that render no call or no reasoning. Each has the first whose key is in its source.
_UNRENDERED_CALLS = {
    "<|tool_call|>": CallSyntax(("", JsonCall(), ""), "<|tool_call|>[", ", ", "]", aliases=("<tool_call>",)),
    "<tool_call>": CallSyntax(("<tool_call>\n", JsonCall(), "\n</tool_call>"), separator="\n"),
    "List of tools: ": CallSyntax(
        ("", Field.NAME, "", Field.PYTHON, ""), "<|tool_call_start|>[", ", ", "]<|tool_call_end|>"
    ),
}
_UNRENDERED_REASONING = {
    "<channel|>": ReasoningTags("<|channel>thought", "<channel|>"),
    "[THINK]": ReasoningTags("[THINK]", "[/THINK]"),
    "<|inner_prefix|>": ReasoningTags("<|inner_prefix|>", "<|inner_suffix|>"),
    "[BEGIN FINAL RESPONSE]": ReasoningTags("Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    "<think>": THINK_TAGS,
    "</think>": THINK_TAGS,
}


def derive_syntax(template: ChatTemplate, variables: Mapping[str, Any]) -> ReplySyntax:
    samples, source = _Samples(template, variables), template.source
    tags = _reasoning(samples) or _first_in(source, _UNRENDERED_REASONING)
    if (sample := samples.message(calls=1)) and "MarkValue" not in sample:
        return ReplySyntax(_first_in(source, _UNRENDERED_CALLS), tags)
    try:
        syntax = _with_calls(samples, tags)
    except (ValueError, IndexError):  # a mark is missing or out of place
        return ReplySyntax(None, tags)
    if "<|start_header_id|>" in source:  # Llama 3 may write this token before any call
        return replace(syntax, answer_closings=(*syntax.answer_closings, "<|python_tag|>"))
    return syntax


def _first_in(source: str, table: Mapping[str, _Value]) -> _Value | None:
    return next((value for key, value in table.items() if key in source), None)


class _Samples:
    """Renders one assistant message after a question, and returns what follows the question, or ""."""

    def __init__(self, template: ChatTemplate, variables: Mapping[str, Any]) -> None:
        self._template, self._variables = template, {**variables, "enable_thinking": True}
        self.prompt = self._render()
        # Some templates render a call only if the content is null, or only if its arguments are JSON text.
        for self._no_content, self._text_arguments in product((None, ""), (False, True)):
            sample = self.message(calls=1)
            if "MarkValue1" in sample and not re.search(r"""None|\\"MarkKey|'MarkKey""", sample):
                break

    def message(self, text: str = "", thought: str = "", calls: int = 0, **values: object) -> str:
        message: dict[str, Any] = {"role": "assistant", "content": text or self._no_content}
        message |= dict.fromkeys(_REASONING_KEYS if thought else _REASONING_KEYS[:1], thought)
        arguments = json.dumps(_ARGUMENTS | values) if self._text_arguments else _ARGUMENTS | values
        if calls:
            functions = [{"name": name, "arguments": arguments} for name in _NAMES[:calls]]
            message["tool_calls"] = [
                {"id": id, "type": "function", "function": function}
                for id, function in zip(_IDS, functions, strict=False)
            ]
        return self._render(message)

    def shared_start(self, first: str, second: str) -> str:
        """What two samples start with, less any last space that the model would have to write."""
        shared = _common_prefix(first, second)
        return shared if self.prompt.startswith(shared) else shared.rstrip(" ")

    def _render(self, *reply: dict[str, Any]) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *reply]
        try:
            text = self._template.render(messages, not reply, tools=_TOOLS, **self._variables)
        except HeadraceError:
            return ""
        return text.rpartition(_QUESTION)[2]


def _reasoning(samples: _Samples) -> ReasoningTags | None:
    """Some templates render reasoning only before a call, and some write its tags even if there is none."""
    for text, calls in (("", 1), (_ANSWER, 0)):
        before, found, after = samples.message(text, _THOUGHT, calls).partition(_THOUGHT)
        if found and (closing := markers(after)) and markers(before):
            without = samples.message(text, "", calls)
            opening = before.removeprefix(samples.shared_start(before, without))
            if not opening.strip() and closing[0] in without:
                opening = before[before.rindex(markers(before)[-1]) :]
            if markers(opening) and after.lstrip().startswith(closing[0]):
                return ReasoningTags(opening.strip("\n"), closing[0])
    return None


def _with_calls(samples: _Samples, tags: ReasoningTags | None) -> ReplySyntax:
    count = 2 if samples.message(calls=2).count("MarkValue1") == 2 else 1
    rendered = samples.message(calls=count)
    start, *call, tail = _elements(*_arguments(rendered, samples))
    assert isinstance(start, str) and isinstance(tail, str)
    answer_start, answer_tail = samples.message(_ANSWER).split(_ANSWER)
    lead, answer_lead = _without_tags(start, tags), _without_tags(answer_start, tags)
    shared = samples.shared_start(lead, answer_lead)
    lead, answer_opening = (text.removeprefix(shared).lstrip("\n") for text in (lead, answer_lead))
    if count == 2:
        calls = _section(lead, call, tail, answer_tail)
    else:
        closing = tail.removesuffix(_common_suffix(tail, answer_tail)).rstrip()
        calls = CallSyntax((lead, *call, closing), parallel=False)
    syntax = _with_text_markers(samples, ReplySyntax(calls, tags), shared, answer_opening, answer_tail)

    parser = MarkerParser(syntax, "", "markup", dict.fromkeys(_NAMES, _PARAMETERS), json_answer=False)
    parts = parser.push(calls.lead + rendered[len(start) :].removesuffix(answer_tail)) + parser.flush()
    parsed = [(part.name, part.arguments) for part in parts if isinstance(part, ToolCall)]
    if parsed != [(name, _ARGUMENTS) for name in _NAMES[:count]]:
        raise ValueError("the syntax does not parse the sample that it came from")
    return syntax


def _with_text_markers(
    samples: _Samples, syntax: ReplySyntax, shared: str, opening: str, tail: str
) -> ReplySyntax:
    """Adds what surrounds text. An answer alone stands between `shared` and `opening`, and `tail`."""
    calls, tags, openings = syntax.calls, syntax.reasoning, [opening] if opening.strip() else []
    assert calls
    before, found, rest = samples.message(_ANSWER, calls=1).partition(_ANSWER)
    before, after = _without_tags(before, tags), re.split(r"\{|Mark", rest)[0]
    if found and "MarkValue" not in before and before.startswith(shared) and markers(before[len(shared) :]):
        openings.append(before[len(shared) :].strip("\n"))
    if not calls.lead and after.strip() and after == calls.separator:  # the prompt ends with the first
        calls = replace(calls, call=(after, *calls.call[1:]), separator="")

    header, closings = _header(samples, tags, shared), []
    if header or openings:
        closings = [word for word in markers(after) if word not in calls.lead + header]
        closings += markers(tail)[:-1]  # the last is the stop token
        if tags and tags.closing in tail:  # it ends any part
            closings.append(tags.closing)
    return ReplySyntax(calls, tags, header, tuple(dict.fromkeys(openings)), tuple(dict.fromkeys(closings)))


def _without_tags(text: str, tags: ReasoningTags | None) -> str:
    return re.sub(rf"({re.escape(tags.opening)}|{re.escape(tags.closing)})\s*", "", text) if tags else text


def _header(samples: _Samples, tags: ReasoningTags | None, shared: str) -> str:
    """What comes between reasoning and the answer, if it is also what comes before an answer alone."""
    after = samples.message(_ANSWER, _THOUGHT).partition(_THOUGHT)[2].partition(_ANSWER)[0]
    after = after.strip().removeprefix(tags.closing if tags else "")
    found = (after[:end] for end in range(len(after), 0, -1) if shared.endswith(after[:end]))
    return next(found, "").strip()


def _section(lead: str, both: Sequence[Element], tail: str, answer_tail: str) -> CallSyntax:
    """Splits what surrounds two calls into what each has, and what they have together."""
    half = len(both) // 2
    between, call = both[half], list[Element]()
    assert isinstance(between, str)
    for first, second in zip(both[:half], both[half + 1 :], strict=True):
        if isinstance(first, str) and first != second:
            before, after = re.split(r"\d+", first)
            call += before, Field.INDEX, after
        else:
            call.append(first)
    opening = _common_suffix(lead, between).lstrip()
    closing = _common_prefix(between.removesuffix(opening), tail).rstrip()
    separator = between.removesuffix(opening).removeprefix(closing)
    lead, tail = lead.removesuffix(opening), tail.removeprefix(closing)
    # Only what was opened is closed. Whatever else follows ends the turn.
    tail = tail.removesuffix(_common_suffix(tail, answer_tail)) if lead.strip() else ""
    if surplus := markers(tail)[len(markers(lead)) :]:
        tail = tail[: tail.index(surplus[0])]
    return CallSyntax((opening, *call, closing), lead, separator, tail.rstrip())


def _elements(arguments: Element, rendered: str) -> list[Element]:
    elements: list[Element] = []
    for at, part in enumerate(_FIELD.split(rendered)):
        if at % 2 == 0:
            elements.append(part)
        elif part == "\0":
            elements.append(arguments)
        elif part in _NAMES:
            elements.append(Field.NAME)
        elif part in _IDS:  # Kimi's id holds the name, so its template may write nothing else
            named = "MarkName" in rendered or isinstance(arguments, JsonCall)
            elements.append(Field.ID if named else Field.NUMBERED_NAME)
        elif ":" in part:
            elements.append(Field.NUMBERED_NAME)
        else:
            elements[-1] = f"{elements[-1]}functions."
            elements.append(Field.NAME)
    return elements


def _arguments(rendered: str, samples: _Samples) -> tuple[Element, str]:
    """How arguments are written, and `rendered` with a NUL in place of each call's."""
    if found := _json_call(rendered):
        return found
    notations = {
        Field.JSON: r"""\{\s*["']MarkKey0.*?MarkValue1["']\s*\}""",
        Field.GEMMA: rf"\{{MarkKey0:.*?MarkValue1{re.escape(GEMMA_QUOTE)}\}}",
        Field.PYTHON: r"""\(MarkKey0=.*?MarkValue1["']\)""",
    }
    for field, pattern in notations.items():
        if (replaced := re.sub(pattern, "\0", rendered, flags=re.DOTALL)) != rendered:
            return field, replaced
    if nested := re.search(r"MarkValue0(.+?)</MarkKey0>", rendered):
        prefix = re.escape(nested[1])
        return NestedArguments(nested[1]), re.sub(f"{prefix}<MarkKey0>.*?</MarkKey1>", "\0", rendered)
    tags = _tags(rendered, samples)
    pattern = rf"\s*{re.escape(tags.opening)}MarkKey0.*?MarkValue1{re.escape(tags.padding + tags.closing)}"
    return tags, re.sub(pattern, "\0", rendered, flags=re.DOTALL)


def _json_call(rendered: str) -> tuple[JsonCall, str] | None:
    """If each call is one JSON object, its members, and `rendered` with a NUL in place of each."""
    envelope, replaced = None, rendered
    for brace in re.finditer(r"\{", rendered):
        try:
            value, end = json.JSONDecoder().raw_decode(rendered, brace.start())
        except ValueError:
            continue
        if _ARGUMENTS in value.values():
            text = rendered[brace.start() : end]
            members = tuple(
                (key, _member_field(member)) for key, member in value.items() if key not in _NAMES
            )
            envelope, replaced = JsonCall(members, " " * ('": ' in text)), replaced.replace(text, "\0")
    return (envelope, replaced) if envelope else None


def _member_field(value: object) -> Field:
    fields = [(_ARGUMENTS, Field.JSON), *((n, Field.NAME) for n in _NAMES), *((id, Field.ID) for id in _IDS)]
    return next((field for sample, field in fields if sample == value), Field.INDEX)


def _tags(rendered: str, samples: _Samples) -> TaggedArguments:
    def between(text: str, first: str, second: str) -> str:
        return text[text.index(first) + len(first) : text.index(second)]

    after_value = between(rendered, "MarkValue0", "MarkKey1")
    closing, opening = markers(after_value)[0], after_value[after_value.rindex(markers(after_value)[-1]) :]
    padding, _, separator = after_value.removesuffix(opening).partition(closing)
    middle = between(rendered, "MarkKey0", "MarkValue0").removesuffix(padding)
    if middle not in samples.message(calls=1, MarkUndeclared="A").partition("MarkUndeclared")[2]:
        raise ValueError("the tags spell out each parameter's schema")
    middles = {"string": middle}
    for kind, value in _OTHER_VALUES.items():
        # It is the string's, with at most one word changed.
        after_key = samples.message(calls=1, MarkKey0=value).partition("MarkKey0")[2]
        other = pieces(after_key)[: len(pieces(middle))]
        middles[kind] = "".join(other) if other[-1:] == pieces(middle)[-1:] else middle
    cdata = CDATA[0] in samples.message(calls=1, MarkKey0="<")
    return TaggedArguments(opening, middles, closing, padding, separator, cdata)


def _common_prefix(first: str, second: str) -> str:
    """In whole words."""
    pairs = zip(pieces(first), pieces(second), strict=False)
    return "".join(ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _common_suffix(first: str, second: str) -> str:
    pairs = zip(pieces(first)[::-1], pieces(second)[::-1], strict=False)
    return "".join([ours for ours, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1])
