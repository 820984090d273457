"""What a chat template can take. Templates do not say, so each habit is found by rendering a sample."""

import itertools
import re
from typing import Any, get_args

from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Effort, function_tool
from headrace.server.wire import Json
from headrace.text.template import ChatTemplate

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_MARK = re.compile(r"MARK\d")
_TOOL = function_tool("look", "Looks.", {"properties": {"at": {"type": "string", "description": "Where."}}})


class Habits:
    null_content: bool
    text_arguments: bool

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.leading_system = self._shows(_turns("system", "user"), in_order=False)
        self.late_system = self._shows(_turns("user", "system", "assistant", "user", "system"))
        self.repeated_user = self._shows(_turns("user", "user"))
        self.lists_tools = "Looks." in self._render(_turns("user"), tools=[_TOOL])

        # Some templates show a call only if its arguments are JSON text, or only if the content is null.
        for self.null_content, self.text_arguments in itertools.product((False, True), repeat=2):
            self.calls = self._shows(self._round())
            if self.calls:
                break
        self.several_calls = self._shows(self._round(count=2))
        self.short_ids = self.calls and not self._shows(self._round(id="call_with_a_long_id_"))
        self.tool_results = self.calls or self._shows(_turns("user", "assistant", "tool"))

        keys = (key for key in _REASONING_KEYS if self._shows(self._round({key: "MARK1"})))
        self.reasoning_key = next(keys, None)
        self.reasoning_block = (
            not self.reasoning_key
            and "'thinking'" in template.source
            and "MARK1"
            in (
                self._render(
                    self._round({"content": [{"type": "thinking", "thinking": "MARK1"}]}), tools=[_TOOL]
                )
            )
        )
        both = {self.reasoning_key or "reasoning_content": "Thought.", "content": "Said."}
        self.reasoning_beside_text = not self.calls or self._shows(self._round(both))
        self._efforts = list(filter(self._knows_effort, _EFFORTS))

    def nearest_effort(self, effort: Effort) -> Effort | None:
        """Of two as near, the higher."""
        rank = _EFFORTS.index
        return min(reversed(self._efforts), key=lambda known: abs(rank(known) - rank(effort)), default=None)

    def _knows_effort(self, effort: Effort) -> bool:
        """gpt-oss's template prints any word, but the model was trained on the usual three."""
        named = effort in ("low", "medium", "high") or re.search(f"['\"]{effort}['\"]", self._template.source)
        return bool(named and self._render(_turns("user"), reasoning_effort=effort))

    def _round(self, fields: Json | None = None, count: int = 1, id: str = "abcdefgh") -> list[Json]:
        """A question, a turn of calls that also has `fields`, and their results."""
        calls: list[Json] = []
        for n in range(count):
            arguments = f'{{"at": "MARK{n + 2}"}}' if self.text_arguments else {"at": f"MARK{n + 2}"}
            function = {"name": "look", "arguments": arguments}
            calls.append({"id": f"{id}{n}", "type": "function", "function": function})
        results = [
            {"role": "tool", "tool_call_id": c["id"], "name": "look", "content": "Seen."} for c in calls
        ]
        return [
            *_turns("user"),
            {
                "role": "assistant",
                "content": None if self.null_content else "",
                "tool_calls": calls,
                **(fields or {}),
            },
            *results,
        ]

    def _shows(self, messages: list[Json], in_order: bool = True) -> bool:
        """Whether every mark in the messages reaches the prompt."""
        tools = [_TOOL] if messages[-1]["role"] == "tool" else None
        shown = list(dict.fromkeys(_MARK.findall(self._render(messages, tools=tools))))
        return (shown if in_order else sorted(shown)) == sorted(_MARK.findall(repr(messages)))

    def _render(self, messages: list[Json], **variables: Any) -> str:
        try:
            return self._template.render(messages, enable_thinking=True, **variables)
        except HeadraceError:
            return ""


def _turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"MARK{n}"} for n, role in enumerate(roles)]
