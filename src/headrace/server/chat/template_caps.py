"""Detects what a chat template supports. Templates do not declare it, so samples are rendered."""

import itertools
import re
from typing import Any, get_args

from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Effort, function_tool
from headrace.server.json_io import Json
from headrace.text.parts import json_text
from headrace.text.template import ChatTemplate

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_MARK = re.compile(r"MARK\d")
_TOOL = function_tool("look", "Looks.", {"properties": {"at": {"type": "string", "description": "Where."}}})
_SCALAR_TYPES = ("string", "integer", "number", "boolean")


class TemplateCaps:
    """A boolean says whether the template shows all of a chat that has what its name says."""

    null_content: bool
    text_arguments: bool

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        # Some templates need a list of tools, or an assistant's reasoning, even if it is empty.
        self.no_tools: list[Json] | None = None
        self.no_reasoning: Json = {}
        self.text_parts = False  # content must be a list of parts
        if not self._renders(_turns("user")):
            self.no_tools = []
        if not self._renders(_turns("user")):
            self.no_tools, self.text_parts = None, True
            self.text_parts = self._renders(_turns("user"))
        if not self._renders(_turns("user", "assistant", "user")):
            self.no_reasoning = {"reasoning_content": ""}
        self._probe_calls()
        self._probe_roles()
        self._probe_reasoning()
        self._probe_efforts()

    def _probe_calls(self) -> None:
        self.lists_tools = "Looks." in self._render(_turns("user"), tools=[_TOOL])
        # Some templates render a call only if its arguments are JSON text, or only if the content is null.
        for self.null_content, self.text_arguments in itertools.product((False, True), repeat=2):
            self.calls = self._renders(self._tool_round())
            if self.calls:
                break
        self.parallel_calls = self._renders(self._tool_round(count=2))
        self.short_ids = self.calls and not self._renders(self._tool_round(id="call_with_a_long_id_"))
        self.stray_results = self._renders(_turns("user", "assistant", "tool"))  # that follow no call
        self.calls_beside_text = self._renders(self._tool_round({"content": "Said."}))
        self.final_calls = self._renders(self._tool_round()[:2])  # that have no results yet

    def _probe_roles(self) -> None:
        system, again = {"role": "system", "content": "MARK8"}, {"role": "user", "content": "MARK9"}
        question, *tool_round = self._tool_round()
        self.leading_system = self._renders(_turns("system", "user"), in_order=False)
        self.late_system = self._renders(_turns("user", "system", "assistant", "user", "system"))
        self.repeated_user = self._renders(_turns("user", "user"))
        self.repeated_assistant = self._renders(_turns("user", "assistant", "assistant", "user"))
        self.leading_assistant = self._renders(_turns("assistant", "user"))
        self.empty_assistant = self._renders([question, {"role": "assistant", "content": ""}, again])
        before = self._tool_round() if self.calls else _turns("user", "assistant", "tool")
        self.user_after_result = self._renders([*before, again])
        # Llama 3's takes the first message for the user's. Mistral Nemo's puts the system's in the last.
        self.leading_calls = self._renders([*tool_round, again])
        self.no_user = self._renders([system]) and (not self.calls or self._renders([system, *tool_round]))
        self.system_without_last_user = self._renders(_turns("system", "user", "assistant"), in_order=False)

    def _probe_reasoning(self) -> None:
        keys = (key for key in _REASONING_KEYS if self._renders(self._tool_round({key: "MARK1"})))
        self.reasoning_key = next(keys, None)
        with_block = self._tool_round({"content": [{"type": "thinking", "thinking": "MARK1"}]})
        may_take_block = not self.reasoning_key and "'thinking'" in self._template.source
        self.reasoning_block = may_take_block and "MARK1" in self._render(with_block, tools=[_TOOL])
        both = {self.reasoning_key or "reasoning_content": "Thought.", "content": "Said."}
        self.reasoning_beside_text = not self.calls or self._renders(self._tool_round(both))

    def _probe_efforts(self) -> None:
        # gpt-oss's template prints any word, but the model was trained on the usual three.
        names: dict[str, str] = {effort: effort for effort in ("low", "medium", "high")}
        for effort, name in (*zip(_EFFORTS, _EFFORTS, strict=True), ("none", "no_think")):
            if re.search(f"['\"]{name}['\"]", self._template.source):
                names[effort] = name
        prompts = {effort: self._render(_turns("user"), reasoning_effort=names[effort]) for effort in names}
        self._efforts = {effort: names[effort] for effort in _EFFORTS if prompts.get(effort)}
        self._thinks_by_default = prompts.get("none") != self._render(_turns("user"))

    def effort_name(self, effort: Effort | None, thinking: bool | None) -> str | None:
        """Returns the template's word for the nearest effort that it supports. A tie goes to the higher.

        To some templates, the effort is also the switch.
        """
        if thinking is False and "none" in self._efforts:
            effort = "none"
        elif thinking and effort in (None, "none"):
            effort = None if self._thinks_by_default else "medium"
        if effort is None or not self._efforts:
            return None
        rank = _EFFORTS.index
        known = [one for one in reversed(self._efforts) if one != "none" or effort == "none"] or ["none"]
        return self._efforts[min(known, key=lambda one: abs(rank(one) - rank(effort)))]

    def adapt_tool(self, tool: Json) -> Json:
        """Returns the tool, or a plainer definition if the template fails on its schema."""
        # Some templates know only JSON's own types.
        forms = (_plain_tool(tool, kind) if kind else tool for kind in (None, "any", "string"))
        return next((form for form in forms if self._render(_turns("user"), tools=[form])), tool)

    def adapt_content(self, messages: list[Json]) -> list[Json]:
        def as_parts(message: Json) -> Json:
            is_text = isinstance(text := message["content"], str)
            return message | {"content": [{"type": "text", "text": text}]} if is_text else message

        return list(map(as_parts, messages)) if self.text_parts else messages

    def _tool_round(self, fields: Json | None = None, count: int = 1, id: str = "abcdefgh") -> list[Json]:
        """Makes a sample: a question, an assistant message with calls and `fields`, and the results."""
        calls, results = [], []
        for n in range(count):
            arguments = f'{{"at": "MARK{n + 2}"}}' if self.text_arguments else {"at": f"MARK{n + 2}"}
            function = {"name": "look", "arguments": arguments}
            calls.append({"id": f"{id}{n}", "type": "function", "function": function})
            results.append({"role": "tool", "tool_call_id": f"{id}{n}", "name": "look", "content": "Seen."})
        assistant = {"role": "assistant", "content": None if self.null_content else "", "tool_calls": calls}
        return [*_turns("user"), assistant | (fields or {}), *results]

    def _renders(self, messages: list[Json], in_order: bool = True) -> bool:
        """Whether every mark in the messages reaches the prompt."""
        tools = [_TOOL] if any(message["role"] == "tool" for message in messages) else None
        found = list(dict.fromkeys(_MARK.findall(self._render(messages, tools=tools))))
        return (found if in_order else sorted(found)) == sorted(_MARK.findall(repr(messages)))

    def _render(self, messages: list[Json], tools: list[Json] | None = None, **kwargs: Any) -> str:
        messages = [self.no_reasoning | one if one["role"] == "assistant" else one for one in messages]
        try:
            return self._template.prompt(
                self.adapt_content(messages), kwargs | {"tools": tools or self.no_tools}
            )
        except HeadraceError:
            return ""


def _turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"MARK{n}"} for n, role in enumerate(roles)]


def _plain_tool(tool: Json, unknown_type: str) -> Json:
    function = tool["function"]
    properties, required = (function["parameters"].get(key) for key in ("properties", "required"))
    properties = properties if isinstance(properties, dict) else {}
    required = required if isinstance(required, list) else []
    parameters = {
        "properties": {name: _plain_schema(schema, unknown_type) for name, schema in properties.items()},
        "required": [name for name in required if isinstance(name, str) and name in properties],
    }
    return function_tool(function["name"], function["description"], parameters)


def _plain_schema(schema: object, unknown_type: str) -> Json:
    """A type and a description, which every template can show. The description tells the rest."""
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = rest.pop("description") if isinstance(rest.get("description"), str) else ""
    kind = rest.pop("type") if rest.get("type") in _SCALAR_TYPES else unknown_type
    told = f"JSON Schema: {json_text(rest)}" if rest else ""
    return {"type": kind, "description": " ".join(filter(None, (description, told)))}
