"""Parses one tool call and the values of its arguments."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.text.chat_format.reader import MalformedError, Parsing, Reader
from headrace.text.chat_format.schemas import Schema, alternatives, json_type, properties
from headrace.text.chat_format.syntax import (
    GEMMA_QUOTE,
    Element,
    Field,
    JsonCall,
    OptionalField,
    TaggedArguments,
    words,
)
from headrace.text.parts import ToolCall

MAX_DEPTH = 100  # far below what would overflow the stack when the value is encoded again
# Templates that print a value without `tojson` teach models Python's literals.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEPTH_CHANGE = {"{": 1, "[": 1, "}": -1, "]": -1}


def read_call(reader: Reader, elements: Sequence[Element], tools: Mapping[str, Schema]) -> Parsing[ToolCall]:
    name: Any = None
    arguments: Any = None
    id: Any = None
    for element in elements:
        if isinstance(element, OptionalField):
            yield from reader.spaces()
            if not (yield from reader.accept(element.marker)):
                continue
            element = element.field
        match element:
            case str():
                yield from reader.expect(element)
            case Field.NAME:
                name = yield from _read_word(reader)
            case Field.NUMBERED_NAME:
                id = yield from _read_word(reader)
                name = id.removeprefix("functions.").rsplit(":", 1)[0]
            case Field.ID:
                id = yield from _read_word(reader)
            case Field.JSON:
                arguments = yield from read_json(reader)
            case Field.GEMMA:
                arguments = yield from read_gemma(reader)
            case TaggedArguments():
                arguments = yield from _read_tags(reader, element, tools.get(name, {}))
            case JsonCall():
                envelope = yield from read_json(reader)
                name, id = envelope.get("name"), envelope.get("id")
                arguments = _arguments_in(envelope)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedError
    return ToolCall(name, arguments, id if isinstance(id, str) else None)


def _read_word(reader: Reader) -> Parsing[str]:
    yield from reader.spaces()
    return (yield from reader.read_while(r"[\w.:/-]"))


def _arguments_in(envelope: dict[str, Any]) -> Any:
    """Accepts both keys, which models mix up, and an object quoted as in OpenAI's API."""
    for key in ("arguments", "parameters"):
        if key in envelope:
            return decode_json(envelope[key]) if isinstance(envelope[key], str) else envelope[key]
    return {} if envelope.keys() <= {"name", "id", "type"} else None


def _read_tags(reader: Reader, tags: TaggedArguments, parameters: Schema) -> Parsing[dict[str, Any]]:
    arguments = {}
    yield from reader.spaces()
    while (yield from reader.accept(tags.opening)):
        first, *rest = words(tags.middle)
        key = (yield from reader.read_until(first)).strip()
        is_json = None
        if tags.json_middle:
            yield from reader.spaces()
            is_json = yield from reader.accept(*words(tags.json_middle)[1:])
        if not is_json:
            yield from reader.expect("".join(rest))
        pieces = [(yield from reader.read_until(tags.closing))]
        gap = yield from reader.spaces()
        # Nothing is escaped, so a closing tag that no other tag follows is part of the value.
        while not (yield from reader.peek(tags.opening, tags.end)):
            pieces += [tags.closing, gap, (yield from reader.read_until(tags.closing))]
            gap = yield from reader.spaces()
        text = "".join(pieces).removeprefix(tags.padding).removesuffix(tags.padding)
        if tags.json_middle:
            arguments[key] = coerce_value(text, key, {"properties": {key: {}}}) if is_json else text
        else:
            arguments[key] = coerce_value(text, key, parameters)
    yield from reader.expect(tags.end)
    return arguments


def decode_json(text: str) -> Any:
    """Parses JSON that can be encoded again as UTF-8: no NaN, no lone surrogate and no deep nesting."""
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        raise MalformedError from None
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [inner for outer in level for inner in _members(outer)]
        if not level:
            return value
    raise MalformedError


def coerce_value(text: str, key: str, parameters: Schema) -> Any:
    """Converts raw text to a type that the tool allows for `key`, or else leaves it a string."""
    try:
        value = decode_json(PYTHON_WORDS.get(text.strip(), text))
    except MalformedError:
        return text
    kind = json_type(value)
    kinds = [None, kind, "number" if kind == "integer" else kind]
    if kind == "number" and value.is_integer():
        kinds.append("integer")
    options = [
        option
        for variant in alternatives(parameters, parameters)
        for option in alternatives(properties(variant).get(key), parameters)
    ]
    fits = any(option.get("type") in kinds and option.get("const", value) == value for option in options)
    return value if fits and kind != "string" else text


def read_json(reader: Reader) -> Parsing[Any]:
    """Parses an object, whose end is found by its brackets, so that its strings may contain any marker."""
    yield from reader.expect("{")
    pieces, depth = ["{"], 1
    while depth:
        pieces.append((yield from reader.read_while(r'[^"{}\[\]<]')))
        if not (mark := (yield from reader.accept('"', *_DEPTH_CHANGE))):
            raise MalformedError
        pieces.append(mark + (yield from _rest_of_string(reader)) if mark == '"' else mark)
        depth += _DEPTH_CHANGE.get(mark, 0)
    return decode_json("".join(pieces))


def read_gemma(reader: Reader) -> Parsing[Any]:
    """Parses an object in Gemma's notation by translating it to JSON."""
    yield from reader.expect("{")
    pieces, depth = ["{"], 1
    while depth:
        word = (yield from reader.read_while(r"[^{}\[\],:<]")).strip()
        if not (mark := (yield from reader.accept(GEMMA_QUOTE, ",", ":", *_DEPTH_CHANGE))):
            raise MalformedError
        pieces.append(json.dumps(word) if word and mark == ":" else PYTHON_WORDS.get(word, word))
        pieces.append(json.dumps((yield from reader.read_until(mark))) if mark == GEMMA_QUOTE else mark)
        depth += _DEPTH_CHANGE.get(mark, 0)
    return decode_json("".join(pieces))


def _rest_of_string(reader: Reader) -> Parsing[str]:
    pieces = []
    while True:
        pieces.append((yield from reader.read_while(r'[^"\\]')))
        pieces.append(mark := (yield from reader.character()))
        if mark == '"':
            return "".join(pieces)
        pieces.append((yield from reader.character()))


def _members(value: object) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
