"""Checks that a chat is well formed, and that a template puts all of it in the prompt.

Templates silently skip a role or a form of content that they do not know.
"""

import re
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headrace.errors import HeadraceError

Message = Mapping[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '[{"role": "user", "content": "Hello"}]'
_MARKER = "HeadraceMarker{}x"  # letters and digits, which no template trims or escapes


def check_structure(messages: object, template_source: str) -> None:
    """Checks the list, roles and content. A role outside `ROLES` must appear in the template."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise HeadraceError(f"messages must be a list like {_EXAMPLE}, not {reprlib.repr(messages)}")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(role := message.get("role"), str):
            raise HeadraceError(f"messages[{index}] has no role; messages must be a list like {_EXAMPLE}")
        if role not in ROLES and not re.search(f"['\"]{re.escape(role)}['\"]", template_source):
            raise HeadraceError(f"messages[{index}] has the role {role!r}; use one of {', '.join(ROLES)}")
        if message.get("content") is None and not message.get("tool_calls"):
            raise HeadraceError(f"messages[{index}] has no content")


def check_rendered(messages: Sequence[Message], render: Callable[[list[Message]], str]) -> None:
    """Renders the messages with a marker in each text and tool call, and raises if one does not show."""
    marked_parts: list[str] = []

    def marker(part: str) -> str:
        marked_parts.append(part)
        return _MARKER.format(len(marked_parts) - 1)

    marked = [_marked(message, f"messages[{index}]", marker) for index, message in enumerate(messages)]
    shown = set(map(int, re.findall(_MARKER.format(r"(\d{1,9})"), render(marked))))
    if missing := [part for number, part in enumerate(marked_parts) if number not in shown]:
        raise HeadraceError(f"the model's chat template would leave {missing[0]} out of the prompt")


def _marked(message: Message, name: str, marker: Callable[[str], str]) -> Message:
    content, label = message.get("content"), f"{name} (role {message['role']!r})"
    if calls := message.get("tool_calls"):  # text beside calls counts as reasoning, which a template may drop
        return {**message, "tool_calls": [_marked_call(c, marker(f"a tool call of {label}")) for c in calls]}
    if isinstance(content, list) and message["role"] != "tool":
        parts = [_marked_part(part, f"{name}.content[{n}]", marker) for n, part in enumerate(content)]
        return {**message, "content": parts}
    if not content:
        return message
    return {**message, "content": (content if isinstance(content, str) else "") + marker(label)}


def _marked_part(part: object, name: str, marker: Callable[[str], str]) -> object:
    if isinstance(part, Mapping) and part.get("type") == "thinking":
        return part
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        raise HeadraceError(f"{name} is not text, and the model reads nothing else")
    return {**part, "text": part["text"] + marker(f"{name} (give the content as one string)")}


def _marked_call(call: object, marker: str) -> object:
    """Puts the marker in the arguments, since some templates show a call's id in place of its name."""
    if not isinstance(call, Mapping):
        return call
    if "function" in call:
        return {**call, "function": _marked_call(call["function"], marker)}
    as_text = isinstance(call.get("arguments"), str)
    return {**call, "arguments": f'{{"marker": "{marker}"}}' if as_text else {"marker": marker}}
