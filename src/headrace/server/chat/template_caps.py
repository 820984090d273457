"""Detects what a chat template supports, and rewrites a conversation into a form that it can render.

What a message becomes depends only on those before it, so a longer conversation keeps the same prefix.
"""

import hashlib
import itertools
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from headrace.errors import HeadraceError
from headrace.server.chat import conversation
from headrace.server.chat.conversation import Effort, Message, function_tool, json_text, paragraphs
from headrace.server.json_io import Json
from headrace.text.parts import ToolCall
from headrace.text.template import ChatTemplate

_EFFORTS: tuple[Effort, ...] = get_args(Effort)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought", "tool_plan")
_MARK = re.compile(r"MARK\d")
_TOOL = function_tool("look", "Looks.", {"properties": {"at": {"type": "string", "description": "Where."}}})
_SHORT_ID_LENGTH = 9  # Mistral's templates take no other


class TemplateCaps:
    """A template's capabilities. Templates do not declare them, so each is found by rendering a sample."""

    null_content: bool
    text_arguments: bool

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self.leading_system = self._renders(_turns("system", "user"), in_order=False)
        self.late_system = self._renders(_turns("user", "system", "assistant", "user", "system"))
        self.repeated_user = self._renders(_turns("user", "user"))
        self.lists_tools = "Looks." in self._render(_turns("user"), tools=[_TOOL])

        # Some templates render a call only if its arguments are JSON text, or only if the content is null.
        for self.null_content, self.text_arguments in itertools.product((False, True), repeat=2):
            self.calls = self._renders(self._tool_round())
            if self.calls:
                break
        self.parallel_calls = self._renders(self._tool_round(count=2))
        self.short_ids = self.calls and not self._renders(self._tool_round(id="call_with_a_long_id_"))
        self.tool_results = self.calls or self._renders(_turns("user", "assistant", "tool"))

        keys = (key for key in _REASONING_KEYS if self._renders(self._tool_round({key: "MARK1"})))
        self.reasoning_key = next(keys, None)
        with_block = self._tool_round({"content": [{"type": "thinking", "thinking": "MARK1"}]})
        may_take_block = not self.reasoning_key and "'thinking'" in template.source
        self.reasoning_block = may_take_block and "MARK1" in self._render(with_block, tools=[_TOOL])
        both = {self.reasoning_key or "reasoning_content": "Thought.", "content": "Said."}
        self.reasoning_beside_text = not self.calls or self._renders(self._tool_round(both))
        self._efforts = list(filter(self._supports_effort, _EFFORTS))

    def nearest_effort(self, effort: Effort) -> Effort | None:
        """Returns the nearest reasoning effort that the template supports. A tie goes to the higher."""
        rank = _EFFORTS.index
        return min(reversed(self._efforts), key=lambda known: abs(rank(known) - rank(effort)), default=None)

    def _supports_effort(self, effort: Effort) -> bool:
        # gpt-oss's template prints any word, but the model was trained on the usual three.
        named = effort in ("low", "medium", "high") or re.search(f"['\"]{effort}['\"]", self._template.source)
        return bool(named and self._render(_turns("user"), reasoning_effort=effort))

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
        tools = [_TOOL] if messages[-1]["role"] == "tool" else None
        found = list(dict.fromkeys(_MARK.findall(self._render(messages, tools=tools))))
        return (found if in_order else sorted(found)) == sorted(_MARK.findall(repr(messages)))

    def _render(self, messages: list[Json], **kwargs: Any) -> str:
        try:
            return self._template.render(messages, enable_thinking=True, **kwargs)
        except HeadraceError:
            return ""


def _turns(*roles: str) -> list[Json]:
    return [{"role": role, "content": f"MARK{n}"} for n, role in enumerate(roles)]


def adapt_messages(messages: Sequence[Message], tools: Sequence[Json], caps: TemplateCaps) -> list[Json]:
    """Returns the messages as the template takes them."""
    if tools and not caps.lists_tools:
        if not caps.calls:
            raise HeadraceError("tools: this model's chat template has no way to show or call them")
        listing = "\n".join(json_text(tool["function"]) for tool in tools)
        messages = [Message("system", f"You can call these tools:\n{listing}"), *messages]
    if not caps.tool_results:
        messages = [replace(one, role="user") if one.role == "tool" else one for one in messages]
    messages = _merge_misplaced(messages, caps)
    if caps.calls and not caps.parallel_calls:
        messages = list(_split_parallel_calls(messages))

    names: dict[str | None, str] = {}
    adapted = []
    for message in messages:
        names |= {call.id: call.name for call in message.calls}
        fields: Json = {"role": message.role, "content": message.text}
        if message.role == "assistant":
            fields |= _assistant_fields(message, caps)
        elif message.role == "tool":
            id = message.call_id
            fields |= {"tool_call_id": _call_id(id, caps), "name": names.get(id, "")}
        adapted.append(fields)
    return adapted


def _merge_misplaced(messages: Sequence[Message], caps: TemplateCaps) -> list[Message]:
    """Joins system messages, and merges a message that the template cannot take there into the one before."""
    turns: list[list[Message]] = []
    demoted = False  # the last turn is a system message that was given the user's role
    for message in messages:
        if message.role == "system" and not message.text:
            continue
        last = turns[-1][0].role if turns else None
        misplaced = message.role == "system" and not (caps.late_system if last else caps.leading_system)
        mergeable = misplaced or (message.role == "user" and (demoted or not caps.repeated_user))
        if last == message.role == "system" or (mergeable and last in ("user", "tool")):
            turns[-1].append(message)
        else:
            turns.append([replace(message, role="user") if misplaced else message])
            demoted = misplaced
    return list(map(conversation.merge_messages, turns))


def _split_parallel_calls(messages: Sequence[Message]) -> Iterator[Message]:
    """Puts each call just before its result. Calls with no result are dropped, but a turn keeps one."""
    turn = None
    pending: defaultdict[str | None, deque[ToolCall]] = defaultdict(deque)  # by id, which may repeat
    for message in messages:
        if message.role == "tool" and (calls := pending.get(message.call_id)):
            yield replace(turn or Message("assistant"), calls=(calls.popleft(),))
        elif turn:
            yield replace(turn, calls=turn.calls[:1])
        turn = None
        if len(message.calls) > 1:
            turn, pending = message, defaultdict(deque)
            for call in message.calls:
                pending[call.id].append(call)
        else:
            yield message
    if turn:
        yield replace(turn, calls=turn.calls[:1])


def _assistant_fields(message: Message, caps: TemplateCaps) -> Json:
    text, reasoning, calls = message.text, message.reasoning, message.calls
    if calls and not caps.calls:
        as_text = json_text([{"name": call.name, "arguments": call.arguments} for call in calls])
        text, calls = paragraphs(text, as_text), ()
    if calls and reasoning and not caps.reasoning_beside_text:
        text, reasoning = "", paragraphs(reasoning, text)

    fields: Json = {"content": text}
    if reasoning and caps.reasoning_block:
        fields["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
    elif reasoning:
        fields[caps.reasoning_key or "reasoning_content"] = reasoning
    if calls:
        fields["tool_calls"] = [_call_fields(call, caps) for call in calls]
        if caps.null_content:
            fields["content"] = None
    return fields


def _call_fields(call: ToolCall, caps: TemplateCaps) -> Json:
    arguments = json_text(call.arguments) if caps.text_arguments else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id or "", caps), "type": "function", "function": function}


def _call_id(public_id: str, caps: TemplateCaps) -> str:
    id = conversation.model_call_id(public_id)
    if caps.short_ids and len(id) != _SHORT_ID_LENGTH:
        return hashlib.sha256(id.encode()).hexdigest()[:_SHORT_ID_LENGTH]
    return id
