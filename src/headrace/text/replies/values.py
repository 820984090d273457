"""An argument's value, from each of the ways that models write one."""

import json
from typing import Any

from headrace.text.replies.reader import MalformedError, PrefillProgress, Reader
from headrace.text.replies.schemas import Schema, alternatives, kind_of, properties
from headrace.text.replies.syntax import GEMMA_QUOTE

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


def read_json(reader: Reader) -> PrefillProgress[Any]:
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


def read_gemma(reader: Reader) -> PrefillProgress[Any]:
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


def _rest_of_string(reader: Reader) -> PrefillProgress[str]:
    pieces = []
    while True:
        pieces.append((yield from reader.run(r'[^"\\]')))
        pieces.append(mark := (yield from reader.character()))
        if mark == '"':
            return "".join(pieces)
        pieces.append((yield from reader.character()))


def _members(value: object) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else []
