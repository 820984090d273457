"""A value that is written as raw text, whose type only the tool's schema tells."""

import json
from collections.abc import Sequence
from typing import Any

from headrace.text.chat_format.reader import MalformedError
from headrace.text.chat_format.values import (
    ArgumentStream,
    allows,
    parse_value,
)
from headrace.text.parts import json_text
from headrace.text.schemas import Schema, json_type


class RawValue:
    """Collects a value's text, and streams it once it can only be a string."""

    def __init__(self, stream: ArgumentStream, options: Sequence[Schema]) -> None:
        self._stream, self._options = stream, options
        self.pieces: list[str] = []
        self._held = ""
        self._sent: int | None = None  # characters, once the string has begun
        self._may_be_string = not any("const" in option for option in options)

    def add(self, text: str) -> None:
        self.pieces.append(text)
        if not self._may_be_string:
            return
        if not (certain := text.rstrip("\n]>")):  # padding and the end of CDATA are no part of the value
            self._held += text
            return
        certain, self._held = self._held + certain, text[len(certain) :]
        if self._sent is None:
            if len(start := certain.strip()) <= len("false"):
                self._held = certain + self._held
                return
            if start[0] in "[{(-0123456789" and allows(self._options, "integer", "number", "array", "object"):
                self._may_be_string = False
                return
            self._stream.write('"')
            self._sent = 0
        self._stream.write_characters(certain)
        self._sent += len(certain)

    @property
    def at_line_start(self) -> bool:
        return next(filter(None, reversed(self.pieces)), "\n").endswith("\n")

    def finish(self, text: str) -> Any:
        """Returns the value of `text`, which is what was added, less any markup at its end."""
        if self._sent is None:
            value = _coerce(text, self._options)
            self._stream.write_value(value)
            return value
        self._stream.write_characters(text[self._sent :])
        self._stream.write('"')
        return text


def _coerce(text: str, options: Sequence[Schema]) -> Any:
    """Converts raw text to a type that one of `options` allows, or else leaves it a string."""
    if not allows(options, "integer", "number", "boolean", "null", "array", "object"):
        constants = [option.get("const") for option in options]
        return next(
            (one for one in constants if one and json_text(one) == text and text not in constants), text
        )
    try:
        value = parse_value(text)
        if isinstance(value, dict | list) and any(option.get("type") == "string" for option in options):
            json.loads(text, strict=False)  # as a string, it is more likely code than a looser notation
    except (MalformedError, ValueError):
        return text
    kind = json_type(value)
    kinds = [None, kind, "number" if kind == "integer" else kind]
    if kind == "number" and value.is_integer():
        kinds.append("integer")
    fits = any(option.get("type") in kinds and option.get("const", value) == value for option in options)
    return value if fits and kind != "string" else text
