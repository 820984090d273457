"""Rewrites a conversation into messages that a template can render.

What a message becomes depends on those before it, so a longer conversation keeps the same prefix.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Message, merge_messages, model_call_id, paragraphs
from headrace.server.chat.template_caps import TemplateCaps
from headrace.server.json_io import Json
from headrace.text.parts import ToolCall, json_text

NO_RESULT = "[This call has no result.]"
_SHORT_ID_LENGTH = 9  # Mistral's templates take no other


def adapt_messages(messages: Sequence[Message], tools: Sequence[Json], caps: TemplateCaps) -> list[Json]:
    """Returns the messages as the template takes them."""
    if tools and not caps.lists_tools:
        if not caps.calls:
            raise HeadraceError("tools: this model's chat template has no way to show or call them")
        listing = "\n".join(json_text(tool["function"]) for tool in tools)
        messages = [Message("system", f"You can call these tools:\n{listing}"), *messages]
    rounds = _pair_results(messages)
    messages = _merge_misplaced([message for one in rounds for message in one.messages(caps)], caps)
    return caps.adapt_content([_fields(message, caps) for message in _with_user(messages, caps)])


@dataclass
class _Round:
    """A message, and the results that follow it."""

    message: Message
    results: dict[int, str] = field(default_factory=dict)  # by the index of the call
    strays: list[Message] = field(default_factory=list)  # results whose id names no call
    is_last: bool = False

    def messages(self, caps: TemplateCaps) -> Iterator[Message]:
        """Gives every call a result, in the calls' order, since most templates pair them by position."""
        message, strays, results = self.message, deque(self.strays), []
        if self.results or strays or not (self.is_last and caps.final_calls):
            for index, call in enumerate(message.calls):
                text = self.results.get(index)
                if text is None:
                    text = strays.popleft().text if strays else NO_RESULT
                results.append(Message("tool", text, call_id=call.id or "", name=call.name))

        if not caps.calls:
            listing = json_text([{"name": call.name, "arguments": call.arguments} for call in message.calls])
            text = paragraphs(message.text, listing) if message.calls else message.text
            yield replace(message, text=text, calls=())
            strays.extendleft(reversed(results))
        elif caps.parallel_calls or not message.calls:
            yield from (message, *results)
        else:
            for index, call in enumerate(message.calls):
                yield replace(Message("assistant") if index else message, calls=(call,))
                yield from results[index : index + 1]
        keeps_role = caps.stray_results and message.role == "assistant"
        yield from (stray if keeps_role else Message("user", stray.text) for stray in strays)


def _pair_results(messages: Sequence[Message]) -> list[_Round]:
    """Moves each result to the latest call with its id, and makes the calls' ids unique."""
    rounds = [_Round(Message("system"))]
    waiting: dict[str, tuple[_Round, deque[int]]] = {}  # by id, which may repeat
    ids: set[str] = set()

    def unique(call: ToolCall) -> ToolCall:
        id = call.id if call.id and call.id not in ids else f"call{len(ids):05}"
        ids.add(id)
        return replace(call, id=id)

    for message in messages:
        if message.role != "tool":
            rounds.append(_Round(replace(message, calls=tuple(map(unique, message.calls)))))
            indices: defaultdict[str, deque[int]] = defaultdict(deque)
            for index, call in enumerate(message.calls):
                indices[call.id or ""].append(index)
            waiting |= {id: (rounds[-1], queue) for id, queue in indices.items() if id}
        elif (found := waiting.get(message.call_id)) and found[1]:
            found[0].results[found[1].popleft()] = message.text
        else:
            rounds[-1].strays.append(message)
    rounds[-1].is_last = True
    return rounds


def _merge_misplaced(messages: Sequence[Message], caps: TemplateCaps) -> list[Message]:
    """Joins system messages, and merges a message that the template cannot take there into the one before."""
    turns: list[list[Message]] = []
    demoted = False  # the last turn is a system message that was given the user's role
    leading_system = caps.leading_system and (caps.system_without_last_user or messages[-1].role == "user")
    for message in messages:
        may_be_empty = message.role != "system" and (message.role != "assistant" or caps.empty_assistant)
        if not (may_be_empty or message.text or message.calls):
            continue
        last = turns[-1][0].role if turns else None
        misplaced = message.role == "system" and not (caps.late_system if last else leading_system)
        match last, "user" if misplaced else message.role:
            case "user", "user":
                merges = misplaced or demoted or not caps.repeated_user
            case "tool", "user":
                merges = misplaced or not caps.user_after_result
            case "assistant", "assistant":
                merges = not caps.repeated_assistant and not turns[-1][-1].calls
            case _:
                merges = last == message.role == "system"
        if merges:
            turns[-1].append(message)
        else:
            turns.append([replace(message, role="user") if misplaced else message])
            demoted = misplaced
    return list(map(merge_messages, turns))


def _with_user(messages: list[Message], caps: TemplateCaps) -> list[Message]:
    """Opens with an empty user's message, if the template cannot do without."""
    start = int(bool(messages) and messages[0].role == "system")
    if not any(message.role == "user" for message in messages):
        allowed = bool(messages) and caps.no_user
    elif messages[start].role == "user":
        allowed = True
    else:
        allowed = caps.leading_calls if messages[start].calls else caps.leading_assistant
    return messages if allowed else [*messages[:start], Message("user"), *messages[start:]]


def _fields(message: Message, caps: TemplateCaps) -> Json:
    fields: Json = {"role": message.role, "content": message.text}
    if message.role == "tool":
        return fields | {"tool_call_id": _call_id(message.call_id, caps), "name": message.name}
    return fields | _assistant_fields(message, caps) if message.role == "assistant" else fields


def _assistant_fields(message: Message, caps: TemplateCaps) -> Json:
    text, reasoning, calls = message.text, message.reasoning, message.calls
    if calls and reasoning and not caps.reasoning_beside_text:
        text, reasoning = "", paragraphs(reasoning, text)

    fields: Json = {"content": text, **caps.no_reasoning}
    if reasoning and caps.reasoning_block:
        fields["content"] = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": text}]
    elif reasoning:
        fields[caps.reasoning_key or "reasoning_content"] = reasoning
    if calls:
        fields["tool_calls"] = [_call_fields(call, caps) for call in calls]
        if not caps.calls_beside_text or (caps.null_content and not text):
            fields["content"] = None if caps.null_content else ""
    return fields


def _call_fields(call: ToolCall, caps: TemplateCaps) -> Json:
    arguments = json_text(call.arguments) if caps.text_arguments else call.arguments
    function = {"name": call.name, "arguments": arguments}
    return {"id": _call_id(call.id or "", caps), "type": "function", "function": function}


def _call_id(public_id: str, caps: TemplateCaps) -> str:
    id = model_call_id(public_id)
    if caps.short_ids and len(id) != _SHORT_ID_LENGTH:
        return hashlib.sha256(id.encode()).hexdigest()[:_SHORT_ID_LENGTH]
    return id
