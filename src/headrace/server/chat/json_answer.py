"""Lets a model that has tools, and must answer in JSON, choose well between a call and the answer.

The grammar allows only those two. A model that knows nothing of the schema wants to answer in prose, and with
prose masked it prefers yet another call to a brace.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from headrace.server.chat.conversation import Message, paragraphs
from headrace.server.json_io import Json
from headrace.text.parts import json_text

_INSTRUCTION = "Call tools as needed. Your final answer must be only JSON that matches this schema:\n"


def with_instruction(messages: Sequence[Message], schema: Json) -> list[Message]:
    """Adds it to the user's last message, since small models overlook it in the system's."""
    at = max((n for n, message in enumerate(messages) if message.role == "user"), default=None)
    instruction = _INSTRUCTION + json_text(schema)
    if at is None:
        return [Message("system", instruction), *messages]
    told = replace(messages[at], text=paragraphs(messages[at].text, instruction))
    return [*messages[:at], told, *messages[at + 1 :]]


def is_looping(messages: Sequence[Message]) -> bool:
    """Whether the last three rounds of this turn made the same calls and got the same results."""
    rounds: list[list[object]] = [[]]
    for message in takewhile(lambda one: one.role in ("assistant", "tool"), reversed(messages)):
        if message.role == "tool":
            rounds[-1].append(message.text)
        else:
            rounds[-1] += [(call.name, call.arguments) for call in message.calls]
            rounds.append([])
    return len(rounds) > 3 and rounds[0] == rounds[1] == rounds[2] != []
