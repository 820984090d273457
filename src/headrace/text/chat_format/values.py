"""Parses values in JSON's, Python's or Gemma's notation. Models mix them, so one parser takes all three."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from headrace.text.chat_format.reader import MalformedError, Parsing, Reader, Stops
from headrace.text.chat_format.syntax import GEMMA_QUOTE
from headrace.text.parts import json_text
from headrace.text.schemas import Schema, alternatives, properties

MAX_DEPTH = 100  # far below what would overflow the stack when the value is encoded again
# Templates that print a value without `tojson` teach models Python's literals.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

_QUOTES = ('"', "'", GEMMA_QUOTE)
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]{0,999})(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPES = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "\\": "\\", "/": "/"}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_KEY_INSIDE = re.compile(r",\s*\w+:|\A\w+:[\[{]*\Z")  # a sign that a string has run into the next member


class ArgumentStream:
    """Passes on the arguments as `json_text` will write them, until something is in doubt."""

    def __init__(self, send: Callable[[str], None] | None = None) -> None:
        self._send = send

    def write(self, text: str) -> None:
        if self._send and text:
            self._send(text)

    def write_key(self, key: str, first: bool) -> None:
        self.write(f"{'{' if first else ', '}{json_text(key)}: ")

    def write_value(self, value: object) -> None:
        self.write(json_text(value))

    def write_characters(self, text: str) -> None:
        """Writes a part of a string."""
        self.write(json_text(text)[1:-1])

    def stop(self) -> None:
        self._send = None


class ValueReader:
    """`closers` are the markers that end a call. Inside a string they suggest that its quote is missing."""

    def __init__(
        self, reader: Reader, stream: ArgumentStream, closers: Sequence[str] = (), gemma: bool = False
    ) -> None:
        self._reader, self._stream, self._closers, self._gemma = reader, stream, closers, gemma
        self._stops = {quote: Stops([quote, "\\" * (quote != GEMMA_QUOTE), *closers]) for quote in _QUOTES}

    def read_arguments(self, parameters: Schema) -> Parsing[dict[str, Any]]:
        """Parses an object, Python's keyword arguments, or an object in a string, as in OpenAI's API."""
        if opening := (yield from self._reader.accept_word("{", "(")):
            return (yield from self._read_object(_BRACKETS[opening], 1, parameters))
        if (yield from self._reader.accept_word('"')):
            return (yield from self._read_quoted_arguments())
        if (yield from self._reader.accept_word("null", "None")):
            return {}
        raise MalformedError

    def _read_quoted_arguments(self) -> Parsing[dict[str, Any]]:
        """A second parser follows the string's characters as they come, so these stream too."""
        inner, results = Reader(), []

        def parse() -> Parsing[None]:
            if (yield from inner.accept_word("{")):
                results.append((yield from ValueReader(inner, self._stream)._read_object("}", 1)))
            yield from inner.spaces()
            if not (yield from inner.at_end()):
                raise MalformedError

        def feed(text: str) -> None:
            inner.feed(text)
            next(parsing, None)

        parsing = parse()
        yield from self._read_string('"', feed)
        inner.ended = True
        feed("")
        return results[0] if results else {}

    def read_value(self, depth: int = 0) -> Parsing[Any]:
        if depth >= MAX_DEPTH:
            raise MalformedError
        opening = yield from self._reader.accept_word(*_QUOTES, *_BRACKETS)
        if opening in _QUOTES:
            self._stream.write('"')
            text = yield from (self._read_raw() if opening == GEMMA_QUOTE else self._read_string(opening))
            self._stream.write('"')
            return text
        if opening == "{":
            members = yield from self._read_object("}", depth + 1)
            self._stream.write("}" if members else "{}")
            return members
        if opening:
            return (yield from self._read_array(_BRACKETS[opening], depth + 1))
        value = yield from self._read_bare()
        self._stream.write_value(value)
        return value

    def read_key(self) -> Parsing[str]:
        """Parses a key, quoted or bare, and the colon or equals sign after it."""
        reader = self._reader
        yield from reader.spaces()
        if quote := (yield from reader.accept(*_QUOTES)):
            key = yield from self._read_string(quote, lambda _: None)
        elif not (key := (yield from reader.read_while(r"""[^:=,<"'{}\[\]()\n]""")).strip()):
            raise MalformedError
        if not (yield from reader.accept_word(":", "=")):
            raise MalformedError
        return key

    def _read_object(
        self, closing: str, depth: int, parameters: Schema | None = None
    ) -> Parsing[dict[str, Any]]:
        """With `parameters`, it is a call's arguments, whose last brace a closing marker can stand for."""
        reader, members = self._reader, dict[str, Any]()
        while not (yield from reader.accept_word(closing)):
            key = yield from self.read_key()
            begin_member(members, key, self._stream)
            add_member(members, key, (yield from self.read_value(depth)))
            if (yield from reader.accept_word(",")):
                continue
            if (yield from reader.accept_word(closing)):
                break
            if parameters is None or not (yield from reader.peek_word(*self._closers)):
                raise MalformedError
            check_last_brace(members, parameters)
            break
        return members

    def _read_array(self, closing: str, depth: int) -> Parsing[list[Any]]:
        reader, items, more = self._reader, list[Any](), "yes"
        self._stream.write("[")
        while not (yield from reader.accept_word(closing)):
            if not more:
                raise MalformedError
            self._stream.write(", " if items else "")
            items.append((yield from self.read_value(depth)))
            more = yield from reader.accept_word(",")
        self._stream.write("]")
        return items

    def _read_string(self, quote: str, sink: Callable[[str], None] | None = None) -> Parsing[str]:
        """Parses the rest of a string. Its characters also go to `sink`, by default the stream."""
        reader, pieces, known_escapes = self._reader, [], set()

        def add(text: str) -> None:
            pieces.append(text)
            (sink or self._stream.write_characters)(text)

        while True:
            yield from reader.stream_until(self._stops[quote], add)
            if (yield from reader.accept(quote)):
                return "".join(pieces)
            if (character := (yield from reader.character())) != "\\":
                self._stream.stop()
                add(character)
            elif (letter := (yield from reader.character())) in "\"'":
                add(letter)
            else:
                # A lone backslash, as in \d+, is plain only if none is an escape: C:\new\dir is not.
                known_escapes.add(known := letter in _ESCAPES or letter in _HEX_DIGITS)
                if len(known_escapes) > 1:
                    raise MalformedError
                add((yield from self._read_escape(letter)) if known else "\\" + letter)

    def _read_escape(self, letter: str) -> Parsing[str]:
        if letter in _ESCAPES:
            return _ESCAPES[letter]
        code = yield from self._read_hex(_HEX_DIGITS[letter])
        if 0xD800 <= code < 0xDC00 and (yield from self._reader.accept("\\u")):
            low = yield from self._read_hex(4)
            code = 0x10000 + (code - 0xD800 << 10) + low - 0xDC00 if 0xDC00 <= low < 0xE000 else code
        if 0xD800 <= code < 0xE000 or code > 0x10FFFF:  # it could not be sent on as UTF-8
            raise MalformedError
        return chr(code)

    def _read_hex(self, count: int) -> Parsing[int]:
        digits = ""
        for _ in range(count):
            digits += yield from self._reader.character()
        if not re.fullmatch("[0-9A-Fa-f]+", digits):
            raise MalformedError
        return int(digits, 16)

    def _read_raw(self) -> Parsing[str]:
        """Parses the rest of a string of Gemma's, either of whose quotes may be doubled."""
        reader = self._reader
        text = yield from self._read_string(GEMMA_QUOTE)
        if any(f"}}{closer}<" in text for closer in self._closers):  # it has run into the next call
            raise MalformedError
        if (yield from reader.accept(GEMMA_QUOTE)):
            if _KEY_INSIDE.search(text):  # the closing quote is missing, and the next string is empty
                raise MalformedError
        elif not (text or (yield from self._at_delimiter())):
            return (yield from self._read_string(GEMMA_QUOTE))
        return text

    def _read_bare(self) -> Parsing[Any]:
        """Parses a number, a constant, or a string of Gemma's that lacks its opening quote."""
        reader, start = self._reader, self._reader.position
        yield from reader.spaces()
        word = yield from reader.read_while(r"[\w.+-]")
        if _SCALAR.fullmatch(word := PYTHON_WORDS.get(word, word)) and (yield from self._at_delimiter()):
            value = json.loads(word)
            if isinstance(value, float) and not math.isfinite(value):
                raise MalformedError
            return value
        if not self._gemma:
            raise MalformedError
        reader.rewind(start)
        pieces: list[str] = []
        yield from reader.stream_until(self._stops[GEMMA_QUOTE], pieces.append)
        if not (yield from reader.accept(GEMMA_QUOTE)) or _KEY_INSIDE.search(text := "".join(pieces)):
            raise MalformedError
        return text

    def _at_delimiter(self) -> Parsing[bool]:
        reader, start = self._reader, self._reader.position
        yield from reader.spaces()
        found = (yield from reader.peek(",", *_BRACKETS.values(), *self._closers)) or (
            yield from reader.at_end()
        )
        reader.rewind(start)
        return bool(found)


def begin_member(members: dict[str, Any], key: str, stream: ArgumentStream) -> None:
    if key in members:
        stream.stop()
    stream.write_key(key, first=not members)


def add_member(members: dict[str, Any], key: str, value: object) -> None:
    """A key may come twice only with the same value."""
    if members.setdefault(key, value) != value:
        raise MalformedError


def check_last_brace(arguments: dict[str, Any], parameters: Schema) -> None:
    """For arguments that lack a brace: raises if it may be that of an object that has neighbours."""
    last = next(reversed(arguments.values()), None)
    if isinstance(last, dict):
        declared = declared_keys(parameters)
        nested = any(isinstance(inner, dict) for inner in last.values())
        if nested or not declared or not declared.isdisjoint(list(last)[1:]):
            raise MalformedError


def parse_value(text: str) -> Any:
    reader = Reader()
    reader.feed(text.strip())
    reader.ended = True

    def whole() -> Parsing[Any]:
        value = yield from ValueReader(reader, ArgumentStream()).read_value()
        if not (yield from reader.at_end()):
            raise MalformedError
        return value

    try:
        next(whole())
    except StopIteration as result:
        return result.value


def declared_keys(parameters: Schema) -> set[str]:
    return {key for variant in alternatives(parameters, parameters) for key in properties(variant)}


def member_options(options: Iterable[Schema], key: str, root: Schema) -> list[Schema]:
    """The alternatives for the member `key` of an object that has these alternatives."""
    schemas = (properties(option).get(key, option.get("additionalProperties")) for option in options)
    return [option for schema in schemas for option in alternatives(schema, root)]


def allows(options: Iterable[Schema], *kinds: str) -> bool:
    return any(option.get("type") in (None, *kinds) for option in options)
