"""Reshapes a conversation to a template's habits.

What a message becomes depends only on those before it, so a longer conversation keeps the same beginning.
"""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace

from headrace.errors import HeadraceError
from headrace.server.chat.conversation import Message, merged, own_id, paragraphs
from headrace.server.chat.habits import Habits
from headrace.server.wire import Json
from headrace.text.parts import ToolCall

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
