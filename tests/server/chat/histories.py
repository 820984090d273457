"""Conversations as agents send them, and odd schemas. In a prompt, the words `w1`, `w2`... come in order."""

from dataclasses import replace

from headrace.server.chat.conversation import Message, function_tool
from headrace.text.parts import ToolCall


def system(text):
    return Message("system", text)


def user(text):
    return Message("user", text)


def said(text):
    return Message("assistant", text)


def calls(**cities):
    """Each argument is the id of a call, and its city."""
    return Message("assistant", calls=tuple(ToolCall("weather", {"city": c}, id) for id, c in cities.items()))


def result(id, text):
    return Message("tool", text, call_id=id)


HISTORIES = {
    "only a system message": [system("w1")],
    "no user": [system("w1"), calls(a="w2"), result("a", "w3")],
    "no user or system": [calls(a="w1"), result("a", "w2")],
    "a greeting": [system("w1"), said("w2"), user("w3")],
    "repeated roles": [
        *map(system, ("w1", "w2")),
        *map(user, ("w3", "w4")),
        said("w5"),
        said("w6"),
        user("w7"),
    ],
    "empty turns": [system(""), user(""), said(""), user("w1"), said(""), said("w2"), user("")],
    "an empty result": [user("w1"), calls(a="w2"), result("a", ""), said("w3"), user("w4")],
    "reasoning alone": [user("w1"), Message("assistant", reasoning="Hm."), user("w2")],
    "text before a call": [user("w1"), said("w2"), calls(a="w3"), result("a", "w4")],
    "text beside a call": [user("w1"), replace(calls(a="w2"), text="Well."), result("a", "w3")],
    "a user after a result": [
        user("w1"),
        calls(a="w2"),
        result("a", "w3"),
        user("w4"),
        said("w5"),
        user("w6"),
    ],
    "late system messages": [
        user("w1"),
        said("w2"),
        system("w3"),
        calls(a="w4"),
        result("a", "w5"),
        system("w6"),
    ],
    "a user before a result": [user("w1"), calls(a="w2"), user("w4"), result("a", "w3")],
    "a message for each call": [
        user("w1"),
        calls(a="w2"),
        calls(b="w4"),
        result("b", "w5"),
        result("a", "w3"),
    ],
    "an id used again": [user("w1"), calls(a="w2"), result("a", "w3"), calls(a="w4"), result("a", "w5")],
    "an interrupted call": [user("w1"), calls(a="w2"), user("w3")],
    "a call at the end": [user("w1"), calls(a="w2")],
    "a result whose call was trimmed": [
        system("w1"),
        result("a", "w2"),
        said("w3"),
        result("b", "w4"),
        user("w5"),
    ],
    "a result after a user": [user("w1"), result("a", "w2")],
    "two results of one call": [user("w1"), calls(a="w2"), result("a", "w3"), result("a", "w4")],
}

ODD_SCHEMAS = [
    {"type": "integer", "enum": [1, 2], "default": 1},
    {"type": "string", "enum": ["a", None], "default": None},
    {"oneOf": [{"type": "string"}, {"type": "integer", "default": 1}], "default": 1},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"type": ["string", "null"]},
    {"type": "array"},
    {"type": "array", "items": True},
    {"type": "array", "items": [{"type": "string"}]},
    {"type": "object"},
    {"type": "object", "properties": {"type": {"const": 1}, "items": {}}, "additionalProperties": False},
    {"$ref": "#/$defs/thing"},
    {"type": "string", "description": None},
    {},
    True,
]
ODD_TOOLS = [
    *(function_tool("odd", "Is odd.", {"properties": {"oddity": schema}}) for schema in ODD_SCHEMAS),
    function_tool("odd", "Is odd.", {"properties": None, "required": None}),
    function_tool("odd", "Is odd.", {"properties": {"items": {"type": "string"}}, "required": True}),
    function_tool("odd", "", {}),
]
