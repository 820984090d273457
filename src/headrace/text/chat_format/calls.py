"""Reading one tool call, as its format declares it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from headrace.text.chat_format.reader import MalformedError, Parsing, Reader
from headrace.text.chat_format.schemas import Schema, alternatives, kind_of, properties
from headrace.text.chat_format.syntax import GEMMA_QUOTE, Element, Envelope, Field, Maybe, Tags, words
from headrace.text.parts import ToolCall


def read_call(reader: Reader, elements: Sequence[Element], tools: Mapping[str, Schema]) -> Parsing[ToolCall]:
    name: Any = None
    arguments: Any = None
    id: Any = None
    for element in elements:
        if isinstance(element, Maybe):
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
            case Tags():
                arguments = yield from _read_tags(reader, element, tools.get(name, {}))
            case Envelope():
                envelope = yield from read_json(reader)
                name, id = envelope.get("name"), envelope.get("id")
                arguments = _arguments_in(envelope)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedError
    return ToolCall(name, arguments, id if isinstance(id, str) else None)


def _read_word(reader: Reader) -> Parsing[str]:
    yield from reader.spaces()
    return (yield from reader.run(r"[\w.:/-]"))


def _arguments_in(envelope: dict[str, Any]) -> Any:
    """Models mix the two keys up, and some quote the object as OpenAI's API does."""
    for key in ("arguments", "parameters"):
        if key in envelope:
            return decode(envelope[key]) if isinstance(envelope[key], str) else envelope[key]
    return {} if envelope.keys() <= {"name", "id", "type"} else None


def _read_tags(reader: Reader, tags: Tags, parameters: Schema) -> Parsing[dict[str, Any]]:
    arguments = {}
    yield from reader.spaces()
    while (yield from reader.accept(tags.opening)):
        first, *rest = words(tags.middle)
        key = (yield from reader.through(first)).strip()
        is_json = None
        if tags.json_middle:
            yield from reader.spaces()
            is_json = yield from reader.accept(*words(tags.json_middle)[1:])
        if not is_json:
            yield from reader.expect("".join(rest))
        pieces = [(yield from reader.through(tags.closing))]
        gap = yield from reader.spaces()
        # Nothing is escaped, so a closing tag that leads nowhere is part of the value.
        while not (yield from reader.peek(tags.opening, tags.end)):
            pieces += [tags.closing, gap, (yield from reader.through(tags.closing))]
            gap = yield from reader.spaces()
        text = "".join(pieces).removeprefix(tags.padding).removesuffix(tags.padding)
        if tags.json_middle:
            arguments[key] = typed(text, key, {"properties": {key: {}}}) if is_json else text
        else:
            arguments[key] = typed(text, key, parameters)
    yield from reader.expect(tags.end)
    return arguments


# MERGED: An argument's value, from each of the ways that models write one.
MAX_DEPTH = 100  # far below what would overflow the stack of whoever encodes the value again

# Templates that print a value without `tojson` teach Python's spelling.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_DEPTH_CHANGE = {"{": 1, "[": 1, "}": -1, "]": -1}


def decode(text: str) -> Any:
    """Only what can be sent on as JSON in UTF-8: no NaN, and no lone surrogate."""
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


def typed(text: str, key: str, parameters: Schema) -> Any:
    """Raw text as a type that the tool allows for `key`, or else as it is."""
    try:
        value = decode(PYTHON_WORDS.get(text.strip(), text))
    except MalformedError:
        return text
    kind = kind_of(value)
    kinds = [None, kind, "number" if kind == "integer" else kind]
    if kind == "number" and value.is_integer():
        kinds.append("integer")
    options = [
        option
        for shape in alternatives(parameters, parameters)
        for option in alternatives(properties(shape).get(key), parameters)
    ]
    fits = any(option.get("type") in kinds and option.get("const", value) == value for option in options)
    return value if fits and kind != "string" else text


def read_json(reader: Reader) -> Parsing[Any]:
    """An object, found by its brackets, so that a string in it may hold any marker."""
    yield from reader.expect("{")
    pieces, depth = ["{"], 1
    while depth:
        pieces.append((yield from reader.run(r'[^"{}\[\]<]')))
        if not (mark := (yield from reader.accept('"', *_DEPTH_CHANGE))):
            raise MalformedError
        pieces.append(mark + (yield from _rest_of_string(reader)) if mark == '"' else mark)
        depth += _DEPTH_CHANGE.get(mark, 0)
    return decode("".join(pieces))


def read_gemma(reader: Reader) -> Parsing[Any]:
    """An object in Gemma's notation, by way of JSON."""
    yield from reader.expect("{")
    pieces, depth = ["{"], 1
    while depth:
        word = (yield from reader.run(r"[^{}\[\],:<]")).strip()
        if not (mark := (yield from reader.accept(GEMMA_QUOTE, ",", ":", *_DEPTH_CHANGE))):
            raise MalformedError
        pieces.append(json.dumps(word) if word and mark == ":" else PYTHON_WORDS.get(word, word))
        pieces.append(json.dumps((yield from reader.through(mark))) if mark == GEMMA_QUOTE else mark)
        depth += _DEPTH_CHANGE.get(mark, 0)
    return decode("".join(pieces))


def _rest_of_string(reader: Reader) -> Parsing[str]:
    pieces = []
    while True:
        pieces.append((yield from reader.run(r'[^"\\]')))
        pieces.append(mark := (yield from reader.character()))
        if mark == '"':
            return "".join(pieces)
        pieces.append((yield from reader.character()))


def _members(value: object) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
