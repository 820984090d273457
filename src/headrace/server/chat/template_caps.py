"""What a chat template can take. Templates do not say, so each habit is found by rendering a sample."""

import hashlib
import itertools
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, get_args

from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Effort, Message, function_tool, merged, own_id, paragraphs
from headrace.server.json_io import Json
from headrace.text.parts import ToolCall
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


# MERGED: Reshapes a conversation to a template's habits.
# MERGED: What a message becomes depends only on those before it, so a longer conversation keeps the same beginning.
_SHORT_ID = 9  # Mistral's templates take no other length


def fit(messages: Sequence[Message], tools: Sequence[Json], habits: Habits) -> list[Json]:
    if tools and not habits.lists_tools:
        if not habits.calls:
            raise HeadraceError("tools: this model's chat template has no way to show or call them")
        listing = "\n".join(_json(tool["function"]) for tool in tools)
        messages = [Message("system", f"You can call these tools:\n{listing}"), *messages]
    if not habits.tool_results:
        messages = [replace(one, role="user") if one.role == "tool" else one for one in messages]
    messages = _folded(messages, habits)
    if habits.calls and not habits.several_calls:
        messages = list(_one_call_a_turn(messages))

    names: dict[str | None, str] = {}
    shaped = []
    for message in messages:
        names |= {call.id: call.name for call in message.calls}
        shaped.append(_assistant(message, habits) if message.role == "assistant" else _plain(message))
        if message.role == "tool":
            shaped[-1] |= {
                "tool_call_id": _id(message.answers, habits),
                "name": names.get(message.answers, ""),
            }
    return shaped


def _folded(messages: Sequence[Message], habits: Habits) -> list[Message]:
    """One leading system message. A turn that the template cannot take where it is joins its neighbour."""
    folded: list[list[Message]] = []  # the messages of each turn
    demoted = False  # the last turn is a system message dressed as the user's
    for message in messages:
        if message.role == "system" and not message.text:
            continue
        last = folded[-1][0].role if folded else None
        misplaced = message.role == "system" and not (habits.late_system if last else habits.leading_system)
        intrudes = misplaced or (message.role == "user" and (demoted or not habits.repeated_user))
        if last == message.role == "system" or (intrudes and last in ("user", "tool")):
            folded[-1].append(message)
        else:
            folded.append([replace(message, role="user") if misplaced else message])
            demoted = misplaced
    return list(map(merged, folded))


def _one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call comes just before its result. One that has no result is left out, unless all are."""
    turn = None
    unanswered: defaultdict[str | None, deque[ToolCall]] = defaultdict(deque)  # by id, which may repeat
    for message in messages:
        if message.role == "tool" and (calls := unanswered.get(message.answers)):
            yield replace(turn or Message("assistant"), calls=(calls.popleft(),))
        elif turn:
            yield replace(turn, calls=turn.calls[:1])
        turn = None
        if len(message.calls) > 1:
            turn, unanswered = message, defaultdict(deque)
            for call in message.calls:
                unanswered[call.id].append(call)
        else:
            yield message
    if turn:
        yield replace(turn, calls=turn.calls[:1])


def _plain(message: Message) -> Json:
    return {"role": message.role, "content": message.text}


def _assistant(message: Message, habits: Habits) -> Json:
    if message.calls and not habits.calls:
        written = _json([{"name": call.name, "arguments": call.arguments} for call in message.calls])
        message = replace(message, text=paragraphs(message.text, written), calls=())
    if message.calls and message.reasoning and not habits.reasoning_beside_text:
        message = replace(message, text="", reasoning=paragraphs(message.reasoning, message.text))

    shaped = _plain(message)
    if message.reasoning and habits.reasoning_block:
        thought = {"type": "thinking", "thinking": message.reasoning}
        shaped["content"] = [thought, {"type": "text", "text": message.text}]
    elif message.reasoning:
        shaped[habits.reasoning_key or "reasoning_content"] = message.reasoning
    if message.calls:
        shaped["tool_calls"] = [_call(call, habits) for call in message.calls]
        if habits.null_content:
            shaped["content"] = None
    return shaped


def _call(call: ToolCall, habits: Habits) -> Json:
    arguments = _json(call.arguments) if habits.text_arguments else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _id(call.id or "", habits), "type": "function", "function": function}


def _id(public: str, habits: Habits) -> str:
    id = own_id(public)
    if habits.short_ids and len(id) != _SHORT_ID:
        return hashlib.sha256(id.encode()).hexdigest()[:_SHORT_ID]
    return id


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
