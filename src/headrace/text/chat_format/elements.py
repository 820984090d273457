"""Parses arguments that are written as nested XML elements, as MiniMax-M3's are."""

from typing import Any

from headrace.text.chat_format.raw_value import RawValue
from headrace.text.chat_format.reader import MalformedError, Parsing, Reader, Stops
from headrace.text.chat_format.syntax import (
    CallSyntax,
    NestedArguments,
)
from headrace.text.chat_format.values import (
    MAX_DEPTH,
    ArgumentStream,
    add_member,
    allows,
    begin_member,
    member_options,
)
from headrace.text.schemas import Schema, alternatives


class ElementReader:
    """Parses `NestedArguments`. Their tags' prefix is never part of a value."""

    def __init__(
        self, reader: Reader, syntax: CallSyntax, nested: NestedArguments, parameters: Schema
    ) -> None:
        self._reader, self._syntax, self._prefix, self._root = reader, syntax, nested.prefix, parameters
        self._stops = Stops([nested.prefix])

    def read(self, stream: ArgumentStream) -> Parsing[dict[str, Any]]:
        arguments: dict[str, Any] = {}
        while key := (yield from self._read_key()):
            begin_member(arguments, key, stream)
            options = member_options(alternatives(self._root, self._root), key, self._root)
            add_member(arguments, key, (yield from self._read_element([key], options, stream)))
        return arguments

    def _read_key(self) -> Parsing[str]:
        reader, opening = self._reader, f"{self._prefix}<"
        tags = opening, f"{opening}/", *self._syntax.openers
        if (yield from reader.peek_word(*tags)) != opening:
            return ""
        yield from reader.accept_word(opening)
        key = yield from reader.read_while(r"[^<>\n]")
        if not (key and (yield from reader.accept(">"))):
            raise MalformedError
        return key

    def _read_element(self, path: list[str], options: list[Schema], stream: ArgumentStream) -> Parsing[Any]:
        """`path` has the keys from the argument's to this element's."""
        reader = self._reader
        if len(path) >= MAX_DEPTH:
            raise MalformedError
        if (yield from reader.look_ahead(self._read_key())):
            value = yield from self._read_children(path, options)
            if not (yield from self._read_closing(path)):
                raise MalformedError
            stream.write_value(value)
            return value
        raw = RawValue(stream, options)
        found = yield from reader.stream_until(self._stops, raw.add)
        text = "".join(raw.pieces)
        if not found or (not (yield from self._read_closing(path)) and f"</{path[-1]}>" in text):
            raise MalformedError
        if text or allows(options, "string"):
            return raw.finish(text)
        return raw.finish("[]" if allows(options, "array") else "{}" if allows(options, "object") else "null")

    def _read_closing(self, path: list[str]) -> Parsing[bool]:
        closing = f"{self._prefix}</{path[-1]}>"
        if (found := (yield from self._reader.accept_word(closing))) and path[-1] not in path[-2:-1]:
            yield from self._reader.accept_word(closing)  # doubled
        return bool(found)

    def _read_children(self, path: list[str], options: list[Schema]) -> Parsing[Any]:
        items, members, unsent = [], dict[str, Any](), ArgumentStream()
        item_options = [one for option in options for one in alternatives(option.get("items"), self._root)]
        while key := (yield from self._read_key()):
            if key == "item" and allows(options, "array"):
                items.append((yield from self._read_element([*path, key], item_options, unsent)))
            else:
                inner = member_options(options, key, self._root)
                add_member(members, key, (yield from self._read_element([*path, key], inner, unsent)))
        if items and members:
            raise MalformedError
        return items or members
